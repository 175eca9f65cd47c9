"""A model's predictions as one StableHLO file, which JAX alone loads."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxnll.families.distribution import Distribution

PLATFORMS = ("cpu", "cuda", "tpu")


def serialize_predictor(
    predict: Callable[..., Distribution],
    examples: Sequence[PyTree],
    quantiles: Sequence[float],
    chunk_size: int,
) -> bytes:
    """`predict` and then the summary of its result, for arguments like `examples` with any rows."""
    if not all(0 <= level <= 1 for level in quantiles):
        raise ValueError(f"quantiles must be from 0 to 1, not {quantiles}. Write 95% as 0.95.")
    (rows,) = jax.export.symbolic_shape("rows")

    def describe_array(array: np.ndarray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct((rows, *array.shape[1:]), dtype)

    def predict_rows(*arguments: PyTree) -> PyTree:
        # In chunks of a fixed size, no network and no root finder sees a symbolic shape.
        chunk_count = (rows + chunk_size - 1) // chunk_size
        index = jnp.arange(chunk_count * chunk_size).reshape(chunk_count, chunk_size)
        results = jax.lax.map(
            lambda index: _summarize_prediction(predict(*_take_rows(arguments, index)), quantiles),
            index,
        )
        return _take_rows(
            jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), results), jnp.arange(rows)
        )

    specs = jax.tree.map(describe_array, examples)
    return bytes(jax.export.export(jax.jit(predict_rows), platforms=PLATFORMS)(*specs).serialize())


def _take_rows(tree: PyTree, index: jax.Array) -> PyTree:
    return jax.tree.map(lambda array: jnp.take(array, index, axis=0, mode="clip"), tree)


def _summarize_prediction(dist: Distribution, quantiles: Sequence[float]) -> PyTree:
    family = dist.family.uncensored
    if family.target.parts:
        return {name: _summarize_prediction(dist[name], quantiles) for name in family.target.parts}
    dist, has_order = (
        Distribution(family, dist.raw),
        family.target.ordered or family.support.circular,
    )
    summary: dict[str, PyTree] = {"parameters": dist.params}
    if family.target.kind in ("class", "ranking"):
        summary["mode"] = dist.mode()
    elif "mean" in family.offers:
        summary["mean"] = dist.mean()
    if family.target.kind != "class" and "variance" in family.offers:
        summary["variance"] = dist.variance()
    if len(quantiles) and has_order and "cdf" in family.offers:
        levels = jnp.asarray(quantiles, dist.raw.dtype)
        summary["quantiles"] = jnp.moveaxis(jax.lax.map(dist.quantile, levels), 0, -1)
    return summary
