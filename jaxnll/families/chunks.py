"""Row-wise functions evaluated in chunks of a few fixed sizes.

Outside `jit`, every JAX operation compiles a program for each new shape, and keeps it. So rows are
gathered and results assembled with NumPy, and only chunks reach a compiled function.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxnll.checks import Shape, append_axes, check_row_shape
from jaxnll.families.arrays import Data, apply_without_compiling, is_eager, transfer_result
from jaxnll.families.labels import strip_labels

CHUNK_SIZES = (16, 256, 4096, 65536)
# The limit on a chunk's input values, which bounds its intermediates.
MAX_CHUNK_VALUES = 2**20
# Up to this many chunks of one size cost less than the padding of the next size.
MAX_SMALL_CHUNK_COUNT = 4
# The CPU back end adopts a NumPy buffer without a copy if it has this alignment.
BUFFER_ALIGNMENT_BYTES = 64


def allocate_buffer(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that `transfer_result` does not copy on a CPU."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + BUFFER_ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % BUFFER_ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def assemble_chunks(
    compute_chunk: Callable[[int], PyTree[Array]],
    row_count: int,
    chunk_size: int,
    order: np.ndarray | None = None,
    axis: int = 0,
) -> PyTree[np.ndarray]:
    """Join `compute_chunk(start)` for each chunk along `axis`, without the last one's padding.

    `order` gives the index in the result of each computed row.
    """

    def allocate(leaf: np.ndarray) -> np.ndarray:
        return allocate_buffer((*leaf.shape[:axis], row_count, *leaf.shape[axis + 1 :]), leaf.dtype)

    results = None
    for start in range(0, max(row_count, 1), chunk_size):
        chunk, stop = jax.device_get(compute_chunk(start)), min(start + chunk_size, row_count)
        results = jax.tree.map(allocate, chunk) if results is None else results
        rows = slice(start, stop) if order is None else order[start:stop]
        for result, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(chunk), strict=True):
            result.swapaxes(0, axis)[rows] = leaf.swapaxes(0, axis)[: stop - start]
    return results


def gather_rows(
    arrays: PyTree, batch_shape: Shape, start: Data, chunk_size: int, xp: ModuleType = np
) -> PyTree:
    """A chunk of the flattened batch. Its padding repeats the last row, which is as valid as any.

    The leading axes of each array broadcast to `batch_shape`, and have its rank.
    """
    flat_index = xp.minimum(start + xp.arange(chunk_size), math.prod(batch_shape) - 1)
    index = xp.unravel_index(flat_index, batch_shape)
    return jax.tree.map(
        lambda array: array[tuple(i % n for i, n in zip(index, array.shape, strict=False))], arrays
    )


def map_in_chunks(
    function: Callable[..., PyTree[Array]],
    batch_shape: Shape,
    *arrays: PyTree,
    settings: tuple[Hashable, ...] = (),
    key: Array | None = None,
    sample_count: int = 1,
) -> PyTree[Array]:
    """`function(*settings, *arrays)`, for a function that treats each row separately.

    Args:
        function: Takes arrays, and returns arrays, whose leading axes are one batch shape.
        batch_shape: The leading axes of each result.
        arrays: Their leading axes broadcast to `batch_shape`, and have its rank.
        settings: Static arguments.
        key: Each chunk gets a key derived from it, as a last argument. Draws are the same under
            `jit`: a traced batch is split at the same rows, and a row's random bits do not depend
            on the rows after it.
        sample_count: How many draws `function` holds for each row.
    """
    arrays = strip_labels(arrays)
    leaves, rank, row_count = jax.tree.leaves(arrays), len(batch_shape), math.prod(batch_shape)
    # Under `jax.export` the row count is unknown, and the batch is one chunk.
    row_count = 0 if jax.export.is_symbolic_dim(row_count) else row_count
    row_values = sample_count * max(math.prod(leaf.shape[rank:]) for leaf in leaves)
    max_size = 2 ** int(math.log2(max(MAX_CHUNK_VALUES / max(row_values, 1), 1)))
    capacity = row_count if key is not None else row_count / MAX_SMALL_CHUNK_COUNT
    sizes = (size for size in CHUNK_SIZES if size >= capacity)
    chunk_size = min(next(sizes, CHUNK_SIZES[-1]), max_size)
    keys = () if key is None else (key,)

    if rank and row_count and is_eager((arrays, key)):
        host_arrays = jax.tree.map(np.asarray, arrays)

        def compute_chunk(start: int) -> PyTree[Array]:
            chunk = gather_rows(host_arrays, batch_shape, start, chunk_size)
            chunk_keys = (
                jax.random.fold_in(k, start) if row_count > chunk_size else k for k in keys
            )
            return function(*settings, *transfer_result(chunk, leaves[0]), *chunk_keys)

        results = assemble_chunks(compute_chunk, row_count, chunk_size)
        return transfer_result(_restore_batch(results, batch_shape), leaves[0])
    is_sharded = not all(jax.typeof(leaf).sharding.mesh.empty for leaf in leaves)
    if key is not None and row_count > chunk_size and not is_sharded:
        return _map_traced_chunks(function, settings, batch_shape, chunk_size, arrays, key)
    arrays = jax.tree.map(lambda a: jnp.broadcast_to(a, batch_shape + a.shape[rank:]), arrays)
    return function(*settings, *arrays, *keys)


@partial(jax.jit, static_argnums=range(4))
def _map_traced_chunks(
    function: Callable[..., PyTree[Array]],
    settings: tuple[Hashable, ...],
    batch_shape: Shape,
    chunk_size: int,
    arrays: PyTree,
    key: Array,
) -> PyTree[Array]:
    def compute_chunk(start: Array) -> PyTree[Array]:
        chunk = gather_rows(arrays, batch_shape, start, chunk_size, jnp)
        return function(*settings, *chunk, jax.random.fold_in(key, start))

    chunks = lax.map(compute_chunk, jnp.arange(0, math.prod(batch_shape), chunk_size))
    return _restore_batch(jax.tree.map(lambda a: lax.collapse(a, 0, 2), chunks), batch_shape)


def _restore_batch(results: PyTree, batch_shape: Shape) -> PyTree:
    row_count = math.prod(batch_shape)
    return jax.tree.map(lambda a: a[:row_count].reshape(batch_shape + a.shape[1:]), results)


def prepend_axes(arrays: PyTree, axis_count: int) -> PyTree:
    """Each array with `axis_count` leading axes of length 1, as broadcasting would add them."""
    return jax.tree.map(
        lambda array: apply_without_compiling(
            lambda a: a[(None,) * axis_count] if axis_count else a, array
        ),
        arrays,
    )


def align_rows(array: Array, batch_shape: Shape, name: str) -> Array:
    """An array for the batch's first axes, or for each output, with the batch's rank or more."""
    check_row_shape(array.shape[: len(batch_shape)], batch_shape, name)
    return apply_without_compiling(lambda a: append_axes(a, len(batch_shape)), array)
