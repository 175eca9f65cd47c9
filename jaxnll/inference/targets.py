"""Targets with everything else that `nll` takes per row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnll.checks import Shape, append_axes
from jaxnll.families.arrays import Data, as_host
from jaxnll.families.base import Family
from jaxnll.families.known import Known


class WeightedTargets(NamedTuple):
    """Arrays with a row per first index, as in `nll`. Rows of weight 0 are padding."""

    y: Data
    weights: Data
    where: Data = None
    known: Known | None = None

    @property
    def fractions(self) -> Array:
        """Each row's fraction of the total weight."""
        return self.weights / jnp.sum(self.weights)


def flatten_batch(tree: Data, batch: Shape) -> Data:
    """Arrays for the batch, or for its first axes, with one row per entry of the batch."""

    def flatten_leaf(leaf: np.ndarray) -> np.ndarray:
        rest = leaf.shape[len(batch) :]
        return np.broadcast_to(append_axes(leaf, len(batch)), batch + rest).reshape(-1, *rest)

    return jax.tree.map(flatten_leaf, as_host(tree))


def collect_targets(
    family: Family, y: Data, batch: Shape, where: Data, weights: Data, known: Known | None
) -> WeightedTargets:
    """Checked targets of any batch shape as rows. What `where` drops is NaN, as if missing."""
    y, known = flatten_batch(y, batch), flatten_batch(known, batch) if known else None
    weights = flatten_batch(1.0 if weights is None else weights, batch)
    for mask in (weights, *([] if where is None else [flatten_batch(where, batch)])):
        masks = jax.tree.broadcast(mask, y)
        y = jax.tree.map(lambda a, m: np.where(append_axes(m, a.ndim) != 0, a, np.nan), y, masks)
    observed = family.observed(y)
    family.validate(y, observed, known=known)
    if not (weights := weights * has_target(y)).any() or (weights < 0).any():
        raise ValueError("No row has a target and a weight above 0, or some weight is negative.")
    return WeightedTargets(y, weights, observed, known)


def has_target(y: Data) -> np.ndarray:
    """The rows in which some target is not missing."""
    observed = [~np.isnan(part).all(tuple(range(1, part.ndim))) for part in jax.tree.leaves(y)]
    return np.any(observed, 0)


def count_rows(x: Data) -> int:
    """The length of the first axis, which every array of inputs must share."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(x)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(f"x has arrays of shapes {shapes}, expected one first axis of rows.")
    return shapes[0][0]
