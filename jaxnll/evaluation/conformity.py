"""Conformal intervals from a prediction's own cdf, and sets from its class probabilities.

The intervals are distributional conformal prediction, of Chernozhukov, Wüthrich and Zhu (2021).
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnll.data.columns import check_same_index
from jaxnll.evaluation.predictors import Predictor, predict_distribution
from jaxnll.evaluation.scores import format_first_row, read_targets
from jaxnll.families.arrays import Data
from jaxnll.families.distribution import Distribution, compute_inclusive_log_tails
from jaxnll.families.known import Known
from jaxnll.inference.row_scores import compute_log_probs, get_marginals, map_all_rows, map_rows

# Equal scores, as counts give, must stay equal under the rounding of another program.
SCORE_TOLERANCE = 1e-4
# `quantile` is accurate to that tolerance down to this tail probability.
MIN_QUANTILE_TAIL = 2e-3
ROUNDING_TOLERANCE = 2 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True, repr=False, eq=False)
class Conformal:
    """What `conformal` returns.

    Attributes:
        model: The model that was calibrated.
        scores: For an ordered target, the sorted `conformity_scores` of the held-out rows.
        class_scores: For classes, the sorted NLL of each held-out row's true class.
    """

    model: Predictor
    scores: np.ndarray | None
    class_scores: np.ndarray | None = None

    def __repr__(self) -> str:
        scores = next(s for s in (self.scores, self.class_scores) if s is not None)
        return f"Conformal({self.model}, rows={scores.size})"

    def interval(
        self, x: Data, coverage: float = 0.9, *, offset: Data = None, known: Known | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict intervals that hold a new row's target with probability `coverage` or more.

        Args:
            x: The inputs of the new rows.
            coverage: The probability, between 0 and 1.
            offset: As in `predict`.
            known: As in `predict`.

        Returns:
            The lower and upper bounds, both inclusive, each in the shape of the targets.
        """
        dist = predict_distribution(self.model, x, offset=offset, known=known)
        return conformal_interval(dist, self.scores, coverage)

    def predict_sets(
        self, x: Data, coverage: float = 0.9, *, offset: Data = None, known: Known | None = None
    ) -> np.ndarray:
        """Predict sets that hold a new row's class with probability `coverage` or more.

        A set has each class whose predicted probability reaches one threshold, so it may be empty.
        The arguments are those of `interval`.

        Returns:
            Whether each class is in each set, of shape `(rows, classes)`, with any further axes
            of the targets in between.
        """
        if self.class_scores is None:
            raise ValueError(f"The target of {self.model} is not a class. Use interval instead.")
        threshold = _select_threshold(self.class_scores, coverage) * (1 + SCORE_TOLERANCE)
        dist = predict_distribution(self.model, x, offset=offset, known=known)
        # A prediction of NaN rules no class out.
        return ~(-map_all_rows(compute_log_probs, dist) > threshold)


def conformal(
    model: Predictor,
    x: Data,
    y: Data,
    *,
    where: Data = None,
    offset: Data = None,
    known: Known | None = None,
) -> Conformal:
    """Calibrate a model's intervals, or its sets of classes, on rows that it was not fitted to.

    The coverage holds for any number of rows and any family, right or wrong, if new rows are
    exchangeable with these. It is an average over rows, not a guarantee for each. Where a row has
    several targets, such as tokens, their scores are pooled.

    Args:
        model: A `Model`, or anything whose `predict(x)` returns a `Distribution`, of numbers,
            counts, angles or classes.
        x: The inputs of the held-out rows.
        y: Their targets. Missing ones are dropped.
        where: A mask of the targets to use, as in `evaluate`.
        offset: As in `predict`.
        known: As in `predict`.

    Returns:
        The model with its calibration scores. Call its `interval` or `predict_sets` method.
    """
    check_same_index(x=x, y=y)
    dist = predict_distribution(model, x, offset=offset, known=known)
    target = dist.family.target
    is_class = target.kind == "class"
    scores = conformity_scores(dist, y, where=where) if target.ordered or not is_class else None
    return Conformal(model, scores, _score_true_classes(dist, y, where) if is_class else None)


def _score_true_classes(dist: Distribution, y: Data, where: Data) -> np.ndarray:
    y, losses = read_targets(dist, y, where=where), -map_all_rows(compute_log_probs, dist)
    labels = np.nan_to_num(y)
    if y.ndim == losses.ndim or not np.isin(labels, np.arange(losses.shape[-1])).all():
        raise ValueError(
            f"y has shape {y.shape} and values from {labels.min():g} to {labels.max():g}, but "
            f"conformal sets need labels, numbered from 0 to {losses.shape[-1] - 1}."
        )
    return _sort_scores(np.take_along_axis(losses, labels[..., None].astype(int), -1)[..., 0], y)


def _sort_scores(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    if (is_invalid := np.isnan(scores) & ~np.isnan(y)).any():
        raise ValueError(f"The prediction for row {format_first_row(is_invalid)} is NaN.")
    return np.sort(scores[~np.isnan(y)].astype(float))


def _select_threshold(scores: Data, coverage: float) -> float:
    """The score that a new row exceeds with probability 1 - `coverage` or less."""
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie between 0 and 1, not {coverage}. Write 90% as 0.9.")
    rank = math.ceil(round((len(scores) + 1) * coverage, 9))
    if rank > len(scores):
        min_row_count = math.ceil(round(coverage / (1 - coverage), 6))
        raise ValueError(
            f"A coverage of {100 * coverage:g}% needs at least {min_row_count:,} held-out rows "
            f"with a target, and there are {len(scores):,}. Hold out more, or lower coverage."
        )
    return np.sort(np.asarray(scores, float))[max(rank, 1) - 1]


def conformity_scores(dist: Distribution, y: Data, *, where: Data = None) -> np.ndarray:
    """Score how extreme each target is, by -log min(P(Y ≤ y), P(Y ≥ y)).

    Args:
        dist: The predictions of held-out rows, each for one ordered value.
        y: Their targets, with the batch shape of `dist`. Missing ones are dropped.
        where: A mask of the targets to use, as in `evaluate`.

    Returns:
        The scores in increasing order, one per observed target.
    """
    check_same_index(dist=dist, y=y)
    marginal = _get_ordered_marginal(dist)
    if dist.family.target.kind == "range" and np.ndim(y) != len(marginal.shape):
        raise ValueError(
            f"y has shape {np.shape(y)}, of censored ranges, but conformal intervals need "
            "one exact number per row. Keeping only the uncensored rows would bias them."
        )
    y = read_targets(marginal, y, dist.classes, where)
    log_tails = map_rows(compute_inclusive_log_tails, ~np.isnan(y), marginal, y)
    return _sort_scores(-np.minimum(*log_tails), y)


def conformal_interval(
    dist: Distribution, scores: Data, coverage: float = 0.9
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, bound the values whose score is at most a quantile of `scores`.

    Args:
        dist: The predictions of the new rows.
        scores: The `conformity_scores` of held-out rows.
        coverage: The probability that an interval holds its target, between 0 and 1.

    Returns:
        The lower and upper bounds, both inclusive, each with the batch shape of `dist`.
    """
    dist = _get_ordered_marginal(dist)
    # From log 2 up, the interval holds the median and so is never empty.
    threshold = max(_select_threshold(scores, coverage), math.log(2)) * (1 + SCORE_TOLERANCE)
    if (tail := math.exp(-threshold)) < MIN_QUANTILE_TAIL:
        low, high = map_all_rows(_bisect_bounds, dist, np.full(dist.shape, threshold))
        return low.astype(float), high.astype(float)
    low, high = (
        map_all_rows(Distribution.quantile, dist, np.full(dist.shape, level)).astype(float)
        for level in (tail, 1 - tail)
    )
    support = dist.family.support
    if support.discrete or support.circular:
        return low, high
    # Targets may tie with a bound, so it is rounded outward.
    low, high = low - ROUNDING_TOLERANCE * np.abs(low), high + ROUNDING_TOLERANCE * np.abs(high)
    return np.maximum(low, support.low), np.minimum(high, support.high)


def _get_ordered_marginal(dist: Distribution) -> Distribution:
    """The distribution of each uncensored value alone."""
    family, target = dist.family, dist.family.target
    if not ((target.ordered or target.kind == "angle") and "cdf" in family.offers):
        raise ValueError(
            f"Conformal intervals need one ordered value per output, with a cdf, and {family} does "
            "not give that. For classes, use predict_sets. For one part of a Product, pass "
            "dist[name] to conformity_scores and conformal_interval in jaxnll.evaluation."
        )
    return dist if target.is_scalar else map_all_rows(get_marginals, dist)


def _bisect_bounds(dist: Distribution, threshold: Array) -> tuple[Array, Array]:
    """The minimum and the maximum value whose score is at most `threshold`.

    A wrong family can need tails too small for `quantile`, so this bisects the floats themselves.
    """
    target = dist.family.target
    extremes = jnp.stack([jnp.full_like(threshold, -jnp.inf), jnp.full_like(threshold, jnp.inf)])
    if target.kind == "angle":
        extremes = dist.mean()[None] + jnp.sign(extremes) * jnp.pi

    def bisect_step(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        inside, outside = bracket
        middle = (inside >> 1) + (outside >> 1) + (inside & outside & 1)
        at_most, at_least = compute_inclusive_log_tails(dist, _ordinal_to_float(middle))
        is_inside = jnp.stack([at_most[0], at_least[1]]) >= -threshold[None]
        return jnp.where(is_inside, middle, inside), jnp.where(is_inside, outside, middle)

    outside = _float_to_ordinal(extremes)
    bounds = _ordinal_to_float(lax.fori_loop(0, 32, bisect_step, (outside[::-1], outside))[0])
    # XLA flushes subnormal floats to 0.
    bounds = jnp.where(jnp.abs(bounds) < 1e-37, 0, bounds)
    if target.support.discrete:
        bounds = target.support.value(jnp.round(target.support.index(bounds)))
    bounds = jnp.where(threshold[None] == jnp.inf, extremes, bounds)
    low, high = jnp.where(jnp.isnan(dist.raw).any(-1)[None], jnp.nan, bounds)
    return low, high


def _float_to_ordinal(values: Array) -> Array:
    """Integers in the order of the float32 values, with neighbours next to each other."""
    magnitude = lax.bitcast_convert_type(jnp.abs(values).astype(jnp.float32), jnp.int32)
    return jnp.where(values < 0, -magnitude, magnitude)


def _ordinal_to_float(ordinal: Array) -> Array:
    magnitude = lax.bitcast_convert_type(jnp.abs(ordinal), jnp.float32)
    return jnp.where(ordinal < 0, -magnitude, magnitude)
