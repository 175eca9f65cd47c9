"""The Plackett-Luce family."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxnll.checks import Shape, check_count
from jaxnll.families import parameters
from jaxnll.families.arrays import Targets
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import Support
from jaxnll.families.validation import Fault
from jaxnll.special import sampling
from jaxnll.special.elementary import log_softmax
from jaxnll.special.xla_cpu import (
    dispatch_on_length,
    invert_permutation,
    make_column_index,
    max_along_axis,
    sum_along_axis,
    take_columns,
)

SCORES = parameters.REAL._replace(wording="numbers, or -inf", allows=lambda v: ~np.isnan(v))


class PlackettLuce(Parametric):
    """Rankings of K items, picked one after another by softmax. Raw outputs: K scores.

    The loss is Σᵢ (log Σ exp(scores of the items not yet picked) - scores[y[i]]).
    A target lists item indices, best first. A top-k list is padded with -1, or is simply shorter.
    A score of -inf marks an item as absent.

    Attributes:
        num_items: K. Targets have shape `(*batch, K)`, or `(*batch, k)` for the top k.
        scores: The logit of each item, `(K,)`.
    """

    num_items: int
    scores: parameters.VectorSetting = parameters.declare(
        SCORES, width=lambda family: family.num_items, redundant=True
    )
    kind = "ranking"

    def __post_init__(self) -> None:
        check_count(self.num_items, 2, "PlackettLuce's number of items")
        super().__post_init__()

    @property
    def support(self) -> Support:
        last = self.num_items - 1
        return Support(f"an item index from 0 to {last}, or -1 as padding", -1, last, integer=True)

    @property
    def event_shape(self) -> Shape:
        return (self.num_items,)

    def target_batch(self, y: Targets, expected: Shape | None) -> Shape:
        if y.ndim and 0 < y.shape[-1] <= self.num_items:
            return y.shape[:-1]
        return super().target_batch(y, expected)

    def faults(self, y: np.ndarray) -> list[Fault]:
        ordered = np.sort(y, -1)
        repeated = ((np.diff(ordered) == 0) & (ordered[..., 1:] >= 0)).any(-1)
        return [
            *super().faults(y),
            Fault(repeated, "a list that names no item twice", "pad a short one with -1"),
            Fault(_has_inner_padding(y), "a list with its -1 padding at the end"),
        ]

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        return {"scores": np.zeros(self.num_items)}

    def guarded_loss(self, p: Values, y: Array) -> Array:
        # Whether a list is possible depends on the scores, so the loss holds the guard.
        return self.loss(p, y)

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        scores, length = p.scores, y.shape[-1]
        limit = _get_finite_limit(scores)
        finite, order = jnp.clip(scores, -limit, limit), y.astype(jnp.int32)
        indices, padded = invert_permutation(order, self.num_items), y == -1
        ranked = (indices < length) & (scores != -jnp.inf)
        # A list is possible if it names as many present items as it has entries before its padding.
        count = sum_along_axis(ranked.astype(jnp.int32))
        past_end = make_column_index(y) >= count
        impossible = max_along_axis((padded != past_end) | (order < y) | (order > y))
        start = jnp.where(impossible[..., 0], jnp.inf, p.like)
        loss, gradient = _scan_choices(start, finite, order, indices)
        gradient = jnp.where((loss == jnp.inf)[..., None], 0, gradient)
        if jnp.issubdtype(y.dtype, jnp.floating):
            loss = jnp.where(jnp.isnan(y).any(-1), jnp.nan, loss)
        return loss, (gradient,)

    def draw(self, p: Values, key: Array) -> Array:
        return _sort_items(
            log_softmax(p.scores) - jnp.log(-jnp.log(sampling.uniform(key, p.scores)))
        )

    def mode_of(self, p: Values) -> Array:
        return _sort_items(p.scores)


def _has_inner_padding(order: np.ndarray) -> np.ndarray:
    return np.any((order[..., :-1] < 0) & (order[..., 1:] >= 0), -1)


def _sort_items(scores: Array) -> Array:
    order = jnp.argsort(-scores, -1).astype(jnp.int32)
    return jnp.where(jnp.take_along_axis(scores, order, -1) == -jnp.inf, -1, order)


def _get_finite_limit(scores: Array) -> float:
    """A stand-in for infinity, whose differences stay finite."""
    return float(jnp.finfo(scores.dtype).max) / 4


def _scan_choices(start: Array, scores: Array, order: Array, indices: Array) -> tuple[Array, Array]:
    """`start` plus the loss, and its gradient, in linear time and memory.

    An item's derivative is the sum of its chances over the picks, less 1 if it is picked.
    """
    nothing, length = -2 * _get_finite_limit(scores), order.shape[-1]
    picked = jnp.where(
        order < 0, nothing, take_columns(scores, jnp.clip(order, 0, scores.shape[-1] - 1))
    )
    unlisted = jnp.where(indices < length, nothing, scores)
    top = lax.stop_gradient(max_along_axis(unlisted))
    weights = jnp.exp(unlisted - top)

    # The weight that is left is held as total · exp(top). Its log would round at the size of the
    # scores, and the gradient needs their differences.
    def add_item(left: tuple[Array, Array], score: Array) -> PyTree:
        top, total = left
        leads = score > top
        ratio = jnp.exp(jnp.where(leads, top - score, score - top))
        left = jnp.where(leads, score, top), jnp.where(leads, total * ratio + 1, total + ratio)
        return left, left

    def add_pick(carry: tuple[Array, ...], choice: tuple[Array, ...]) -> PyTree:
        (loss, last_top, chances), (score, top, total) = carry, choice
        is_live = score != nothing
        chances = chances * jnp.exp(top - last_top) + jnp.where(is_live, 1 / total, 0)
        loss += jnp.where(is_live, top - score + jnp.log(total), 0)
        return (loss, top, chances), jnp.exp(score - top) * chances - 1

    picked, rest = jnp.moveaxis(picked, -1, 0), (top[..., 0], sum_along_axis(weights)[..., 0])
    tops, totals = lax.scan(add_item, rest, picked, reverse=True)[1]
    first = start, tops[0], jnp.zeros_like(start)
    (loss, last_top, last), by_choice = lax.scan(add_pick, first, (picked, tops, totals))

    def gather_gradient(by_choice: Array) -> Array:
        of_listed = take_columns(jnp.moveaxis(by_choice, 0, -1), jnp.minimum(indices, length - 1))
        of_rest = jnp.exp(unlisted - last_top[..., None]) * last[..., None]
        return jnp.where(indices < length, of_listed, of_rest)

    def select_gradient(by_choice: Array) -> Array:
        # One item at a time, the selections are vectorised across the rows.
        columns = [jnp.exp(score - last_top) * last for score in jnp.unstack(unlisted, axis=-1)]
        for picked_item, derivative in zip(jnp.unstack(order, axis=-1), by_choice, strict=True):
            columns = [
                jnp.where(picked_item == item, derivative, column)
                for item, column in enumerate(columns)
            ]
        return jnp.stack(columns, -1)

    return loss, dispatch_on_length(scores.shape[-1], select_gradient, gather_gradient, by_choice)
