"""A function of a `Distribution` in chunks, with an argument that broadcasts to each marginal."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxnll.checks import Shape
from jaxnll.families.arrays import (
    Data,
    Raw,
    Targets,
    is_eager,
)
from jaxnll.families.chunks import map_in_chunks, prepend_axes
from jaxnll.families.labels import strip_labels
from jaxnll.families.law import Law


def fix_weak_type(raw: Raw, value: Data) -> Data:
    """A Python number in the type of `raw`. As a NumPy array it would widen the result."""
    return jnp.asarray(value, raw.dtype) if jax.typeof(value).weak_type else value


@dataclasses.dataclass(frozen=True)
class _MarginalLayout:
    """How many axes a marginal has after the batch, and which leaf of an argument it takes."""

    event_rank: int
    leaf_index: int | None


@lru_cache(maxsize=256)
def _get_marginal_layouts(family: Law, structure: Any) -> PyTree[_MarginalLayout]:
    layouts = []

    def trace_layouts(raw: Raw) -> None:
        indices = structure.unflatten(range(structure.num_leaves))
        layouts.append(
            family.map_marginals(lambda _, raw, i: _MarginalLayout(raw.ndim - 1, i), raw, indices)
        )

    jax.eval_shape(trace_layouts, jax.ShapeDtypeStruct((family.num_outputs,), jnp.float32))
    return layouts[0]


def map_marginal_rows(
    function: Callable[[Any, Targets], Targets], dist: Any, argument: Targets
) -> Targets:
    """`function(dist, argument)` in chunks. `argument` broadcasts against each marginal."""
    if not is_eager((dist, argument)):
        return function(strip_labels(dist), argument)
    values, structure = jax.tree.flatten(argument)
    marginals: Any
    layouts, marginals = jax.tree.flatten(_get_marginal_layouts(dist.family, structure))

    def get_batch_shape(layout: _MarginalLayout) -> Shape:
        shape = () if layout.leaf_index is None else np.shape(values[layout.leaf_index])
        return np.broadcast_shapes(dist.shape, shape[: max(len(shape) - layout.event_rank, 0)])

    def align_value(layout: _MarginalLayout, shape: Shape) -> np.ndarray | None:
        if layout.leaf_index is None:
            return None
        # Parts of different ranks can give different batch shapes, which take a pass each.
        value = values[layout.leaf_index] if get_batch_shape(layout) == shape else 0.5
        value = np.asarray(fix_weak_type(dist.raw, value))
        return value[(None,) * (len(shape) + layout.event_rank - value.ndim)]

    results = {}
    for shape in set(map(get_batch_shape, layouts)):
        aligned = marginals.unflatten([align_value(layout, shape) for layout in layouts])
        rows = prepend_axes(dist, len(shape) - len(dist.shape))
        results[shape] = marginals.flatten_up_to(map_in_chunks(function, shape, rows, aligned))
    return marginals.unflatten([results[get_batch_shape(m)][i] for i, m in enumerate(layouts)])
