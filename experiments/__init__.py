"""Experiments on the theory, benchmarks, and the scripts that derive generated files."""
