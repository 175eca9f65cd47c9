"""Splitting a batch, so that a step holds the activations of one part at a time."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree


def select_microbatch(tree: PyTree, index: Array, count: int, row_count: int) -> PyTree:
    """Every `count`-th row of each array from row `index`, so that a sharded batch stays sharded.

    Scalars and single rows are passed whole, and a random key differs for each microbatch.
    """

    def select_rows(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        if not hasattr(leaf, "shape"):
            return leaf
        if not leaf.shape and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.fold_in(leaf, index)
        if leaf.shape[:1] in ((), (1,)):
            return leaf
        if len(leaf) != row_count or row_count % count:
            raise ValueError(
                f"microbatch_count is {count}, and the batch's {jax.tree_util.keystr(path)} has "
                f"shape {leaf.shape}. Each array must have the {row_count} rows of y, a multiple "
                "of microbatch_count: pad the batch, and mask the padding with where=."
            )
        return jnp.asarray(leaf).reshape(row_count // count, count, *leaf.shape[1:])[:, index]

    return jax.tree.map_with_path(select_rows, tree)


def join_microbatches(stacked: Array) -> Array:
    """The inverse of selecting each microbatch and stacking them."""
    return jax.lax.collapse(stacked.swapaxes(0, 1), 0, 2)
