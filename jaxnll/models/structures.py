"""The structure of a pytree of dicts, lists and tuples as JSON, so that loading runs no code."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxnll.checks import Json


def encode_structure(tree: PyTree) -> Json | None:
    """With each array's shape and type; None if the tree holds any other kind of node."""
    try:
        return _encode_node(tree)
    except TypeError:
        return None


def _encode_node(node: PyTree) -> Json:
    if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
        return {"dict": {key: _encode_node(child) for key, child in node.items()}}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_encode_node(child) for child in node]}
    if node is None or type(node) in (bool, int, str):
        return {"value": node}
    if jax.tree_util.all_leaves([node]) and hasattr(node, "dtype"):
        return {"array": [node.shape, jnp.dtype(node.dtype).name]}
    raise TypeError(type(node))


def decode_structure(record: Json) -> PyTree[jax.ShapeDtypeStruct]:
    content: Any
    ((kind, content),) = record.items()
    match kind:
        case "dict":
            return {key: decode_structure(child) for key, child in content.items()}
        case "list" | "tuple":
            children = [decode_structure(child) for child in content]
            return children if kind == "list" else tuple(children)
        case "array":
            return jax.ShapeDtypeStruct(tuple(content[0]), jnp.dtype(content[1]))
    return content
