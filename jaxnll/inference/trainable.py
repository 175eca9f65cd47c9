"""Which leaves of a user's model are parameters, and which are state or settings."""

import sys
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, KeyPath
from jaxtyping import PyTree

# Linen keeps a batch norm's running statistics under this key.
LINEN_STATE_KEY = DictKey("batch_stats")


def select_parameters(model: PyTree) -> PyTree:
    """`model` with None for each leaf that does not train, and each NNX node as its `Param`s."""
    parameters = drop_state(model)
    # Beside functions or flags, a Python float is a setting, such as a dropout rate.
    if all(_is_float_array(x) or isinstance(x, float) for x in jax.tree.leaves(parameters)):
        return parameters
    return jax.tree.map(lambda leaf: leaf if _is_float_array(leaf) else None, parameters)


def drop_state(tree: PyTree) -> PyTree:
    """A model, or an optimiser state that mirrors one, without its batch statistics and keys."""

    def select(path: KeyPath, node: PyTree) -> PyTree:
        if _is_nnx(node):
            return _get_nnx().state(node, _get_nnx().Param)
        return None if LINEN_STATE_KEY in path else node

    return jax.tree.map_with_path(select, tree, is_leaf=_is_nnx)


def select_nnx_state(model: PyTree) -> PyTree:
    """The variables that a call can change, with None for each leaf outside an NNX node."""

    def select(node: PyTree) -> PyTree:
        if not _is_nnx(node):
            return None
        nnx = _get_nnx()
        return nnx.state(node, nnx.Not(nnx.Param))

    return jax.tree.map(select, model, is_leaf=_is_nnx)


def merge_selection(tree: PyTree, selection: PyTree) -> PyTree:
    """A copy of `tree` with the values of `selection`, which one of the functions above gave."""

    def merge(node: PyTree, selected: PyTree) -> PyTree:
        if not _is_nnx(node):
            return node if selected is None else selected
        node = _get_nnx().clone(node)
        _get_nnx().update(node, selected)
        return node

    return jax.tree.map(merge, tree, selection, is_leaf=lambda x: x is None or _is_nnx(x))


def set_evaluation_mode(model: PyTree) -> None:
    """Switch off dropout, and batch statistics, in each NNX module of `model`."""
    for node in filter(_is_nnx, jax.tree.leaves(model, is_leaf=_is_nnx)):
        if isinstance(node, _get_nnx().Module):
            node.eval()


def _is_float_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _get_nnx() -> ModuleType:
    return sys.modules["flax.nnx"]


def _is_nnx(node: object) -> bool:
    # No NNX node exists before NNX is imported, which takes a second.
    return "flax.nnx" in sys.modules and isinstance(node, _get_nnx().Pytree | _get_nnx().State)
