"""`fisher_information` against the variance of the score."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, polygamma

import jaxnll as jn
from tests.family_catalog import ALL

SCALAR_FAMILIES = [family for family in ALL if family.uncensored.target.is_scalar]
SCALED_NORMAL = jn.Transformed(jn.Normal(), jn.bijections.Affine(jn.KNOWN, jn.KNOWN))
DRAW_COUNT = 20_000


def create_raw(family, row_count=1, scale=0.5):
    values = np.random.default_rng(0).normal(0, scale, (row_count, family.num_outputs))
    return values.astype(np.float32)


@jax.jit
def compute_scores(family, raw, y, known=None):
    """Each target's loss and score, for raw outputs of shape `(1, outputs)`."""
    raw = jnp.broadcast_to(raw, (len(jax.tree.leaves(y)[0]), raw.shape[-1]))
    losses, pull_back = jax.vjp(lambda raw: family.unsmoothed.nll(raw, y, known=known), raw)
    return losses, pull_back(jnp.ones_like(losses))[0]


def create_dense_grid(target):
    """Values of a scalar target, and the width of each: far finer than the library's nodes."""
    support = target.support
    if support.discrete:
        low = max(support.low, -10_000)
        values = np.arange(low, min(support.high, 20_000) + support.step / 2, support.step)
        return values, np.ones_like(values)
    edges = np.linspace(-1, 1, 40_001)
    if support.circular:
        edges *= np.pi
    elif support.low == -np.inf:
        edges = np.sinh(np.linspace(-12, 12, 800_001))
    elif support.high == np.inf:
        edges = support.low + np.exp(18 * edges - 12)
    else:
        edges = support.low + (support.high - support.low) * expit(30 * edges)
    values = np.r_[(edges[1:] + edges[:-1]) / 2, target.atoms]
    return values, np.r_[np.diff(edges), np.ones(len(target.atoms))]


def assert_matches_dense_sum(family, raw, known=None):
    """The variance of the score as a sum over a grid in float64, to 0.1% of the diagonal."""
    information = family(raw, known=known).fisher_information()[0]
    values, widths = create_dense_grid(family.target)
    if family.target.kind == "range":
        values = np.c_[values, values]
    with jax.enable_x64():
        losses, scores = map(np.asarray, compute_scores(family, raw.astype(float), values, known))
    masses = widths * np.exp(-losses)
    assert_allclose(masses.sum(), 1, atol=2e-4)
    expected = scores.T @ (scores * masses[:, None])
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    assert information.shape == expected.shape
    assert (np.abs(information - expected) <= 1e-3 * scale + 1e-12).all(), (information, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", SCALAR_FAMILIES, ids=repr)
def test_scalar_targets_match_the_variance_of_the_score(family):
    assert_matches_dense_sum(family, create_raw(family))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "raw", "known"),
    [
        (jn.NegativeBinomial(), [6, 1], None),
        (jn.NegativeBinomial(), [-9, 0], None),
        (jn.Mixture(jn.Normal(), 3), [0, -3, 0, 0, 0, 20, -5, 1, 4], None),
        (jn.Mixture(jn.VonMises(), 2), [0, -1, 1, 0, 1, -1, 0.05, 6], None),
        (jn.Mixture(jn.Laplace(), 2), [0, 0, 0.3, 0.1, -0.3, 0.2], None),
        (jn.Binomial(jn.KNOWN), [0.3], {"trials": 20}),
        (jn.Discretized(jn.Logistic(), low=jn.KNOWN), [1, 0], {"low": -np.inf}),
        (SCALED_NORMAL, [1, 0], {"affine_shift": 2.0, "affine_scale": 3.0}),
    ],
    ids=["large", "rare", "distant peaks", "peak at the cut", "kinks", "trials", "limit", "affine"],
)
def test_extreme_parameters_and_known_values(family, raw, known):
    assert_matches_dense_sum(family, np.array([raw], np.float32), known)


@pytest.mark.slow
@pytest.mark.parametrize("family", [f for f in ALL if f not in SCALAR_FAMILIES], ids=repr)
def test_other_targets_match_the_variance_of_sampled_scores(family):
    dist, options = family(create_raw(family)), {}
    if isinstance(family, jn.PlackettLuce | jn.Mixture):
        with pytest.raises(NotImplementedError, match="no exact Fisher information.*key="):
            dist.fisher_information()
        options = {"key": jax.random.key(0), "samples": DRAW_COUNT}
    information = dist.fisher_information(**options)[0]
    y = dist[0].sample(jax.random.key(1), DRAW_COUNT)
    scores = np.asarray(compute_scores(family, dist.raw, y)[1], float)
    expected = scores.T @ scores / DRAW_COUNT
    variance = (scores.T**2 @ scores**2 / DRAW_COUNT - expected**2) * (2 if options else 1)
    assert information.shape == expected.shape
    assert (np.abs(information - expected) <= 5 * np.sqrt(variance / DRAW_COUNT)).all()


@pytest.mark.slow
def test_student_t_keeps_its_digits_at_any_df(dtype):
    dfs = np.array([0.3, 2, 7.9, 8.1, 39, 41, 1e3, 1e8])
    information = jn.StudentT().of(loc=0.0, scale=2.0, df=dfs.astype(dtype)).fisher_information()
    with mpmath.workdps(60):
        expected = [
            float(
                df**2 * (mpmath.psi(1, df / 2) - mpmath.psi(1, (df + 1) / 2)) / 4
                - df * (df + 5) / (2 * (df + 1) * (df + 3))
            )
            for df in map(mpmath.mpf, dfs)
        ]
    assert_allclose(information[:, 2, 2], expected, rtol=3e-4 if dtype == "float32" else 1e-9)


@pytest.mark.slow
def test_dirichlet_matches_its_trigamma_formula_in_every_row():
    raw = create_raw(jn.Dirichlet(3), 64, scale=2.0)
    shapes = np.exp(raw.astype(float))
    by_shapes = polygamma(1, shapes)[..., None] * np.eye(3)
    by_shapes -= polygamma(1, shapes.sum(-1))[:, None, None]
    expected = by_shapes * shapes[:, None] * shapes[..., None]
    assert_allclose(jn.Dirichlet(3)(raw).fisher_information(), expected, rtol=2e-3, atol=1e-4)


def test_impossible_classes_have_no_information_and_nan_stays_nan():
    raw = np.array([[0.0, -np.inf, 0.0, -np.inf], [np.nan, 0.0, 0.0, 0.0]], np.float32)
    probs = np.array([0.5, 0, 0.5, 0])
    information = jn.Categorical(4)(raw).fisher_information()
    assert_allclose(information[0], np.diag(probs) - np.outer(probs, probs), atol=1e-6)
    assert np.isnan(information[1]).all()


@pytest.mark.slow
def test_closed_forms_have_derivatives_and_numerical_ones_refuse():
    def sum_information(family, raw):
        return family(raw).fisher_information().sum()

    compute_gradient = jax.jit(jax.grad(sum_information, 1))
    assert_allclose(compute_gradient(jn.Normal(), jnp.array([3.0, 1.0])), [0, -np.exp(-1)], 1e-5)
    with pytest.raises(NotImplementedError, match="derivative.*stop_gradient"):
        compute_gradient(jn.NegativeBinomial(), jnp.zeros(2))
