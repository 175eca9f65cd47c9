"""Which rows each member holds out for validation."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from jaxnll.training.rows import Rows
from jaxnll.training.sources import PaddedSizes, Source

MAX_FOLD_COUNT = 8
# The limits on the scored rows of one fold, and on the raw outputs of all folds' rows.
MAX_FOLD_ROWS, MAX_HELD_OUT_VALUES = 4096, 2**21


@dataclass(frozen=True)
class ValidationFolds:
    """Groups up to `max_group` fall into `part_count` parts, by their remainder.

    The first `fold_count` parts are folds, and member m holds out fold m modulo `fold_count`.
    """

    fold_count: int = 1
    part_count: int = 1
    max_group: int = -1

    @staticmethod
    def from_source(source: Source, fraction: Any, member_count: int) -> ValidationFolds:
        """Each fold holds `fraction` of the rows: by default an eighth, and at 0 none."""
        fraction = 1 / MAX_FOLD_COUNT if fraction is None else fraction
        if not (isinstance(fraction, Real) and 0 <= float(fraction) <= 0.5):
            raise ValueError(
                f"validation must be (x, y), or a fraction of the rows from 0 to 0.5, not "
                f"{fraction!r}."
            )
        if not fraction:
            return ValidationFolds()
        groups = source.sample.group
        if (group_count := len(np.unique(groups))) < 2:
            raise ValueError(
                "All rows are in one group, so none can be held out. Pass validation=0."
            )
        # Members share a fold in pairs where they can, so that a mixture is what gets calibrated.
        max_count = member_count // 2 if member_count >= 8 else member_count
        max_count = min(MAX_FOLD_COUNT, group_count, int(1 / float(fraction)), max_count)
        fold_count = max(n for n in range(1, max_count + 1) if member_count % n == 0)
        part_count = min(round(1 / float(fraction)), group_count)
        if source.has_groups:
            # A group is held out whole, though only its rows in the sample are scored.
            return ValidationFolds(fold_count, part_count, np.iinfo(np.int64).max)
        max_group = groups[min(len(groups), MAX_FOLD_ROWS * part_count) - 1]
        return ValidationFolds(fold_count, part_count, int(max_group))

    @property
    def holds_out_rows(self) -> bool:
        return self.part_count > 1

    def assign_folds(self, groups: np.ndarray) -> np.ndarray:
        """The fold of each row, or -1."""
        remainder = groups % self.part_count
        is_held_out = (groups <= self.max_group) & (remainder < self.fold_count)
        return np.where(is_held_out, remainder, -1).astype(np.int32)

    def select_held_out(self, source: Source, output_count: int) -> list[Rows]:
        """The rows of each fold that are scored; an empty list if none are held out."""
        if not self.holds_out_rows:
            return []
        sample, folds = source.sample, self.assign_folds(source.sample.group)
        if (folds < 0).all():
            raise ValueError("No rows were left to validate on. Pass more rows, or validation=0.")
        budget = MAX_HELD_OUT_VALUES // (self.fold_count * output_count)
        max_rows = 2 ** int(np.log2(np.clip(budget, 32, MAX_FOLD_ROWS)))
        indices = [np.flatnonzero(folds == fold)[:max_rows] for fold in range(self.fold_count)]
        padding = sample.take(slice(1))._replace(weights=np.zeros(1))
        return [sample.take(index) if len(index) else padding for index in indices]


def compute_padded_sizes(
    source: Source, validation: object, member_count: int, output_count: int
) -> PaddedSizes:
    """The lengths of the arrays in a fit to `source`."""
    fraction = validation if validation is None or isinstance(validation, Real) else 0
    folds = ValidationFolds.from_source(source, fraction, member_count)
    row_counts = [rows.row_count for rows in folds.select_held_out(source, output_count)]
    return PaddedSizes(source.sample.row_count, max(row_counts, default=0))
