"""Columns that identify rows, and numbers that are category codes."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from jaxnll.data.kinds import Columns, get_kind, is_missing
from jaxnll.data.labels import as_text

_ID_NAME = re.compile(r"(?i:(^|[\W_])(uu)?id)$|[a-z]I[Dd]$|^(?i:index|row)$")
# What a frame's index is called once it has been saved, with no name, as a column.
_INDEX_NAME = re.compile(r"__index_level_\d+__|(?i:unnamed: 0)(\.\d+)?|rownames|column 1")


def _has_integer_values(values: np.ndarray) -> bool:
    return get_kind(values) == "number" and not (values > np.floor(values)).any()


def _is_saved_index(name: str, values: np.ndarray) -> bool:
    """Whether a column is a frame's old row numbers, which follow any order that it once had."""
    return bool(_INDEX_NAME.fullmatch(name)) and _has_integer_values(values)


def is_named_id(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def _is_identifier(name: str, values: np.ndarray) -> bool:
    """Whether a column only names or numbers the rows, by its name or else by its values."""
    if _is_saved_index(name, values):
        return True
    present = values[~is_missing(values)]
    has_id_name = is_named_id(name)
    if len(present) < 10:
        return False
    if get_kind(values) == "text":
        return len(set(present)) > (0.9 if has_id_name else 0.95) * len(present)
    if not _has_integer_values(present):
        return False
    distinct_count = len(np.unique(present))
    if has_id_name:
        return distinct_count > 0.9 * len(present)
    are_years = 1500 < present.min() < present.max() < 2200
    return (
        distinct_count == len(present) and np.ptp(present) < 1.5 * distinct_count and not are_years
    )


def is_code_column(name: str, values: np.ndarray) -> bool:
    """Whether a column's numbers are labels, as those of `product_id` are."""
    return is_named_id(name) and _has_integer_values(values)


def find_identifiers(
    columns: Iterable[tuple[str, np.ndarray]], keep: Collection[str], indexes_only: bool = False
) -> list[str]:
    """The names of the id columns, apart from `keep`. There are none if no feature would remain."""
    is_id = _is_saved_index if indexes_only else _is_identifier
    flags = {name: name not in keep and is_id(name, values) for name, values in columns}
    return [] if all(flags.values()) else [name for name in flags if flags[name]]


def split_identifiers(columns: Columns, keep: Collection[str] = ()) -> tuple[Columns, list[str]]:
    """The feature columns, with category codes as labels, and the names of the id columns."""
    ids = find_identifiers(columns.items(), keep)
    features = {
        name: as_text(values) if name not in keep and is_code_column(name, values) else values
        for name, values in columns.items()
        if name not in ids
    }
    return features, ids
