"""Tables on top of the core: their encoder, the default network, and `fit`."""
