"""A user's model as a function of one flat vector: a step in the parameters that are selected."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxnll.checks import Shape
from jaxnll.families.arrays import Data, as_raw
from jaxnll.inference.trainable import (
    drop_state,
    merge_selection,
    select_parameters,
    set_evaluation_mode,
)

type Apply = Callable[[PyTree, PyTree], Data]
type Vector = Float[Array, " parameters"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatModel:
    """A pytree of arrays, even where the user's model holds functions or settings.

    Attributes:
        arrays: The model's leaves, with None for each that is not an array.
        settings: Its other leaves, with None for each array.
        is_selected: For each leaf of `select_parameters`, whether the vector covers it.
    """

    arrays: list[Array | None]
    settings: tuple[Hashable, ...] = jax.tree.static()
    structure: Any = jax.tree.static()
    is_selected: tuple[bool, ...] = jax.tree.static()
    apply: Apply | None = jax.tree.static()

    @classmethod
    def create(cls, params: PyTree, apply: Apply | None, subset: PyTree) -> FlatModel:
        leaves, structure = jax.tree.flatten(params)
        arrays = [jnp.asarray(leaf) if hasattr(leaf, "dtype") else None for leaf in leaves]
        settings = tuple(None if hasattr(leaf, "dtype") else leaf for leaf in leaves)
        return cls(arrays, settings, structure, _select_leaves(params, subset), apply)

    @property
    def params(self) -> PyTree:
        pairs = zip(self.arrays, self.settings, strict=True)
        return self.structure.unflatten([setting if a is None else a for a, setting in pairs])

    @property
    def selected(self) -> dict[str, Array]:
        """The selected leaves by path, in the order of the vector."""
        pairs = zip(
            jax.tree.leaves_with_path(select_parameters(self.params)), self.is_selected, strict=True
        )
        return {jax.tree_util.keystr(path): leaf for (path, leaf), is_kept in pairs if is_kept}

    @property
    def size(self) -> int:
        return sum(map(np.size, self.selected.values()))

    @property
    def dtype(self) -> np.dtype:
        """The type of the vector: float32 or wider."""
        dtypes = (jnp.result_type(leaf) for leaf in self.selected.values())
        return max([np.dtype("float32"), *dtypes], key=lambda dtype: dtype.itemsize)

    def unflatten(self, vector: Vector, combine: Callable[[Array, Any], Array]) -> PyTree:
        """The model with each parameter replaced by `combine(leaf, its part of vector or None)`."""
        params = self.params
        leaves, structure = jax.tree.flatten(select_parameters(params))
        combined, start = [], 0
        for leaf, is_selected in zip(leaves, self.is_selected, strict=True):
            stop = start + is_selected * np.size(leaf)
            part = vector[start:stop].reshape(np.shape(leaf)) if is_selected else None
            combined.append(combine(jnp.asarray(leaf), part))
            start = stop
        return merge_selection(params, jax.tree.unflatten(structure, combined))

    def compute_outputs(self, x: PyTree, step: Vector | None = None) -> Array:
        """The model's outputs for rows of inputs, after `step`, with at least two axes."""
        model = self.unflatten(
            jnp.zeros(self.size, self.dtype) if step is None else step,
            lambda leaf, part: leaf if part is None else leaf + part.astype(leaf.dtype),
        )
        set_evaluation_mode(model)
        outputs = as_raw(model(x) if self.apply is None else self.apply(model, x))
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def linearize(self, x: PyTree) -> tuple[Array, Callable[[Vector], Array]]:
        """The outputs, and the function from a step to their first-order change."""
        zeros = jnp.zeros(self.size, self.dtype)
        return jax.linearize(lambda step: self.compute_outputs(x, step), zeros)

    def compute_jacobian(self, x: PyTree, raw_shape: Shape) -> Float[Array, "*raw parameters"]:
        """The derivative of each raw output by the vector, one row of inputs at a time."""
        differentiate = jax.jacfwd if self.size < math.prod(raw_shape[1:]) else jax.jacrev

        def differentiate_row(row: PyTree) -> Array:
            batch = jax.tree.map(lambda leaf: leaf[None], row)
            zeros = jnp.zeros(self.size, self.dtype)
            return differentiate(lambda step: self.compute_outputs(batch, step))(zeros)

        return jax.vmap(differentiate_row)(x).reshape(*raw_shape, self.size)


def _select_leaves(params: PyTree, subset: PyTree) -> tuple[bool, ...]:
    """For each leaf of `select_parameters(params)`, its entry in `subset`."""
    for flag in jax.tree.leaves(subset):
        if not isinstance(flag, bool | np.bool):
            raise TypeError(
                f"subset has a leaf of type {type(flag).__name__}, expected True or False for "
                "each array or subtree of params."
            )
    try:
        flags = jax.tree.broadcast(True if subset is None else subset, params)
    except ValueError as error:
        raise ValueError(
            "subset must have the structure of params, as jax.tree.map_with_path gives it, or be "
            f"a prefix of it. {error}"
        ) from None
    by_path = dict(jax.tree.leaves_with_path(drop_state(flags)))
    paths = (path for path, _ in jax.tree.leaves_with_path(select_parameters(params)))
    return tuple(bool(by_path[path]) for path in paths)
