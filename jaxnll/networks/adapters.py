"""A user's Linen, NNX or Equinox module, or a factory of one, as a `Network`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray, PyTree

from jaxnll.checks import Json, Keywords
from jaxnll.networks.base import (
    Features,
    Network,
    Params,
    State,
    flatten_by_path,
    unflatten_by_path,
)

# These libraries are imported only once a module of theirs is used.
NNX, EQUINOX = "flax.nnx", "equinox"


@dataclass(frozen=True)
class LinenNetwork(Network):
    module: nn.Module

    def create_variables(self, key: PRNGKeyArray, x: PyTree[Array]) -> tuple[Params, State]:
        variables = dict(self.module.init(key, x, **_select_flags(self.module, False)))
        return variables.pop("params", {}), variables

    def compute_features(
        self, params: Params, state: State, x: PyTree[Array], key: PRNGKeyArray | None
    ) -> tuple[Features, State]:
        variables, flags = {"params": params, **state}, _select_flags(self.module, key is not None)
        rngs = None if key is None else {"params": key}
        features, state = self.module.apply(variables, x, rngs=rngs, mutable=list(state), **flags)
        return features, dict(state)

    def build_module(self, params: Params, state: State) -> nn.Module:
        return self.module.bind({"params": params, **state})

    def to_record(self) -> Json:
        return {"name": type(self.module).__name__}


@dataclass(frozen=True, eq=False)
class StatefulNetwork(Network):
    """A module that holds its weights.

    Attributes:
        module: Every member starts from its weights, which may be pretrained; unless
        factory: gives each member a module of its own, with the same structure.
    """

    module: Any
    factory: Callable[[PRNGKeyArray], Any] | None = None

    def split_module(self, module: Any) -> tuple[PyTree, PyTree]:
        """The parameters, and the state."""
        raise NotImplementedError

    def create_variables(self, key: PRNGKeyArray, x: PyTree[Array]) -> tuple[Params, State]:
        params, state = self.split_module(self.factory(key) if self.factory else self.module)
        return flatten_by_path(params), flatten_by_path(state)

    def to_record(self) -> Json:
        return {"name": type(self.module).__name__}


class NNXNetwork(StatefulNetwork):
    def split_module(self, module: Any) -> tuple[PyTree, PyTree]:
        nnx = import_module(NNX)
        _, params, _, state = nnx.split(module, nnx.Param, nnx.RngState, ...)
        return params, state

    def build_module(self, params: Params, state: State, key: PRNGKeyArray | None = None) -> Any:
        nnx = import_module(NNX)
        graph, old_params, streams, old_state = nnx.split(self.module, nnx.Param, nnx.RngState, ...)
        if key is not None:
            keys = (jax.random.fold_in(key, index) for index in count())
            streams = jax.tree.map(lambda leaf: next(keys) if is_key(leaf) else leaf, streams)
        params, state = unflatten_by_path(old_params, params), unflatten_by_path(old_state, state)
        module = nnx.merge(graph, params, streams, state, copy=True)
        module.eval() if key is None else module.train()
        return module

    def compute_features(
        self, params: Params, state: State, x: PyTree[Array], key: PRNGKeyArray | None
    ) -> tuple[Features, State]:
        module = self.build_module(params, state, key)
        return module(x), flatten_by_path(self.split_module(module)[1])


class EquinoxNetwork(StatefulNetwork):
    """As is usual in Equinox, the module takes one row, and in training a `key` if it has one."""

    def split_module(self, module: Any) -> tuple[PyTree, PyTree]:
        equinox = import_module(EQUINOX)
        params, rest = equinox.partition(module, equinox.is_inexact_array)
        return params, equinox.filter(
            rest, lambda leaf: equinox.is_array(leaf) and not is_key(leaf)
        )

    def build_module(self, params: Params, state: State, is_training: bool = False) -> Any:
        module = unflatten_by_path(self.module, flatten_by_path(self.module) | params | state)
        return import_module(EQUINOX).nn.inference_mode(module, not is_training)

    def compute_features(
        self, params: Params, state: State, x: PyTree[Array], key: PRNGKeyArray | None
    ) -> tuple[Features, State]:
        module = self.build_module(params, state, key is not None)
        if "key" not in inspect.signature(module.__call__).parameters:
            return jax.vmap(module)(x), state
        keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(x)[0]))
        return jax.vmap(lambda row, key: module(row, key=key))(x, keys), state


def as_network(network: Any) -> Network:
    """The adapter for a module, or for a function from a random key to a module."""
    if isinstance(network, Network):
        return network
    is_linen_class = isinstance(network, type) and issubclass(network, nn.Module)
    is_instance = isinstance(network, nn.Module) or is_module(network)
    factory = None if is_instance or is_linen_class or not callable(network) else _bind_key(network)
    module = factory(jax.random.key(0)) if factory else network
    if isinstance(module, nn.Module):
        return module if isinstance(module, Network) else LinenNetwork(module)
    if _is_from(module, NNX):
        return NNXNetwork(module, factory)
    if _is_from(module, EQUINOX):
        return EquinoxNetwork(module, factory)
    raise TypeError(
        "network must be an instance of a Linen, NNX or Equinox module, or a function from a "
        f"random key to one, not {module!r}."
    )


def _bind_key(factory: Callable[..., Any]) -> Callable[[PRNGKeyArray], Any]:
    """A function of a key, also from an NNX constructor that takes `rngs`."""
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    if "rngs" in inspect.signature(function).parameters:
        return lambda key: factory(rngs=import_module(NNX).Rngs(key))
    return factory


def is_module(node: object) -> bool:
    """Whether it is a pytree node of NNX or Equinox."""
    return _is_from(node, NNX) or _is_from(node, EQUINOX)


def call_module(module: Any, x: PyTree) -> Array:
    """Call a module on a batch. One of Equinox takes a single row."""
    return jax.vmap(module)(x) if _is_from(module, EQUINOX) else module(x)


def set_inference_mode(tree: PyTree) -> PyTree:
    """A copy in which each NNX or Equinox module has dropout off and uses its batch statistics."""

    def convert_node(node: Any) -> Any:
        if _is_from(node, EQUINOX):
            return import_module(EQUINOX).nn.inference_mode(node)
        if _is_from(node, NNX) and hasattr(node, "eval"):
            (node := import_module(NNX).clone(node)).eval()
        return node

    return jax.tree.map(convert_node, tree, is_leaf=is_module)


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_from(instance: object, library: str) -> bool:
    bases = () if isinstance(instance, type) else type(instance).__mro__
    return any(cls.__module__.startswith(f"{library}.") for cls in bases)


def _select_flags(module: nn.Module, is_training: bool) -> Keywords:
    flags = {"train": is_training, "training": is_training, "deterministic": not is_training}
    accepted = inspect.signature(module.__call__).parameters
    return {name: value for name, value in flags.items() if name in accepted}
