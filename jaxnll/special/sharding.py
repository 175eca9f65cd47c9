"""What an array's type says about its sharding, under explicit mesh axes and in `shard_map`."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

# One entry of a `PartitionSpec`: the mesh axes that shard one array axis.
type AxisNames = str | tuple[str, ...] | None


def use_argument_mesh[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` in the explicit mesh of its array arguments, if the caller has set no mesh."""

    @wraps(function)
    def call_in_mesh(*args: P.args, **kwargs: P.kwargs) -> R:
        arrays = [value for value in (*args, *kwargs.values()) if isinstance(value, Array)]
        arrays = [array for array in arrays if jax.typeof(array).sharding.mesh.explicit_axes]
        if not arrays or not jax.sharding.get_abstract_mesh().empty:
            return function(*args, **kwargs)
        first: Any = arrays[0]
        with (
            jax.sharding.use_abstract_mesh(jax.typeof(first).sharding.mesh)
            if isinstance(first, jax.core.Tracer)
            else jax.set_mesh(first.sharding.mesh)
        ):
            return function(*args, **kwargs)

    return call_in_mesh


def get_spec(array: Array) -> tuple[AxisNames, ...]:
    """The explicit mesh axes that shard each axis of `array`."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def make_out_sharding(*spec: AxisNames) -> PartitionSpec | None:
    """The `out_sharding` of an operation, which only explicit mesh axes accept."""
    return PartitionSpec(*spec) if jax.sharding.get_abstract_mesh().explicit_axes else None


def reshard_array(array: Array, *spec: AxisNames) -> Array:
    """`array` with this sharding along the explicit mesh axes."""
    return array if get_spec(array) == spec else jax.reshard(array, PartitionSpec(*spec))


def count_shards(array: Array, spec: AxisNames | tuple[AxisNames, ...]) -> int:
    """The number of devices along the axes of `array`'s mesh that `spec` names."""
    return math.prod(jax.typeof(array).sharding.mesh.shape[name] for name in jax.tree.leaves(spec))


def count_auto_shards(array: Array) -> int:
    """The number of devices along the automatic axes of `array`'s mesh."""
    return count_shards(array, jax.typeof(array).sharding.mesh.auto_axes)


def get_varying_axes(*arrays: Array) -> frozenset[str]:
    """The `shard_map` axes along which any of `arrays` differs between devices."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def mark_varying(array: Array, axis_names: frozenset[str]) -> Array:
    """`array`, typed as varying along these `shard_map` axes too."""
    return lax.pcast(array, tuple(sorted(axis_names - get_varying_axes(array))), to="varying")
