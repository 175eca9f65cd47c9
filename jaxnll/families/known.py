"""Values that come with each row of the data, such as a number of trials or an offset.

They are bound once, where they enter: `bind_known` appends them to the raw outputs as further
columns, which `family.bound` reads. From there on, a prediction is one array again.
"""

import enum
from collections.abc import Iterator
from functools import reduce

import jax
import numpy as np

from jaxnll.families.arrays import Data

# Per-row arrays by parameter name, and "offset". For a `Product`, such a dict for each part.
type Known = dict[str, Data]


class ParameterSource(enum.Enum):
    """Where a parameter comes from that is neither predicted nor fixed."""

    KNOWN = "the `known` argument"
    BOUND = "a further column of the raw outputs"

    def __repr__(self) -> str:
        return self.name


KNOWN, BOUND = ParameterSource.KNOWN, ParameterSource.BOUND


def merge_offset(known: Known | None, offset: Data = None) -> Known | None:
    """`known` with the offset among its values, or None if there is neither."""
    if known is not None and not isinstance(known, dict):
        raise TypeError(
            f"`known` must be a dict by parameter name, as in known={{'trials': n}}, not a "
            f"{type(known).__name__}."
        )
    merged = dict(known or {})
    if isinstance(offset, dict):
        for part, part_offset in offset.items():
            merged[part] = merge_offset(merged.get(part), part_offset) or {}
    elif offset is not None:
        if "offset" in merged:
            raise ValueError("The offset is given twice: as `offset`, and in `known`. Drop one.")
        merged["offset"] = offset
    return merged or None


def list_known_paths(known: Known | None) -> Iterator[str]:
    """The name of each value, as "part.name" inside a `Product`."""
    for name, value in (known or {}).items():
        if isinstance(value, dict):
            yield from (f"{name}.{path}" for path in list_known_paths(value))
        elif value is not None:
            yield name


def take_known(known: Known | None, *index: np.ndarray | int) -> Known | None:
    """Index the leading axes of NumPy values. An axis that is absent or of length 1 repeats."""

    def take(values: np.ndarray) -> np.ndarray:
        values = np.asarray(values)
        return values[tuple(i % n for i, n in zip(index, values.shape, strict=False))]

    return jax.tree.map(take, known)


def nest_known_paths(values: dict[str, Data]) -> Known:
    """Values by dotted path, such as "part.name", as nested dicts."""
    known: Known = {}
    for path, value in values.items():
        *parts, name = path.split(".")
        reduce(lambda node, part: node.setdefault(part, {}), parts, known)[name] = value
    return known
