"""β-NLL: the plain loss, with each row's gradient weighted by its predicted variance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnll.families.arrays import as_raw
from jaxnll.families.base import Family
from jaxnll.families.known import Known
from jaxnll.families.layout import bind_known
from jaxnll.losses.likelihood import compute_row_weights


def beta_weighted(
    family: Family,
    raw: ArrayLike,
    beta: float = 0.5,
    weights: ArrayLike | None = None,
    *,
    known: Known | None = None,
) -> Array:
    """Weight each row's gradient by its predicted variance to the power `beta`.

    Plain training scales a row's gradient on the mean by 1 / variance, so it can neglect hard rows
    by predicting them as noise. This is the β-NLL of Seitzer and others (2022). It acts where a
    scale or a gamma's concentration is predicted, in a mixture too.

    Args:
        family: The distribution of the target.
        raw: Raw outputs, `(*batch, family.num_outputs)`.
        beta: 0 is plain training, and 1 gives the mean the gradient of least squares.
        weights: The rows' weights, `batch`. Under them the factors average 1 over the batch.
        known: As in `nll`.

    Returns:
        `raw` with the same values, so that the loss keeps its plain value.
    """
    raw = as_raw(raw)
    return scale_gradient(raw, compute_beta_factors(family, raw, beta, weights, known))


def compute_beta_factors(
    family: Family, raw: Array, beta: float, weights: ArrayLike | None, known: Known | None
) -> Array:
    """The factor on the gradient of each raw output, in the shape of `raw`."""
    flat = family.flatten(as_raw(raw))
    fractions = compute_row_weights(jnp.zeros(flat.shape[:-1], flat.dtype), None, weights)
    fractions = lax.stop_gradient(fractions / fractions.sum())

    def compute_factors(factor: Family, factor_raw: Array) -> Array | float:
        if (log_spread := factor.log_spread(factor.unpack(factor_raw))) is None:
            return 1.0
        factors = jnp.exp(2 * beta * log_spread)
        factors = jnp.where(jnp.isfinite(factors), factors, 0)
        fraction = jnp.expand_dims(fractions, range(fractions.ndim, factors.ndim))
        mean = (fraction * factors).sum(range(fractions.ndim), keepdims=True)
        return (factors / jnp.where(mean > 0, mean, 1))[..., None]

    return map_raw_outputs(family, compute_factors, flat, known).reshape(raw.shape)


def map_raw_outputs(
    family: Family, function: Callable[[Family, Array], ArrayLike], raw: Array, known: Known | None
) -> Array:
    """`function(factor, its raw outputs)` for each independent factor, laid out as `raw` is."""

    def sum_factor(factor: Family, factor_raw: Array) -> Array:
        return (function(factor, lax.stop_gradient(factor_raw)) * factor_raw).sum()

    def sum_factors(raw: Array) -> Array:
        sums = family.bound.map_factors(sum_factor, bind_known(family, raw, known))
        return jnp.stack(jax.tree.leaves(sums)).sum()

    # The gradient of that sum inverts whatever slicing gave each factor its raw outputs.
    return jax.grad(sum_factors)(raw)


@jax.custom_jvp
def scale_gradient(raw: Array, factors: Array) -> Array:
    return raw


scale_gradient.defjvp(
    lambda primals, tangents: (primals[0], primals[1].astype(primals[0].dtype) * tangents[0])
)
