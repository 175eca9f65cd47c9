"""A user's trained function from inputs to raw outputs, as an ensemble of one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxnll.families.arrays import as_raw
from jaxnll.families.base import Family
from jaxnll.inference.output_transform import Calibration
from jaxnll.networks.adapters import call_module, is_key, is_module, set_inference_mode
from jaxnll.networks.architecture import Architecture, Weights
from jaxnll.networks.base import Network, Params, State, flatten_by_path, unflatten_by_path
from jaxnll.networks.ensemble import Ensemble


@dataclass(frozen=True, eq=False)
class FunctionNetwork(Network):
    """`template` is the user's `params`, with the shape and type of each array in its place."""

    apply: Callable[[PyTree, PyTree], Array] | None
    template: PyTree

    @staticmethod
    def split(apply: Callable | None, params: PyTree) -> tuple[FunctionNetwork, Params]:
        """The network, and the arrays of `params` by path."""
        params = set_inference_mode(params)
        # Inside a module, a Python float is a setting, such as a dropout rate.
        params = jax.tree.map(
            lambda a: jnp.asarray(a) if isinstance(a, float) else a, params, is_leaf=is_module
        )
        leaves = flatten_by_path(params).items()
        arrays = {path: _copy_array(leaf) for path, leaf in leaves if hasattr(leaf, "dtype")}
        template = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype) if hasattr(a, "dtype") else a, params
        )
        return FunctionNetwork(apply, template), arrays

    def build_module(self, params: Params, state: State) -> PyTree:
        leaves = flatten_by_path(self.template)
        for path, array in params.items():
            spec: Any = leaves[path]
            leaves[path] = (
                jax.random.wrap_key_data(array, dtype=spec.dtype) if is_key(spec) else array
            )
        return unflatten_by_path(self.template, leaves)

    @cached_property
    def compute_raw(self) -> Callable[[Params, PyTree], Array]:
        def call_function(arrays: Params, x: PyTree) -> Array:
            params = self.build_module(arrays, {})
            return as_raw((self.apply or call_module)(params, x))

        return jax.jit(call_function)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class FunctionArchitecture(Architecture):
    """It has no head and no axis of members, and a row's target may have any batch shape."""

    network: FunctionNetwork

    def apply_members(self, weights: Weights, x: PyTree) -> Float[Array, "1 rows ... outputs"]:
        raw = self.network.compute_raw(weights.params, x)
        # With one row, a missing last axis of outputs would look like the axis of rows.
        return (raw[:, None] if raw.ndim == 1 else self.family.flatten(raw))[None]

    def count_members(self, weights: Weights) -> int:
        return 1

    def count_row_outputs(self, weights: Weights, x: PyTree) -> int:
        rows = jax.tree.map(lambda a: np.zeros((2, *a.shape[1:]), a.dtype), x)
        return math.prod(jax.eval_shape(self.network.compute_raw, weights.params, rows).shape[1:])

    def build_member(self, weights: Weights, index: int) -> PyTree:
        return self.network.build_module(weights.params, {})


def _copy_array(array: Any) -> Any:
    """A copy, since the user's loop may go on to change or donate it. A key becomes its bits."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, array) if is_key(array) else array
    return jnp.array(jax.random.key_data(array) if is_key(array) else array)


def create_function_ensemble(
    apply: Callable | None, params: PyTree, family: Family, calibration: Calibration | None
) -> Ensemble:
    network, arrays = FunctionNetwork.split(apply, params)
    transform = calibration or Calibration.create_identity(family)
    return Ensemble(FunctionArchitecture(network, family), Weights(arrays, {}, {}), transform)
