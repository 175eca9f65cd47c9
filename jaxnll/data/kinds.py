"""The three kinds of column: numbers, dates and labels."""

from typing import Literal

import numpy as np

Kind = Literal["number", "date", "text"]
# float64 with NaN, datetime64 with NaT, or str objects with "" where a value is missing.
Columns = dict[str, np.ndarray]


def check_rows(
    column: str, values: np.ndarray, is_invalid: np.ndarray, first_row: int, hint: str
) -> None:
    if is_invalid.any():
        value = "no value" if is_missing(values[is_invalid])[0] else values[is_invalid][0]
        raise ValueError(
            f"Column {column!r} has {value} in row {is_invalid.argmax() + first_row}. {hint}."
        )


def get_kind(values: np.ndarray) -> Kind:
    kinds: dict[str, Kind] = {"f": "number", "M": "date"}
    return kinds.get(values.dtype.kind, "text")


def is_missing(values: np.ndarray) -> np.ndarray:
    return values == "" if get_kind(values) == "text" else np.isnan(values)
