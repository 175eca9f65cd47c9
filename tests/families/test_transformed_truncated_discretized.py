"""Transformed, Truncated and Discretized, against mpmath and SciPy."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxnll as jn
from jaxnll.families.bijections import Affine, Exp, Sigmoid, Tanh
from jaxnll.families.catalog import parse_family
from tests.oracle import sigmoid, softmax

pytestmark = pytest.mark.usefixtures("unoptimized_compilation")

INF = mp.inf
slow = pytest.mark.slow


def normal_mass(loc, log_variance, low, high):
    a, b = ((end - loc) / mp.exp(log_variance / 2) for end in (low, high))
    return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)


def logistic_mass(loc, log_scale, low, high):
    a, b = ((end - loc) / mp.exp(log_scale) for end in (low, high))
    return sigmoid(-a) - sigmoid(-b) if a > 0 else sigmoid(b) - sigmoid(a)


def normal(loc, log_variance, y):
    return mp.npdf(y, loc, mp.exp(log_variance / 2))


def pixel(y):
    return -INF if y == 0 else y - 0.5, INF if y == 255 else y + 0.5


def two_peaks(mass, raw, *ends):
    first, second = softmax(raw[:2])
    return first * mass(*raw[2:4], *ends) + second * mass(*raw[4:], *ends)


# A family, its probability from raw outputs and a target, and rows of raw outputs and a target.
EXACT = [
    (
        jn.Truncated(jn.Normal(), low=30),
        lambda raw, y: normal(*raw, y) / normal_mass(*raw, 30, INF),
        [(0, 0, 30), (0, 0, 30.125), (31, 1, 33), (400, 0, 399)],
    ),
    (
        jn.Truncated(jn.Normal(), -40, -39.5),
        lambda raw, y: normal(*raw, y) / normal_mass(*raw, -40, -39.5),
        [(0, 0, -39.5), (0, 18, -39.75), (-39.75, -6, -39.75)],
    ),
    (
        jn.Truncated(jn.Poisson(), low=1),
        lambda r, y: mp.exp(r[0] * y) / mp.factorial(y) / mp.expm1(mp.exp(r[0])),
        [(-30, 1), (-30, 2), (0, 1), (5, 140)],
    ),
    (
        jn.Discretized(jn.Logistic(), low=0, high=255),
        lambda raw, y: logistic_mass(*raw, *pixel(y)),
        [(40, 0, 200), (200, 0, 40), (100, -3, 100), (100, 12, 7), (160, 0, 0), (95, 0, 255)],
    ),
    (
        jn.Discretized(jn.Mixture(jn.Logistic(), 2), low=0, high=255),
        lambda raw, y: two_peaks(logistic_mass, raw, *pixel(y)),
        [(0, 1, 0, -1, 250, -1, 120), (0, -60, 0, -1, 200, 0, 255), (1, 0, 3, 1, 9, 2, 0)],
    ),
    (
        jn.Discretized(jn.Mixture(jn.Normal(), 2)),
        lambda raw, y: two_peaks(normal_mass, raw, y - 0.5, y + 0.5),
        [(0, 0, -20, 0, 20, 0, 1), (0, 0, 0, 0, 1, 0, -160), (0, 0, 0, 24, 0, 25, 9000)],
    ),
    (
        jn.Discretized(jn.Normal(), step=0.01),
        lambda raw, y: normal_mass(*raw, y - mp.mpf(1) / 200, y + mp.mpf(1) / 200),
        [(1000, 0, 1000.25), (1000, 9, 900), (0, -8, 0.25)],
    ),
    (
        jn.Discretized(jn.Normal(), step=2),
        lambda raw, y: normal_mass(*raw, y - 1, y + 1),
        [(0, 0, 4), (0, 34, 2**24 - 2), (0, 34, 2**24 + 2), (0, 40, -(2**28))],
    ),
    (
        jn.Discretized(jn.Transformed(jn.Normal(), Exp())),
        lambda raw, y: normal_mass(*raw, mp.log(y - 0.5) if y else -INF, mp.log(y + 0.5)),
        [(0, 0, 0), (30, 0, 0), (0, 0, 3), (8, 0, 3000), (13, 0, 2**20), (0, 0, 2**22)],
    ),
    (
        jn.Transformed(jn.Normal(), Tanh()),
        lambda raw, y: normal(*raw, mp.atanh(y)) / (1 - y * y),
        [(0, 0, 0), (8, 0, 1 - 2**-24), (0, 0, 2**-24 - 1), (0, -40, 2**-30)],
    ),
    (
        jn.Transformed(jn.Normal(), Sigmoid()),
        lambda raw, y: normal(*raw, mp.log(y / (1 - y))) / (y * (1 - y)),
        [(0, 0, 0.25), (-60, 0, 2**-90), (0, 0, 1 - 2**-24)],
    ),
    (
        jn.Censored(jn.Truncated(jn.Normal(), low=30)),
        lambda raw, y, _: normal_mass(*raw, y, INF) / normal_mass(*raw, 30, INF),
        [(0, 0, 30, np.inf), (0, 0, 31, np.inf), (35, 2, 31, np.inf)],
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "exact", "rows"), EXACT, ids=[repr(f) for f, *_ in EXACT])
def test_value_and_gradient_far_into_the_tails(family, exact, rows, dtype):
    """An error may be a few units in the last place of the logs that make up the result."""
    width, rounding = family.num_outputs, 8 * float(np.finfo(dtype).eps)
    table = np.array(rows, dtype)
    raw, y = table[:, :width], table[:, width:].reshape(-1, *family.event_shape)
    values, pull_back = jax.vjp(lambda raw: family.nll(raw, y), raw)
    found = np.column_stack([values, *pull_back(jnp.ones_like(values))])
    assert found.dtype == dtype

    def loss(row, index=0, by=0):
        row = [mp.mpf(value) + by * (i == index) for i, value in enumerate(row)]
        return -mp.log(exact(row[:width], *row[width:]))

    for row, result in zip(rows, found, strict=True):
        step = mp.mpf(10) ** -40
        gradient = [(loss(row, i, step) - loss(row, i, -step)) / step / 2 for i in range(width)]
        expected = np.array([loss(row), *gradient], float)
        # In a truncated loss, two logs as large as the base's own loss cancel.
        size = abs(expected[0]) + 8
        if "Truncated" in repr(family):
            size += float(family.uncensored.base.nll(np.array(row[:width], dtype), row[width]))
        allowed = rounding * (size + (8 + size / 16) * np.abs(expected))
        assert (np.abs(result - expected) <= allowed).all(), f"{row}: {result}, not {expected}"


LEVELS = np.array([2.0**-20, 0.01, 0.3125, 0.875, 1 - 2.0**-14])[:, None]


@slow
def test_a_truncated_normal_with_limits_per_row_against_scipy():
    low, high = np.array([[30, -np.inf, -1, 2, -np.inf], [np.inf, -12, 0.5, 2.01, np.inf]], "f")
    family = jn.Truncated(jn.Normal(), jn.KNOWN, jn.KNOWN)
    dist = family(np.zeros((5, 2)), known={"low": low, "high": high})
    peer = stats.truncnorm(low.astype(float), high.astype(float))
    y = peer.ppf(LEVELS).astype("float32")
    assert_allclose(dist.quantile(LEVELS), y, rtol=2e-6, atol=1e-6)
    assert_allclose(dist.cdf(y[1:]), peer.cdf(y[1:].astype(float)), rtol=1e-3)
    assert_allclose(dist.sf(y), peer.sf(y.astype(float)), rtol=1e-3)
    assert_allclose(dist.mean(), peer.mean(), rtol=1e-6, atol=1e-6)
    assert_array_equal(dist.nll(np.array([29, -11, 1, 1, np.inf])), np.inf)


@slow
def test_the_other_predictions_of_a_far_truncated_normal(dtype):
    dist = jn.Truncated(jn.Normal(), low=30)(np.zeros(2, dtype))
    total = mp.ncdf(-30)
    mean = mp.npdf(30) / total
    entropy = mp.log(mp.sqrt(2 * mp.pi * mp.e) * total) + 15 * mean
    crps = mp.quad(lambda x: (mp.ncdf(-x) / total) ** 2, [30, 30.1, 31])
    found = [dist.variance(), dist.entropy(), dist.crps(30.0), dist.mode()]
    expected = np.array([1 + 30 * mean - mean**2, entropy, crps, 30], float)
    assert_allclose(found, expected, rtol=3e-4 if dtype == "float32" else 2e-6)
    draws = dist.sample(jax.random.key(0), 4000)
    assert stats.kstest(np.asarray(draws, float), stats.truncnorm(30, np.inf).cdf).pvalue > 0.01


def test_an_exponentiated_normal_is_log_normal():
    raw = np.array([[0, -9], [3, 0], [-2, 1.5], [10, 2.2]], "float32")
    dist, peer = jn.Transformed(jn.Normal(), Exp())(raw), jn.LogNormal()(raw)
    for name, tolerance in [("mean", 1e-5), ("variance", 1e-3), ("entropy", 1e-5), ("mode", 5e-3)]:
        assert_allclose(getattr(dist, name)(), getattr(peer, name)(), rtol=tolerance, err_msg=name)
    assert_allclose(dist.quantile(LEVELS), peer.quantile(LEVELS), rtol=1e-5)
    assert_allclose(jn.kl(dist[0], dist[1]), jn.kl(peer[0], peer[1]), rtol=1e-5)


@slow
def test_a_moment_is_infinite_where_a_tail_is_too_heavy():
    scales = np.array([0.5, 0.95, 1.05])
    mean = jn.Transformed(jn.Logistic(), Exp()).of(loc=0.0, scale=scales).mean()
    assert_allclose(mean, [*(np.pi * scales / np.sin(np.pi * scales))[:2], np.inf], rtol=1e-3)
    assert jn.Transformed(jn.StudentT(), Exp()).of(loc=0.0, scale=0.1, df=30.0).mean() == np.inf
    df = np.array([0.9, 1.5, 2.2, 5])
    half = jn.Truncated(jn.StudentT(), low=0).of(loc=0.0, scale=1.0, df=df)
    mean = np.where(df > 1, 2 * df / (df - 1) * stats.t.pdf(0, df), np.inf)
    assert_allclose(half.mean(), mean, rtol=1e-4)
    assert_allclose(half.variance(), [np.inf, np.inf, *(df / (df - 2) - mean**2)[2:]], rtol=1e-3)


@pytest.mark.parametrize(
    ("step", "low"), [(1, 0), pytest.param(0.1, None, marks=slow), pytest.param(5, -3, marks=slow)]
)
def test_a_discretised_normal_against_long_sums(step, low):
    loc, scale = step * np.array([[0.3, 2, 40, 300, -50], [0.05, 1.5, 12, 400, 90]])
    dist = jn.Discretized(jn.Normal(), step, low).of(loc=loc, scale=scale)
    values = (low or 0) + step * np.arange(-4000 if low is None else 0, 4000)[:, None]
    cdf = stats.norm.cdf(values + step / 2, loc, scale)
    mass = np.diff(cdf, axis=0, prepend=0)
    mean = (mass * values).sum(0)
    assert_allclose(dist.mean(), mean, rtol=5e-5, atol=1e-4 * step)
    quantiles = values[(cdf[:, None] < LEVELS[1:4]).sum(0), 0]
    assert_allclose(dist.quantile(LEVELS[1:4]), quantiles, rtol=1e-5)
    assert_allclose(dist.cdf(quantiles), stats.norm.cdf(quantiles + step / 2, loc, scale), 1e-4)
    if step != 1:
        variance = (mass * (values - mean) ** 2).sum(0)
        assert_allclose(dist.variance(), variance, rtol=3e-4, atol=1e-6)
        assert_allclose(dist.entropy(), stats.entropy(mass), rtol=1e-4, atol=1e-6)
        crps = step * ((cdf - (values >= quantiles[2] - step / 2)) ** 2).sum(0)
        assert_allclose(dist.crps(quantiles[2]), crps, rtol=1e-3, atol=1e-6)


def test_pixels_scaled_to_any_range_score_alike():
    pixels, raw = np.arange(256), np.tile(np.float32([100, 2]), (256, 1))
    plain = jn.Discretized(jn.Logistic(), low=0, high=255).nll(raw, pixels.astype("uint8"))
    family = parse_family("discretized(logistic, 2/255, low=-1, high=1)")
    raw = np.c_[raw[:, 0] / 127.5 - 1, raw[:, 1] - np.log(127.5)]
    y = pixels.astype("float32") / 127.5 - 1
    family.validate(y)
    assert_allclose(family.nll(raw, y), plain, rtol=2e-5)
    assert_allclose(np.exp(-plain).sum(), 1, rtol=1e-6)
    assert_array_equal(family.nll(raw, y + 0.3 / 127.5), np.inf)


SQUASHED = jn.Transformed(jn.Normal(), Tanh())


def test_a_saturated_tanh_keeps_its_log_density_and_its_gradient():
    def entropy(raw):
        return -SQUASHED(raw).sample_and_log_prob(jax.random.key(0), 4000)[1].mean()

    # Out there, log |dy/dx| is log 4 - 2x.
    value, gradient = jax.value_and_grad(entropy)(jnp.array([40.0, 0.0]))
    assert_allclose(value, stats.norm.entropy() + np.log(4) - 80, atol=0.1)
    assert_allclose(gradient, [-2, 0.5], atol=0.05)
    assert np.abs(SQUASHED(np.array([-40.0, 0.0])).sample(jax.random.key(0))) < 1


@pytest.mark.parametrize(
    ("family", "parameters", "entropy"),
    [
        (jn.Beta(), {"mean": 5 / 5.1, "concentration": 5.1}, stats.beta.entropy(5, 0.1)),
        (jn.Gamma(), {"mean": 0.01, "concentration": 0.01}, stats.gamma.entropy(0.01)),
        pytest.param(
            jn.Mixture(jn.Independent(jn.Beta(), 2), 2),
            {"weights": [0.5, 0.5], "components": {"mean": 5 / 5.1, "concentration": 5.1}},
            2 * stats.beta.entropy(5, 0.1),
            marks=slow,
        ),
        pytest.param(
            jn.Hurdle(jn.Beta()),
            {"zero_probs": 0.5, "mean": 5 / 5.1, "concentration": 5.1},
            np.log(2) + stats.beta.entropy(5, 0.1) / 2,
            marks=slow,
        ),
    ],
    ids=["beta", "gamma", "mixture", "hurdle"],
)
def test_draws_that_round_onto_an_end_still_average_to_the_entropy(family, parameters, entropy):
    y, log_prob = family.of(**parameters).sample_and_log_prob(jax.random.key(0), 40_000)
    assert_allclose(-log_prob.mean(), entropy, rtol=0.025)
    family.validate(y)


def test_draws_come_with_their_own_log_probability():
    family = jn.Product(action=jn.Independent(SQUASHED, 2), kind=jn.Bernoulli())
    dist, key = family(np.linspace(-1, 0.5, 15).reshape(3, 5)), jax.random.key(0)
    y, log_prob = dist.sample_and_log_prob(key, 7)
    assert_allclose(log_prob, dist.log_prob(y), atol=1e-4)
    jax.tree.map(assert_allclose, y, dist.sample(key, 7))


def test_survival_and_hazard():
    weibull, y = jn.Weibull().of(scale=2.0, concentration=3.0), np.array([0.1, 2, 8, 900])
    assert_allclose(weibull.sf(y), stats.weibull_min.sf(y, 3, scale=2), rtol=1e-4)
    assert_allclose(weibull.hazard(y), 1.5 * (y / 2) ** 2, rtol=1e-5)
    grades = jn.Categorical(3).of(probs=[0.5, 0.3, 0.2])
    assert_allclose(grades.hazard(np.arange(3)), [0.5, 0.6, 1], rtol=1e-5)


class Softplus(jn.bijections.Bijection):
    def forward(self, x):
        return jax.nn.softplus(x)

    def inverse(self, y):
        return y + jnp.log(-jnp.expm1(-y))


NESTED = {
    jn.Transformed(jn.Logistic(), Softplus()): None,
    jn.Transformed(jn.Hurdle(jn.Exponential()), Affine(0, -2)): None,
    jn.Transformed(jn.Binomial(5), Affine(1, -0.5)): None,
    jn.Truncated(jn.Mixture(jn.Logistic(), 2), -1, jn.KNOWN): {"high": 0.5},
    jn.Truncated(jn.Hurdle(jn.Exponential()), high=2): None,
    jn.Discretized(jn.Hurdle(jn.Exponential()), 0.5, high=jn.KNOWN): {"high": 2},
    jn.Hurdle(jn.Discretized(jn.Logistic(), 0.3)): None,
    jn.Binomial(jn.KNOWN): {"trials": 6},
}


@slow
@pytest.mark.parametrize("family", NESTED, ids=repr)
def test_nested_families_keep_the_contract(family):
    jn.testing.check_family(family, known=NESTED[family])


def test_names_in_a_config():
    family = jn.Censored(jn.Truncated(jn.Transformed(jn.Normal(), Affine(1, 2.5)), low=jn.KNOWN))
    text = "censored(truncated(transformed(normal, affine(1, 2.5)), low=known))"
    assert parse_family(text) == parse_family(repr(family)) == family


LATE = jn.Censored(jn.Truncated(jn.Weibull(), low=jn.KNOWN))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.Truncated(jn.Normal(), 2, 1), "low < high, not 2 and 1"),
        (lambda: jn.Truncated(jn.Normal(), np.nan), "one finite number"),
        (lambda: jn.Truncated(jn.Normal(), [1, 2]), "low=jaxnll.KNOWN"),
        (lambda: jn.Truncated(jn.Gamma(), high=-1), "Widen the limits"),
        (lambda: jn.Truncated(jn.Censored(jn.Weibull()), 1), "Censored.*on the outside"),
        (lambda: jn.Discretized(jn.Normal(), 0), "above 0"),
        (lambda: jn.Discretized(jn.Normal(), jn.KNOWN), "step must be one finite number"),
        (lambda: jn.Discretized(jn.Normal(), 2, 0, 5), "whole number of steps"),
        (lambda: jn.Transformed(jn.Poisson(), Exp()), "Only Affine"),
        (lambda: Affine(0, 0), "must not be 0"),
        (lambda: SQUASHED.validate([0.5, 1]), "1 in row 1.*not at a limit"),
        (lambda: jn.Truncated(jn.Gamma(), high=3).validate([3, 4]), "4 in row 1.*up to 3"),
        (lambda: jn.Discretized(jn.Normal(), 0.1).validate([0.3, 0.35]), "row 1.*multiple of 0.1"),
        (lambda: LATE.validate([[1, np.inf], [2, 2]], known={"low": [3, 3]}), "row 1.*limits"),
        (lambda: LATE.validate([[1, 1]], known={"low": [np.nan]}), "'low'.*nan in row 0"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
