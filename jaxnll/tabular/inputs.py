"""A table's rows as arrays: in their own units, standardised, and summarised."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnll.data.columns import check_dense
from jaxnll.families.arrays import Data, fill_masked
from jaxnll.training.rows import compute_extremes

# The codes of a text column. Its categories follow the first two.
MISSING, UNSEEN, FIRST_LEVEL = 0, 1, 2


class UnscaledInputs(NamedTuple):
    """As `Inputs`, but the numbers are in their own units, with NaN where they are missing."""

    numbers: np.ndarray
    codes: np.ndarray
    effects: np.ndarray | None = None


class Inputs(NamedTuple):
    """Encoded features, as NumPy or JAX arrays.

    Attributes:
        numbers: `(rows, ...)`: an array, or a table's numbers and dates; filled and standardised.
        missing: Which numbers were missing.
        codes: `(rows, text columns)`: 0 if missing, 1 if unseen, and from 2 the categories.
        effects: Target statistics that follow from the rest, for a network that takes them.
    """

    numbers: np.ndarray
    missing: np.ndarray
    codes: np.ndarray
    effects: np.ndarray | None = None

    def replace_numbers(self, numbers: Data) -> Inputs:
        return self._replace(numbers=numbers.reshape(self.numbers.shape))


jax.export.register_namedtuple_serialization(Inputs, serialized_name="jaxnll.Inputs")


class InputStatistics(NamedTuple):
    """Counts and extremes over all training rows, which a sample could miss.

    Attributes:
        low, high: The extremes of each number along the last axis, in its own units.
        missing_counts: How often each of those is missing.
        code_counts: For each text column, the rows with each code.
    """

    row_count: int
    low: np.ndarray
    high: np.ndarray
    missing_counts: np.ndarray
    code_counts: Sequence[np.ndarray]

    @staticmethod
    def from_inputs(x: UnscaledInputs, vocabulary_sizes: Sequence[int]) -> InputStatistics:
        numbers = flatten_leading_axes(x.numbers)
        low, high = compute_extremes(numbers)
        counts = [np.bincount(x.codes[:, i], minlength=n) for i, n in enumerate(vocabulary_sizes)]
        return InputStatistics(len(x.codes), low, high, np.isnan(numbers).sum(0), counts)

    def merge(self, other: InputStatistics) -> InputStatistics:
        return InputStatistics(
            int(self.row_count + other.row_count),
            np.fmin(self.low, other.low),
            np.fmax(self.high, other.high),
            self.missing_counts + other.missing_counts,
            jax.tree.map(np.add, self.code_counts, other.code_counts),
        )


def flatten_leading_axes(numbers: np.ndarray) -> np.ndarray:
    return numbers.reshape(math.prod(numbers.shape[:-1]), numbers.shape[-1])


def flatten_rows[Values: (np.ndarray, jax.Array)](values: Values) -> Values:
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def convert_array(x: Data) -> np.ndarray:
    """`x` as an array of finite numbers, with a row per first index."""
    check_dense("x", x)
    x = fill_masked(x)
    if x.dtype.kind in "Mm":
        raise ValueError("x holds dates or durations. Pass a data frame, whose dates are encoded.")
    if x.dtype.kind not in "biuf":
        try:
            x = x.astype(float)
        except TypeError, ValueError:
            raise ValueError(
                "x holds text. Pass a pandas or Polars frame, whose text is encoded."
            ) from None
    x = x.reshape(-1, 1) if x.ndim < 2 else x
    if not np.isfinite(x).all():
        invalid = np.argwhere(~np.isfinite(x))
        raise ValueError(
            f"x has {len(invalid)} value(s) that are NaN or inf; the first is in row "
            f"{invalid[0, 0]}, column {invalid[0, -1]}. Fill or drop them, or pass a data frame, "
            "whose missing values are handled."
        )
    return x
