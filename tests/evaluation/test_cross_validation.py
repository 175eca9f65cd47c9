import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxnll as jn
from tests.evaluation.conftest import SMALL_FIT, X_NEW, Y_NEW, X, Y, create_table


def test_each_row_is_predicted_by_a_plain_fit_to_the_others(result):
    assert_array_equal(result.rows, np.arange(600))
    assert result.scores == jn.evaluate(result.distribution, Y)
    train, test = result.folds[1]
    single_fit = jn.fit(X.iloc[train], Y[train], jn.Normal(), **SMALL_FIT)
    assert_allclose(result.distribution.raw[test], single_fit.predict(X.iloc[test]).raw, atol=1e-4)
    assert_allclose(result.baseline.raw[test[0]], single_fit.baseline().raw, atol=1e-4)
    fold_crps = [scores["crps"] for scores in result.fold_scores]
    assert_allclose(result.standard_errors["crps"], stats.sem(fold_crps))
    assert result.scores["nll"] < result.baseline_scores["nll"] - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [SMALL_FIT, {}], ids=["MLP", "default"])
def test_folds_roll_forward_through_many_series_and_compile_once(sizes, compilations, monkeypatch):
    def fit_and_count(*arguments, **options):
        model = jn.fit(*arguments, **options)
        compilation_counts.append(len(compilations))
        return model

    compilation_counts = []
    monkeypatch.setattr("jaxnll.evaluation.cross_validation.fit_model", fit_and_count)
    day = np.arange(600) // 3
    # The last period has a category, and a gap, that no fit has seen.
    x = X.assign(**{"$hop$": np.where(day > 190, "d", X["$hop$"])}, idle=X.idle.mask(day > 195))
    options = sizes | {"steps": 10}
    result = jn.cross_validate(x, Y, jn.Normal(), folds=3, time=day, groups="$hop$", **options)
    assert compilation_counts == [compilation_counts[0]] * 3
    assert all(day[train].max() < day[test].min() for train, test in result.folds)
    assert_array_equal(result.rows, np.arange(150, 600))
    assert result.distribution.shape == (450,)


def test_groups_and_copies_are_tested_whole():
    groups, one_step = np.arange(600) // 50, SMALL_FIT | {"steps": 1}
    result = jn.cross_validate(X, Y, jn.Normal(), folds=3, groups=groups, **one_step)
    assert not any(set(groups[train]) & set(groups[test]) for train, test in result.folds)
    copies = np.tile(np.arange(200), 3)
    result = jn.cross_validate(X.iloc[copies], Y[copies], jn.Normal(), folds=3, **one_step)
    assert not any(set(copies[train]) & set(copies[test]) for train, test in result.folds)


@pytest.mark.slow
def test_long_ids_stay_apart_and_a_first_period_may_hold_one_time(generator):
    x, y = generator.normal(size=(90, 1)), generator.normal(size=90)
    options = {"folds": 2, **SMALL_FIT, "steps": 2}
    by_id = jn.cross_validate(x, y, jn.Normal(), groups=10**18 + np.arange(90) // 3, **options)
    assert [len(fold.test) for fold in by_id.folds] == [45, 45]
    by_year = jn.cross_validate(x, y, jn.Normal(), time=np.arange(90) // 30, **options)
    assert [len(fold.train) for fold in by_year.folds] == [30, 60]


@pytest.mark.slow
def test_a_fold_may_lack_a_class():
    labels = np.where(np.arange(600) == 7, "rare", np.where(Y > 0, "up", "down"))
    result = jn.cross_validate(X, labels, folds=3, **SMALL_FIT)
    assert result.classes == ["down", "rare", "up"]
    assert result.scores["nll"] < result.baseline_scores["nll"] < np.inf
    assert jn.evaluate(result.models[0].predict(X), labels)["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": "$hop$"}, "5 folds need 5 groups, but there are only 3"),
        ({"folds": 1}, "at least 2"),
        ({"time": np.r_[np.nan, np.arange(599)]}, "no value in row 0"),
        ({"time": np.arange(5)}, "one per row"),
        ({"y": np.arange(600) == 7, "family": jn.Bernoulli()}, r"rows of fold \d: y is constant"),
        ({"folds": [(np.arange(400), np.arange(300, 600))] * 2}, "none that they also train on"),
    ],
)
def test_impossible_folds_raise_before_any_fit(arguments, message, compilations):
    with pytest.raises(ValueError, match=message):
        jn.cross_validate(**{"x": X, "y": Y, "family": jn.Normal()} | arguments)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 8])
def test_a_fit_to_all_rows_stays_calibrated(members):
    x, y = create_table(2, 2000)
    model = jn.fit(x, y, jn.Normal(), refit=True, **SMALL_FIT | {"members": members, "steps": 1000})
    result = jn.evaluate(model.predict(X_NEW), Y_NEW)
    assert_allclose([result["coverage_50"], result["coverage_90"]], [0.5, 0.9], atol=0.045)
