import math

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import jaxnll as jn
from jaxnll import testing
from jaxnll.special import sampling
from tests import oracle

SHAPES = np.array([0.3, 1.0, 4.0, 60.0, 5000.0])
SPREADS = SHAPES[::-1]
PEERS = {
    "normal": (lambda: jn.Normal().of(loc=0.0, scale=SHAPES), stats.norm(0, SHAPES)),
    "laplace": (lambda: jn.Laplace().of(loc=0.0, scale=SHAPES), stats.laplace(0, SHAPES)),
    "student_t": (
        lambda: jn.StudentT().of(loc=0.0, scale=2.0, df=SHAPES + 0.4),
        stats.t(SHAPES + 0.4, 0, 2),
    ),
    "gamma": (
        lambda: jn.Gamma().of(mean=3.0, concentration=SHAPES),
        stats.gamma(SHAPES, scale=3 / SHAPES),
    ),
    "beta": (
        lambda: jn.Beta().of(mean=SHAPES / (SHAPES + 5), concentration=SHAPES + 5),
        stats.beta(SHAPES, 5),
    ),
    "von_mises": (
        lambda: jn.VonMises().of(loc=0.0, concentration=SHAPES[:4]),
        stats.vonmises(SHAPES[:4]),
    ),
    "poisson": (lambda: jn.Poisson().of(mean=SHAPES), stats.poisson(SHAPES)),
    "negative_binomial": (
        lambda: jn.NegativeBinomial().of(mean=SPREADS / 10, concentration=SHAPES),
        stats.nbinom(SHAPES, SHAPES / (SHAPES + SPREADS / 10)),
    ),
    "binomial": (
        lambda: jn.Binomial(500).of(probs=SHAPES / (SHAPES + 5)),
        stats.binom(500, SHAPES / (SHAPES + 5)),
    ),
    "log_normal": (
        lambda: jn.LogNormal().of(loc=0.0, scale=SHAPES**-0.2),
        stats.lognorm(SHAPES**-0.2),
    ),
    "weibull": (
        lambda: jn.Weibull().of(scale=2.0, concentration=SHAPES[:4]),
        stats.weibull_min(SHAPES[:4], scale=2),
    ),
}
LEVELS = np.array([2.0**-20, 2.0**-7, 0.3125, 0.5, 0.875, 1 - 2.0**-14])[:, None]


@pytest.mark.slow
@pytest.mark.parametrize("name", PEERS)
def test_against_scipy_over_a_wide_range_of_shapes(name):
    build, peer = PEERS[name]
    dist, y = build(), peer.ppf(LEVELS).astype("float32")
    # SciPy's von Mises cdf is a normal approximation at large concentrations.
    rows = slice(1, -1) if name == "von_mises" else slice(None)
    assert_allclose(
        dist.quantile(LEVELS)[rows],
        y[rows],
        rtol=3e-4 if name in ("von_mises", "negative_binomial") else 5e-5,
        atol=1e-6 * (y.min() < 0),
    )
    assert_allclose(dist.cdf(y)[rows], peer.cdf(y.astype(float))[rows], rtol=1e-3)
    assert_allclose(np.exp(dist.log_sf(y))[rows], peer.sf(y.astype(float))[rows], rtol=1e-3)
    if name not in ("von_mises", "poisson", "negative_binomial"):
        assert_allclose(dist.entropy(), peer.entropy(), rtol=1e-4, atol=1e-5)
    if name != "von_mises":
        assert_allclose(
            dist.mean(), np.nan_to_num(peer.mean(), nan=np.nan, posinf=np.nan), rtol=1e-5
        )
        assert_allclose(dist.variance(), peer.var(), rtol=1e-4)
    draws = np.asarray(dist.sample(jax.random.key(0), 4000), float)
    assert np.abs((draws[:, None] <= y).mean(0) - peer.cdf(y)).max() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poisson", "negative_binomial", "binomial"])
def test_entropy_and_crps_of_counts_against_long_sums(name):
    build, peer = PEERS[name]
    counts, y = np.arange(60_000)[:, None], np.array([0, 2, 3.5, 70, 4000])
    assert_allclose(build().entropy(), stats.entropy(peer.pmf(counts)), rtol=1e-4)
    cdf, before = peer.cdf(counts), np.clip(y - counts, 0, 1)
    assert_allclose(
        build().crps(y), (before * cdf**2 + (1 - before) * (1 - cdf) ** 2).sum(0), rtol=1e-3
    )


@pytest.mark.parametrize("df", [0.8, 1.0, 1.001, 3.0])
def test_student_t_crps_against_quadrature(df):
    peer = stats.t(df)
    expected = (
        integrate.quad(lambda x: peer.cdf(x) ** 2, -np.inf, 1.5)[0]
        + integrate.quad(lambda x: peer.sf(x) ** 2, 1.5, np.inf)[0]
    )
    assert_allclose(jn.StudentT().of(loc=0.0, scale=1.0, df=df).crps(1.5), expected, rtol=2e-4)


FAR = [
    (jn.Normal(), [0, 0], "log_cdf", -300, lambda: mp.ncdf(-300)),
    (jn.Gamma(), [0, 2], "log_sf", 900, lambda: oracle.gamma_mass(0, 2, 900, mp.inf)),
    (jn.Gamma(), [0, 2], "log_cdf", 2.0**-90, lambda: oracle.gamma_mass(0, 2, 0, 2.0**-90)),
    (
        jn.StudentT(),
        [0, 0, 3],
        "log_sf",
        2.0**70,
        lambda: oracle.student_t_mass(0, 0, 3, 2.0**70, mp.inf),
    ),
    (jn.StudentT(), [0, 0, 38], "log_sf", 30, lambda: mp.ncdf(-30)),
    (
        jn.Beta(),
        [0, 6],
        "log_cdf",
        2.0**-9,
        lambda: mp.betainc(mp.e**6 / 2, mp.e**6 / 2, 0, 2.0**-9, regularized=True),
    ),
    (jn.Poisson(), [1], "log_sf", 500, lambda: oracle.poisson_mass(1, 501, mp.inf)),
    (jn.Poisson(), [9], "log_cdf", 3, lambda: oracle.poisson_mass(9, 0, 3)),
    (
        jn.NegativeBinomial(),
        [9, 5],
        "log_cdf",
        2,
        lambda: sum(oracle.negative_binomial(9, 5, k) for k in range(3)),
    ),
    (
        jn.VonMises(),
        [1, 0, 6],
        "log_sf",
        2,
        lambda: (
            mp.quad(lambda y: oracle.von_mises(1, 0, 6, y) * mp.e**570, mp.linspace(2, 2.25, 9))
            / mp.e**570
        ),
    ),
    (
        jn.Mixture(jn.Normal(), 2),
        [0, 0, 0, 0, 1, 0],
        "log_sf",
        50,
        lambda: (mp.ncdf(-50) + mp.ncdf(-49)) / 2,
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "raw", "method", "y", "exact"), FAR, ids=[f"{f}.{m}" for f, _, m, *_ in FAR]
)
def test_far_tails(family, raw, method, y, exact, dtype):
    found = getattr(family(np.array(raw, dtype)), method)(float(y))
    assert_allclose(found, float(mp.log(exact())), rtol=2e-6 if dtype == "float32" else 1e-11)


LOGS = st.floats(-2, 10)


@given(LOGS, LOGS, st.floats(1e-6, 1 - 1e-4))
@pytest.mark.parametrize(
    "family", [jn.Gamma(), jn.StudentT(loc=0.0), jn.NegativeBinomial()], ids=repr
)
def test_the_quantile_is_where_the_cdf_passes_its_level(family, first, second, q):
    dist = family(np.array([first, second], np.float32))
    y = float(dist.quantile(q))
    if 1e-30 < abs(y) < 1e30:
        margin = 1e-5 * abs(y) + 1e-6 * math.exp(first) * (family.support.low < 0)
        assert dist.cdf(y - margin) <= q * (1 + 1e-4)
        assert dist.cdf(y + margin) >= q * (1 - 1e-4)


def test_the_quantile_of_a_counts_cdf_is_that_count():
    dist, counts = jn.Poisson().of(mean=6.5), np.arange(18.0)
    assert_array_equal(dist.quantile(dist.cdf(counts)), counts)


def test_edges_and_grids():
    dist = jn.Exponential().of(mean=np.array([1.0, 2.0, 3.0]))
    assert_array_equal(dist.quantile(np.array([[0.0], [1.0]])), [[0] * 3, [np.inf] * 3])
    assert_array_equal(dist.cdf(np.array([-1, 0, np.inf])), [0, 0, 1])
    assert_allclose(dist[0].crps(-2.0), 2.5)
    assert dist.nll(np.ones((5, 1))).shape == (5, 3)
    assert dist.sample(jax.random.key(0), (4, 2)).shape == (4, 2, 3)
    with pytest.raises(ValueError, match="squeeze"):
        dist.nll(np.ones((3, 1)))
    with pytest.raises(ValueError, match="not 90"):
        dist.interval(90)
    with pytest.raises(NotImplementedError, match=r"PlackettLuce\(3\) has no cdf"):
        jn.PlackettLuce(3)(np.zeros(3)).cdf(0.0)


def mixture(base, weights, **components):
    return jn.Mixture(base, np.shape(weights)[-1]).of(weights=weights, components=components)


@pytest.mark.slow
def test_the_mode_of_a_mixture_is_its_highest_peak():
    narrow = mixture(jn.Normal(), [0.8, 0.2], loc=[0.0, 9.0], scale=[1.0, 0.1])
    merged = mixture(jn.Normal(), [0.5, 0.5], loc=[0.0, 1.0], scale=[1.0, 1.0])
    assert_allclose([narrow.mode(), merged.mode()], [9, 0.5], atol=1e-4)
    joint = mixture(
        jn.MultivariateNormal(2), [0.5, 0.5], loc=[[0, 0], [1, 0.5]], covariance=np.eye(2)
    )
    assert_allclose(joint.mode(), [0.5, 0.25], atol=1e-4)
    counts = mixture(jn.Poisson(), [0.5, 0.5], mean=[400.0, 425.0])
    assert counts.mode() == np.argmin(counts.nll(np.arange(600)))


@pytest.mark.slow
def test_crps_of_uneven_mixtures_against_long_sums():
    weights, sizes, shapes = np.array([0.9, 0.09, 0.01]), np.array([2, 30, 900]), [0.3, 4, 1.5]
    counts = jn.Mixture(jn.NegativeBinomial(), 3).of(
        weights=weights, components={"mean": sizes, "concentration": shapes}
    )
    k = np.arange(30_000)
    cdf = stats.nbinom(shapes, shapes / (shapes + sizes)).cdf(k[:, None]) @ weights
    for y in (0, 7, 4000):
        assert_allclose(counts.crps(y), ((cdf - (k >= y)) ** 2).sum(), rtol=2e-3)
    reals = jn.Mixture(jn.StudentT(), 3).of(
        weights=weights, components={"loc": -sizes, "scale": shapes, "df": 2.5}
    )
    x = np.arange(-2000, 2000, 0.01) + 0.005
    cdf = stats.t(2.5, -sizes, shapes).cdf(x[:, None]) @ weights
    for y in (-2, -500, 40):
        assert_allclose(reals.crps(y), 0.01 * ((cdf - (x >= y)) ** 2).sum(), rtol=2e-4)


def test_many_quantiles_of_mixtures_are_solved_though_some_take_longer(generator):
    weights = generator.dirichlet(np.ones(3), 301)
    loc, scale = generator.normal(0, 5, (301, 3)), generator.lognormal(0, 1.5, (301, 3))
    levels = np.array([[0.01], [0.4], [0.9]])
    found = mixture(jn.Normal(), weights, loc=loc, scale=scale).quantile(levels)
    reached = (weights * stats.norm(loc, scale).cdf(np.asarray(found)[..., None])).sum(-1)
    assert_allclose(reached, np.broadcast_to(levels, reached.shape), atol=1e-4)


def test_quantiles_and_crps_of_a_mixture_with_a_wide_gap():
    dist = mixture(jn.Laplace(), [0.25, 0.75], loc=[0.0, 1000.0], scale=[0.01, 1.0])
    assert_allclose(dist.quantile(np.array([0.125, 0.625])), [0, 1000], atol=1e-3)
    assert_allclose(
        dist.crps(500.0), 500 * (0.25**2 + 0.75**2) - 0.75**2 * 0.75 - 0.25**2 * 0.0075, rtol=1e-4
    )


@pytest.mark.slow
def test_angles_are_summarised_around_the_circle():
    dist = mixture(jn.VonMises(), [0.5, 0.5], loc=[3.0, -3.0], concentration=[20.0, 20.0])
    assert_allclose(np.cos([dist.mean(), dist.median(), dist.mode()]), -1, atol=1e-6)
    draws, others = np.asarray(dist.sample(jax.random.key(0), (2, 100_000)))
    start, end = dist.interval(0.8)
    assert_allclose(np.mean((draws - start) % (2 * np.pi) < end - start), 0.8, atol=0.005)

    def arc(a, b):
        return np.abs(np.angle(np.exp(1j * (a - b)))).mean()

    for y in (3.1, -2.5, 0.2):
        assert_allclose(dist.crps(y), arc(draws, y) - arc(draws, others) / 2, atol=0.003)
    assert_allclose(jn.VonMises().of(loc=1.0, concentration=1e-9).crps(0.0), np.pi / 4, rtol=1e-4)


def test_the_likeliest_ranking_leaves_out_absent_items():
    assert_array_equal(jn.PlackettLuce(4)(np.array([0, -np.inf, 2, 1])).mode(), [2, 3, 0, -1])


def test_decisions():
    dist = jn.Bernoulli().of(probs=np.array([0.05, 0.3, 0.7]))
    assert_array_equal(dist.decide(), [0, 0, 1])
    assert_array_equal(dist.decide(threshold=0.1), [0, 1, 1])
    assert_array_equal(dist.decide(costs=[[0, 1], [9, 0]]), [0, 1, 1])
    three = jn.Categorical(3).of(probs=[0.45, 0.15, 0.4])
    assert three.decide(costs=np.abs(np.subtract.outer(range(3), range(3)))) == 1
    with pytest.raises(ValueError, match="Use `costs`"):
        three.decide(threshold=0.5)


@pytest.mark.parametrize(
    "family", [jn.Gamma(), jn.Beta(), jn.StudentT(df=9.0), jn.Mixture(jn.Normal(), 2)], ids=repr
)
def test_samples_carry_the_gradient_of_the_mean(family):
    raw = jnp.linspace(-0.5, 0.7, family.num_outputs)
    sampled = jax.jit(jax.grad(lambda raw: family(raw).sample(jax.random.key(0), 40_000).mean()))
    assert_allclose(sampled(raw), jax.grad(lambda raw: family(raw).mean())(raw), atol=0.02)


def test_quantiles_are_differentiable(float64):
    def quantile(log_shape):
        return jn.Gamma(mean=1.0)(log_shape).quantile(0.9)

    exact = [stats.gamma.ppf(0.9, math.exp(s), scale=math.exp(-s)) for s in (1 - 1e-5, 1 + 1e-5)]
    assert_allclose(jax.grad(quantile)(1.0), (exact[1] - exact[0]) / 2e-5, rtol=1e-7)


CLOSED_FORMS = [
    jn.Normal(),
    jn.Laplace(),
    jn.Exponential(),
    jn.Gamma(),
    jn.Beta(),
    jn.VonMises(),
    jn.Bernoulli(),
    jn.Categorical(4),
    jn.Poisson(),
    jn.MultivariateNormal(2),
    jn.LogNormal(),
    jn.Weibull(),
    jn.Binomial(5),
    jn.Ordinal(3),
    jn.Independent(jn.Normal(), 2),
    jn.Product(a=jn.Poisson(), b=jn.Exponential()),
]


@pytest.mark.slow
@pytest.mark.parametrize("family", CLOSED_FORMS, ids=repr)
def test_cross_entropy_is_entropy_plus_kl_against_quadrature(family):
    q, p = (
        family(raw)
        for raw in 0.4 + 0.4 * np.random.default_rng(1).normal(size=(2, family.num_outputs))
    )
    testing.assert_information_identity(q, p)


def test_worked_information_numbers():
    q, p = (jn.Categorical(3).of(probs=probs) for probs in ([0.5, 0.3, 0.2], [0.6, 0.3, 0.1]))
    found = jn.cross_entropy(q, p), jn.entropy(q), jn.kl(q, p), jn.kl(p, q)
    assert_allclose(found, [1.0771, 1.0297, 0.0475, 0.0401], atol=5e-5)
    assert_allclose(jn.entropy(jn.Bernoulli().of(probs=0.5), unit="bits"), 1, rtol=1e-6)
    sure = jn.Categorical(3).of(probs=[1.0, 0, 0])
    assert_allclose(
        [jn.entropy(sure), jn.kl(sure, q), jn.kl(q, sure)], [0, math.log(2), np.inf], rtol=1e-6
    )


def test_an_estimate_is_made_only_on_request():
    q, p = jn.Normal().of(loc=0.0, scale=1.0), jn.Laplace().of(loc=0.0, scale=1.0)
    with pytest.raises(NotImplementedError, match="key="):
        jn.kl(q, p)
    exact = math.log(2) + math.sqrt(2 / math.pi) - stats.norm.entropy()
    assert_allclose(jn.kl(q, p, key=jax.random.key(0), samples=50_000), exact, atol=0.005)
    far = mixture(jn.Normal(), [0.5, 0.5], loc=[0.0, 50.0], scale=[1.0, 1.0])
    with pytest.raises(NotImplementedError, match="key="):
        jn.entropy(far)
    found = jn.entropy(far, key=jax.random.key(0), samples=50_000)
    assert_allclose(found, stats.norm.entropy() + math.log(2), atol=0.01)
    with pytest.raises(ValueError, match="probability mass"):
        jn.kl(jn.Poisson().of(mean=1.0), p, key=jax.random.key(0))


def test_poisson_draws_are_the_quantiles_of_their_uniform_levels():
    log_mean, key = jnp.linspace(-12, 9, 100_000), jax.random.key(0)
    exact = stats.poisson.ppf(sampling.uniform(key, log_mean), np.exp(np.float64(log_mean)))
    errors = np.abs(jax.jit(sampling.poisson)(key, log_mean) - exact)
    assert errors.max() <= 1
    assert errors.mean() < 1e-3
