"""Frames as users hold them become the right columns and targets, or a clear message."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from jaxnll.data import columns
from jaxnll.data.columns import to_columns
from jaxnll.data.kinds import get_kind
from jaxnll.data.labels import count_spelling_variants, encode_labels, infer_levels

NAN = np.nan


def create_labels(*texts):
    return np.array(texts, object)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"tags": [["a"], ["b", "c"]]}),
        pd.DataFrame({"tags": [np.ones(2), np.ones(2)]}),
        pd.DataFrame({"tags": [None, {"a": 1}]}),
        pl.DataFrame({"tags": [[1], [2, 3]]}),
        pl.DataFrame({"tags": [{"a": 1}, {"a": 2}]}),
        {"tags": [[1], [2, 3]]},
        {"tags": np.ones((2, 2))},
    ],
)
def test_a_list_or_struct_column_is_rejected_by_name(table):
    with pytest.raises(ValueError, match="'tags' holds lists or records"):
        to_columns(table)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_iso_text_is_read_as_dates_in_training_and_after(frame):
    text = ["2024-01-31", None, "2024-02-01 09:30", "2024-02-02T10:00:00.5Z"]
    dates = np.array([*text[:3], text[3][:-1]], "datetime64[us]")
    table = frame({"day": text, "code": ["2024-13-45"] * 4})
    found = to_columns(table)
    assert_array_equal(found["day"], dates)
    assert found["code"].tolist() == ["2024-13-45"] * 4
    later = to_columns(table, ["day"])["day"]
    assert_array_equal(columns.as_kind("day", later, "date"), dates)
    assert columns.as_kind("day", later, "text")[0] == "2024-01-31"
    with pytest.raises(ValueError, match="'day' holds dates, but row 4 is '2024-02-30'"):
        to_columns(frame({"day": [*text, "2024-02-30"]}))


def test_a_rare_spelling_variant_is_the_same_category():
    seen = to_columns({"city": ["Graz"] * 30 + ["graz", "GRAZ ", "Ko\u0308ln", "K\u00f6ln"]})[
        "city"
    ]
    assert infer_levels(seen) == ["Graz", "K\u00f6ln"]
    assert encode_labels(seen, infer_levels(seen)).tolist() == [0] * 32 + [1, 1]
    assert count_spelling_variants(seen, infer_levels(seen)) == 2


def test_two_spellings_that_are_frequent_are_two_categories():
    levels = infer_levels(create_labels(*["mW"] * 500, *["MW"] * 20, *["a"] * 3, *["A"] * 2))
    assert levels == ["A", "MW", "a", "mW"]
    assert encode_labels(create_labels("mW", "MW", "kW", ""), levels).tolist() == [3, 1, -1, -1]


def test_a_flag_or_a_code_matches_however_it_is_stored():
    flag = pd.Series([False, True])
    stored = [flag, flag.astype("category"), flag.astype("boolean"), flag.astype(str), flag * 1]
    for trained in stored:
        column = columns.to_column("flag", trained)
        for given in stored:
            new = columns.as_kind("flag", columns.to_column("flag", given), get_kind(column))
            found = encode_labels(new, infer_levels(column)) if column.dtype == object else new
            assert found.tolist() == [0, 1]
    assert encode_labels(np.array([501.0, NAN]), ["00501", "10001"]).tolist() == [0, -1]
    with pytest.raises(ValueError, match="'a' was a number in training.* such as 'oops'"):
        columns.as_kind("a", create_labels("1", "oops"), "number")


def test_rows_are_not_paired_against_their_index():
    frame = pd.DataFrame({"a": [3, 1, 2], "y": [1, 2, 3]})
    columns.check_same_index(x=frame, y={"y": frame.y}, weights=[1, 2, 3], groups=None)
    with pytest.raises(ValueError, match="index of y\\['y'\\] differs from that of x"):
        columns.check_same_index(x=frame.sort_values("a"), y={"y": frame.y})
