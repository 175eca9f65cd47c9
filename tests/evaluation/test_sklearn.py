import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxnll as jn
from jaxnll.sklearn import NLLClassifier, NLLRegressor

SMALL = {"members": 1, "steps": 200, "quick": True, "settings": {"network": jn.MLP((8,), 0)}}
at_import = np.random.default_rng(0)
SIZE = np.where(at_import.random(300) < 0.1, np.nan, at_import.normal(size=300))
FRAME = pd.DataFrame({"size": SIZE, "colour": at_import.choice(["red", "blue"], 300)})
TRUTH = np.c_[np.nan_to_num(SIZE, nan=2), 3 * (FRAME.colour == "red")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    ("estimator", "family"), [(NLLRegressor, jn.Normal()), (NLLClassifier, None)]
)
def test_scikit_learns_estimator_checks(estimator, family):
    # The parts that no check looks at are switched off.
    settings = {
        "learning_rate": 0.05,
        "validation": 0,
        "beta": 0,
        "average": False,
        "batch_size": 16,
    }
    model = estimator(family, hidden=(), members=1, steps=200, settings=settings)
    unequal = {"check_sample_weight_equivalence_on_dense_data": "Batches are drawn at random."}
    results = check_estimator(model, expected_failed_checks=unequal, on_fail=None)
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.slow
def test_estimators_in_a_pipeline():
    x, y = load_wine(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), NLLClassifier(**SMALL))
    assert cross_val_score(pipeline, x, np.array(["a", "b", "c"])[y], cv=2).min() > 0.85
    regressor = NLLRegressor(jn.Gamma(), **SMALL).fit(x[:, 1:], x[:, 0])
    assert_allclose(
        regressor.predict_distribution(x[:, 1:]).params["mean"],
        regressor.predict(x[:, 1:]),
        rtol=1e-6,
    )


@pytest.mark.slow
def test_regressor_accepts_text_missing_values_weights_and_several_targets(generator):
    weights = generator.integers(0, 4, 300)
    y = TRUTH + 0.1 * generator.normal(size=(300, 2)) + 50 * (weights == 0)[:, None]
    for x in (FRAME, FRAME.to_numpy(), np.c_[SIZE, FRAME.colour == "red"]):
        fitted = NLLRegressor(jn.Normal(), **SMALL).fit(x, y, sample_weight=weights)
        assert fitted.score(x, TRUTH) > 0.95


@pytest.mark.slow
def test_a_regressor_with_no_family_lets_fit_choose(generator):
    y = np.exp(TRUTH[:, 1] / 3) * generator.gamma(20, 1 / 20, 300)
    fitted = NLLRegressor(hidden=(8,), quick=True).fit(FRAME, y)
    assert fitted.model_.family.support.low == 0
    assert fitted.score(FRAME, y) > 0.7


@pytest.mark.slow
def test_classifier_keeps_ordinal_order_and_accepts_several_targets():
    names = ["low", "mid", "high"]
    grades = pd.Series(pd.cut(TRUTH[:, 0], [-9, -0.5, 0.5, 9], labels=names))
    fitted = NLLClassifier(jn.Ordinal(3), **SMALL).fit(FRAME, grades.mask(grades.index < 5))
    assert list(fitted.classes_) == sorted(names)
    assert fitted.score(FRAME, grades) > 0.85
    assert (np.array(names)[fitted.predict_distribution(FRAME).mode()] == grades).mean() > 0.85
    both = pd.DataFrame({"grade": grades, "colour": FRAME.colour})
    fitted = NLLClassifier(**SMALL).fit(FRAME, both)
    assert [probs.shape for probs in fitted.predict_proba(FRAME)] == [(300, 3), (300, 2)]
    assert (fitted.predict(FRAME) == both.to_numpy()).mean() > 0.9


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.slow
def test_offset_weights_and_groups_are_routed_to_fit_and_score(metadata_routing, generator):
    x, offset = generator.normal(size=(300, 1)), generator.uniform(0, 5, 300)
    y = generator.poisson(np.exp(0.5 * x[:, 0] + offset))
    weights, groups = generator.uniform(0.5, 2, 300), np.arange(300) // 5
    metadata = {"offset": offset, "sample_weight": weights, "groups": groups}
    scaler = StandardScaler().set_fit_request(sample_weight=False)
    pipeline = make_pipeline(scaler, NLLRegressor(jn.Poisson(), **SMALL))
    folds = GroupKFold(2)
    result = cross_validate(pipeline, x, y, cv=folds, params=metadata, return_estimator=True)
    for index, (_, test) in enumerate(folds.split(x, y, groups)):
        predicted = result["estimator"][index].predict(x[test], offset=offset[test])
        expected = r2_score(y[test], predicted, sample_weight=weights[test])
        assert_allclose(result["test_score"][index], expected)
        assert expected > 0.9

    grid = {"nllregressor__random_state": [0]}
    search = GridSearchCV(pipeline, grid, cv=folds).fit(x, y, **metadata)
    assert_allclose(search.best_score_, result["test_score"].mean())
    assert search.score(x, y, offset=offset) > 0.9
    with pytest.raises(ValueError, match="offset is None.*enable_metadata_routing"):
        search.score(x, y)


@pytest.mark.slow
def test_known_values_in_a_frame_are_split_into_folds(metadata_routing, generator):
    x, trials = generator.normal(size=(300, 1)), generator.integers(1, 200, 300)
    wins = generator.binomial(trials, 1 / (1 + np.exp(-x[:, 0])))
    y = pd.DataFrame({"size": x[:, 0] + 0.1 * generator.normal(size=300), "wins": wins})
    known = pd.DataFrame({"wins.trials": trials})
    regressor = NLLRegressor(jn.Product(wins=jn.Binomial(jn.KNOWN), size=jn.Normal()), **SMALL)
    assert cross_val_score(regressor, x, y, cv=2, params={"known": known}).min() > 0.9
    with pytest.raises(ValueError, match="pass known as a data frame"):
        NLLRegressor(jn.Binomial(jn.KNOWN)).fit(x[:150], wins[:150], known={"trials": trials})


@pytest.mark.slow
def test_a_classifier_is_scored_with_its_offset(metadata_routing, generator):
    x, offset = generator.normal(size=(300, 1)), generator.normal(0, 8, 300)
    y = np.where(generator.logistic(x[:, 0] + offset) > 0, "yes", "no")
    classifier = NLLClassifier(jn.Bernoulli(), **SMALL)
    assert cross_val_score(classifier, x, y, cv=KFold(2), params={"offset": offset}).min() > 0.85
