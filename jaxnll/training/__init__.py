"""Training on any pytree of inputs: one step, the loop of an ensemble, and linear fits."""
