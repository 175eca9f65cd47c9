"""The numerical CRPS of mixtures, against quadrature of SciPy's cdfs."""

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxnll as jn

WEIGHTS = np.array([0.3, 0.7])
# Each row holds two components' shapes. Below 1, a density is infinite at the end of its support.
SHAPES = np.array([[0.05, 0.3], [0.5, 40], [1, 1.1], [3000, 0.2]])


def mixed(base, **parameters):
    return jn.Mixture(base, 2).of(weights=WEIGHTS, components=parameters)


def by_quadrature(law, y, x):
    """On a fine grid x, which is cut at y."""
    below, above = np.append(x[x < y], y), np.insert(x[x > y], 0, y)
    return sum(
        integrate.trapezoid((tail(side[:, None]) @ WEIGHTS) ** 2, side)
        for tail, side in ((law.cdf, below), (law.sf, above))
    )


def test_gammas_of_any_shape():
    means, y = np.array([1.0, 2.5]), np.array([0, 1e-4, 0.9, 30])
    found = mixed(jn.Gamma(), mean=means, concentration=SHAPES).crps(np.tile(y[:, None], 4))
    x = np.geomspace(1e-9, 1e3, 60_000)
    laws = [stats.gamma(shapes, scale=means / shapes) for shapes in SHAPES]
    np.testing.assert_allclose(found, [[by_quadrature(d, v, x) for d in laws] for v in y], 3e-4)


@pytest.mark.slow
def test_betas_that_are_infinite_at_both_ends():
    a, b, y = SHAPES, np.array([0.1, 0.6]), np.array([1e-5, 0.4, 0.999])
    dist = mixed(jn.Beta(), mean=a / (a + b), concentration=a + b)
    x = special.expit(np.linspace(-20, 20, 20_000))
    expected = [[by_quadrature(stats.beta(shapes, b), v, x) for shapes in a] for v in y]
    np.testing.assert_allclose(dist.crps(np.tile(y[:, None], 4)), expected, rtol=3e-4)


@pytest.mark.slow
def test_the_gradient_matches_a_difference(float64):
    family, generator = jn.Mixture(jn.Weibull(), 2), np.random.default_rng(0)
    point, direction = 0.3 * generator.normal(size=(2, 5, 7))

    def score(point):
        return family(point[:, :6]).crps(1 + point[:, 6]).sum()

    change = (score(point + 1e-5 * direction) - score(point - 1e-5 * direction)) / 2e-5
    np.testing.assert_allclose((jax.grad(score)(point) * direction).sum(), change, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "answer"),
    [
        (jn.VonMises(), lambda dist: dist.crps(1.0)),
        (jn.Truncated(jn.Poisson(), low=1), lambda dist: dist.mean()),
    ],
    ids=["a score", "a mean"],
)
def test_the_gradient_under_vmap_is_that_of_the_batch(family, answer, generator):
    raw = generator.uniform(0, 3, (3, family.num_outputs)).astype("float32")
    of_batch = jax.grad(lambda raw: answer(family(raw)).sum())(raw)
    of_rows = jax.grad(lambda raw: jax.vmap(lambda row: answer(family(row)))(raw).sum())(raw)
    np.testing.assert_allclose(of_rows, of_batch, rtol=1e-4, atol=1e-6)


def test_a_pooled_quantile_holds_no_large_constant_for_xla_to_fold():
    dist = jn.Mixture(jn.Gamma(), 16)(np.zeros((7, 48)))
    search = dist.family.quantile_search(dist.family.unpack(dist.raw), np.full(7, 0.9))
    assert (np.ndim(search.low), np.ndim(search.high)) == (0, 0)
