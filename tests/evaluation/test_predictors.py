"""`conformal`, `explain` and `cross_validate` on models that are not `fit`'s of a table."""

from types import SimpleNamespace

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxnll as jn

UNIT_NORMAL = jn.Normal(scale=1.0)


def create_predictor(predict):
    return SimpleNamespace(predict=predict)


def draw_labels(generator, logits):
    return (logits + generator.gumbel(size=logits.shape)).argmax(-1)


def test_sets_cover_at_their_level_under_an_overconfident_model(generator):
    model = create_predictor(lambda x: jn.Categorical(5)(4 * x))
    coverages = []
    for _ in range(200):
        x = generator.normal(size=(59, 5))
        y = draw_labels(generator, x)
        sets = jn.conformal(model, x[:19], y[:19]).predict_sets(x[19:], 0.8)
        coverages.append(sets[np.arange(40), y[19:]].mean())
    assert (sets.shape, sets.dtype) == ((40, 5), bool)
    # The 16th of 19 scores covers 16 / 20; the standard error of this mean is 0.008.
    assert_allclose(np.mean(coverages), 0.8, atol=0.025)
    probs = special.softmax(4 * x, -1)
    assert_array_equal(sets, probs[19:] >= np.sort(probs[np.arange(19), y[:19]])[3])


def test_sets_take_labels_and_masked_sequences(generator):
    model = jn.Model.from_function(lambda _, x: x, {}, jn.Categorical(3), classes=["c", "a", "b"])
    x = generator.normal(size=(400, 10, 3))
    y, where = draw_labels(generator, x), generator.random((400, 10)) < 0.5
    labels = np.array(model.classes)[np.where(where, y, x.argmin(-1))]
    calibrated = jn.conformal(model, x[:200], labels[:200], where=where[:200])
    sets = calibrated.predict_sets(x[200:], 0.9)
    assert_allclose(np.take_along_axis(sets, y[200:, :, None], -1).mean(), 0.9, atol=0.03)
    with pytest.raises(ValueError, match="For classes, use predict_sets"):
        calibrated.interval(x)


def test_sets_need_classes_and_hard_labels():
    x = np.zeros(20)
    with pytest.raises(ValueError, match="need labels, numbered from 0 to 1"):
        jn.conformal(create_predictor(jn.Bernoulli()), x, x + 0.5)
    with pytest.raises(ValueError, match="not a class. Use interval"):
        jn.conformal(create_predictor(UNIT_NORMAL), x, x).predict_sets(x)
    with pytest.raises(TypeError, match="returned a ndarray, expected a Distribution"):
        jn.conformal(create_predictor(np.exp), x, x)


@pytest.mark.parametrize("family", [UNIT_NORMAL, jn.Independent(UNIT_NORMAL, 3)], ids=repr)
def test_intervals_of_sequences_pool_the_residuals(family, generator):
    x, errors = generator.normal(size=(2, 33, 3))
    low, high = jn.conformal(create_predictor(family), x, x + errors).interval(x, 0.9)
    half_width = np.sort(np.abs(errors), None)[89]
    assert_allclose([low, high], [x - half_width, x + half_width], atol=1e-3)


def test_importance_of_a_pytree_with_a_target_per_step(generator):
    def apply(slopes, x):
        return (x["static"] @ slopes)[:, None, None] + x["series"]["past"]

    x = {
        "static": generator.normal(size=(2000, 2)),
        "series": {"past": generator.normal(size=(2000, 4, 1))},
        "unused": generator.integers(0, 5, 2000),
    }
    slopes = np.array([2.0, 0.5])
    y = apply(slopes, x)[..., 0] + generator.normal(size=(2000, 4))
    y[generator.random(y.shape) < 0.3] = np.nan
    explanation = jn.explain(jn.Model.from_function(apply, slopes, UNIT_NORMAL), x, y)
    # Shuffling a term of variance v raises the NLL of a unit normal by v.
    expected = {"static[0]": 4, "series/past": 1, "static[1]": 0.25, "unused": 0}
    assert explanation.importance == pytest.approx(expected, rel=0.12)
    assert list(explanation.importance) == list(expected)
    effect = explanation.effect("static[0]", output=2)
    assert_allclose(np.diff(effect.mean), 2 * np.diff(effect.values), atol=1e-4)


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame])
def test_a_predictor_of_frames_is_explained_by_column(create_frame, generator):
    def predict(x, offset):
        assert isinstance(x, create_frame) and list(x.columns) == ["shop", "price"]
        return UNIT_NORMAL(3.0 * (x["shop"].to_numpy() == "b"), offset=offset)

    shop, price = generator.choice(["a", "b"], 200), generator.normal(size=200)
    x, y = create_frame({"shop": shop, "price": price}), 3 * (shop == "b") + price
    explanation = jn.explain(create_predictor(predict), x, y, offset=price, rows=200)
    assert explanation.importance == pytest.approx({"shop": 2.25, "price": 0}, rel=0.1)
    assert_allclose(np.diff(explanation.effect("shop").mean), 3, atol=1e-5)


def test_a_fitting_function_gets_each_folds_rows_of_a_pytree(generator):
    def fit_slope(x, y, *, weights, shrinkage):
        slope = shrinkage * np.polyfit(x[1]["values"], y[:, 0], 1, w=weights**0.5)[0]
        return create_predictor(lambda x: UNIT_NORMAL(slope * x[1]["values"][:, None] * x[0]))

    values, weights = generator.normal(size=60), generator.uniform(1, 2, 60)
    x, y = (
        (np.ones((60, 2)), {"values": values}),
        2 * values[:, None] + generator.normal(size=(60, 2)),
    )
    result = jn.cross_validate(x, y, fit=fit_slope, folds=3, weights=weights, shrinkage=0.9)
    means = np.empty(60)
    for train, test in result.folds:
        slope = np.polyfit(values[train], y[train, 0], 1, w=weights[train] ** 0.5)[0]
        means[test] = 0.9 * slope * values[test]
    losses = -stats.norm.logpdf(y, means[:, None]).mean(1)
    assert_allclose(result.scores["nll"], np.average(losses, weights=weights), rtol=1e-5)
    assert [scores["rows"] for scores in result.fold_scores] == [40] * 3
    assert "folds=3" in repr(result)
    with pytest.raises(ValueError, match="no baseline"):
        _ = result.baseline_scores


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, dict])
def test_a_fitting_function_gets_tables_and_labels_as_they_were_given(create_frame, generator):
    def fit_prior(x, y):
        assert isinstance(x, create_frame) and list(getattr(x, "columns", x)) == ["site", "age"]
        logit = special.logit(y.count("yes") / len(y))

        def predict(x):
            dist = jn.Bernoulli()(np.full(len(x["age"]), logit))
            dist.classes = ["no", "yes"]
            return dist

        return create_predictor(predict)

    site = np.repeat(["north", "south"], 20)
    x, y = (
        create_frame({"site": site, "age": generator.normal(size=40)}),
        ["yes"] * 15 + ["no"] * 20 + ["yes"] * 5,
    )
    result = jn.cross_validate(x, y, fit=fit_prior, folds=2, groups="site")
    assert_allclose(result.distribution.mean(), np.repeat([0.25, 0.75], 20), rtol=1e-5)
    assert (result.classes, result.scores["accuracy"]) == (["no", "yes"], 0.25)


def test_folds_that_predict_different_families_raise():
    families = iter([UNIT_NORMAL, jn.Poisson()])
    with pytest.raises(ValueError, match=r"Fold 2 predicts Poisson\(\)"):
        jn.cross_validate(
            np.arange(8.0), np.arange(8), fit=lambda x, y: create_predictor(next(families)), folds=2
        )


class SequenceNetwork(nn.Module):
    is_per_step: bool

    @nn.compact
    def __call__(self, x):
        features = x["series"] * x["gain"][:, None, None]
        features = jnp.concatenate([features, x["series"]], -1)
        return features if self.is_per_step else features[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("is_per_step", [False, True])
def test_the_default_fit_is_cross_validated_on_a_pytree(is_per_step, generator):
    x = {"series": generator.normal(size=(120, 3, 1)), "gain": generator.normal(size=120)}
    y = 3 * x["series"][..., 0] + generator.normal(size=(120, 3))
    y = y if is_per_step else y[:, 0]
    options = {"members": 1, "steps": 100, "learning_rate": 0.05, "validation": 0}
    network = SequenceNetwork(is_per_step)
    result = jn.cross_validate(x, y, jn.Normal(), folds=2, network=network, **options)
    assert result.scores["rmse"] < 0.5 * result.baseline_scores["rmse"]
    assert list(jn.explain(result.models[0], x, y).importance) == ["series", "gain"]
