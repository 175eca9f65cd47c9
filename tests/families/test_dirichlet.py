"""What the contract does not reach in the Dirichlet family, against SciPy and the beta family."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxnll as jn

FAMILY = jn.Dirichlet(3)


def test_predictions_match_scipy():
    shapes = np.array([1.5, 4.0, 30.0])
    dist, law = FAMILY.of(concentration=shapes), stats.dirichlet(shapes)
    np.testing.assert_allclose(dist.mean(), law.mean(), rtol=1e-5)
    np.testing.assert_allclose(dist.variance(), law.var(), rtol=1e-5)
    np.testing.assert_allclose(dist.mode(), (shapes - 1) / (shapes - 1).sum(), rtol=1e-5)
    each = stats.beta(shapes, shapes.sum() - shapes)
    np.testing.assert_allclose(dist.quantile(0.9), each.ppf(0.9), rtol=1e-4)


def test_two_shares_are_a_beta():
    shapes = np.array([[0.3, 2.0], [1.0, 5.0], [40.0, 7.0]])
    pairs = jn.Dirichlet(2).of(concentration=shapes)
    betas = jn.Beta().of(mean=shapes[:, 0] / shapes.sum(1), concentration=shapes.sum(1))
    np.testing.assert_allclose(jn.kl(pairs, pairs[::-1]), jn.kl(betas, betas[::-1]), atol=1e-4)
    np.testing.assert_allclose(pairs.nll([0.0, 1.0]), [-np.inf, -np.log(5), np.inf], rtol=1e-5)


def test_draws_that_underflow_keep_their_density():
    shapes = np.array([0.01, 0.02, 1.0])
    y, log_prob = FAMILY.of(concentration=shapes).sample_and_log_prob(jax.random.key(0), 20_000)
    assert (y < 1e-37).mean() > 0.1
    np.testing.assert_allclose(-log_prob.mean(), stats.dirichlet(shapes).entropy(), rtol=0.03)


def test_shares_must_sum_to_one():
    y = np.array([[0.2, 0.3, 0.5], [0.2, 0.3, 0.4]])
    np.testing.assert_allclose(FAMILY.nll(np.zeros((2, 3)), y), [-np.log(2), np.inf], rtol=1e-5)
    with pytest.raises(ValueError, match="row 1.*divide each row by its sum"):
        FAMILY.validate(y)
