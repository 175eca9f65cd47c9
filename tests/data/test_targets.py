"""Converting targets to numbers and classes."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import jaxnll as jn
from jaxnll.data.targets import as_numbers, encode_targets, learn_classes

NAN = np.nan


@pytest.mark.parametrize(
    "y",
    [
        pd.Series(pd.to_timedelta([1, None, 0], unit="s")),
        np.array([1000, "NaT", 0], "timedelta64[ms]"),
        pd.Series([True, None, False], dtype="boolean"),
        pd.array([True, None, False], dtype="boolean"),
        pd.Series([1, None, 0], dtype="Int64"),
        pl.Series([True, None, False]),
        np.ma.array([1, 5, 0], mask=[0, 1, 0]),
        [1, None, 0],
    ],
)
def test_a_null_in_any_type_is_a_missing_target(y):
    assert_array_equal(as_numbers({"part": y})["part"], [1, NAN, 0])


GRADES = pd.Series(pd.Categorical(["top", None, "low"], ["low", "mid", "top"], ordered=True))


@pytest.mark.parametrize(
    ("y", "family", "classes", "numbers"),
    [
        (["NA", "EU", None, "APAC"], None, ["APAC", "EU", "NA"], [2, 1, NAN, 0]),
        (pl.Series(["Yes", "no"]), jn.Bernoulli(), ["no", "Yes"], [1, 0]),
        (GRADES, jn.Ordinal(3), ["low", "mid", "top"], [2, NAN, 0]),
        (np.array(["10", "9", "2"]), jn.Ordinal(3), ["2", "9", "10"], [2, 1, 0]),
        (pd.Series([0, 2], dtype="category"), jn.Categorical(3), None, [0, 2]),
        (["1.5", "2"], jn.Normal(), None, [1.5, 2]),
        ([["a", "b"], ["b", "a"]], jn.PlackettLuce(2), ["a", "b"], [[0, 1], [1, 0]]),
    ],
)
def test_labels_become_classes(y, family, classes, numbers):
    assert learn_classes(y, family) == classes
    assert_array_equal(encode_targets(y, classes), numbers)


def test_each_part_has_its_own_classes():
    y = {"size": [1.5, 2.0], "grade": ["b", "a"]}
    family = jn.Product(size=jn.Gamma(), grade=jn.Ordinal(2))
    classes = learn_classes(y, family, {"grade": ["b", "a"]})
    np.testing.assert_equal(encode_targets(y, classes), {"size": [1.5, 2], "grade": [0, 1]})


@pytest.mark.parametrize(
    ("y", "family", "classes", "message"),
    [
        (list("abc"), jn.Bernoulli(), None, "does not fit the 3 classes"),
        (list("abc"), jn.Ordinal(3), None, "lowest first"),
        (list("abc"), jn.Normal(), None, "text such as 'a'"),
        (list("aa"), None, None, "at least 2"),
        (list("abc"), None, list("ab"), "In row 2 of y: Unknown class 'c'"),
        (np.array(["2024-01-01"], "M8[D]"), None, None, "holds dates"),
    ],
)
def test_labels_that_are_invalid_are_rejected(y, family, classes, message):
    with pytest.raises(ValueError, match=message):
        encode_targets(y, learn_classes(y, family, classes))


@pytest.mark.parametrize("wrap", [pd.Series, lambda values: values])
@pytest.mark.parametrize("grades", [[2, 1, 0], ["low", "middle", "high"]])
def test_an_ordered_categorical_keeps_its_order(wrap, grades):
    y = wrap(pd.Categorical(grades[::-1], grades, ordered=True))
    assert learn_classes(y, jn.Ordinal(3)) == list(map(str, grades))
