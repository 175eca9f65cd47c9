"""The default network's inputs, in forms that survive skew, outliers and rare categories.

The keys of the constants are names in the model file.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, PRNGKeyArray

from jaxnll.families.base import Family
from jaxnll.networks.input_layer import Constants, InputLayer, MemberRaw, add_jitter
from jaxnll.special.elementary import sin_cos
from jaxnll.tabular.cross_fitting import MAX_CROSS_COUNT
from jaxnll.tabular.dense import clip_inclusive
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.extrapolation import extrapolate_outputs
from jaxnll.tabular.inputs import MISSING, UNSEEN, Inputs, flatten_rows

RAMP_COUNT = 32
# In radians across the whole range of a number's ranks.
FREQUENCIES = np.geomspace(6, 200, 10, dtype=np.float32)
BASIS_SIZE = RAMP_COUNT + 2 * len(FREQUENCIES)
# Each number is embedded as this many curves.
CURVE_COUNT = 4
# In training, about this fraction of the rows have an input masked.
INPUT_DROPOUT_RATE = 0.1
# A network that depends on a cross learns less, and overfits sooner.
CROSS_DROPOUT_RATE = 0.5


class TabularFeatures(NamedTuple):
    """With rows along the last axis, the weights' gradients need no transposed operand.

    Attributes:
        numbers: Each number, softly clipped, and its rank.
        basis: Ramps and sinusoids over each number's ranks.
        others: Indicators of categories, target statistics, and which inputs are masked.
    """

    numbers: Float[Array, "2 numbers rows"]
    basis: Float[Array, "numbers basis rows"]
    others: Float[Array, "inputs rows"]


@dataclass(frozen=True)
class TabularInputLayer(InputLayer):
    """Expands a table for `TabularNetwork`, and extrapolates beyond the training range."""

    def count_inputs(self, encoder: Encoder) -> int:
        return (3 + CURVE_COUNT) * math.prod(encoder.shape) + sum(map(len, encoder.common_codes))

    def fit_constants(self, encoder: Encoder, sample: Inputs) -> Constants:
        statistics, count = encoder.statistics, math.prod(encoder.shape)
        numbers = flatten_rows(np.where(sample.missing, np.nan, sample.numbers))
        extremes = np.tile(encoder.scale_extremes(), count // max(encoder.shape[-1], 1))
        columns = [
            np.append(c[~np.isnan(c)], e) for c, e in zip(numbers.T, extremes.T, strict=True)
        ]
        # A column with missing values of its own shows what they mean, and gets no dropout.
        missing_counts = [*np.resize(statistics.missing_counts, count)]
        missing_counts += [counts[MISSING] for counts in statistics.code_counts]
        floats = {
            "knots": np.reshape([*map(compute_knots, columns)], (count, RAMP_COUNT + 1)),
            "widths": np.array([*map(_compute_robust_width, columns)]),
            "is_complete": np.array(missing_counts) < max(0.002 * statistics.row_count, 5),
        }
        floats |= _fit_effect_scaling(encoder, sample, len(missing_counts))
        return _list_indicators(encoder) | {k: v.astype(np.float32) for k, v in floats.items()}

    def expand(
        self, constants: Constants, x: Inputs, jitter: ArrayLike | None, key: PRNGKeyArray | None
    ) -> TabularFeatures:
        """With a key, some inputs are masked, so that the network learns to do without them."""
        constants = jax.tree.map(jnp.asarray, constants)
        numbers = flatten_rows(add_jitter(jnp.asarray(x.numbers), jitter, key)).T
        count, cross_columns = len(numbers), constants["uses"]
        missing = jnp.concatenate([flatten_rows(jnp.asarray(x.missing)).T, x.codes.T == MISSING])
        unseen = jnp.concatenate([jnp.zeros_like(missing[:count]), x.codes.T == UNSEEN])
        # For the columns, the statistics of large categories, and last those of the crosses.
        column_count = len(missing)
        rates = np.full((column_count + len(cross_columns), 1), INPUT_DROPOUT_RATE, np.float64)
        rates = (rates / max(column_count, 3)).astype(np.float32)
        rates[-MAX_CROSS_COUNT:] = CROSS_DROPOUT_RATE
        dropped = jnp.zeros((len(rates), x.codes.shape[0]), bool)
        if key is not None:
            dropped = jax.random.uniform(jax.random.fold_in(key, 1), dropped.shape) < rates
        is_complete = constants["is_complete"][:, None] > 0
        input_mask = missing | unseen | (dropped[:column_count] & is_complete)
        has_masked_column = cross_columns @ (input_mask & is_complete).astype(numbers.dtype) > 0

        codes = jnp.where(input_mask[count:], MISSING, x.codes.T)
        indicators = codes[constants["text"]] == constants["code"][:, None]
        others = [
            2 * (indicators - constants["share"][:, None]),
            _scale_effects(constants, x.effects, dropped[column_count:] | has_masked_column),
            2 * input_mask.astype(numbers.dtype),
        ]
        expanded = _expand_numbers(constants, jnp.where(input_mask[:count], 0, numbers))
        return TabularFeatures(*expanded, jnp.concatenate(others))

    def predict_raw(
        self,
        family: Family,
        constants: Constants,
        predict: Callable[[Inputs], MemberRaw],
        x: Inputs,
    ) -> MemberRaw:
        numbers = flatten_rows(jnp.asarray(x.numbers))
        return extrapolate_outputs(
            family, lambda numbers: predict(x.replace_numbers(numbers)), numbers, constants["knots"]
        )

    def order_rows(self, constants: Constants, x: Inputs) -> np.ndarray:
        # One row outside the knots makes its whole chunk four times as slow.
        low, high = np.asarray(constants["knots"]).T[[0, -1]]
        numbers = flatten_rows(np.asarray(x.numbers))
        return ((numbers < low) | (numbers > high)).any(1).argsort(stable=True)


def compute_knots(values: np.ndarray) -> np.ndarray:
    """Quantiles from the minimum to the maximum, all different unless nothing varies."""
    distinct, counts = np.unique(values, return_counts=True)
    # A value that many rows share takes one knot, and its neighbours the next ones.
    ties = np.flatnonzero(counts > 4 * len(values) / RAMP_COUNT)
    mass = np.minimum(counts, len(values) / RAMP_COUNT).cumsum()
    levels = np.linspace(0, mass[-1], RAMP_COUNT + 1 - 3 * len(ties))
    index = np.concatenate([np.searchsorted(mass, levels), ties - 1, ties, ties + 1])
    knots = distinct[np.unique(index.clip(0, len(distinct) - 1))]
    knots = distinct if len(distinct) <= RAMP_COUNT + 1 else knots
    extra = np.linspace(0, len(knots) - 1, RAMP_COUNT + 3 - len(knots))[1:-1] + 0.01
    return np.interp(np.sort([*range(len(knots)), *extra]), range(len(knots)), knots)


def _compute_robust_width(values: np.ndarray) -> float:
    """The standard deviation, with a sentinel or a long tail clipped."""
    low, first, third, high = np.quantile(values, [0.01, 0.25, 0.75, 0.99])
    width = np.clip(values, low, high).std() or values.std() or 1.0
    return min(width, 3 * (third - first)) or width


def _list_indicators(encoder: Encoder) -> Constants:
    codes, statistics = encoder.common_codes, encoder.statistics
    counts = [all_counts[c] for all_counts, c in zip(statistics.code_counts, codes, strict=True)]
    return {
        "text": np.repeat(np.arange(len(codes), dtype=np.int32), list(map(len, codes))),
        "code": np.concatenate([[], *codes]).astype(np.int32),
        "share": np.concatenate([[], *counts]).astype(np.float32)
        / np.float32(statistics.row_count),
    }


def _fit_effect_scaling(encoder: Encoder, sample: Inputs, column_count: int) -> Constants:
    assert encoder.target_encoder is not None and sample.effects is not None
    values = sample.effects
    is_count = np.arange(values.shape[-1]) == values.shape[-1] - 1
    return {
        "uses": encoder.target_encoder.mask_columns(column_count),
        "centre": values.mean(0),
        "scale": np.where(is_count, 0.5, 1) / np.maximum(values.std(0), np.where(is_count, 1, 0.1)),
        # Statistics from all rows can exceed those that training saw, which left out a fold.
        "least": np.minimum(values.min(0), 0),
        "greatest": np.maximum(values.max(0), 0),
    }


def _expand_numbers(
    constants: Constants, numbers: Float[Array, "numbers rows"]
) -> tuple[Array, Array]:
    knots = constants["knots"][..., None]
    numbers, widths = clip_inclusive(numbers, knots[:, 0], knots[:, -1]), jnp.diff(knots, axis=1)
    ramps = (numbers[:, None] - knots[:, :-1]) / jnp.where(widths > 0, widths, jnp.inf)
    ramps = jnp.clip(ramps, 0, 1)
    rank = ramps.mean(1) - 0.5
    scaled = numbers / constants["widths"][:, None]
    direct = jnp.stack([scaled * jax.lax.rsqrt(1 + (scaled / 4) ** 2), 3.5 * rank])

    mean_ramp = (1 - (np.arange(RAMP_COUNT, dtype=np.float32) + 0.5) / RAMP_COUNT)[None, :, None]
    frequencies = FREQUENCIES[None, :, None]
    waves = [0.4 * (frequencies / 6) ** -0.3 * w for w in sin_cos(rank[:, None] * frequencies)]
    return 0.7 * direct, jnp.concatenate([0.4 * (ramps - mean_ramp), *waves], 1)


def _scale_effects(
    constants: Constants, effects: ArrayLike | None, mask: Bool[Array, "crosses rows"]
) -> Array:
    assert effects is not None
    keys = "least", "greatest", "centre", "scale"
    low, high, center, scale = (constants[key][..., None] for key in keys)
    values = jnp.where(mask[:, None], 0, jnp.clip(jnp.moveaxis(effects, 0, -1), low, high))
    return ((values - center) * scale).reshape(center.size, values.shape[-1])
