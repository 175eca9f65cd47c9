"""Histograms that merge across batches, for the scores that depend on the order of all rows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnll.inference.rank_scores import compute_concordance
from jaxnll.inference.row_scores import ClassScores, ScoredMarginals, apply_weights
from jaxnll.inference.survival_scores import compute_censored_brier
from jaxnll.special.sharding import make_out_sharding

# The bins are even in asinh(log odds): 0.0007 wide near 0, and 0.07% of the value far from it.
AUC_BIN_COUNT, MAX_LOG_ODDS = 2**14, 200.0


def _sum_by_bin(index: Array, values: Array, bin_count: int) -> Array:
    """The sums of `values`, of shape `(*index.shape, width)`, as `(bin_count, width)`."""
    totals = jnp.zeros((bin_count, values.shape[-1]), values.dtype)
    return totals.at[index].add(values, mode="clip", out_sharding=make_out_sharding())


def bin_log_odds(scores: ClassScores, weights: Array) -> Array:
    """The weights of the positives and of the negatives in each bin, of shape `(bins, 2)`."""
    position = jnp.clip(jnp.arcsinh(scores.log_odds) / math.asinh(MAX_LOG_ODDS), -1, 1)
    index = ((position + 1) * (AUC_BIN_COUNT / 2)).astype(jnp.int32)
    positive = jnp.where(jnp.isnan(position), jnp.nan, scores.positive)
    values = apply_weights(weights[..., None], jnp.stack([positive, 1 - positive], -1))
    return _sum_by_bin(index, values, AUC_BIN_COUNT)


def bin_survival(
    outputs: ScoredMarginals, weights: Array, time_grid: tuple[float, ...]
) -> tuple[Array, Array]:
    """Two histograms of censored targets, with each time rounded up to `time_grid`.

    Returns:
        The weights by predicted median, by time, and by kind: an exact value, a lower bound or an
        upper bound. Then the squared errors of P(Y > t) by time, by whether it is censored, and
        by the t of the grid.
    """
    weights, size = outputs.broadcast_weights(weights), len(time_grid) + 1
    grid, (lower, upper) = jnp.array(time_grid, outputs.y.dtype), jnp.unstack(outputs.y, axis=-1)

    def find_bin(times: Array) -> Array:
        return (times[..., None] > grid[(None,) * times.ndim]).sum(-1)

    def compute_squared_errors(time: Array) -> Array:
        survival = outputs.dist.sf(jnp.full_like(lower, time))
        return apply_weights(weights, ((lower > time) - survival) ** 2)

    medians = outputs.dist.quantile(jnp.full_like(lower, 0.5))
    is_censored, offset = lower < upper, find_bin(medians) * size
    times = jnp.stack([lower, lower, upper], -1)
    kinds = jnp.stack([~is_censored, is_censored, is_censored], -1) & jnp.isfinite(times)
    index = jnp.stack([3 * (offset + find_bin(times[..., k])) + k for k in range(3)], -1)
    totals = _sum_by_bin(index, (weights[..., None] * kinds)[..., None], 3 * size**2)
    errors = jax.vmap(compute_squared_errors, out_axes=-1)(grid)
    errors = _sum_by_bin(2 * find_bin(lower) + is_censored, errors, 2 * size)
    return totals.reshape(size, size, 3), errors.reshape(size, 2, -1)


def score_survival_bins(
    totals: np.ndarray, errors: np.ndarray, time_grid: tuple[float, ...]
) -> dict[str, float]:
    """`concordance`, `brier` and `brier_time`, with each bin of `bin_survival` as one row."""

    def create_ranges(time: np.ndarray, kind: np.ndarray) -> np.ndarray:
        return np.c_[np.where(kind == 2, -np.inf, time), np.where(kind == 1, np.inf, time)]

    scores = {}
    median, time, kind = bins = np.nonzero(totals)
    concordance = compute_concordance(median, create_ranges(time, kind), totals[bins])
    if concordance is not None:
        scores["concordance"] = concordance
    weights = totals.sum(0)
    time, kind = bins = np.nonzero(weights)
    if len(np.unique(time)) > 1 and not weights[:, 2].any():
        cumulative = weights.sum(1).cumsum()
        index = min(np.searchsorted(cumulative, cumulative[-1] / 2), time[time < time.max()].max())
        mean_errors, ranges = errors[time, kind, index] / weights[bins], create_ranges(time, kind)
        scores["brier"] = compute_censored_brier(mean_errors, ranges, index, weights[bins])
        scores["brier_time"] = time_grid[index]
    return scores
