"""Targets of labels, from `fit` to the scores."""

import numpy as np
import pandas as pd
import pytest

import jaxnll as jn

X = np.random.default_rng(0).normal(size=(200, 1))
IS_HIGH = X[:, 0] + 0.3 * np.random.default_rng(1).normal(size=200) > 0
LINEAR = {"network": jn.MLP(()), "members": 1, "steps": 100, "calibrate": False}


@pytest.mark.slow
@pytest.mark.parametrize("fit", [jn.fit_linear, lambda *a, **k: jn.fit(*a, **k, **LINEAR)])
@pytest.mark.parametrize("classes", [(1, 2), ("yes", "no"), (True, False)], ids=str)
def test_labels_that_could_be_numbers_are_scored_as_labels(fit, classes):
    y = np.where(IS_HIGH, classes[1], classes[0])
    dist = fit(X, y, jn.Bernoulli(), classes=classes).predict(X)
    accuracy = np.mean((dist.mean() > 0.5) == IS_HIGH)
    assert accuracy > 0.85
    assert jn.evaluate(dist, y)["accuracy"] == pytest.approx(accuracy)
    assert jn.evaluate(dist[:], y, classes=np.array(classes))["accuracy"] == pytest.approx(accuracy)


def test_a_frame_of_labels_and_numbers_is_rejected():
    with pytest.raises(ValueError, match="Pass a dict"):
        jn.fit(X, pd.DataFrame({"kind": np.where(IS_HIGH, "a", "b"), "size": X[:, 0]}))
