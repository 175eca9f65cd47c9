"""A target that is spread over a table's columns: with an event, an exposure or a unit."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from jaxnll.data.kinds import Columns, check_rows
from jaxnll.data.labels import MISSING_VALUES, encode_labels, is_number
from jaxnll.data.targets import check_classes, encode_targets
from jaxnll.families.base import Family
from jaxnll.families.catalog import parse_family
from jaxnll.families.combinators.censored import Censored
from jaxnll.families.combinators.independent import Independent
from jaxnll.imports import check_signature, import_object, is_import_path, report_user_errors


def resolve_family(
    text: str, class_count: int = 0, column_count: int = 0, known: Collection[str] = ()
) -> Family:
    """As `parse_family`; or, for an import path, the family that it names or returns."""
    if not is_import_path(text):
        return parse_family(text, class_count, column_count, known)
    if not isinstance(family := import_object(text), Family):
        check_signature(text, family)
        with report_user_errors(repr(text)):
            family = family()
    if not isinstance(family, Family):
        raise ValueError(f"{text!r} gave a {type(family).__name__}, expected a family.")
    return family


@dataclass(frozen=True)
class TargetColumns:
    """Which columns make up a target, and how. It is a config's `[targets.NAME]`.

    Attributes:
        columns: One, or several for a vector, a ranking or the two ends of a range.
        family: The family's text or import path. If it is None, the values are read unchecked.
        classes: The labels, in order.
        degrees: Whether an angle is in degrees.
        missing: Values that mean "not observed".
        exposure: The column that the mean is proportional to.
        known: The column of each parameter that is known for each row.
        event: The column that is 1 for an event, and 0 for a right-censored row.
        censored_below, censored_above: Values at or past these are cut off.
        shape: The shape of each row's value, if the one column is an array of rank 2 or more.
    """

    columns: list[str] = field(default_factory=list)
    family: str | None = None
    classes: list[str] | None = None
    degrees: bool = False
    missing: list[float] = field(default_factory=list)
    exposure: str | None = None
    known: dict[str, str] = field(default_factory=dict)
    event: str | None = None
    censored_below: float | None = None
    censored_above: float | None = None
    shape: list[int] | None = None

    @cached_property
    def parsed(self) -> Family | None:
        return self._wrap_family(resolve_family(self.family)) if self.family else None

    def _wrap_family(self, family: Family) -> Family:
        """Censored for ranges, and independent over an array's axes that it does not span."""
        if self.is_cut and family.target.kind != "range":
            return Censored(family)
        position_rank = len(self.shape or ()) - len(family.target.shape)
        if self.shape and position_rank > 0:
            return Independent(family, tuple(self.shape[:position_rank]))
        return family

    @property
    def is_cut(self) -> bool:
        """Whether one column of values stands for ranges."""
        return (self.event, self.censored_below, self.censored_above) != (None, None, None)

    @property
    def known_kinds(self) -> dict[str, str]:
        """The columns that a prediction needs besides the features."""
        return {name: "number" for name in (self.exposure, *self.known.values()) if name}

    @property
    def kinds(self) -> dict[str, str]:
        """Every column that the target needs, and how to read it."""
        value_kinds = dict.fromkeys(self.columns, "label" if self.classes else "number")
        return self.known_kinds | value_kinds | ({self.event: "number"} if self.event else {})

    def with_family(self, text: str) -> TargetColumns:
        """A copy with the family `text`, sized to the columns and censored if `is_cut`."""
        width = self.shape[-1] if self.shape else len(self.columns)
        family = self._wrap_family(resolve_family(text, len(self.classes or ()), width, self.known))
        target = family.target
        if self.classes:
            check_classes(self.classes, family, f"column {self.columns[0]!r}")
        column_count = 1 if self.is_cut else int(np.prod(target.shape))
        is_partial_ranking = target.kind == "ranking" and len(self.columns) < column_count
        if self.shape and (self.is_cut or target.shape != tuple(self.shape)):
            raise ValueError(
                f"{family} needs a target of shape {target.shape} per row, but "
                f"{self.columns[0]!r} has {tuple(self.shape)}."
            )
        if target.parts or not (
            self.shape or len(self.columns) == column_count or is_partial_ranking
        ):
            raise ValueError(
                f"{family} needs {column_count} column(s), but has {self.columns}. List them in "
                "the target's `columns`, or give each its own [targets.NAME]."
            )
        has_log_mean = any(output.location == "log" for output in family.outputs)
        if self.exposure and not has_log_mean and any(output.softplus for output in family.outputs):
            raise ValueError(
                f"The mean of {family} cannot be proportional to an exposure under the softplus "
                "link. Leave the link out."
            )
        if set(family.known_names) != self.known.keys() - {"offset"}:
            raise ValueError(
                f"{family} takes {list(family.known_names)} with each row, but the target's "
                f'`known` names {list(self.known)}. Write it like known = {{trials = "column"}}.'
            )
        return replace(self, family=text if is_import_path(text) else repr(family))

    def means_missing(self, label: str) -> bool:
        """Whether a label that is not among the classes stands for no value."""
        is_listed = is_number(label) and float(label) in self.missing
        return is_listed or label.lower() in MISSING_VALUES

    def known_values(self, table: Columns, first_row: int = 0) -> dict[str, np.ndarray]:
        """What `fit` and `predict` take as `known`. An exposure is the offset, as its log."""
        values = {name: table[column] for name, column in self.known.items()}
        for name, column in self.known.items():
            hint = f"It gives the target's {name}, so every row needs a value"
            check_rows(column, values[name], np.isnan(values[name]), first_row, hint)
        if self.exposure:
            exposure = table[self.exposure]
            is_invalid = ~((exposure > 0) & (exposure < np.inf))
            hint = "An exposure must be above 0; drop such rows"
            check_rows(self.exposure, exposure, is_invalid, first_row, hint)
            values["offset"] = values.get("offset", 0) + np.log(exposure)
        return values

    def values(self, table: Columns, first_row: int = 0) -> np.ndarray:
        """`fit`'s `y`, of shape `(rows, *event_shape)`, checked against the family if there is one.

        `table` is the result of `to_columns`. Error messages number its rows from `first_row`.
        """
        parts = [self._encode_column(column, table[column], first_row) for column in self.columns]
        target = self.parsed.target if self.parsed else None
        kind = target.kind if target else None
        is_array = len(parts) > 1 or (target and target.shape and not self.is_cut)
        y = np.stack(parts, -1) if is_array and not self.shape else parts[0]
        if self.degrees:
            y = np.radians(y)
        elif kind == "angle":
            hint = "Angles are read as radians; for degrees, set degrees = true (--degrees)"
            check_rows(self.columns[0], parts[0], np.abs(parts[0]) > 4 * np.pi, first_row, hint)
        if self.is_cut:
            y = self._build_ranges(y, table, first_row)
        elif kind == "range":
            # One empty cell is an open end; two are a missing target.
            y = np.where(np.isnan(y) & ~np.isnan(y[:, ::-1]), np.array([[-np.inf, np.inf]]), y)
        elif self.classes and is_array and kind in ("ranking", None):
            y = np.where(np.isnan(y) & ~np.isnan(y).all(-1, keepdims=True), -1, y)
        elif target:
            y = y.reshape(len(y), *target.shape)
        if family := self.parsed:
            name = f"Column {', '.join(map(repr, self.columns))}"
            known = self.known_values(table, first_row) or None
            family.validate(y, family.observed(y), known=known, name=name, first_row=first_row)
        return y

    def _encode_column(self, column: str, values: np.ndarray, first_row: int) -> np.ndarray:
        if not self.classes:
            return np.where(np.isin(values, self.missing), np.nan, values)
        values = values.copy()
        for label in filter(
            self.means_missing, set(values[encode_labels(values, self.classes) < 0])
        ):
            values[values == label] = ""
        return encode_targets(values, self.classes, f"column {column!r}", first_row)

    def _build_ranges(self, y: np.ndarray, table: Columns, first_row: int) -> np.ndarray:
        low, high = y.copy(), y.copy()
        if self.event:
            event = table[self.event]
            is_invalid = ~np.isin(event, (0, 1)) & ~np.isnan(y)
            hint = "Use 1 where the event was seen and 0 where not; if unknown, drop the row"
            check_rows(self.event, event, is_invalid, first_row, hint)
            high[(event == 0) & ~np.isnan(y)] = np.inf
        if (lower_limit := self.censored_below) is not None:
            low[y <= lower_limit], high[y <= lower_limit] = -np.inf, lower_limit
        if (upper_limit := self.censored_above) is not None:
            low[y >= upper_limit], high[y >= upper_limit] = upper_limit, np.inf
        return np.stack([low, high], -1)
