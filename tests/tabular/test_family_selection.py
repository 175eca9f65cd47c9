"""The default family, and the candidates for a comparison."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxnll as jn
from jaxnll.data.targets import learn_classes
from jaxnll.tabular.family_selection import (
    choose_default_family,
    choose_family,
    choose_target_family,
    describe_measure,
    list_candidate_families,
)

random = np.random.default_rng(0)

SIZES = random.lognormal(size=1000)

CHOICES = {
    "Bernoulli()": SIZES > 1,
    "Spline(bins=10)": SIZES - 1,
    "Mixture(Gamma(), 3)": (1000 * SIZES).round() + 1,
    "Hurdle(Mixture(Gamma(), 3))": SIZES * (SIZES > 0.1),
    "Transformed(Mixture(Gamma(), 3), Affine(0": -SIZES,
    "Mixture(Beta(), 2)": SIZES / (1 + SIZES),
    "Hurdle(Transformed(Hurdle(Mixture(Beta(), 2))": np.clip(SIZES - 0.5, 0, 1),
    "Transformed(Categorical(10), Affine(0.5, 0.5": random.integers(1, 11, 1000) / 2,
    "Discretized(Spline(bins=10), low=0": random.poisson(3, 1000),
    "Discretized(Spline(bins=10))": random.normal(0, 5, 1000).round(),
    "Censored(Weibull())": np.c_[SIZES, np.where(SIZES > 2, np.inf, SIZES)],
    "MultivariateNormal(2)": random.normal(size=(1000, 2)),
}


@pytest.mark.parametrize("name", CHOICES)
def test_the_family_holds_to_the_targets_support(name):
    y = CHOICES[name].astype(float)
    family = choose_family(y).family
    assert repr(family).replace("shift=", "").replace("scale=", "").startswith(name)
    family.validate(y)


@given(
    st.lists(st.integers(-40, 40), min_size=2, max_size=8), st.sampled_from([1, 0.5, 0.1, 5, 25])
)
def test_the_chosen_family_accepts_the_targets(values, step):
    y = np.repeat(values, np.arange(len(values)) * 7 + 1) * float(step)
    choose_family(y).family.validate(y)


@pytest.mark.parametrize(
    ("columns", "family"),
    [
        (["abc"], jn.Independent(jn.Categorical(3), 1)),
        (["abc", "abb"], jn.Independent(jn.Categorical(3), 2)),
        (["abc", "bca", "cab"], jn.PlackettLuce(3)),
    ],
)
def test_columns_of_labels_are_a_ranking_only_if_no_row_repeats_one(columns, family):
    y = pd.DataFrame({f"y{i}": list(column) for i, column in enumerate(columns)})
    assert choose_default_family(y, learn_classes(y, None), None, None).family == family


def test_a_row_of_weight_zero_does_not_decide_the_family():
    y = np.r_[SIZES > 1, -999]
    assert choose_default_family(y, None, y >= 0, None).family == jn.Bernoulli()


@pytest.mark.parametrize(
    ("values", "options", "alternative"),
    [
        (SIZES - 1, {}, "student_t"),
        (random.poisson(3, 100), {}, "negative_binomial"),
        (random.poisson(3, 100), {"exposure": "ones"}, "poisson"),
        (random.normal(0, 5, 200).round(), {}, "discretized(normal, step=1)"),
        (random.integers(1, 11, 200) / 2, {}, "discretized(normal, step=0.5)"),
        (SIZES / (1 + SIZES), {}, "beta"),
        (np.clip(SIZES - 0.5, 0, 1), {}, "hurdle(transformed(hurdle(beta), affine(1, -1)))"),
        (SIZES, {}, "gamma"),
        (SIZES, {"family": "exponential"}, "exponential"),
        (SIZES * (SIZES > 1), {}, "hurdle(gamma)"),
        (SIZES * (SIZES > 1), {"exposure": "ones"}, "hurdle(gamma)"),
        ([250_000, 900_000], {}, "gamma"),
        (SIZES, {"event": "event"}, "log_normal"),
        (SIZES, {"censored_below": 0.5}, "normal"),
        ([10, 350], {"degrees": True}, "mixture(von_mises, 2)"),
    ],
)
def test_candidates_start_with_the_default_and_are_comparable(values, options, alternative):
    values = np.array(values, float)
    table = {"y": values, "event": np.arange(len(values)) % 2, "ones": np.ones(len(values))}
    target = jn.TargetColumns(["y"], **options)
    y = target.values(table)
    candidates = [target.with_family(text) for text in list_candidate_families(target, y)]
    assert candidates[0] == target.with_family(repr(choose_target_family(target, y).family))
    assert target.with_family(alternative) in candidates[1:]
    assert len({describe_measure(candidate.parsed) for candidate in candidates}) == 1
    for candidate in candidates:
        assert len(candidate.values(table)) == len(values)


def test_candidates_for_a_vector():
    y = random.normal(size=(100, 2))
    candidates = list_candidate_families(jn.TargetColumns(["a", "b"]), y)
    assert candidates[0] == repr(jn.MultivariateNormal(2))
    assert repr(jn.Independent(jn.StudentT(), 2)) in candidates


def test_times_beside_an_event_flag_are_not_taken_for_two_targets(generator):
    pairs = np.c_[generator.exponential(50, 40), np.arange(40) % 2]
    dist = jn.Censored(jn.Weibull())(np.zeros((40, 2)))
    for call in (choose_family, partial(jn.evaluate, dist), lambda y: jn.evaluate(dist, y[:, 0])):
        with pytest.raises(ValueError, match=r"np.c_\[time, np.where\(event"):
            call(pairs)
