"""A script per topic. Its `run(settings, figure)` checks its claims and returns its numbers."""

import chex
import jax
import numpy as np


def close(found, expected, tolerance):
    chex.assert_trees_all_close(
        np.asarray(found, float), np.asarray(expected, float), rtol=0, atol=tolerance
    )


def increasing(*values):
    chex.assert_scalar_positive(float(np.diff(np.asarray(values, float)).min()))


def rounded(values):
    return np.round(np.asarray(values, float), 4).tolist()


def simulate(truth, rows, seed, low=-1, high=1):
    """Inputs from an interval, and targets from the distribution `truth(x)`."""
    x = np.random.default_rng(seed).uniform(low, high, rows)
    return x, jax.tree.map(np.asarray, truth(x).sample(jax.random.key(seed)))


def excess(dist, truth, x, y):
    """How much more the mean NLL is than under the true distribution."""
    return float(dist.nll(y).mean() - truth(x).nll(y).mean())
