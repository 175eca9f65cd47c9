"""The tuned path: how a loss and its gradient reach XLA.

Every optimisation for one back end lives here or, if it divides up a batch, in `batching`. Each
is an identity in exact arithmetic, and leaves forward mode, second derivatives, `vmap` and sharding
as they were.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import PyTree

from jaxnll.special.sharding import get_spec, make_out_sharding

# Up to this length, unrolled slices of an axis vectorise better than a loop along it.
MAX_UNROLLED_LENGTH = 10


def dispatch_on_platform(
    tuned: Callable[..., PyTree], plain: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """`tuned(*args)` when compiled for a CPU, and `plain(*args)` elsewhere."""
    return lax.platform_dependent(*args, cpu=tuned, default=plain)


def define_gradient(
    kernel: Callable[[PyTree, PyTree], tuple[Array, PyTree]],
    alone: Callable[[PyTree, PyTree], Array] | None = None,
) -> Callable[[PyTree, PyTree], Array]:
    """Turn `kernel(inputs, y) -> (value, gradient)` into a function that differentiates by it.

    `gradient` holds the derivative by each leaf of `inputs`, in order. Reverse mode then stores
    nothing else, and a second derivative differentiates the gradient. `alone` is a cheaper way to
    the value, if there is one.
    """
    alone = alone or (lambda inputs, y: kernel(inputs, y)[0])

    @jax.custom_jvp
    def value(inputs: PyTree, y: PyTree) -> Array:
        return alone(inputs, y)

    def rule(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        (inputs, y), (input_tangents, y_tangent) = primals, tangents
        result, gradient = kernel(inputs, y)
        largest = jnp.finfo(result.dtype).max
        terms = [
            # A finite derivative times a zero weight is 0; an overflowed one would give NaN.
            _sum_to(lax.clamp(-largest, derivative, largest) * t, result.ndim)
            for derivative, t in zip(
                jax.tree.leaves(gradient), jax.tree.leaves(input_tangents), strict=True
            )
            if not isinstance(t, SymbolicZero)
        ]
        if not all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(y_tangent)):
            y_tangent = jax.tree.map(_instantiate, y, y_tangent)
            terms.append(jax.jvp(partial(alone, inputs), (y,), (y_tangent,))[1])
        return result, reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    value.defjvp(rule, symbolic_zeros=True)
    return value


def compute_row_gradients(
    score: Callable[..., Array], raw: Array, *rest: PyTree
) -> tuple[Array, Array]:
    """`score(raw, *rest)` and its gradient, where each row depends on its own raw outputs alone."""
    values, pull_back = jax.vjp(lambda raw: score(raw, *rest), raw)
    return values, pull_back(jnp.ones_like(values))[0]


def _instantiate(primal: Array, tangent: PyTree) -> PyTree:
    return zero_from_primal(primal) if isinstance(tangent, SymbolicZero) else tangent


def _sum_to(array: Array, rank: int) -> Array:
    return array if array.ndim == rank else array.sum(range(rank, array.ndim))


def make_column_index(table: Array, length: int | None = None) -> Array:
    """0, 1, 2, ... along the last axis, shaped to broadcast against `table`."""
    shape = (1,) * (table.ndim - 1) + (table.shape[-1] if length is None else length,)
    names = get_spec(table)[-1] if length is None else None
    sharding = make_out_sharding(*[None] * (table.ndim - 1), names) if names else None
    return lax.broadcasted_iota(jnp.int32, shape, table.ndim - 1, out_sharding=sharding)


def _slice_columns(table: Array) -> list[Array]:
    return list(jnp.unstack(table, axis=-1))


def _select_columns(table: Array) -> list[Array]:
    index = make_column_index(table)
    return [jnp.where(index == k, table, 0).sum(-1) for k in range(table.shape[-1])]


@jax.custom_jvp
def unstack_columns(table: Array) -> list[Array]:
    """The slices along the last axis."""
    return _slice_columns(table)


@unstack_columns.defjvp
def _columns_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[list[Array], list[Array]]:
    # Transposed, the selections become one vectorised loop; a concatenation is a scalar one.
    (table,), (tangent,) = primals, tangents
    if table.shape[-1] == 1 or (table.shape[-1] == 2 and table.size < 2**14):
        return unstack_columns(table), _slice_columns(tangent)
    return unstack_columns(table), dispatch_on_platform(_select_columns, _slice_columns, tangent)


@jax.custom_jvp
def prevent_fusion(values: Array) -> Array:
    """Keep the work that made `values` out of the sum that follows.

    XLA's CPU back end would hand both to a library that writes every intermediate to memory.
    Rounding to the precision that the values already have stops it.
    """
    info = jnp.finfo(values.dtype)
    return dispatch_on_platform(
        lambda v: lax.reduce_precision(v, info.nexp, info.nmant), lambda v: v, values
    )


prevent_fusion.defjvp(lambda primals, tangents: (prevent_fusion(*primals), tangents[0]))


@jax.custom_jvp
def detach_rows(table: Array, kept: Array) -> Array:
    """`table`, with derivative exactly 0 in the rows that are not kept, even where they are NaN."""
    # XLA drops this choice. Under `vmap` it batches the result as `kept` batches its derivative.
    return jnp.where(kept[..., None], table, table)


@detach_rows.defjvp
def _detach_rule(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    (table, kept), tangent = primals, tangents[0]
    # A test that differs along the row stays a vector select; a constant one becomes a branch.
    limit = kept[..., None].astype(jnp.int32) * table.shape[-1]
    return detach_rows(table, kept), jnp.where(make_column_index(table) < limit, tangent, 0)


def map_points(function: Callable[[PyTree, Array], PyTree], p: PyTree, points: Array) -> PyTree:
    """`function(p, point)` for a few points along a first axis.

    A broadcast of `p` would do, but its gradient is a sum that XLA's CPU back end does not fuse.
    """
    return jax.vmap(function)(jax.tree.map(lambda leaf: jnp.stack([leaf] * len(points)), p), points)


def split_columns(table: Array, widths: list[int]) -> list[Array]:
    """Consecutive blocks of columns."""
    return [table] if len(widths) == 1 else jnp.split(table, list(accumulate(widths[:-1])), axis=-1)


def dispatch_on_length(
    length: int, tuned: Callable[..., PyTree], plain: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """`dispatch_on_platform`, if an axis of this length is short."""
    return (
        dispatch_on_platform(tuned, plain, *args)
        if 0 < length <= MAX_UNROLLED_LENGTH
        else plain(*args)
    )


def _reduce_axis(
    pairwise: Callable[..., Array], whole: Callable[..., Array], table: Array, axis: int
) -> Array:
    length = table.shape[axis]
    if get_spec(table)[axis]:
        return whole(table, axis, keepdims=True)
    return dispatch_on_length(
        length,
        lambda table: reduce(pairwise, lax.split(table, [1] * length, axis % table.ndim)),
        lambda table: whole(table, axis, keepdims=True),
        table,
    )


def sum_along_axis(table: Array, axis: int = -1) -> Array:
    """The sum along an axis, which is kept."""
    return _reduce_axis(lax.add, partial(jnp.sum, promote_integers=False), table, axis)


def max_along_axis(table: Array, axis: int = -1) -> Array:
    """The maximum along an axis, which is kept."""
    return _reduce_axis(lax.max, jnp.max, table, axis)


def take_columns(table: Array, index: Array) -> Array:
    """`take_along_axis` on the last axis, for indices that are in range."""

    def select(table: Array, index: Array) -> Array:
        chosen, *rest = lax.split(table, [1] * table.shape[-1], table.ndim - 1)
        for position, column in enumerate(rest, 1):
            chosen = jnp.where(index == position, column, chosen)
        return jnp.broadcast_to(chosen, index.shape)

    if get_spec(table)[-1]:
        # A gather along a sharded axis has no sharding rule, and a masked sum has one.
        is_chosen = make_column_index(table)[..., None, :] == index[..., None]
        return jnp.where(is_chosen, table[..., None, :], 0).sum(-1)
    gather = partial(
        jnp.take_along_axis, axis=-1, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return dispatch_on_length(table.shape[-1], select, gather, table, index)


def invert_permutation(order: Array, items: int) -> Array:
    """Where each item stands along the last axis of `order`; its length for one that is absent."""
    length = order.shape[-1]

    def select(order: Array) -> Array:
        item = make_column_index(order, items)
        indices: PyTree = jnp.int32(length)
        for position, column in enumerate(lax.split(order, [1] * length, order.ndim - 1)):
            indices = jnp.where(column == item, position, indices)
        return indices

    def scatter(row: Array) -> Array:
        indices = jnp.full_like(row, length, shape=(items,)).at[row]
        return indices.set(
            jnp.arange(length, dtype=row.dtype), mode="drop", wrap_negative_indices=False
        )

    return dispatch_on_length(length, select, jnp.vectorize(scatter, signature="(k)->(n)"), order)


def sum_source_columns(table: Array, sources: np.ndarray) -> Array:
    """Column i of the result sums the columns that row i of `sources` names; -1 names none."""

    def select(table: Array) -> Array:
        parts = lax.split(table, [1] * table.shape[-1], table.ndim - 1)
        index = make_column_index(table, len(sources))
        result = jnp.zeros((*table.shape[:-1], len(sources)), table.dtype)
        for position, row in enumerate(sources):
            if terms := [parts[source] for source in row if source >= 0]:
                result = jnp.where(index == position, reduce(lax.add, terms), result)
        return result

    def gather(table: Array) -> Array:
        named = (sources >= 0).reshape((1,) * (table.ndim - 1) + sources.shape)
        return jnp.where(named, table[..., np.maximum(sources, 0)], 0).sum(-1)

    if not sources.size or not table.shape[-1]:
        return jnp.zeros((*table.shape[:-1], len(sources)), table.dtype)
    return dispatch_on_length(len(sources), select, gather, table)
