import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.evaluation import conformal_interval, conformity_scores
from tests.evaluation.conftest import X_NEW, Y_NEW

MISSPECIFIED = {
    "heavy tails": (jn.Normal().of(loc=0.0, scale=0.1), lambda r, n: r.standard_cauchy(n)),
    "counts": (jn.Poisson().of(mean=300.0), lambda r, n: r.negative_binomial(2, 2 / 302, n)),
    "ties": (jn.Normal().of(loc=1e4, scale=1.0), lambda r, n: 1e4 + r.integers(-1, 2, n) / 3),
    "zeros": (
        jn.Hurdle(jn.Exponential())(np.zeros(2)),
        lambda r, n: r.lognormal(size=n) * (r.random(n) < 0.8),
    ),
    "angles": (jn.VonMises().of(loc=3.0, concentration=2.0), lambda r, n: r.vonmises(2.5, 1, n)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MISSPECIFIED)
def test_conformal_intervals_cover_under_a_misspecified_family(name, generator):
    dist, draw = MISSPECIFIED[name]
    held_out, single_row = dist.broadcast_to((19,)), dist.broadcast_to((1,))
    coverages = []
    for _ in range(300):
        low, high = conformal_interval(
            single_row, conformity_scores(held_out, draw(generator, 19)), 0.8
        )
        new = draw(generator, 200)
        new = low + (new - low) % (2 * np.pi) if name == "angles" else new
        coverages.append(np.mean((low <= new) & (new <= high)))
    # The 16th of 19 scores covers 16 / 20 exactly, and more only through ties.
    assert 0.785 < np.mean(coverages) < {"zeros": 0.9, "ties": 1.01}.get(name, 0.825)


@pytest.mark.parametrize("error", [1, 20])
def test_a_conformal_interval_is_the_held_out_residuals_quantile_for_a_normal(error, generator):
    loc, scale, z = (
        generator.normal(size=99),
        generator.uniform(1, 2, 99),
        generator.normal(size=99),
    )
    dist = jn.Normal().of(loc=loc, scale=scale)
    scores = conformity_scores(dist, loc + error * scale * z)
    half_width = error * np.sort(np.abs(z))[89] * scale
    assert_allclose(
        conformal_interval(dist, scores, 0.9),
        [loc - half_width, loc + half_width],
        atol=3e-4 * error,
    )
    with pytest.raises(ValueError, match="99.5% needs at least 199 held-out rows.*there are 99"):
        conformal_interval(dist, scores, 0.995)
    with pytest.raises(ValueError, match="one ordered value"):
        conformity_scores(jn.Categorical(3)(np.zeros((2, 3))), [0, 1])


def test_a_count_on_an_end_is_inside_and_an_impossible_target_opens_the_interval():
    dist = jn.Poisson().of(mean=np.full(9, 5.0))
    low, high = conformal_interval(dist, conformity_scores(dist, [5] * 8 + [10]), 0.9)
    # P(Y ≥ 10) = 0.032 lies between P(Y ≤ 0) = 0.007 and P(Y ≤ 1) = 0.040.
    assert (low[0], high[0]) == (1, 10)
    low, high = conformal_interval(dist, conformity_scores(dist, [5] * 8 + [-1]), 0.9)
    assert (low[0], high[0]) == (-np.inf, np.inf)


@pytest.mark.slow
def test_a_models_conformal_width_follows_the_input(model):
    low, high = jn.conformal(model, X_NEW[:1000], Y_NEW[:1000]).interval(X_NEW[1000:], 0.9)
    assert_allclose(np.mean((low <= Y_NEW[1000:]) & (Y_NEW[1000:] <= high)), 0.9, atol=0.035)
    assert np.corrcoef(high - low, np.exp(X_NEW.spread[1000:]))[0, 1] > 0.8
