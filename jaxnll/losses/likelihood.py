"""The loss: a model's negative log-likelihood, and its reduction over rows."""

from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import append_axes, broadcast_rows, compute_row_mask, format_unknown_name
from jaxnll.families.arrays import Data, Mask, as_raw, as_target
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.known import Known
from jaxnll.families.layout import align_targets
from jaxnll.special.xla_cpu import prevent_fusion

Reduction = Literal["mean", "sum", "none"]


def nll(
    params: PyTree,
    x: PyTree,
    y: Data,
    family: Family,
    *,
    apply: Callable[[PyTree, PyTree], Data] | None = None,
    where: Data = None,
    weights: Data = None,
    offset: Data = None,
    known: Known | None = None,
    reduction: Reduction = "mean",
) -> Array:
    """The negative log-likelihood of `y` under the model, with every constant included.

    Args:
        params: The model's parameters or, with no `apply`, a callable pytree such as an NNX module.
        x: The inputs, passed to the model as they are.
        y: The targets, with the batch shape of the raw outputs.
        family: The distribution of the target.
        apply: `apply(params, x)` gives the raw outputs; for Linen, `module.apply`.
        where: A mask, per row or per output. What it drops adds 0 to value and gradient.
        weights: A weight per row, or per sequence of rows. Weight 0 drops a row as a mask does.
        offset: Added to the family's first raw output, such as the log exposure of a count.
        known: Each row's value of the family's `KNOWN` parameters, by name.
        reduction: "mean" divides the weighted sum by the total weight of the rows that count.

    Returns:
        A scalar or, with reduction="none", the weighted losses with the batch's shape.

    >>> import jax.numpy as jnp, jaxnll as jn
    >>> line = lambda slope, x: slope * x
    >>> x = jnp.array([1.0, 2.0])
    >>> round(float(jn.nll(2.0, x, 2 * x, jn.Normal(scale=1.0), apply=line)), 4)
    0.9189
    """
    check_is_family(family)
    check_is_callable(params, apply)
    raw, y = align_targets(family, params(x) if apply is None else apply(params, x), y)
    mask = _mask_zero_weights(raw, where, weights)
    losses = family.nll(raw, y, mask, offset=offset, known=known)
    return reduce(losses, where=where, weights=weights, reduction=reduction)


def check_is_callable(params: PyTree, apply: object) -> None:
    if apply is None and not callable(params):
        raise TypeError(
            f"`params` is a {type(params).__name__}, which cannot be called on x. Pass the "
            "function that maps (params, x) to raw outputs, as in apply=module.apply."
        )


def _mask_zero_weights(raw: Array, where: Data, weights: Data) -> Mask:
    """`where`, also dropping the rows of weight 0."""
    if weights is None:
        return where
    kept = compute_row_weights(jnp.zeros(raw.shape[:-1], raw.dtype), where, weights) != 0
    if where is None or (not isinstance(where, dict) and jnp.ndim(as_target(where)) <= kept.ndim):
        return kept
    return jax.tree.map(
        lambda mask: append_axes(mask.astype(bool), kept.ndim) & append_axes(kept, mask.ndim),
        as_target(where),
    )


def check_reduction(reduction: str) -> None:
    if reduction not in get_args(Reduction):
        raise ValueError(format_unknown_name("reduction", reduction, get_args(Reduction)))


def compute_row_weights(losses: Array, where: Data, weights: Data) -> Array:
    """Each row's weight: 0 where it is masked."""
    given = broadcast_rows(1 if weights is None else weights, losses.shape, "weights").astype(
        losses.dtype
    )
    if where is None:
        return given
    return prevent_fusion(jnp.where(compute_row_mask(where, losses.shape), given, 0))


def reduce(
    losses: Data, *, where: Data = None, weights: Data = None, reduction: Reduction = "mean"
) -> Array:
    """Combine the per-row losses of `family.nll`, as `nll` does.

    Args:
        losses: A loss per row, with the batch's shape.
        where: A mask, per row or per output. A row counts if it keeps any of its outputs.
        weights: A weight per row, or per sequence of rows.
        reduction: "sum", "none", or "mean", which divides the weighted sum by the total weight.
            With no row left, the mean is 0.

    Returns:
        A scalar or, with reduction="none", the weighted losses with the batch's shape.

    >>> float(reduce([4.0, 1.0, 1.0], weights=[0.0, 1.0, 3.0]))
    1.0
    """
    check_reduction(reduction)
    losses = as_raw(losses)
    total: Array | int = max(losses.size, 1)
    if where is not None or weights is not None:
        weights = compute_row_weights(losses, where, weights)
        losses = prevent_fusion(weights * jnp.where(weights == 0, 0, losses))
        total = jnp.where(weights.sum() == 0, 1, weights.sum())
    if reduction == "none":
        return losses
    return losses.sum() / total if reduction == "mean" else losses.sum()
