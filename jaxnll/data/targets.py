"""Converting targets, including labels, to the numbers that a family scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxnll.checks import format_unknown_name
from jaxnll.data.columns import is_table, to_column, to_columns
from jaxnll.data.kinds import get_kind, is_missing
from jaxnll.data.labels import (
    encode_labels,
    format_label,
    infer_levels,
    is_number,
    normalize_text,
    parse_number_labels,
)
from jaxnll.families.arrays import Data, HostTargets
from jaxnll.families.base import Family

MAX_CLASS_COUNT = 1_000

# The labels of a target in the order of their numbers; for a `Product`, those of its parts.
Classes = list[str] | dict[str, Any] | None


def takes_classes(family: Family) -> bool:
    return family.target.kind in ("class", "ranking")


def _to_array(name: str, y: Data) -> np.ndarray:
    if not is_table(y):
        return to_column(name, y)
    columns = list(to_columns(y).values())
    if len(set(map(get_kind, columns))) > 1:
        raise ValueError(
            f"{name} has columns of different kinds, such as text and numbers. Pass a dict of "
            "them, so that each gets its own family."
        )
    return np.stack(columns, -1)


def as_classes(classes: Data) -> Classes:
    """Classes in any sequence, or a dict of those, as labels."""
    if isinstance(classes, Mapping):
        return {key: as_classes(part) for key, part in classes.items()}
    return None if classes is None else [format_label(label) for label in classes]


def as_numbers(y: Data, name: str = "y") -> HostTargets:
    """Floats with NaN where a value is missing, in a dict if `y` is one. Durations are seconds."""
    return encode_targets(y, None, name)


def encode_targets(y: Data, classes: Classes, name: str = "y", first_row: int = 0) -> HostTargets:
    """As `as_numbers`, with each label replaced by its index in `classes`."""
    if isinstance(y, Mapping):
        parts = classes if isinstance(classes, dict) else {}
        return {
            key: encode_targets(part, parts.get(key), f"{name}[{key!r}]", first_row)
            for key, part in y.items()
        }
    values = _to_array(name, y)
    if isinstance(classes, list):
        return _encode_classes(values, classes, name, first_row)
    if get_kind(values) == "number":
        return values
    check_not_dates(get_kind(values), name)
    numbers = parse_number_labels(values)
    if numbers is None:
        word = next(label for label in values.ravel() if label and not is_number(label))
        raise ValueError(
            f"{name} holds text such as {word!r}, where numbers are needed. Correct it or, if "
            "these are classes, use Bernoulli, Categorical or Ordinal."
        )
    return numbers


def _encode_classes(
    values: np.ndarray, classes: list[str], name: str, first_row: int
) -> np.ndarray:
    codes = encode_labels(values, classes)
    is_invalid = (codes < 0) & ~is_missing(values)
    if not is_invalid.any():
        return np.where(codes < 0, np.nan, codes)
    # Where no class is named by a number, numbers are class indices.
    if get_kind(values) == "number" and not any(map(is_number, classes)):
        return values
    row = np.argwhere(is_invalid)[0, 0] + first_row
    label = format_label(values[is_invalid][0])
    raise ValueError(f"In row {row} of {name}: {format_unknown_name('class', label, classes)}")


def learn_classes(y: Data, family: Family | None, classes: Data = None, name: str = "y") -> Classes:
    """The classes of a target of labels, or None for one of numbers.

    They are in the order of `classes`, else of an ordered categorical type, else sorted.
    """
    if isinstance(y, str):
        raise TypeError(f"{name} must be the targets themselves, as in table[{y!r}], not a name.")
    if isinstance(y, Mapping):
        families, part_classes = dict(getattr(family, "parts", ())), classes or {}
        parts = {
            key: learn_classes(part, families.get(key), part_classes.get(key), f"{name}[{key!r}]")
            for key, part in y.items()
        }
        return {key: labels for key, labels in parts.items() if labels} or None
    if classes is None:
        classes = _infer_classes_from_values(y, family, name)
        if classes is None:
            return None
    classes = [format_label(label) for label in classes]
    check_classes(classes, family, name)
    return classes


def _infer_classes_from_values(y: Data, family: Family | None, name: str) -> list[str] | None:
    if family and not takes_classes(family):
        return None
    values, categories = _to_array(name, y), _get_ordered_categories(y)
    if categories and not (
        all(map(is_number, categories)) and categories == sorted(categories, key=float)
    ):
        return categories
    if get_kind(values) != "text":
        return None
    series = nw.from_native(y, series_only=True, pass_through=True)
    is_categorical = isinstance(series, nw.Series) and series.dtype in (nw.Categorical, nw.Enum)
    classes = infer_classes(infer_levels(values), family, is_categorical, name, "Pass classes=")
    return classes and (categories or classes)


def _get_ordered_categories(y: Data) -> list[str]:
    """The categories of an ordered categorical type, lowest first."""
    series = nw.from_native(y, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and nw.is_ordered_categorical(series):
        return [format_label(label) for label in series.cat.get_categories().to_list()]
    # On a frame, this attribute may be a column.
    is_ordered = getattr(y, "ordered", None) is True
    return [format_label(label) for label in y.categories] if is_ordered else []


def infer_classes(
    labels: list[str], family: Family | None, is_categorical: bool, name: str, hint: str
) -> list[str] | None:
    """The distinct labels of a target of text as sorted classes, or None if they are numbers.

    Numbers are classes only if `family` cannot score them or, with no family, if `is_categorical`.
    `hint` says how to specify the order of the classes.
    """
    if all(map(is_number, labels)):
        numbers = np.array(labels, float)
        are_classes = family.support.excludes(numbers).any() if family else is_categorical
        if family and family.support.high == 1 and ((numbers > 0) & (numbers < 1)).any():
            are_classes = False  # A Bernoulli's target may be a proportion.
        return sorted(labels, key=float) if are_classes else None
    if family and family.target.kind == "class" and family.target.ordered:
        raise ValueError(
            f"Text does not say in which order the grades {labels[:10]} of {name} go. {hint}, "
            "lowest first."
        )
    return sorted(labels, key=normalize_text)


def check_not_dates(kind: str, name: str) -> None:
    if kind == "date":
        raise ValueError(f"{name} holds dates. Make it a number, such as days since a start.")


def check_classes(classes: Sequence[str], family: Family | None, name: str) -> None:
    if len(classes) > MAX_CLASS_COUNT:
        raise ValueError(
            f"{name} has over {MAX_CLASS_COUNT:,} classes, the limit. Check that it is the "
            "right column."
        )
    if len(set(classes)) < max(len(classes), 2):
        raise ValueError(
            f"{name} has the class(es) {list(classes)}, and needs at least 2, all different. Check "
            "that it is the right column."
        )
    if family and not (takes_classes(family) and family.support.high == len(classes) - 1):
        raise ValueError(
            f"{family} does not fit the {len(classes)} classes {list(classes[:10])} of {name}. Use "
            "a family of that many classes, or list all of its own in `classes`."
        )
