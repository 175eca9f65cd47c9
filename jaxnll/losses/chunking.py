"""Splitting a batch into chunks of rows, so that each row stays on the device that holds it."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnll.checks import Shape
from jaxnll.special.sharding import (
    AxisNames,
    count_auto_shards,
    count_shards,
    get_spec,
    make_out_sharding,
)

# Long chunks are padded to a multiple of this many rows, for vector and matrix units.
ROW_ALIGNMENT = 16


class ChunkPolicy(NamedTuple):
    """A platform's default chunk size.

    Attributes:
        logit_count: The logits in a chunk, summed over devices.
        min_device_row_count: The rows per device below which reading the kernel and updating its
            gradient take longer than the arithmetic. It overrides `logit_count`.
        max_bfloat16_chunk_count: Up to this many chunks, a bfloat16 kernel's gradient is summed in
            bfloat16, in the result's own buffer. A float32 sum needs more memory than the chunk.
    """

    logit_count: int
    min_device_row_count: int
    max_bfloat16_chunk_count: int


CPU_POLICY = ChunkPolicy(2**23, 128, 0)
ACCELERATOR_POLICY = ChunkPolicy(2**28, 1024, 8)


class ChunkAxis(NamedTuple):
    """An axis of `shard_count * shard_length` rows. A chunk has `slice_length` from each shard."""

    axis_names: AxisNames
    shard_count: int
    shard_length: int
    slice_length: int = 1

    @property
    def slice_count(self) -> int:
        return math.ceil(self.shard_length / self.slice_length) if self.shard_length else 1


@dataclasses.dataclass(frozen=True)
class ChunkLayout:
    """How arrays of shape `(*batch_shape, ...)` map to `(chunk_count, *chunk_shape, ...)`.

    Batch axes that may be sharded stay separate in `chunk_shape`, because no `PartitionSpec`
    describes their flattened form. On one device, a chunk has one axis.
    """

    batch_shape: Shape
    batch_spec: tuple[AxisNames, ...]
    axes: tuple[ChunkAxis, ...]

    @property
    def chunk_count(self) -> int:
        return math.prod(axis.slice_count for axis in self.axes)

    @property
    def chunk_shape(self) -> Shape:
        return tuple(axis.shard_count * axis.slice_length for axis in self.axes)

    @property
    def chunk_spec(self) -> tuple[AxisNames, ...]:
        return tuple(axis.axis_names for axis in self.axes)

    def split_rows(self, array: Array, pad_with_zeros: bool = False) -> Array:
        """Stack the chunks along a new first axis. By default, padding repeats the last row."""
        rank = len(self.batch_shape)
        array = _reshape_leading_axes(array, rank, self._list_shard_axes(padded=False))
        for index, axis in enumerate(self.axes):
            if padding := axis.slice_count * axis.slice_length - axis.shard_length:
                last = lax.slice_in_dim(array, -1, None, axis=2 * index + 1)
                filler = jnp.zeros_like(last) if pad_with_zeros else last
                array = lax.concatenate(
                    [array, filler.repeat(padding, 2 * index + 1)], 2 * index + 1
                )
        array = _reshape_leading_axes(array, 2 * len(self.axes), self._list_slice_axes())
        array = jnp.moveaxis(array, range(1, 3 * len(self.axes), 3), range(len(self.axes)))
        chunk_axes = zip(self.chunk_shape, self.chunk_spec, strict=True)
        return _reshape_leading_axes(
            array, 3 * len(self.axes), [(self.chunk_count, None), *chunk_axes]
        )

    def merge_rows(self, array: Array) -> Array:
        """The inverse of `split_rows`."""
        rank, slice_axes = len(self.axes), self._list_slice_axes()
        within_chunk = [axis for index, axis in enumerate(slice_axes) if index % 3 != 1]
        array = _reshape_leading_axes(array, 1 + rank, slice_axes[1::3] + within_chunk)
        array = jnp.moveaxis(array, range(rank), range(1, 3 * rank, 3))
        array = _reshape_leading_axes(array, 3 * rank, self._list_shard_axes(padded=True))
        for index, axis in enumerate(self.axes):
            array = lax.slice_in_dim(array, 0, axis.shard_length, axis=2 * index + 1)
        batch_axes = list(zip(self.batch_shape, self.batch_spec, strict=True))
        return _reshape_leading_axes(array, 2 * rank, batch_axes)

    def _list_shard_axes(self, padded: bool) -> list[tuple[int, AxisNames]]:
        return [
            pair
            for axis in self.axes
            for pair in [
                (axis.shard_count, axis.axis_names),
                (axis.slice_count * axis.slice_length if padded else axis.shard_length, None),
            ]
        ]

    def _list_slice_axes(self) -> list[tuple[int, AxisNames]]:
        return [
            pair
            for axis in self.axes
            for pair in [
                (axis.shard_count, axis.axis_names),
                (axis.slice_count, None),
                (axis.slice_length, None),
            ]
        ]


def _reshape_leading_axes(array: Array, rank: int, axes: list[tuple[int, AxisNames]]) -> Array:
    """Replace the first `rank` axes by `axes`, each a length and its mesh axes."""
    shape = tuple(length for length, _ in axes) + array.shape[rank:]
    sharding = make_out_sharding(*(names for _, names in axes), *get_spec(array)[rank:])
    return lax.reshape(array, shape, out_sharding=sharding)


def choose_layout(features: Array, max_row_count: int) -> ChunkLayout:
    """Chunks of at most `max_row_count` rows, or of one row per explicit shard if that is more."""
    axes = _find_shard_axes(features, max_row_count)
    shard_count = math.prod(axis.shard_count for axis in axes)
    limit = max(max_row_count // shard_count, 1)

    def estimate_cost(lengths: tuple[int, ...]) -> float:
        # Besides its rows, padding included, each chunk pays for a pass over the kernel.
        counts = (
            a._replace(slice_length=n).slice_count for a, n in zip(axes, lengths, strict=True)
        )
        return math.prod(counts) * (math.prod(lengths) + limit / 4)

    candidates = itertools.product(*(_list_slice_lengths(axis.shard_length) for axis in axes))
    lengths = min((each for each in candidates if math.prod(each) <= limit), key=estimate_cost)
    axes = [axis._replace(slice_length=n) for axis, n in zip(axes, lengths, strict=True)]
    return ChunkLayout(features.shape[:-1], get_spec(features)[:-1], tuple(axes))


def _find_shard_axes(features: Array, max_row_count: int) -> list[ChunkAxis]:
    """The batch axes, with each one that cannot be sharded merged into the one before it."""
    # Automatic axes are assigned after tracing, so allow for all of them on every batch axis.
    # `jit(in_shardings=...)` leaves no mesh on its arguments, and may use every device.
    has_mesh = not jax.typeof(features).sharding.mesh.empty
    auto_count = count_auto_shards(features) if has_mesh else jax.device_count()
    batch_spec = get_spec(features)[:-1]
    remaining = max_row_count // count_shards(features, batch_spec)
    axes: list[ChunkAxis] = []
    for length, names in zip(features.shape[:-1], batch_spec, strict=True):
        explicit_count = count_shards(features, names)
        factor = math.gcd(length // explicit_count, auto_count)
        factor = factor if factor <= remaining else 1
        remaining //= factor
        if axes and explicit_count * factor == 1:
            axes[-1] = axes[-1]._replace(shard_length=axes[-1].shard_length * length)
        else:
            axes.append(
                ChunkAxis(names, explicit_count * factor, length // explicit_count // factor)
            )
    return axes or [ChunkAxis(None, 1, 1)]


def _list_slice_lengths(length: int) -> list[int]:
    """For each number of slices, the shortest aligned slice that covers `length` rows."""
    small = range(1, math.isqrt(length) + 2)
    lengths = {*small, *(math.ceil(length / count) for count in small)}
    aligned = {n if n < 8 * ROW_ALIGNMENT else n + -n % ROW_ALIGNMENT for n in lengths}
    return sorted({min(n, length) for n in aligned})
