"""The class labels that a prediction carries."""

import dataclasses
from typing import Any

import jax
from jaxtyping import PyTree

# The labels in the order of their numbers or, for a `Product`, those of each part.
type Labels = list[Any] | dict[str, Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StaticLabels:
    """Labels as a static pytree node, compared by their `repr`, which tells 1 from True."""

    key: str
    labels: Labels = dataclasses.field(compare=False, repr=False)


def strip_labels(tree: PyTree) -> PyTree:
    """`tree` without its labels, so that one compiled program serves all of them."""

    def is_labels(node: object) -> bool:
        return isinstance(node, StaticLabels)

    return jax.tree.map(lambda node: None if is_labels(node) else node, tree, is_leaf=is_labels)
