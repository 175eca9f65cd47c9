"""Speed against other libraries. Run `python -m experiments.speed`."""

import os

# By default JAX reserves most of a GPU's memory, and PyTorch's contenders would find too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
