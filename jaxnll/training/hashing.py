"""A 64-bit hash of each row's values. Model files hold these, so they must never change."""

import math
import zlib
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jaxtyping import PyTree

# Arrays with a row per first index.
type RowArrays = PyTree[np.ndarray]


def _mix_bits(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def iterate_matrices(arrays: RowArrays) -> Iterator[np.ndarray]:
    """Each array as `(rows, columns)`. A dict's are in its own order, not sorted."""
    for leaf in jax.tree.leaves(arrays, lambda node: isinstance(node, Mapping)):
        if isinstance(leaf, Mapping):
            yield from iterate_matrices(list(leaf.values()))
        else:
            yield leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))


def convert_to_bits(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "O":
        encoded = (label.encode() for label in values.ravel())
        checksums = (zlib.crc32(text) << 32 | zlib.crc32(text[::-1]) for text in encoded)
        return np.fromiter(checksums, np.uint64, values.size).reshape(values.shape)
    if values.dtype.kind == "M":
        return values.astype(np.uint64)
    # Adding 0 makes -0.0 into 0.0.
    return np.where(np.isnan(values), np.nan, values + np.float64(0)).view(np.uint64)


def hash_rows(*arrays: RowArrays) -> np.ndarray:
    """A number per row that depends only on its values, and is the same on every host."""
    hashes = np.zeros(1, np.uint64)
    for matrix in iterate_matrices(arrays):
        factors = _mix_bits(np.arange(1, matrix.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        chunks = np.array_split(matrix, matrix.size // 2**20 + 1)
        sums = np.concatenate([_mix_bits(convert_to_bits(chunk)) @ factors for chunk in chunks])
        hashes = _mix_bits(hashes + sums + np.uint64(1))
    return hashes


def shuffle_keys(keys: np.ndarray, seed: int) -> np.ndarray:
    """Integers in a random order, with equal ones still equal."""
    return _mix_bits(keys.astype(np.uint64) + np.uint64(int(seed) % 2**32 << 32))
