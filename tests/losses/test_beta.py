"""β-NLL keeps the loss, and reweights its gradient."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnll as jn


def test_beta_weighting_keeps_the_loss_and_gives_least_squares_gradients_at_one(generator):
    family, raw = jn.Independent(jn.Normal(), 2), generator.normal(size=(50, 4)).astype("float32")
    y = generator.normal(size=(50, 2))
    value, gradient = jax.value_and_grad(
        lambda raw: family.nll(jn.beta_weighted(family, raw, 1.0), y).sum()
    )(raw)
    assert_allclose(value, family.nll(raw, y).sum(), rtol=1e-6)
    assert_allclose(gradient[:, ::2], (raw[:, ::2] - y) / np.exp(raw[:, 1::2]).mean(0), rtol=1e-4)


@pytest.mark.parametrize("family", [jn.Gamma(), jn.Mixture(jn.Gamma(), 2)])
def test_beta_weighting_follows_the_standard_deviation_of_a_gamma(family, generator):
    gamma = generator.normal(size=(50, 2))
    raw = np.float32(gamma if family == jn.Gamma() else np.c_[gamma, gamma, gamma])
    weights = jax.grad(lambda raw: jn.beta_weighted(family, raw, 0.5).sum())(raw)
    deviations = np.exp(gamma[:, 0] - gamma[:, 1] / 2)
    assert_allclose(weights[:, -1], deviations / deviations.mean(), rtol=1e-4)
