"""The compiled stage before a network, which all members of an ensemble share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray, PyTree

from jaxnll.families.base import Family

# What an input layer learns once, before training.
type Constants = dict[str, PyTree[Array]]
type MemberRaw = Float[Array, "members rows outputs"]


@dataclass(frozen=True)
class InputLayer:
    """Passes any pytree of inputs on as it is. A subclass may expand them."""

    def count_inputs(self, preprocessor: Any) -> int:
        """The width that a built-in network gets."""
        raise TypeError(
            "A built-in network takes a table or one array, but x is a pytree of arrays. Pass a "
            "module of your own as network=."
        )

    def fit_constants(self, preprocessor: Any, sample: Any) -> Constants:
        """From a preprocessed sample of the training rows."""
        return {}

    def expand(
        self, constants: Constants, x: PyTree, jitter: ArrayLike | None, key: PRNGKeyArray | None
    ) -> PyTree[Array]:
        """What the network takes. Only training has a key."""
        return add_jitter(x, jitter, key)

    def predict_raw(
        self,
        family: Family,
        constants: Constants,
        predict: Callable[[PyTree], MemberRaw],
        x: PyTree,
    ) -> MemberRaw:
        """The members' raw outputs for `x`, from `predict` at those inputs or at others."""
        return predict(x)

    def order_rows(self, constants: Constants, x: PyTree) -> np.ndarray:
        """The order in which the rows are predicted fastest."""
        return np.arange(len(jax.tree.leaves(x)[0]))


def add_jitter(x: PyTree[Array], jitter: ArrayLike | None, key: PRNGKeyArray | None) -> PyTree:
    """`x` with normal noise of standard deviation `jitter` on each floating-point leaf."""
    if jitter is None or key is None:
        return x
    leaves, structure = jax.tree.flatten(x)
    keys = [key] if len(leaves) == 1 else jax.random.split(key, len(leaves))
    return jax.tree.unflatten(
        structure,
        [
            leaf + jitter * jax.random.normal(leaf_key, leaf.shape, leaf.dtype)
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            else leaf
            for leaf, leaf_key in zip(leaves, keys, strict=True)
        ],
    )
