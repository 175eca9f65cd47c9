"""Combinations of families at parameters where a shortcut would fail, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxnll as jn
from jaxnll.data.target_columns import TargetColumns


def gradient_of(family, raw, y, **options):
    return jax.grad(lambda raw: family.nll(raw, y, **options).sum())(jnp.array([raw], float))[0]


@pytest.mark.parametrize("log_size", [-10.0, -17.5, -30.0])
def test_a_hurdle_over_a_rare_negative_binomial_is_the_logarithmic_series(log_size):
    dist = jn.Hurdle(jn.NegativeBinomial())(jnp.array([0, log_size + 2, log_size]))
    counts = np.arange(1.0, 9)
    expected = stats.logser.pmf(counts, special.expit(2)) / 2
    assert_allclose(np.exp(dist.log_prob(counts)), expected, rtol=1e-3)


def test_a_hurdle_over_classes_sums_to_one_however_likely_their_zero():
    dist = jn.Hurdle(jn.Categorical(4))(jnp.array([0.0, 20, 0, 1, 2]))
    expected = np.r_[1, special.softmax([0, 1, 2])] / 2
    assert_allclose(np.exp(dist.log_prob(np.arange(4))), expected, rtol=1e-5)


def test_a_hurdle_over_a_rare_poisson_has_the_crps_of_a_bernoulli():
    dist = jn.Hurdle(jn.Poisson()).of(zero_probs=0.5, mean=np.array([1e-5, 1e-7, 1e-12]))
    assert_allclose(dist.crps(np.array([0.0, 1, 3])), [0.25, 0.25, 2.25], rtol=1e-4)


def test_the_mode_of_a_hurdle_may_be_its_bases_second_peak():
    components = {"mean": np.array([0.01, 10.5])}
    family = jn.Hurdle(jn.Mixture(jn.Poisson(), 2))
    assert family.of(zero_probs=0.01, weights=np.full(2, 0.5), components=components).mode() == 10


def test_a_hurdle_keeps_the_mass_between_two_peaks():
    components = {"loc": np.array([10.0, 30]), "scale": np.ones(2)}
    family = jn.Censored(jn.Hurdle(jn.Mixture(jn.Normal(), 2)))
    dist = family.of(zero_probs=0.5, weights=np.full(2, 0.5), components=components)
    expected = -np.log([(stats.norm.sf(6) - stats.norm.sf(7)) / 4, 0.625])
    assert_allclose(dist.nll(np.array([[16.0, 17], [-1, 10]])), expected, rtol=1e-5)


def test_a_range_of_a_hurdle_over_counts_adds_up_its_values():
    base = jn.Discretized(jn.Logistic())
    raw = jnp.array([0.3, -0.4, 0.5])
    masses = np.exp(jn.Hurdle(base)(raw).log_prob(np.arange(-3.0, 4)))
    ranges = np.array([[-3.0, 3], [-3, 0], [0, 3], [-3, -1], [1, 3]])
    expected = [masses[int(low) + 3 : int(high) + 4].sum() for low, high in ranges]
    assert_allclose(np.exp(jn.Censored(jn.Hurdle(base))(raw).log_prob(ranges)), expected, 1e-5)


@pytest.mark.slow
def test_a_weibull_hazard_that_overflows_leaves_the_gradient_finite():
    found = gradient_of(jn.Censored(jn.Weibull()), [0, np.log(13)], np.array([[0.9, 1000]]))
    assert_allclose(found, 13 * 0.9**13 * np.array([-1, np.log(0.9)]), rtol=1e-4)
    mixed = jn.Censored(jn.Mixture(jn.Weibull(), 2))
    found = gradient_of(mixed, [0, 0, 0, np.log(50), np.log(10), 0], np.array([[10, np.inf]]))
    assert_allclose(found, [0.5, -0.5, 0, 0, -1, 0], atol=1e-5)


def test_a_narrow_bin_across_the_kink_of_a_laplace():
    def loss(loc):
        return -np.log(np.diff(stats.laplace.cdf([-0.5, 0.5], loc, 30))[0])

    family, raw = jn.Discretized(jn.Laplace()), [0.01, np.log(30)]
    assert_allclose(family.nll(np.array([raw]), np.zeros(1)), loss(0.01), rtol=1e-6)
    expected = (loss(0.0101) - loss(0.0099)) / 2e-4
    assert_allclose(gradient_of(family, raw, np.zeros(1))[0], expected, rtol=1e-3)


def test_a_tweedie_with_no_exposure_and_no_claim_adds_nothing():
    found = gradient_of(jn.Tweedie(), [0, 0, 0], np.zeros(1), offset=np.array([-np.inf]))
    assert not found.any()


def test_a_missing_row_stays_missing_in_a_large_batch(generator):
    raw = generator.normal(size=(1500, 9)).astype("float32")
    raw[7, 3:] = np.nan
    quantiles = jn.Mixture(jn.Normal(), 3)(raw).quantile(0.3)
    assert np.flatnonzero(~np.isfinite(quantiles)).tolist() == [7] and np.isnan(quantiles[7])


def test_a_mixture_of_classes_scores_probabilities(generator):
    raw, y = generator.normal(size=(4, 8)), generator.dirichlet(np.ones(3), 4)
    each = (special.log_softmax(raw[:, 2:].reshape(4, 2, 3), -1) * y[:, None]).sum(-1)
    expected = -special.logsumexp(special.log_softmax(raw[:, :2], -1) + each, -1)
    assert_allclose(jn.Mixture(jn.Categorical(3), 2).nll(raw, y), expected, rtol=1e-5)


@pytest.mark.parametrize("base", [jn.Normal(), jn.Gamma()])
def test_narrowing_a_mixture_leaves_its_mean(base, generator):
    family, raw = jn.Mixture(base, 2), jnp.float32(generator.normal(size=6))
    direction = jax.grad(lambda raw: family.log_spread(family.unpack(raw)))(raw)
    narrower = family(raw - direction)
    assert_allclose(narrower.mean(), family(raw).mean(), rtol=1e-6)
    assert narrower.variance() < family(raw).variance()


def test_beta_weighting_follows_the_offset_and_ignores_masked_rows():
    optimizer, raw = optax.sgd(1.0), jnp.array([[0.0, 0], [0, 0], [0, -30]])
    step = jn.train_step(jn.Gamma(), optimizer, apply=lambda raw, _: raw, beta=0.5)
    exposure, where = np.array([1.0, 3, 1]), np.array([True, True, False])
    after = step(raw, optimizer.init(raw), None, 2 * exposure, offset=np.log(exposure), where=where)
    assert_allclose(after[0][:, 0], [0.25, 0.75, 0], rtol=1e-5)


def test_an_exposure_raises_under_the_softplus_link():
    with pytest.raises(ValueError, match="softplus link"):
        TargetColumns(["claims"], exposure="years").with_family("poisson(link='softplus')")


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 2, 0], [1, -1, -1]])
def test_a_ranking_with_a_nan_score_has_a_nan_loss(order):
    assert np.isnan(jn.PlackettLuce(3).nll(np.array([np.nan, 0, 1]), np.array(order)))


def test_a_student_t_has_its_curvature_far_out():
    # There the loss is (df + 1) · log |y| - df · log scale, plus a function of df alone.
    hessian = jax.hessian(jn.StudentT().nll)(np.zeros(3, "float32"), np.float32(1e12))
    np.testing.assert_allclose(hessian[1, 1:], [0, -1], atol=1e-5)
