"""What users pass, as arrays: on the device for the loss, and on the host for checks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

type Raw = Float[Array, "*batch outputs"]
type PerRow = Float[Array, "*batch"]
# Whatever NumPy can read as an array: also a list, a series or a tensor of another library.
type Data = Any
# Targets and masks are one array, or for a `Product` a dict with an entry for each part.
type Targets = PyTree[Array]
type HostTargets = PyTree[np.ndarray]
type Mask = PyTree[Array | None]


def as_array(values: Data) -> Array:
    """`jnp.asarray`, without the program that it compiles for each new shape."""
    if not isinstance(values, Array) and not np.isscalar(values) and is_eager(values):
        host_array = np.asanyarray(values)
        if type(host_array) is np.ndarray and host_array.dtype.kind in "biuf":
            # JAX may read a buffer after this returns, when its owner could have changed it.
            return jax.device_put(host_array.copy())
    return jnp.asarray(values)


def as_raw(raw: Data) -> Array:
    """An array of float32 or wider."""
    if isinstance(raw, dict) or (isinstance(raw, tuple) and isinstance(raw[-1], dict)):
        raise TypeError(
            f"The raw outputs must be one array, not a {type(raw).__name__}. If the model returns "
            "more, call it yourself and use family.nll(raw, y) with jaxnll.reduce."
        )
    raw = as_array(raw)
    dtype = raw.dtype if raw.dtype == jnp.float64 else jnp.float32
    if raw.dtype == dtype and not raw.weak_type:
        return raw
    return apply_without_compiling(lambda raw: raw.astype(dtype), raw)


def as_target(y: Data) -> Targets:
    """JAX arrays, in a dict if `y` is one. None stays None."""
    if isinstance(y, dict):
        return {name: as_target(part) for name, part in y.items()}
    return None if y is None else as_array(y)


def fill_masked(values: Data) -> np.ndarray:
    """An array, with NaN wherever a NumPy masked array hides a value."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    return np.asarray(values)


def as_host(y: Data) -> HostTargets:
    """NumPy arrays, in a dict if `y` is one."""
    if isinstance(y, dict):
        return {name: as_host(part) for name, part in y.items()}
    try:
        return np.asarray(fill_masked(y), float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Expected an array of numbers ({error}). Number the classes of a text target from 0."
        ) from None


def is_concrete(values: Data) -> bool:
    """Whether the values can be read now, as they cannot under `jit`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_eager(values: PyTree) -> bool:
    """Whether `values` are concrete, each on one device, and no program is being traced."""
    # Under `jit`, an operation on a constant gives a tracer too.
    if not is_concrete(values) or not is_concrete(jax.device_put(np.int32(0))):
        return False
    arrays = (leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, Array))
    return all(len(array.sharding.device_set) == 1 for array in arrays)


def transfer_result(result: PyTree[np.ndarray], source: Data = None) -> PyTree[Array]:
    """`result` as JAX arrays, on the device to which `source` is committed, if any."""
    device = source.sharding if getattr(source, "committed", False) else None
    return jax.device_put(result, device, may_alias=True)


def apply_without_compiling(
    function: Callable[[Data], Data], array: Data, index: PyTree = None
) -> Array:
    """`function(array)`, by NumPy outside `jit`. `index` holds the arrays that it closes over."""
    if not is_eager((array, index)):
        return function(array if isinstance(array, Array) else jnp.asarray(array))
    host_array = np.asarray(array)
    result = function(host_array)
    is_unchanged = result is host_array and isinstance(array, Array)
    return array if is_unchanged else transfer_result(result, array)


def promote_precision(raw: Array, y: Targets) -> Array:
    """`raw` in float64 if any target is."""
    leaves = [jax.typeof(leaf) for leaf in jax.tree.leaves(y)]
    wide = any(leaf.dtype == jnp.float64 and not leaf.weak_type for leaf in leaves)
    return raw.astype(jnp.float64) if wide else raw


def sum_factors(terms: PyTree[Array], rank: int) -> Array:
    """Add up what `map_factors` returned, leaving `rank` batch axes."""
    first, *rest = (leaf.sum(range(rank, leaf.ndim)) for leaf in jax.tree.leaves(terms))
    return sum(rest, first)


def join_raw(parts: list[Array]) -> Raw:
    """Concatenate along the last axis, broadcasting the others."""
    batch = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
    dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    wide = [jnp.broadcast_to(part, (*batch, part.shape[-1])).astype(dtype) for part in parts]
    return jnp.concatenate(wide, -1)
