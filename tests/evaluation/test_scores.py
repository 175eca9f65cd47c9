import jax
import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from lifelines.utils import concordance_index
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics

import jaxnll as jn
from jaxnll.evaluation import pit


def test_scores_of_numbers_leave_out_missing_targets(generator):
    y = generator.normal(size=500)
    scores = jn.evaluate(jn.Normal().of(loc=np.zeros(501), scale=1.0), np.r_[y, np.nan])
    losses = -stats.norm.logpdf(y)
    crps = y * (2 * stats.norm.cdf(y) - 1) + 2 * stats.norm.pdf(y) - np.pi**-0.5
    expected = {
        "rows": 500,
        "nll": losses.mean(),
        "nll_se": stats.sem(losses),
        "rmse": np.sqrt(np.mean(y**2)),
        "bias": -y.mean(),
        "crps": crps.mean(),
        "coverage_50": np.mean(np.abs(y) < stats.norm.ppf(0.75)),
        "coverage_90": np.mean(np.abs(y) < stats.norm.ppf(0.95)),
    }
    assert scores == pytest.approx(expected, rel=1e-5)


def test_rows_count_equally_however_they_are_batched(monkeypatch):
    monkeypatch.setattr("jaxnll.inference.chunked.SMALL_CHUNK_ROWS", 3)
    dist, y = jn.Exponential().of(mean=np.ones(4)), np.array([1.0, 1, 1, 4])
    scores = jn.evaluate(dist, y)
    assert_allclose([scores["nll"], scores["crps"]], [1.75, dist.crps(y).mean()], rtol=1e-6)


@pytest.mark.parametrize("family", [jn.Poisson(), jn.Hurdle(jn.Exponential())], ids=repr)
def test_true_predictions_with_point_masses_look_calibrated(family, generator):
    dist = family(generator.normal(size=(5000, family.num_outputs)))
    y = dist.sample(jax.random.key(0))
    assert stats.kstest(pit(dist, y), "uniform").pvalue > 0.01
    assert_allclose(jn.evaluate(dist, y)["coverage_90"], 0.9, atol=0.01)


def test_scores_of_classes(generator):
    logits, weights = 2 * generator.normal(size=(4000, 3)), generator.random(4000)
    dist = jn.Categorical(3)(logits)
    y, probs = np.asarray(dist.sample(jax.random.key(0))), np.asarray(dist.params["probs"])
    scores = jn.evaluate(dist, y, weights=weights)
    references = {"nll": metrics.log_loss, "brier": metrics.brier_score_loss}
    for name, reference in references.items():
        assert_allclose(scores[name], reference(y, probs, sample_weight=weights), rtol=1e-5)
    assert_allclose(
        scores["accuracy"], metrics.accuracy_score(y, probs.argmax(1), sample_weight=weights)
    )
    assert (
        scores["calibration_error"]
        < 0.025
        < 0.1
        < jn.evaluate(jn.Categorical(3)(3 * logits), y)["calibration_error"]
    )


def test_an_empty_ranking_is_not_counted():
    scores = jn.evaluate(jn.PlackettLuce(3)(np.zeros((2, 3))), [[0, 1, 2], [-1, -1, -1]])
    assert (scores["rows"], scores["nll"]) == (1, pytest.approx(np.log(6)))


def test_auc_with_ties_and_weights(generator):
    logits, weights = generator.normal(size=500).round(1), generator.random(500)
    y = generator.random(500) < 1 / (1 + np.exp(-logits))
    expected = metrics.roc_auc_score(y, logits, sample_weight=weights)
    assert_allclose(jn.evaluate(jn.Bernoulli()(logits), y, weights=weights)["auc"], expected)
    assert "auc" not in jn.evaluate(jn.Bernoulli()(logits), np.ones(500))


def simulate_survival(generator, means):
    """Times in whole days, so that some tie, and whether each is an event."""
    event, censoring = np.ceil(generator.exponential([means, np.full(len(means), 30)]))
    time, is_event = np.minimum(event, censoring), event <= censoring
    return time, is_event, np.c_[time, np.where(is_event, time, np.inf)]


def test_scores_of_censored_targets_against_lifelines(generator):
    means = np.exp(generator.normal(3, 1, 600).round(1))
    time, is_event, y = simulate_survival(generator, means)
    dist = jn.Censored(jn.Exponential()).of(mean=means)
    scores = jn.evaluate(dist, y)
    assert_allclose(scores["concordance"], concordance_index(time, means, is_event))
    # An event comes just before any censoring on its day.
    censoring_survival = (
        KaplanMeierFitter().fit(time - 0.25 * is_event, ~is_event).survival_function_at_times
    )
    horizon, survival = np.median(time), np.exp(-np.median(time) / means)
    early = (is_event & (time <= horizon)) * survival**2 / censoring_survival(time - 0.5).to_numpy()
    late = (time > horizon) * (1 - survival) ** 2 / censoring_survival(horizon).item()
    assert_allclose([scores["brier"], scores["brier_time"]], [np.mean(early + late), horizon], 1e-5)
    counts = generator.integers(0, 3, 600)
    rows = np.repeat(np.arange(600), counts)
    weighted = jn.evaluate(dist, y, weights=counts)["concordance"]
    assert_allclose(weighted, concordance_index(time[rows], means[rows], is_event[rows]))


def test_a_mixture_of_censored_families_is_scored(generator):
    family = jn.Mixture(jn.Censored(jn.Weibull()), 2)
    dist = family(generator.normal(size=(40, family.num_outputs)) / 4 + 1)
    y = simulate_survival(generator, np.full(40, 3.0))[2]
    scores = jn.evaluate(dist, y)
    assert_allclose(scores["nll"], dist.nll(y).mean(), rtol=1e-5)
    assert {"concordance", "brier"} < set(scores)
    y[0] = 1, 2
    assert {"concordance", "brier"} & set(jn.evaluate(dist, y)) == {"concordance"}


def test_labels_need_their_classes():
    dist, y = jn.Bernoulli()(np.array([2.0, -1, 1])), ["cat", "dog", None]
    assert jn.evaluate(dist, y, classes=["dog", "cat"])["accuracy"] == 1
    with pytest.raises(ValueError, match="classes=model.classes"):
        jn.evaluate(dist, y)


def test_other_numbers_of_rows_compile_nothing(generator, compilations):
    family = jn.Mixture(jn.Normal(), 2)
    first, second = (jn.Distribution(family, generator.normal(size=(n, 6))) for n in (100, 2345))
    jn.evaluate(first, np.zeros(100))
    compilations.clear()
    jn.evaluate(second, np.zeros(2345))
    assert not compilations


def test_an_infinite_density_raises_an_error():
    with pytest.raises(ValueError, match="infinite at the target of row 1"):
        jn.evaluate(jn.Gamma().of(mean=[1.0, 1.0], concentration=0.5), np.array([1.0, 0.0]))


def test_one_prediction_is_broadcast_to_every_row():
    scores = jn.evaluate(jn.Normal().of(loc=1.0, scale=1.0), np.array([0.0, 2.0, 2.0]))
    assert scores["rmse"] == pytest.approx(1)
    assert scores["nll"] == pytest.approx(0.5 + np.log(2 * np.pi) / 2)
