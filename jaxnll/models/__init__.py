"""A fitted model: a preprocessor, an ensemble and a family; and its file."""
