"""Target statistics as inputs: what a category, or a cross of columns, says of the target."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt64

from jaxnll.models.schema import CROSS_KEYS, CROSS_STATISTICS, Arrays, EffectsRecord
from jaxnll.tabular.inputs import Inputs, flatten_rows
from jaxnll.training.hashing import hash_rows

# A training row gets the statistics of the other folds.
CROSS_FIT_FOLD_COUNT = 8


class Factor(NamedTuple):
    """One column as labels: its bins between `edges` or, with none, its own values.

    `column` is its index among the numbers and then the codes.
    """

    column: int
    edges: list[float] | None = None

    def assign_labels(self, matrix: np.ndarray) -> np.ndarray:
        values = matrix[:, self.column]
        # NaN sorts last, and so gets a bin of its own.
        return values if self.edges is None else np.searchsorted([*self.edges, np.inf], values)


def stack_inputs(x: Inputs) -> Float[np.ndarray, "rows columns"]:
    """Standardised numbers, NaN where missing, and then the codes."""
    numbers = np.where(np.asarray(x.missing), np.nan, x.numbers)
    return np.hstack([flatten_rows(numbers), x.codes], dtype=np.float32)


def hash_cells(factors: list[Factor], matrix: np.ndarray) -> UInt64[np.ndarray, " rows"]:
    return hash_rows(*(factor.assign_labels(matrix) for factor in factors))


class FeatureCross(NamedTuple):
    """The statistics of each cell, which is a combination of the factors' labels.

    Attributes:
        keys: The hashes of the cells that training had, sorted.
        statistics: A cell's shrunken mean responses, and last the log of 1 + its row count. The
            last version is from all rows; during a fit, each one before it leaves out a fold.
    """

    factors: list[Factor]
    keys: UInt64[np.ndarray, " cells"]
    statistics: Float[np.ndarray, "versions cells statistics"]

    def look_up(self, matrix: np.ndarray, version: np.ndarray | int) -> np.ndarray:
        keys = hash_cells(self.factors, matrix)
        cells = np.searchsorted(self.keys, keys) % len(self.keys)
        return self.statistics[version, cells] * (self.keys[cells] == keys)[:, None]


class TargetEncoder(NamedTuple):
    """All the crosses. `shape` is padded, so that it does not depend on the rows."""

    crosses: list[FeatureCross]
    shape: tuple[int, int]

    def encode(
        self, x: Inputs, fold: np.ndarray | None = None
    ) -> Float[np.ndarray, "rows crosses statistics"]:
        """Zeros for an unseen cell. With `fold`, no row's statistics hold its own target."""
        matrix = stack_inputs(x)
        effects = np.zeros((len(matrix), *self.shape), np.float32)
        for index, cross in enumerate(self.crosses):
            effects[:, index] = cross.look_up(matrix, -1 if fold is None else fold)
        return effects

    @property
    def row_count(self) -> float:
        """How many rows the statistics come from."""
        return sum(float(np.expm1(c.statistics[-1, :, -1]).sum()) for c in self.crosses[:1])

    def drop_folds(self) -> TargetEncoder:
        """With only the statistics of all rows, which new rows get."""
        crosses = [c._replace(statistics=c.statistics[-1:].copy()) for c in self.crosses]
        return self._replace(crosses=crosses)

    def mask_columns(self, column_count: int) -> Float[np.ndarray, "crosses columns"]:
        """1 where a cross has a column."""
        mask = np.zeros((self.shape[0], column_count), np.float32)
        for index, cross in enumerate(self.crosses):
            mask[index, [factor.column for factor in cross.factors]] = 1
        return mask

    def to_record(self) -> EffectsRecord:
        crosses = [[(f.column, f.edges) for f in cross.factors] for cross in self.crosses]
        return {"crosses": crosses, "shape": self.shape}

    def to_arrays(self) -> Arrays:
        keys = {CROSS_KEYS.format(i): cross.keys for i, cross in enumerate(self.crosses)}
        return keys | {CROSS_STATISTICS.format(i): c.statistics for i, c in enumerate(self.crosses)}

    @staticmethod
    def from_record(record: EffectsRecord, arrays: Arrays) -> TargetEncoder:
        crosses = [
            FeatureCross(
                [Factor(column, edges) for column, edges in factors],
                arrays[CROSS_KEYS.format(index)],
                arrays[CROSS_STATISTICS.format(index)],
            )
            for index, factors in enumerate(record["crosses"])
        ]
        return TargetEncoder(crosses, (record["shape"][0], record["shape"][1]))
