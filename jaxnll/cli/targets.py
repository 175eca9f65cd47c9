"""A run's targets: their classes as a file shows them, and several of them as one `Product`."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from jaxtyping import PyTree

from jaxnll.data.files.arrays import AnyTable
from jaxnll.data.kinds import Columns
from jaxnll.data.labels import (
    BOOLEANS,
    MISSING_LABELS,
    encode_labels,
    infer_levels_from_counts,
    is_number,
    normalize_value,
)
from jaxnll.data.target_columns import TargetColumns, resolve_family
from jaxnll.data.targets import (
    MAX_CLASS_COUNT,
    check_classes,
    check_not_dates,
    infer_classes,
    takes_classes,
)
from jaxnll.families.base import Family
from jaxnll.families.combinators.product import Product
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known


def _count_labels(table: AnyTable, target: TargetColumns) -> Counter[str]:
    counts = (Counter(table.count_labels(column, 2 * MAX_CLASS_COUNT)) for column in target.columns)
    return sum(counts, Counter())


def _list_labels(table: AnyTable, target: TargetColumns) -> list[str]:
    """A target's distinct labels, less those that stand for a missing value."""
    labels = infer_levels_from_counts(_count_labels(table, target))
    observed = [label for label in labels if not target.means_missing(label)]
    # Among numbers, or yes and no, even "?" and "none" are missing values.
    if all(is_number(label) or label.lower() in BOOLEANS for label in observed):
        return observed
    return [label for label in labels if table.has_nulls or label.lower() not in MISSING_LABELS]


def _infer_target_classes(table: AnyTable, name: str, target: TargetColumns) -> list[str] | None:
    """The labels of a target of classes, in the order in which they are numbered."""
    if target.family and not takes_classes(resolve_family(target.family, 3, 2, target.known)):
        return None
    labels, family, description = _list_labels(table, target), None, f"The target {name!r}"
    if target.family:
        family = resolve_family(target.family, max(len(labels), 2), 2, target.known)
    elif (kind := table.get_kind(target.columns[0])) in ("number", "date"):
        check_not_dates(kind, description)
        is_flag = sorted(map(normalize_value, labels)) == ["0", "1"]
        if not is_flag or len(target.columns) > 1 or target.known_kinds or target.is_cut:
            return None
    classes = infer_classes(labels, family, True, repr(name), f"Set targets.{name}.classes")
    # Class indices are listed too: they size the family, and name the predicted columns.
    indices = list(range(len(labels)))
    is_full_range = not family or family.support.high == max(len(labels), 2) - 1
    if classes is None and is_full_range and sorted(map(float, labels)) == indices:
        classes = list(map(str, indices))
    if classes is not None:
        check_classes(classes, None, description)
    return classes


def resolve_target(table: AnyTable, name: str, target: TargetColumns) -> TargetColumns:
    """With its columns and classes filled in, and its family in full if it names one."""
    target = replace(target, columns=target.columns or [name])
    if shape := table.get_shape(target.columns[0]):
        if len(target.columns) > 1:
            raise ValueError(
                f"targets.{name}.columns is {target.columns}, but {target.columns[0]!r} has shape "
                f"{shape} per row. An array must be a target's only column."
            )
        target = replace(target, shape=list(shape))
    if target.classes is None:
        target = replace(target, classes=_infer_target_classes(table, name, target))
    return target.with_family(target.family) if target.family else target


def _list_class_notes(table: AnyTable, name: str, target: TargetColumns) -> list[str]:
    """Which labels count as missing, or as a class that is spelled in another way."""
    classes, notes = target.classes or [], []
    counts = _count_labels(table, target) if classes else Counter()
    labels = np.array(sorted(counts.keys() - set(classes)), object)
    for label, code in zip(labels, encode_labels(labels, classes), strict=True):
        cells = f"{counts[label]:,} cell(s) {label!r} of {name!r}"
        if code >= 0:
            notes.append(f"Read {cells} as {classes[code]!r}.")
        elif target.means_missing(label):
            notes.append(
                f"Dropped {cells} as missing. If that is a class, list it with the others: "
                f'--set "targets.{name}.classes={[*classes[:5], label]}".'
            )
    return notes


@dataclass(frozen=True)
class RunTargets:
    """The targets of a run. One stands alone; several are the parts of a `Product`."""

    specs: dict[str, TargetColumns]

    def build_family(self) -> Family:
        """The family of all targets together, once each has its own."""
        families = {name: cast(Family, spec.parsed) for name, spec in self.specs.items()}
        return Product(**families) if len(families) > 1 else self.join(families)

    def with_family(self, family: Family) -> RunTargets:
        """A copy in which each target that names no family has its part of `family`."""
        parts = dict(family.parts) if len(self.specs) > 1 else self.split(family)  # type: ignore[attr-defined]
        specs = self.specs.items()
        return RunTargets({n: s if s.family else s.with_family(repr(parts[n])) for n, s in specs})

    def join[Part](self, parts: dict[str, Part]) -> PyTree:
        """One target's value as it is, or the dict of several."""
        return parts if len(self.specs) > 1 else next(iter(parts.values()), None)

    def split(self, joined: PyTree) -> dict[str, PyTree]:
        """The reverse of `join`."""
        return {name: joined[name] if len(self.specs) > 1 else joined for name in self.specs}

    def split_prediction(self, dist: Distribution) -> dict[str, Distribution]:
        return {name: dist[name] if len(self.specs) > 1 else dist for name in self.specs}

    @property
    def known_kinds(self) -> dict[str, str]:
        return {n: kind for spec in self.specs.values() for n, kind in spec.known_kinds.items()}

    @property
    def kinds(self) -> dict[str, str]:
        return {n: kind for spec in self.specs.values() for n, kind in spec.kinds.items()}

    def encode_values(self, table: Columns, first_row: int) -> PyTree:
        return self.join({n: spec.values(table, first_row) for n, spec in self.specs.items()})

    def encode_known(self, table: Columns, first_row: int) -> Known | None:
        parts = {name: spec.known_values(table, first_row) for name, spec in self.specs.items()}
        return self.join({name: values for name, values in parts.items() if values}) or None

    def list_notes(self, table: AnyTable) -> list[str]:
        return [
            note for n, spec in self.specs.items() for note in _list_class_notes(table, n, spec)
        ]
