"""A window far in a tail, where the base's loss and the log of the window's mass cancel."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxnll as jn

pytestmark = pytest.mark.usefixtures("unoptimized_compilation")

KEY = jax.random.key(0)
NARROW = 2 * np.log(1e-4)


def compute_normal_mass(raw, low, high):
    a, b = ((end - raw[0]) / mp.exp(raw[1] / 2) for end in (low, high))
    return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)


def compute_normal_ratio(raw, y, low=0, high=1):
    return mp.npdf(y, raw[0], mp.exp(raw[1] / 2)) / compute_normal_mass(raw, low, high)


def compute_gamma_ratio(raw, y):
    shape, rate = mp.exp(raw[1]), mp.exp(raw[1] - raw[0])
    return rate * (rate * y) ** (shape - 1) * mp.exp(-rate * y) / mp.gammainc(shape, rate)


def compute_weibull_ratio(raw, y):
    at_y, at_low = ((x / mp.exp(raw[0])) ** mp.exp(raw[1]) for x in (y, 1))
    return mp.exp(raw[1]) / y * at_y * mp.exp(at_low - at_y)


def compute_logistic_ratio(raw, y):
    z, at_high = ((x - raw[0]) / mp.exp(raw[1]) for x in (y, 0))
    return mp.sigmoid(z) * mp.sigmoid(-z) / mp.exp(raw[1]) / mp.sigmoid(at_high)


def compute_count_ratio(compute_weight, values):
    return lambda raw, y: compute_weight(raw, y) / sum(compute_weight(raw, k) for k in values)


def compute_poisson_weight(raw, y):
    return mp.exp(raw[0] * y) / mp.factorial(y)


def compute_bin_ratio(raw, y):
    return compute_normal_mass(raw, y - 0.5, y + 0.5) / compute_normal_mass(raw, 0.5, mp.inf)


UNIT = jn.Truncated(jn.Normal(), low=0, high=1)
ROUNDED = jn.Discretized(jn.Normal(), low=0)
# The family, its likelihood, and rows of raw outputs and a target. The last row is not far.
CASES = [
    (
        UNIT,
        compute_normal_ratio,
        [
            ([-1.5, NARROW], 0),
            ([-1.5, NARROW], 2e-8),
            ([-1.5, NARROW], 0.5),
            ([2.5, NARROW], 1),
            ([-1.5, -4], 0.01),
            ([-1e4, 9], 0.7),
            ([-1e7, 18], 0.7),
            ([0.3, 0], 0.5),
        ],
    ),
    (
        jn.Truncated(jn.Gamma(), low=1),
        compute_gamma_ratio,
        [([-12, 1], 1 + 2**-18), ([-1, 12], 1), ([0, 0], 2)],
    ),
    (
        jn.Truncated(jn.Weibull(), low=1),
        compute_weibull_ratio,
        [([-5, 1], 1 + 2**-20), ([0, 0], 2)],
    ),
    (
        jn.Truncated(jn.Logistic(), high=0),
        compute_logistic_ratio,
        [([1e3, -9], -1e-4), ([0, 0], -1)],
    ),
    (
        jn.Censored(UNIT),
        lambda raw, y: compute_normal_mass(raw, *y) / compute_normal_mass(raw, 0, 1),
        [([-1.5, NARROW], (1e-9, 2e-8)), ([-1.5, NARROW], (0, 1e-8)), ([0, 0], (0.2, 0.4))],
    ),
    (
        jn.Discretized(jn.Normal(), step=2**-16, low=0, high=2**-8),
        lambda raw, y: compute_normal_mass(raw, y - 2**-17, y + 2**-17),
        [([-1e3, 0], 2**-12), ([-1e4, 9], 2**-12), ([0, -10], 2**-12)],
    ),
    (
        jn.Truncated(jn.Poisson(), high=10),
        compute_count_ratio(compute_poisson_weight, range(11)),
        [([18], 10), ([18], 9), ([12], 0), ([1], 3)],
    ),
    (
        jn.Truncated(jn.Poisson(), low=1),
        compute_count_ratio(compute_poisson_weight, range(1, 60)),
        [([-1e4], 1), ([-40], 2), ([1], 3)],
    ),
    (
        jn.Truncated(jn.Binomial(10**6), high=5),
        compute_count_ratio(lambda raw, y: mp.binomial(10**6, y) * mp.exp(raw[0] * y), range(6)),
        [([0], 5), ([0], 4), ([-13], 3)],
    ),
    (
        jn.Truncated(jn.NegativeBinomial(), high=5),
        compute_count_ratio(
            lambda raw, y: mp.rf(mp.exp(raw[1]), y) * mp.sigmoid(raw[0] - raw[1]) ** y / mp.fac(y),
            range(6),
        ),
        [([14, 13], 5), ([14, 13], 4), ([1, 1], 3)],
    ),
    (
        jn.Truncated(ROUNDED, low=1),
        compute_bin_ratio,
        [([-1.5, NARROW], 1), ([-1.5, NARROW], 2), ([1, 0], 2)],
    ),
    (
        jn.Hurdle(ROUNDED),
        lambda raw, y: mp.sigmoid(-raw[0]) * compute_bin_ratio(raw[1:], y),
        [([0.3, -1.5, NARROW], 1), ([0.3, -1.5, NARROW], 2), ([0.3, 1, 0], 2)],
    ),
    (
        jn.Hurdle(jn.Poisson()),
        lambda raw, y: (
            mp.sigmoid(-raw[0]) * compute_poisson_weight(raw[1:], y) / mp.expm1(mp.exp(raw[1]))
        ),
        [([0.3, -1e4], 1), ([0.3, -100], 2), ([0.3, 1], 2)],
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "compute_likelihood", "rows"), CASES, ids=[repr(case[0]) for case in CASES]
)
def test_loss_and_gradient_match_mpmath(family, compute_likelihood, rows):
    raw, y = (np.array(column, np.float32) for column in zip(*rows, strict=True))
    losses, gradients = jax.jit(jax.vmap(jax.value_and_grad(family.nll)))(raw, y)
    with mp.workdps(80):
        for index, (row, target) in enumerate(zip(raw.tolist(), y.tolist(), strict=True)):

            def compute_loss(*row, target=target):
                return -mp.log(compute_likelihood(row, mp.mpf(target) if y.ndim == 1 else target))

            row = [*map(mp.mpf, row)]
            expected = [
                float(mp.diff(compute_loss, row, order))
                for order in np.eye(len(row), dtype=int).tolist()
            ]
            assert_allclose(losses[index], float(compute_loss(*row)), rtol=2e-5, atol=3e-5)
            assert_allclose(gradients[index], expected, rtol=2e-4, atol=5e-5)


@pytest.mark.slow
def test_draws_are_exponential_and_carry_gradients():
    def compute_mean_draws(raw):
        draws = UNIT(raw).sample(KEY, 4000)
        return draws.mean(0).sum(), draws

    raw = np.array([[-1.5, NARROW], [2.5, NARROW]], np.float32)
    gradient, draws = jax.jit(jax.grad(compute_mean_draws, has_aux=True))(raw)
    mean = 1e-8 / 1.5
    assert stats.kstest(draws[:, 0] / mean, "expon").pvalue > 0.01
    assert_allclose(gradient[0], [mean / 1.5, mean], rtol=0.05)
    # Floats next to 1 lie further apart than these draws.
    assert_allclose(draws[:, 1], 1, atol=2e-7)
    assert_allclose(gradient[1], 0, atol=2e-7)


@pytest.mark.slow
def test_counts_are_drawn_from_the_nearest_values():
    draws = jn.Truncated(jn.Poisson(), high=10)(np.array([18.0])).sample(KEY, 200)
    assert set(draws.tolist()) == {10}
    draws = jn.Hurdle(ROUNDED)(np.array([0, -1.5, NARROW])).sample(KEY, 200)
    assert set(draws.tolist()) == {0, 1}
    assert_allclose(draws.mean(), 0.5, atol=0.12)
