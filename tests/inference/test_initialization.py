import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import stats

import jaxnll as jn


def test_the_outputs_are_the_maximum_likelihood_fit_of_the_kept_targets(generator):
    y, where = generator.gamma(3, 200, (40, 30)), generator.random((40, 30)) < 0.7
    family = jn.Gamma(link="softplus")
    dist = family(jn.initialize_outputs(family, np.where(where, y, -1), where=where))
    shape, _, scale = stats.gamma.fit(y[where], floc=0)
    assert_allclose([dist.mean(), dist.params["concentration"]], [shape * scale, shape], rtol=5e-3)


def test_weights_and_an_offset_count(generator):
    exposure, weights = generator.uniform(1e3, 1e4, 200), generator.integers(0, 4, 200)
    y = generator.poisson(exposure * 0.01 * (1 + weights))
    raw = jn.initialize_outputs(jn.Poisson(), y, weights=weights, offset=np.log(exposure))
    assert_allclose(np.exp(raw), weights @ y / (weights @ exposure), rtol=5e-3)


def test_a_large_vocabulary_gets_its_frequencies(generator):
    tokens = np.minimum(generator.zipf(1.5, (500, 400)), 20_000)
    probs = jax.nn.softmax(jn.initialize_outputs(jn.Categorical(32_000), tokens))
    counts = np.bincount(tokens.ravel(), minlength=32_000) + 0.5
    assert_allclose(probs, counts / counts.sum(), rtol=1e-4)


def test_both_heads_start_from_the_outputs_of_a_mixture(generator):
    family, x = jn.Mixture(jn.Normal(), 2), np.ones((1, 3), "float32")
    y = generator.choice([-50, 150], 500) + generator.normal(size=500)
    bias_init = jax.nn.initializers.constant(jn.initialize_outputs(family, y))
    linen_raw, _ = jn.Head(family, bias_init=bias_init).init_with_output(jax.random.key(0), x)
    for raw in (linen_raw, jn.nnx.Head(3, family, bias_init=bias_init, rngs=nnx.Rngs(0))(x)):
        assert_allclose(family(raw[0]).params["components"]["loc"], [-50, 150], atol=0.5)


def test_an_invalid_target_is_refused():
    with pytest.raises(ValueError, match="row 1"):
        jn.initialize_outputs(jn.Gamma(), [1.0, -2.0])
