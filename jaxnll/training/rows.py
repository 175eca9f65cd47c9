"""Training data as arrays with a row per first index, checked before anything compiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.families.arrays import HostTargets
from jaxnll.families.base import Family
from jaxnll.families.known import Known, merge_offset
from jaxnll.families.layout import check_known_names
from jaxnll.inference.row_scores import mask_targets
from jaxnll.inference.targets import WeightedTargets, count_rows, has_target

MAX_ROW_OUTPUTS = 2**20


class Rows[X = Any](NamedTuple):
    """Any pytree of inputs, their targets, and what else `nll` takes per row.

    Attributes:
        position: Each row's index in the data as it was given.
        group: A random integer, equal for rows that must be held out together.
        fold: The validation fold that holds a row out, or -1.
    """

    x: X
    y: HostTargets
    weights: np.ndarray
    known: Known | None = None
    where: PyTree[np.ndarray] = None
    position: PyTree[np.ndarray] = None
    group: PyTree[np.ndarray] = None
    fold: PyTree[np.ndarray] = None

    @property
    def row_count(self) -> int:
        return len(self.weights)

    @property
    def targets(self) -> WeightedTargets:
        return WeightedTargets(self.y, self.weights, self.where, self.known)

    @property
    def is_scored(self) -> np.ndarray:
        """Which rows have a target, and a weight above 0."""
        return has_target(self.y) & (self.weights > 0)

    def count_row_values(self) -> int:
        leaves = jax.tree.leaves((self.x, self.y, self.weights, self.known))
        return sum(math.prod(leaf.shape[1:]) for leaf in leaves)

    def take(self, index: np.ndarray | slice | int | jax.Array) -> Rows[X]:
        return jax.tree.map(lambda array: array[index], self)

    def drop_unscored(self) -> Rows[X]:
        return self if (is_scored := self.is_scored).all() else self.take(is_scored)

    def pad(self, row_count: int) -> Rows[X]:
        """With repeats of the rows at weight 0, up to `row_count`."""
        index = np.arange(row_count)
        rows = self.take(index % self.row_count)
        return rows._replace(weights=rows.weights * (index < self.row_count))

    def replace_inputs[Other](self, x: Other) -> Rows[Other]:
        return Rows(x, *self[1:])


def concatenate_rows[Tree](parts: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def cast_to_float32(tree: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
    return jax.tree.map(lambda array: array.astype(np.float32), tree)


def create_rows[X](
    family: Family,
    x: X,
    y: HostTargets,
    weights: np.ndarray | None = None,
    known: Known | None = None,
    first_row: int = 0,
    in_float32: bool = True,
) -> Rows[X]:
    """Valid rows from arrays of floats, or a `ValueError` that names the first invalid row."""
    row_count = count_rows(x)
    weights = np.ones(row_count) if weights is None else weights
    _check_lengths(row_count, "y", y)
    check_one_per_row(row_count, "weights", weights)
    check_weights(weights, first_row=first_row)
    check_known_names(family, known)
    known = broadcast_known(known, row_count)
    _check_offsets(family, known, first_row)
    if family.target_batch(y, (row_count,)) != (row_count,):
        raise ValueError(
            f"y has shape {jax.tree.map(np.shape, y)}, but {family} needs one target of shape "
            f"{family.event_shape} per row. Drop a spare axis with y.squeeze(-1), or use "
            "Independent or MultivariateNormal for several targets."
        )
    y = jax.tree.map(lambda part: np.where(weights > 0, part.T, np.nan).T, y)
    observed = family.observed(y)
    family.validate(y, observed, known=known, first_row=first_row)
    if in_float32:
        with np.errstate(over="ignore"):
            rounded_y, rounded_known = cast_to_float32((y, known))
        name = "y, once rounded to float32,"
        family.validate(rounded_y, observed, known=rounded_known, name=name, first_row=first_row)
    y = mask_targets(family, y)
    return Rows(x, y, weights, known, position=first_row + np.arange(row_count))


def find_positions(family: Family, y: Any) -> tuple[int, ...]:
    """The axes of `y` between a row and one target of `family`, such as tokens or pixels."""
    placeholders = jax.tree.map(
        lambda part: np.broadcast_to(0.0, np.shape(part)),
        y,
        is_leaf=lambda y: not isinstance(y, dict),
    )
    positions = family.target_batch(placeholders, jax.tree.leaves(placeholders)[0].shape[:1])[1:]
    if (output_count := math.prod(positions) * family.num_outputs) > MAX_ROW_OUTPUTS and positions:
        raise ValueError(
            f"y has {positions} targets in a row, which need {output_count:,} raw outputs, and the "
            f"limit is {MAX_ROW_OUTPUTS:,}. Train with `projected_nll` or `train_step`."
        )
    return positions if math.prod(positions) > 1 else ()


def check_one_per_row(row_count: int, name: str, array: np.ndarray, rank: int | None = 1) -> None:
    if array.shape[:1] != (row_count,) or rank not in (None, array.ndim):
        raise ValueError(
            f"x has {row_count} rows, but {name} has shape {array.shape}. It needs one entry for "
            "each row of x."
        )


def _check_lengths(row_count: int, name: str, arrays: PyTree[np.ndarray]) -> None:
    for path, array in jax.tree.leaves_with_path(arrays):
        full_name = "offset" if _is_offset(path) else name + jax.tree_util.keystr(path)
        check_one_per_row(row_count, full_name, array, rank=None)


def check_weights(weights: np.ndarray, name: str = "weights", first_row: int = 0) -> None:
    if (is_invalid := ~((weights >= 0) & (weights < np.inf))).any():
        raise ValueError(
            f"{name} must be finite and not negative, but row {is_invalid.argmax() + first_row} "
            f"has {weights[is_invalid][0]}. Use 0 to leave a row out."
        )


def broadcast_known(known: Known | None, row_count: int) -> Known | None:
    """Arrays of known values, with a row per first index. A scalar is repeated."""
    if not known:
        return None
    known = jax.tree.map(lambda array: array if array.ndim else np.full(row_count, array), known)
    _check_lengths(row_count, "known", known)
    return known


def _is_offset(path: jax.tree_util.KeyPath) -> bool:
    return jax.tree_util.DictKey("offset") in path


def list_offsets(known: Known | None) -> list[np.ndarray]:
    return [array for path, array in jax.tree.leaves_with_path(known) if _is_offset(path)]


def merge_required_offset(has_offset: bool, known: Known | None, offset: Any) -> Known | None:
    """`known` with `offset` in it, which a model that was fitted with one needs."""
    known = merge_offset(known, offset)
    if has_offset and not list_offsets(known):
        raise ValueError(
            "The model was fitted with an offset. Pass offset=, or 0 for unit exposure."
        )
    return known


def _check_offsets(family: Family, known: Known | None, first_row: int) -> None:
    for array in list_offsets(known):
        # An offset for each of several raw outputs may exclude a class.
        excludes_class = (array == -np.inf) & (array.shape[1:] == (family.num_outputs,) != (1,))
        if len(invalid := np.argwhere(~np.isfinite(array) & ~excludes_class)):
            raise ValueError(
                f"The offset in row {invalid[0, 0] + first_row} is {array[tuple(invalid[0])]}. "
                "Offsets must be finite: drop rows whose exposure is 0 or missing."
            )


def check_target_range(y: HostTargets, in_float32: bool = True) -> None:
    """Raise a `ValueError` for a target that is constant, never observed, or beyond float32."""
    for path, part in jax.tree.leaves_with_path(y):
        name = f"y{jax.tree_util.keystr(path)}"
        low, high = compute_extremes(part.reshape(len(part), -1))
        if np.isnan(low).all():
            raise ValueError(f"Every value of {name} is missing. There is nothing to fit.")
        if not (low < high).any():
            raise ValueError(
                f"{name} is constant: every value is {np.nanmin(low):g}. There is nothing to "
                "learn; check that it is the right column."
            )
        with np.errstate(invalid="ignore"):
            width, size = high - low, np.fmax(np.abs(low), np.abs(high))
        is_unresolved = (width < 1e-5 * size) | (size > 1e30) | (size < 1e-30)
        if in_float32 and ((width > 0) & (width < np.inf) & is_unresolved).any():
            raise ValueError(
                f"{name} runs from {np.nanmin(low):.10g} to {np.nanmax(high):.10g}, which float32 "
                "cannot resolve. Subtract a typical value from it, or change its units."
            )


def compute_extremes(values: np.ndarray) -> np.ndarray:
    """The minimum and the maximum along the first axis, stacked; NaN where there is no value."""
    return np.stack([f.reduce(values, 0, dtype=float, initial=np.nan) for f in (np.fmin, np.fmax)])
