"""How each column of a table is encoded."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnll.data.cell_formats import ColumnFormat
from jaxnll.data.columns import as_kind
from jaxnll.data.kinds import get_kind, is_missing
from jaxnll.data.labels import encode_labels, infer_levels
from jaxnll.models.schema import ColumnRecord
from jaxnll.tabular.inputs import FIRST_LEVEL, MISSING, UNSEEN

CYCLE_DAYS = {"day": 1.0, "week": 7.0, "year": 365.2425}
MAX_LEVEL_COUNT = 1_000_000


@dataclass(frozen=True)
class ColumnSchema:
    """Text is encoded as a code, and any other column as numbers.

    Attributes:
        kind: "number", "date" or "text".
        has_missing: Whether some value was missing in training.
        levels: The categories of text.
        cycles: The cycles of a date that the training rows cover.
        format: How the training table wrote the values, and the clock that the cycles follow.
    """

    name: str
    kind: Any
    has_missing: bool
    levels: list[str] = dataclasses.field(default_factory=list)
    cycles: list[str] = dataclasses.field(default_factory=list)
    format: ColumnFormat = ColumnFormat()

    @staticmethod
    def infer(name: str, values: np.ndarray, column_format: ColumnFormat) -> ColumnSchema:
        missing = is_missing(values)
        column = ColumnSchema(name, get_kind(values), bool(missing.any()), format=column_format)
        if column.kind == "text":
            if len(levels := infer_levels(values)) > MAX_LEVEL_COUNT:
                raise ValueError(
                    f"Column {name!r} has {len(levels):,} categories, and the limit is "
                    f"{MAX_LEVEL_COUNT:,}. Leave it out, or group its rare values."
                )
            return dataclasses.replace(column, levels=levels)
        if column.kind == "number" or missing.all():
            return column
        # A cycle is of use if the rows cover it and do not all fall on one point of it.
        days = _convert_to_days(values[~missing])
        cycles = [
            cycle
            for cycle, length in CYCLE_DAYS.items()
            if np.ptp(days) > 0.9 * length and np.ptp(days % length) > 1e-6
        ]
        return dataclasses.replace(column, cycles=cycles)

    @property
    def number_names(self) -> list[str]:
        waves = [f"{self.name} {cycle} {wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [] if self.kind == "text" else [self.name, *waves]

    def encode_numbers(self, values: np.ndarray) -> list[np.ndarray]:
        """For a date: the trend, then a sine and a cosine for each cycle."""
        if self.kind == "text":
            return []
        values = as_kind(self.name, values, self.kind)
        if self.kind == "date":
            days = _convert_to_days(values)
            angles = [2 * np.pi * days / CYCLE_DAYS[cycle] for cycle in self.cycles]
            return [days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]
        if np.isinf(values).any():
            raise ValueError(
                f"Column {self.name!r} holds inf. Replace it, or leave the cell empty."
            )
        return [values]

    def encode_text(self, values: np.ndarray) -> np.ndarray:
        index = encode_labels(values, self.levels)
        return np.where(
            is_missing(values), MISSING, np.where(index < 0, UNSEEN, index + FIRST_LEVEL)
        )

    def to_record(self) -> ColumnRecord:
        return {
            "name": self.name,
            "kind": self.kind,
            "gaps": self.has_missing,
            "levels": self.levels,
            "cycles": self.cycles,
            "format": {
                "decimal": self.format.decimal,
                "unit": self.format.unit,
                "date_format": self.format.date_format,
                "century_start": self.format.century_start,
                "time_zone": self.format.time_zone,
            },
        }

    @staticmethod
    def from_record(record: ColumnRecord) -> ColumnSchema:
        saved = record["format"]
        dates = saved["date_format"], saved["century_start"], saved["time_zone"]
        column_format = ColumnFormat(saved["decimal"], saved["unit"], *dates)
        categories = record["levels"], record["cycles"]
        return ColumnSchema(
            record["name"], record["kind"], record["gaps"], *categories, column_format
        )


def _convert_to_days(dates: np.ndarray) -> np.ndarray:
    return (dates - np.datetime64(0, "us")) / np.timedelta64(1, "D")
