import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn
from jaxnll.evaluation import plots
from jaxnll.evaluation.leaks import is_target_leak
from tests.evaluation.conftest import SMALL_FIT, X_NEW, Y_NEW, X, Y


@pytest.fixture(scope="module")
def explanation(model):
    return jn.explain(model, X_NEW, Y_NEW)


def test_importance_finds_a_column_that_only_moves_the_spread(model, explanation, generator):
    importance, errors = explanation.importance, explanation.standard_errors
    assert (next(iter(importance)), list(importance)[-1], explanation.leaks) == (
        "level",
        "idle",
        [],
    )
    assert importance["spread"] > 5 * errors["spread"]
    assert abs(importance["idle"]) < 0.03
    shuffled = X_NEW.assign(spread=generator.permutation(X_NEW.spread))
    increase = (model.predict(shuffled).nll(Y_NEW) - model.predict(X_NEW).nll(Y_NEW)).mean()
    assert_allclose(importance["spread"], increase, atol=4 * errors["spread"])


def test_effects_show_the_mean_and_the_band_and_can_be_drawn(explanation):
    level, spread, shop = map(explanation.effect, ("level", "spread", "$hop$"))
    assert_allclose(
        level.mean - level.mean.mean(), 2 * (level.values - level.values.mean()), atol=0.2
    )
    widths = spread.high - spread.low
    assert np.ptp(spread.mean) < 0.3
    assert widths[-1] > 3 * widths[0]
    assert list(shop.values) == ["a", "b", "c"]
    assert_allclose(shop.mean - shop.mean[0], [0, 1, 0], atol=0.2)
    figure = Figure()
    first, second, third = figure.subplots(3)
    plots.importance(first, explanation, top=3)
    plots.effect(second, spread)
    plots.effect(third, shop, xlabel="$hop$")
    figure.draw_without_rendering()
    assert [bar.get_width() for bar in first.patches][::-1] == list(
        explanation.importance.values()
    )[:3]
    assert_array_equal(second.lines[0].get_ydata(), spread.mean)
    with pytest.raises(ValueError, match="Did you mean 'level'"):
        explanation.effect("levle")


@pytest.mark.slow
def test_a_column_that_leaks_the_target_is_named(generator):
    x = X.assign(idle=np.exp(Y / 3) + 0.01 * generator.normal(size=600))
    assert jn.explain(jn.fit(x, Y, jn.Normal(), **SMALL_FIT), x, Y).leaks == ["idle"]
    target, outcome = jn.Bernoulli().target, 1.0 * (Y > 1)
    assert is_target_leak(np.where(outcome, generator.normal(size=600), np.nan), outcome, target)
    assert not is_target_leak(X.level.to_numpy(), outcome, target)


@pytest.mark.slow
def test_a_product_with_classes_and_known_values_is_explained(generator):
    family = jn.Product(wins=jn.Binomial(jn.KNOWN), sign=jn.Bernoulli())
    trials = generator.integers(1, 20, 600)
    wins = generator.binomial(trials, jax.nn.sigmoid(2 * X.spread.to_numpy()))
    y, known = {"wins": wins, "sign": np.where(Y > 0, "up", "down")}, {"wins": {"trials": trials}}
    result = jn.cross_validate(X, y, family, known=known, folds=2, **SMALL_FIT)
    assert result.standard_errors["parts"]["sign"]["auc"] < 0.05
    explanation = jn.explain(result.models[0], X, y, known=known)
    assert set(list(explanation.importance)[:2]) == {"level", "spread"}
    assert (np.diff(explanation.effect("spread", "wins").mean) > 0).all()
    assert np.ptp(explanation.effect("level", "sign").probs[:, 1]) > 0.8
