"""Small inputs on which likelihood code often goes wrong. The answers come from mpmath."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnll as jn

INF, NAN, log = math.inf, math.nan, math.log


def value_and_gradient(family, raw, y, **options):
    def loss(raw):
        return jn.nll(raw, None, jnp.asarray(y), family, apply=lambda raw, _: raw, **options)

    return jax.jit(jax.value_and_grad(loss))(jnp.asarray(raw, jnp.float32))


@pytest.mark.parametrize(
    ("family", "raw", "y", "value", "gradient"),
    [
        (jn.Categorical(2), [-INF, 0], [0.0, 1.0], 0, [0, 0]),
        (jn.Categorical(2), [-INF, 0], [1.0, 0.0], INF, None),
        (jn.Categorical(2), [-INF, 0], 0, INF, None),
        (jn.Categorical(4), [0, 0, 0, 0], 4, INF, [0, 0, 0, 0]),
        (jn.Categorical(4), [0, 0, 0, 0], -1, INF, [0, 0, 0, 0]),
        (jn.Categorical(4), [0, 0, 0, 0], [0.0, 0, 0, 0], INF, [0, 0, 0, 0]),
        (jn.Categorical(3, smoothing=0.1), [2, 0, -INF], 0, 0.226928, None),
        (jn.Beta(), [0, log(4)], 0.0, INF, None),
        (jn.Beta(), [0, 0], 0.0, -INF, None),
        (jn.Beta(), [0, 0], 1.0, -INF, None),
        (jn.Exponential(), [0], 0.0, 0, [1]),
        (jn.Gamma(), [0.5, 0], 0.0, 0.5, None),
        (jn.Gamma(), [0, 1], -1.0, INF, [0, 0]),
        (jn.Poisson(), [0], 2.5, INF, [0]),
        (jn.NegativeBinomial(), [-100, 0], 1, 100, [-1, 0]),
        (jn.Poisson(), [log(1e7)], 10**7, 8.977986, None),
        (jn.StudentT(), [0, 0, log(1e8)], 1.0, 1.418939, None),
        (
            jn.Mixture(jn.Normal(scale=1.0), 3),
            [-INF, 0, 0, 0, 1, 2],
            0.3,
            1.593803,
            [0, -0.268525, 0.268525, 0, 0.537967, 0.393508],
        ),
        (jn.Censored(jn.Normal()), [0, 0], [40, INF], 804.608442, None),
        (jn.PlackettLuce(3), [1.5, 0.3, -INF], [0, 1, -1], 0.263282, [-0.231475, 0.231475, 0]),
        (jn.PlackettLuce(3), [2, 1, 0], [0, 1, 2], 0.720868, None),
        (jn.PlackettLuce(3), [2, 1, 0], [0, -1, -1], 0.407606, None),
        (jn.PlackettLuce(3), [2, 1, 0], [0], 0.407606, None),
        (jn.PlackettLuce(3), [2, 1, 0], [0, 0, 1], INF, [0, 0, 0]),
        (jn.PlackettLuce(3), [2, 1, -INF], [2, 0, 1], INF, [0, 0, 0]),
    ],
    ids=str,
)
def test_known_answer(family, raw, y, value, gradient):
    found, found_gradient = value_and_gradient(family, raw, y)
    np.testing.assert_allclose(found, value, rtol=2e-6, atol=1e-6)
    assert np.isfinite(found_gradient).all()
    if gradient is not None:
        np.testing.assert_allclose(found_gradient, gradient, atol=2e-6)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        (jn.Bernoulli(), [0, 0.5, 1]),
        (jn.Binomial(3), [0, 1, 3]),
        (jn.Categorical(3), [0, 2]),
        (jn.Categorical(3, smoothing=0.1), [0, 2]),
        (jn.PlackettLuce(3), [[0, 1, 2], [2, -1, -1], [-1, -1, -1]]),
        (jn.Ordinal(3), [0, 1, 2]),
        (jn.Beta(), [0, 0.3, 1]),
        (jn.Poisson(), [0, 2]),
        (jn.NegativeBinomial(), [0, 2]),
        (jn.Mixture(jn.Gamma(), 2), [0, 1.5, -1]),
        (jn.Hurdle(jn.Gamma()), [0, 1.5]),
        (jn.ZeroInflated(jn.Poisson()), [0, 2]),
        (jn.Exponential(), [0, 1.5, INF]),
    ],
    ids=str,
)
def test_infinite_logits_and_edge_targets_give_no_nan(family, targets):
    raw = np.full((3, family.num_outputs), 0.3, np.float32)
    raw[:2, 0] = INF, -INF
    raw, y = np.repeat(raw, len(targets), 0), np.array(targets * 3, np.float32)
    assert_no_nan(family, raw, y)


@pytest.mark.parametrize("family", [jn.Gamma(), jn.Weibull(), jn.LogNormal(), jn.Beta()], ids=str)
def test_a_target_of_zero_gives_no_nan_at_any_shape(family):
    assert_no_nan(family, np.array([[0, -2], [0, 0], [0, log(2)], [0, 3]], np.float32), np.zeros(4))


def assert_no_nan(family, raw, y):
    def results(raw, y):
        return family.nll(raw, y), jax.grad(family.nll)(raw, y), jax.jacfwd(family.nll)(raw, y)

    for result in jax.jit(jax.vmap(results))(raw, y):
        assert not np.isnan(result).any(), result


def test_an_overflowing_component_leaves_the_mixture_finite():
    value, gradient = value_and_gradient(jn.Mixture(jn.Normal(), 2), [0, 0, 5, -170, 0, 0], 0.0)
    np.testing.assert_allclose(value, 0.918939 + log(2), rtol=1e-6)
    np.testing.assert_allclose(gradient, [0.5, -0.5, 0, 0, 0, 0.5], atol=1e-6)


@pytest.mark.parametrize("low", [jnp.bfloat16, jnp.float16])
def test_low_precision_logits_are_scored_in_float32(low):
    loss = jn.Categorical(100).nll(jnp.zeros(100, low), 3)
    assert loss.dtype == jnp.float32
    np.testing.assert_allclose(loss, 4.605170, rtol=1e-6)


def test_masked_nan():
    value, gradient = value_and_gradient(
        jn.Normal(scale=1.0), [0, 0], [NAN, 1], where=[False, True]
    )
    np.testing.assert_allclose([value, *gradient], [1.418939, 0, -1], rtol=1e-6)


def test_fully_masked_batch():
    value, gradient = value_and_gradient(jn.Normal(scale=1.0), [0, NAN], [NAN, 1], where=False)
    assert [value, *gradient] == [0, 0, 0]


def test_denominator():
    assert jn.reduce([1.0, 1.0], weights=[0.0, 1.0]) == 1


def test_smoothing_beside_a_masked_row():
    family = jn.Categorical(2, smoothing=0.1)
    value, _ = value_and_gradient(family, [[2, 0], [NAN, 1]], [0, 7], where=[True, False])
    np.testing.assert_allclose(value, 0.226928, rtol=1e-5)
    np.testing.assert_allclose(family(jnp.array([2.0, 0])).nll(0), 0.126928, rtol=1e-5)


def test_exposure():
    value, _ = value_and_gradient(jn.Poisson(), [log(1.5)], [5], offset=log(2))
    np.testing.assert_allclose(value, 2.294430, rtol=1e-6)


def test_quantile():
    found = jn.StudentT(df=5.0).of(loc=0.0, scale=1.0).quantile(0.975)
    np.testing.assert_allclose(found, 2.570582, rtol=1e-6)


def test_mostly_masked_vocabulary():
    logits = np.full(100_000, -INF)
    logits[77_777] = -3
    value, gradient = value_and_gradient(jn.Categorical(100_000), logits, 77_777)
    assert value == 0
    assert not np.any(gradient)


def test_a_common_offset_in_the_scores_costs_a_ranking_no_precision():
    scores, order = np.array([0.25, 19, 8, 0, 0.5]), [4, 2, 0, 3, 1]
    plain, shifted = (
        value_and_gradient(jn.PlackettLuce(5), scores - by, order) for by in (0, 4096)
    )
    np.testing.assert_allclose(np.hstack(shifted), np.hstack(plain), atol=1e-6)
