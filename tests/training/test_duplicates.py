"""Telling copies of a row from rows that are equal by chance."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxnll.training.duplicates import find_original_rows


@pytest.mark.parametrize("columns", [1, 5])
@pytest.mark.parametrize("target", ["amount", "class"])
def test_copies_of_a_row_share_a_group(generator, columns, target):
    x = generator.normal(size=(200, columns))
    y = generator.normal(size=200) if target == "amount" else generator.integers(0, 2, 200)
    x[::7, 1:] = np.nan
    source = generator.permutation(1000) % 200
    assert_array_equal(source[find_original_rows(x[source], y[source])], source)
    assert len(set(find_original_rows(x[source], y[source]))) == 200


def test_copies_are_found_among_labels_dates_and_rounded_numbers(generator):
    x = {
        "shop": generator.choice(list("abc"), 200).astype(object),
        "day": np.datetime64("2024-01-01", "us") + generator.integers(0, 300, 200).astype("m8[D]"),
        "price": generator.normal(size=200).round(1),
    }
    y = {"spend": generator.gamma(2, 10, 200).round(2)}
    source = np.r_[np.arange(200), np.arange(30)]
    x, y = ({name: values[source] for name, values in table.items()} for table in (x, y))
    assert_array_equal(find_original_rows(x, y), source)


@pytest.mark.parametrize("target", ["count", "large count", "class", "rule"])
@pytest.mark.parametrize("repeated_columns", [1, 4])
def test_equal_rows_among_few_values_are_separate_observations(generator, target, repeated_columns):
    x = generator.integers(0, 4, (5000, 3)).astype(float)
    y = {
        "count": generator.poisson(1 + x[:, 0]),
        "large count": generator.poisson(1000 * (1 + x[:, 0])),
        "class": generator.random(5000) < 0.03 * (1 + x[:, 0]),
        "rule": x[:, 0] > x[:, 1],
    }[target]
    if target != "rule":
        x = np.tile(x, repeated_columns)
    assert_array_equal(find_original_rows(x, y.astype(float)), np.arange(5000))
