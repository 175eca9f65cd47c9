"""Functions of a prediction as NumPy arrays, in chunks whose traces a command can keep."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxnll.compilation import jit_with_export_cache
from jaxnll.families.chunks import assemble_chunks, gather_rows
from jaxnll.families.distribution import Distribution
from jaxnll.families.labels import strip_labels

SMALL_CHUNK_ROWS, LARGE_CHUNK_ROWS, MAX_CHUNK_VALUES = 64, 1024, 2**20
# A CRPS can cost a millisecond a row, so its last chunk must waste little.
CRPS_CHUNK_ROWS = 256


def round_up_size(size: int, minimum: int = 16) -> int:
    """The next power of 2. With few sizes of array, few programs are compiled."""
    return max(1 << max(int(size) - 1, 0).bit_length(), minimum)


def choose_chunk_size(row_count: int, row_width: int) -> int:
    """How many rows to compute at once. Two sizes serve all row counts."""
    max_size = round_up_size(MAX_CHUNK_VALUES // max(row_width, 1), minimum=2) // 2
    return min(SMALL_CHUNK_ROWS if row_count <= SMALL_CHUNK_ROWS else LARGE_CHUNK_ROWS, max_size)


def evaluate_in_chunks(
    function: Callable[..., PyTree[Array]], dist: Distribution, *arguments: PyTree[np.ndarray]
) -> PyTree[np.ndarray]:
    """`function(dist, *arguments)` under `jit`. All have a row per first index."""
    row_count, arrays = dist.shape[0], jax.device_get((strip_labels(dist), *arguments))
    size = choose_chunk_size(row_count, dist.raw.size // max(row_count, 1))
    size = min(size, CRPS_CHUNK_ROWS) if function is Distribution.crps else size

    def compute_chunk(start: int) -> PyTree[Array]:
        chunk = gather_rows(arrays, (row_count,), start, size) if row_count else arrays
        return jit_with_export_cache(function)(*chunk)

    return assemble_chunks(compute_chunk, row_count, size)


def evaluate_method(
    method: Callable[..., Array], dist: Distribution, *arguments: np.ndarray | float
) -> np.ndarray:
    """A method of a distribution of single numbers, in float64. A number serves every row."""
    per_row = [np.broadcast_to(np.asarray(each, float), dist.shape) for each in arguments]
    return evaluate_in_chunks(method, dist, *per_row).astype(float)
