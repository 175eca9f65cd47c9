"""How a CPU goes through a batch: in one long loop, on an even number of rows, or in blocks."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import PyTree

from jaxnll.special.xla_cpu import (
    compute_row_gradients,
    define_gradient,
    dispatch_on_length,
    dispatch_on_platform,
)

# From this length, a row is vectorised by itself, however the rows are split.
MIN_VECTORIZED_WIDTH = 128
# From this length, a single loop along the last axis is vectorised, at any number of rows.
MIN_VECTORIZED_LENGTH = 32
# A last batch axis below this length is vectorised only once it is merged with the others.
MIN_BATCH_AXIS_LENGTH = 64
# XLA keeps a loss on one thread, at any number of rows, below about this many raw outputs.
MIN_THREADED_VALUES = 1000
# Past 32 MB the C allocator maps fresh pages for every call, which can triple the time.
MAX_REUSED_VALUES = 2**23
# A block holds at most about this many raw outputs. Blocks cost so many copies of all of them.
BLOCK_VALUES, BLOCK_COPY_COUNT = 2**17, 1.65
# What XLA stores, where it would compute a cheaper operation again for each use.
STORED_PRIMITIVES = {
    "div",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "rsqrt",
    "gather",
    "scan",
    "while",
}

# From raw outputs and the other arrays, each row's value and gradient.
Kernel = Callable[[Array, PyTree], tuple[Array, Array]]


def score_merged_batch(score: Callable[..., Array], raw: Array, *rest: PyTree) -> Array:
    """`score(raw, *rest)` for a batch with a short last axis, as one long loop on a CPU.

    `rest` holds arrays of the batch's shape.
    """

    def plain(raw: Array, rest: PyTree) -> Array:
        return score(raw, *rest)

    if not raw.size or not _is_unsharded(raw, len(raw)):
        return score(raw, *rest)
    kernel = _merge_batch_axes(raw.ndim - 1, partial(_score_unblocked, score))
    return dispatch_on_length(raw.shape[-2], define_gradient(kernel, plain), plain, raw, rest)


def score_in_blocks(score: Callable[..., Array], raw: Array, *rest: PyTree) -> Array:
    """`score(raw, *rest)`, whose gradient a CPU takes in blocks of an even number of rows.

    When XLA splits an odd number of rows between two threads, it emits scalar code. Blocks also
    let a long batch reuse its intermediates' memory. `rest` holds arrays with the same first axis.
    """
    # Where every array has all the batch axes, they are taken as one.
    full = all(a.shape[: raw.ndim - 1] == raw.shape[:-1] for a in jax.tree.leaves(rest))
    batch_shape = raw.shape[: -1 if full else 1]
    count = math.prod(batch_shape)
    if raw.ndim < 2 or count < 4 or raw.size < MIN_THREADED_VALUES or not _is_unsharded(raw, count):
        return score(raw, *rest)
    is_odd = next(length for length in batch_shape if length > 1) % 2 == 1
    is_short = len(batch_shape) > 1 and batch_shape[-1] < MIN_BATCH_AXIS_LENGTH
    is_uneven = (is_odd or is_short) and raw.shape[-1] < MIN_VECTORIZED_WIDTH
    merged, at_once = partial(_merge_batch_axes, len(batch_shape)), partial(_score_unblocked, score)
    if raw.size >= 2 * BLOCK_VALUES and _needs_blocks(is_uneven, score, raw, *rest):
        # Blocks of whole sequences are written straight into a gradient of the right shape.
        if raw.size // len(raw) <= BLOCK_VALUES // 2:
            kernel: Kernel = partial(_map_blocks, merged(at_once))
        else:
            kernel = merged(partial(_map_blocks, at_once))
    elif is_uneven:
        kernel = merged(partial(_score_even_rows, score))
    else:
        return score(raw, *rest)

    def plain(raw: Array, rest: PyTree) -> Array:
        return score(raw, *rest)

    return dispatch_on_platform(define_gradient(kernel, plain), plain, raw, rest)


def _score_unblocked(score: Callable[..., Array], raw: Array, rest: PyTree) -> tuple[Array, Array]:
    return _call_unfused(partial(compute_row_gradients, score), raw, *rest)


def _merge_batch_axes(axes: int, kernel: Kernel) -> Kernel:
    """`kernel` with the first axes taken as one."""

    def on_batch(raw: Array, rest: PyTree) -> tuple[Array, Array]:
        batch_shape = raw.shape[:axes]

        def merge(array: Array) -> Array:
            first_axes, others = array.shape[:axes], array.shape[axes:]
            return (
                array.reshape(math.prod(batch_shape), *others)
                if first_axes == batch_shape
                else array
            )

        values, gradient = kernel(*jax.tree.map(merge, (raw, rest)))
        return values.reshape(raw.shape[:-1]), gradient.reshape(raw.shape)

    return on_batch


def _is_unsharded(raw: Array, count: int) -> bool:
    """Whether the rows lie on one device: a batch that is shared out must not be sliced."""
    # `jit(in_shardings=...)` leaves no mesh on its arguments, but it all but never has odd rows.
    return jax.device_count() == 1 or (count % 2 == 1 and jax.typeof(raw).sharding.mesh.empty)


def _needs_blocks(is_uneven: bool, score: Callable[..., Array], raw: Array, *rest: PyTree) -> bool:
    """Whether the intermediates are too large to be reused, and outweigh the copies of blocks."""
    # Evening out the rows stores the gradient once more.
    stored = _count_stored_values(jax.make_jaxpr(score)(raw, *rest).jaxpr) + is_uneven * raw.size
    return raw.shape[-1] > 1 and stored > max(MAX_REUSED_VALUES, BLOCK_COPY_COUNT * raw.size)


def _count_stored_values(jaxpr: Jaxpr) -> int:
    """About how many intermediate values XLA writes to memory on a CPU."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name in STORED_PRIMITIVES:
            total += sum(v.aval.size for v in equation.outvars)  # type: ignore[attr-defined]
        else:
            # XLA allocates for the largest branch, whichever is taken.
            total += max(map(_count_stored_values, jaxprs_in_params(equation.params)), default=0)
    return total


def _score_even_rows(score: Callable[..., Array], raw: Array, rest: PyTree) -> tuple[Array, Array]:
    """Each row's value and gradient, with the arithmetic done on an even number of rows."""
    count = len(raw)

    def of_rows(rows: slice, raw: Array, rest: PyTree) -> tuple[Array, Array]:
        raw, rest = _map_rows(lambda a: a[rows], raw, rest)
        return compute_row_gradients(score, raw, *rest)

    if count % 2 == 0:
        return _call_unfused(partial(of_rows, slice(None)), raw, rest)
    if raw.size < BLOCK_VALUES:
        padded = _map_rows(lambda a: jnp.concatenate([a, a[-1:]]), raw, rest)
        values, gradient = _call_unfused(partial(of_rows, slice(None)), *padded)
        return values[:-1], gradient[:-1]
    # Scoring the last row apart compiles the loss twice, but spares a copy of the inputs.
    even_rows = _call_unfused(partial(of_rows, slice(-1)), raw, rest)
    last = of_rows(slice(-1, None), raw, rest)
    return jnp.concatenate([even_rows[0], last[0]]), jnp.concatenate([even_rows[1], last[1]])


def _map_rows(function: Callable[[Array], Array], raw: Array, rest: PyTree) -> tuple[Array, PyTree]:
    """`function` of each array that has a first axis of rows."""
    return jax.tree.map(lambda a: function(a) if a.shape[:1] == raw.shape[:1] else a, (raw, rest))


def _map_blocks(kernel: Kernel, raw: Array, rest: PyTree) -> tuple[Array, Array]:
    count = len(raw)
    rows = math.ceil(count / math.ceil(raw.size / BLOCK_VALUES))
    rows += -rows % min(2 ** int(math.log2(rows)), 64)

    def fill(index: Array, results: PyTree) -> PyTree:
        # The last block overlaps the one before it.
        start = jnp.minimum(index * rows, count - rows)
        block, block_rest = _map_rows(lambda a: lax.dynamic_slice_in_dim(a, start, rows), raw, rest)
        parts = kernel(block, block_rest)
        return tuple(
            lax.dynamic_update_slice_in_dim(a, b, start, 0)
            for a, b in zip(results, parts, strict=True)
        )

    empty = jnp.zeros_like(raw[..., 0]), jnp.zeros_like(raw)
    return lax.fori_loop(0, -(-count // rows), fill, empty)


def map_flattened(function: Callable[..., PyTree], *tables: Array) -> PyTree:
    """An elementwise `function` of tables with a short last axis, as one long loop on a CPU."""

    def flat(*tables: Array) -> PyTree:
        results = _call_unfused(function, *(table.ravel() for table in tables))
        return jax.tree.map(lambda result: result.reshape(first.shape), results)

    first, *rest = jnp.broadcast_arrays(*tables)
    is_small = first.size < MIN_THREADED_VALUES
    if is_small or first.shape[-1] >= MIN_VECTORIZED_LENGTH or not _is_unsharded(first, len(first)):
        return function(first, *rest)
    return dispatch_on_platform(flat, function, first, *rest)


def _call_unfused(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, kept out of the copies around it, whose loops are scalar.

    XLA fuses across `optimization_barrier` on a CPU, but not across a branch that is always taken.
    """
    function = jax.jit(function)
    shapes = jax.eval_shape(function, *arguments)
    always = lax.optimization_barrier(jnp.bool_(True))
    return lax.cond(always, function, lambda *_: jax.tree.map(jnp.zeros_like, shapes), *arguments)
