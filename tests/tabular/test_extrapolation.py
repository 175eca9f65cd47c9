"""Predictions beyond the training range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn
from jaxnll.inference.ensembles import mix_ensemble
from jaxnll.tabular.extrapolation import extrapolate_outputs


def test_beyond_the_data_a_trend_is_followed_and_then_the_spread_widens():
    def line(numbers):
        raw = jnp.stack([3 * numbers[:, 0], jnp.zeros(len(numbers))], -1)
        return jnp.broadcast_to(raw, (8, *raw.shape))

    positions = np.array([0.5, 1.2, 1000], np.float32)
    extrapolate = jax.jit(extrapolate_outputs, static_argnums=1)
    even, tailed = (np.linspace(0, 1, 33, dtype=np.float32)[None] ** power for power in (1, 5))
    raw = extrapolate(jn.Normal(), line, positions[:, None], even)
    assert_array_equal(raw[:, 0], line(positions[:1, None])[:, 0])
    assert_allclose(raw[..., 0].mean(0), [1.5, 3.6, 3], atol=0.01)
    assert raw[:, 2, 0].max() > 3000
    raw = extrapolate(jn.Normal(), line, positions[:, None], tailed)
    assert_allclose(raw[..., 0].mean(0), [1.5, 3, 3], atol=0.01)
    assert raw[:, 1, 0].max() > 3.6
    sizes = jn.Gamma()(extrapolate(jn.Gamma(), line, positions[:, None], tailed)).mean()
    assert_allclose(sizes.mean(0), np.exp([1.5, 3, 3]), rtol=1e-4)


@pytest.mark.slow
def test_far_from_the_data_the_spread_does_not_pile_up_at_a_counts_floor():
    family = jn.Discretized(jn.Normal(), low=0)

    def predict(numbers):
        loc = 60 + 20 * jnp.sin(6 * numbers)
        return jnp.stack([jnp.concatenate([loc, jnp.zeros_like(loc)], -1)] * 8)

    knots = jnp.linspace(0, 1, 33)[None]
    edge, far = mix_ensemble(
        family(extrapolate_outputs(family, predict, jnp.array([[1.0], [200]]), knots))
    )
    assert_allclose(far.mean(), edge.mean(), rtol=0.15)
    assert far.variance() > 1000 * edge.variance()


def test_one_outlying_member_decides_no_mean():
    raw = jnp.zeros((8, 1, 2)).at[:, 0, 0].set(jnp.array([0, 0.1, -0.1, 0, 0.05, -0.05, 0, 30]))
    clipped = extrapolate_outputs(
        jn.Gamma(), lambda _: raw, np.zeros((1, 1)), np.array([[-1.0, 1]])
    )
    assert_array_equal(clipped[:7], raw[:7])
    assert jnp.exp(clipped[..., 0]).mean() < 1.1
