"""Larger models, each of which trains in a minute or two on a CPU."""
