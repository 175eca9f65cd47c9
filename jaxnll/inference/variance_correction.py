"""Removing the members' disagreement from their noise, where an ensemble would count it twice.

Noise that was calibrated on a fold's few members covers their own errors too. The whole mixture
averages those errors away and adds them back as spread. The correction is the same for all rows, so
that disagreement far from the data still widens a prediction.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxnll.compilation import jit_with_export_cache
from jaxnll.families.base import Family
from jaxnll.families.combinators.discretized import strip_rounding
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known
from jaxnll.families.layout import bind_known
from jaxnll.inference.calibration import HeldOutOutputs, measure_nll_change
from jaxnll.inference.output_transform import OutputTransform
from jaxnll.inference.targets import WeightedTargets
from jaxnll.losses.beta import map_raw_outputs
from jaxnll.special.elementary import exp_remainder

# The multiple of a fold's disagreement that is removed, and the limit as a fraction of the noise.
DISAGREEMENT_FACTOR, MAX_REMOVED_FRACTION = 3.5, 0.5
# The held-out NLL may rise by this multiple of what a normal's would, plus so many nats.
MAX_COST_RATIO, COST_TOLERANCE = 3.0, 0.005


def fit_variance_correction(
    transform: OutputTransform, outputs: HeldOutOutputs, targets: WeightedTargets
) -> OutputTransform:
    """`transform` with its variance correction, unless the held-out rows show that it harms."""
    correction, normal_cost = compute_variance_correction(transform, outputs, targets)
    corrected = transform._replace(variance_correction=jax.device_get(correction))
    # A smaller scale also draws sharp peaks inward, which can move them off their values.
    cost = measure_nll_change(transform, corrected, outputs, targets)
    return corrected if cost <= MAX_COST_RATIO * float(normal_cost) + COST_TOLERANCE else transform


def _compute_squared_width(dist: Distribution) -> Array | None:
    """The variance of the normal with the same entropy: heavy tails would inflate the true one."""
    family = dist.family
    if not family.target.is_scalar:
        return dist.variance() if "variance" in family.offers else None
    if "entropy" not in family.offers:
        return None
    return jnp.exp(2 * dist.entropy()) / (2 * math.pi * math.e)


@jit_with_export_cache
def compute_variance_correction(
    transform: OutputTransform, outputs: HeldOutOutputs, targets: WeightedTargets
) -> tuple[Array, Array]:
    """The shift of the raw outputs, and the NLL that it would cost a calibrated normal."""

    def compute_shift(factor: Family, raw: Array) -> Array | float:
        def compute_log_spread(raw: Array) -> Array | None:
            return factor.log_spread(factor.unpack(raw))

        dist = Distribution(strip_rounding(factor), raw)
        if compute_log_spread(raw) is None or "mean" not in factor.offers:
            return 0.0
        if (squared_width := _compute_squared_width(dist)) is None:
            return 0.0
        ratio = jnp.nan_to_num(dist.mean().var(0, ddof=1) / squared_width.mean(0))
        ratio = ratio.mean(range(raw.ndim - 2, ratio.ndim))
        change = jnp.log1p(-jnp.minimum(DISAGREEMENT_FACTOR * ratio, MAX_REMOVED_FRACTION)) / 2
        gradient = jax.grad(lambda raw: jnp.asarray(compute_log_spread(raw)).sum())(raw)
        return change[None, ..., None] * gradient / (gradient**2).sum(-1, keepdims=True)

    family, raw = transform.family, transform.apply(outputs)
    known = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(raw), *a.shape)), targets.known)
    row_shifts = jnp.nan_to_num(map_raw_outputs(family, compute_shift, raw, known).mean(0))
    shift = (row_shifts * targets.fractions[:, None]).sum(0)
    return shift, _compute_normal_cost(family, raw, raw + shift[None, None], known)


def _compute_normal_cost(family: Family, before: Array, after: Array, known: Known | None) -> Array:
    """The KL divergence of normals whose scales differ as the spreads under these raw outputs."""

    def repeat_log_spread(factor: Family, raw: Array) -> Array | None:
        spread = factor.log_spread(factor.unpack(raw))
        return None if spread is None else jnp.stack([spread] * math.prod(factor.event_shape), -1)

    def list_log_spreads(raw: Array) -> list[Array]:
        return jax.tree.leaves(
            family.bound.map_factors(repeat_log_spread, bind_known(family, raw, known))
        )

    total = jnp.zeros((), before.dtype)
    for old, new in zip(list_log_spreads(before), list_log_spreads(after), strict=True):
        total += exp_remainder(2 * jnp.nan_to_num(old - new).mean((0, 1))).sum() / 2
    return total
