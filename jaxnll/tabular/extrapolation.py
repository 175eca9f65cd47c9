"""Predictions for inputs beyond the training range, where a network has no information.

The network clips its inputs to that range. Secants from there into the data say how fast the target
was changing, and so how far it may have moved since.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxnll.families.base import Family
from jaxnll.networks.input_layer import MemberRaw
from jaxnll.tabular.dense import clip_inclusive

# How far back into the data each secant extends, as a fraction of the range.
SECANT_LENGTHS = (0.3, 0.6, 0.9)
# Beyond this many ranges, even a trend is no longer followed.
MAX_TREND_DISTANCE = 2.0
# The largest spread that a location on the log scale can have without moving the mean.
MAX_LOG_STD = 1.5
# In interquartile ranges beyond the members' quartiles.
MEMBER_CLIP_DISTANCE = 3.0

type NumericInputs = Float[Array, "rows numbers"]


def extrapolate_outputs(
    family: Family,
    predict: Callable[[NumericInputs], MemberRaw],
    numbers: NumericInputs,
    knots: Array,
) -> MemberRaw:
    """`predict(numbers)`, with a trend followed and the spread widened outside the knots."""
    low, high = knots[None, :, 0], knots[None, :, -1]
    span, edge = jnp.where(high > low, high - low, jnp.inf), clip_inclusive(numbers, low, high)
    excess = (numbers - edge) / span
    distance = jnp.abs(excess).max(1, keepdims=True, initial=0)
    direction = excess / jnp.where(distance > 0, distance, 1)

    @jax.jit
    def predict_inside(length: Array) -> MemberRaw:
        return _clip_members(family, predict(edge - length * direction * (high - low)))

    # One loop serves the edge and the secants, so that the network is compiled once.
    lengths = jnp.asarray([0, *SECANT_LENGTHS], excess.dtype)
    if not any(output.location for output in family.outputs):
        return predict_inside(lengths[0])
    is_outside = (distance > 0).any()
    zeros = jnp.zeros_like(jax.eval_shape(predict_inside, lengths[0]))
    predictions = lax.map(
        lambda length: lax.cond(
            is_outside | (length == 0), predict_inside, lambda _: zeros, length
        ),
        lengths,
    )
    raw, inside = predictions[0], predictions[1:].mean(1)
    # Where the rows are uniform up to the edge, as times are, the column can carry a trend.
    tenth = knots.shape[1] // 10
    tail = jnp.where(excess > 0, high - knots[None, :, -1 - tenth], knots[None, :, tenth] - low)
    is_uniform = jnp.where(excess != 0, tail < 0.2 * span, True).all(1, keepdims=True)

    def predict_outside() -> MemberRaw:
        slopes = (raw.mean(0, keepdims=True) - inside) / lengths[1:, None, None]
        trend_weight = is_uniform / (1 + (jnp.minimum(distance, 1e3) / MAX_TREND_DISTANCE) ** 4)
        size, curvature = (jnp.sqrt(v + 1e-30) for v in ((slopes**2).mean(0), slopes.var(0)))
        slope_std = (0.03 + 1.3 * (1 - trend_weight)) * size
        slope_std += 2 * (1 + jnp.minimum(distance, 2)) * curvature
        trend = trend_weight * distance * slopes.mean(0)
        return jnp.where(
            distance[None] > 0, _apply_trend(family, raw, trend, distance * slope_std), raw
        )

    return lax.cond(is_outside, predict_outside, lambda: raw)


def _clip_members(family: Family, raw: MemberRaw) -> MemberRaw:
    """So that no member's location or width lies far enough out to decide a mean alone."""
    index = np.flatnonzero([bool(o.location or o.width_power) for o in family.outputs])
    if len(raw) < 4 or not len(index):
        return raw
    ordered, quarter = jnp.sort(raw[..., index], 0), len(raw) // 4
    first, third = ordered[quarter : quarter + 1], ordered[-1 - quarter : -quarter]
    margin = MEMBER_CLIP_DISTANCE * (third - first)
    return raw.at[..., index].max(first - margin).at[..., index].min(third + margin)


def _apply_trend(
    family: Family,
    raw: MemberRaw,
    trend: Float[Array, "rows outputs"],
    extrapolation_std: Float[Array, "rows outputs"],
) -> MemberRaw:
    """Locations follow the trend and spread apart, and the noise widens to fill the gaps."""
    outputs, member_count = family.outputs, len(raw)
    is_location = np.array([[bool(output.location) for output in outputs]])
    is_log = np.array([[output.location == "log" for output in outputs]])
    # A spread far past a limit would pile up there, and push the mean the other way.
    low, high = np.array([output.limits for output in outputs], np.float32).T[:, None]
    center = raw.mean(0) + trend
    limit_distance = jnp.minimum(jnp.abs(center - low), jnp.abs(high - center))
    std = jnp.minimum(extrapolation_std, jnp.where(is_log, MAX_LOG_STD, limit_distance))
    ranks = (2 * np.arange(member_count, dtype=np.float32) + 1) / member_count - 1
    member_offsets = 3**0.5 * ranks[:, None, None] * std[None]
    # On the log scale the offsets would raise the mean.
    bias = jnp.log(jnp.exp(jnp.where(is_log[None], member_offsets, 0)).mean(0))
    raw = raw + jnp.where(is_location[None], member_offsets + (trend - bias)[None], 0)

    first_locations = {o.owner: i for i, o in reversed(list(enumerate(outputs))) if o.location}
    location_index = np.array([first_locations.get(output.owner, -1) for output in outputs])
    power = np.array([output.width_power for output in outputs], np.float32) * (location_index >= 0)
    half = np.where(power == 0, 1, power / 2)[None, None].astype(np.float32)
    added_noise_std = (jnp.where(is_log, 0.4, 1 / member_count**0.5) * std)[None, :, location_index]
    widened = half * jnp.logaddexp(raw / half, 2 * jnp.log(added_noise_std + 1e-30))
    return jnp.where(power[None, None] == 0, raw, widened)
