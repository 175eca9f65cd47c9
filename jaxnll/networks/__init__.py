"""Networks from any library as pure functions, the head, and ensembles of them."""
