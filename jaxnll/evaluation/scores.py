"""Scores on the host: the sums of `compute_metrics` in float64, with exact rank scores."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.checks import Json, append_axes
from jaxnll.data.columns import check_same_index
from jaxnll.data.targets import Classes, as_classes, as_numbers, encode_targets
from jaxnll.families.arrays import Data, HostTargets
from jaxnll.families.base import Family
from jaxnll.families.distribution import Distribution
from jaxnll.families.layout import align_targets
from jaxnll.inference.metrics import create_metrics
from jaxnll.inference.rank_scores import compute_auc, compute_concordance
from jaxnll.inference.row_scores import (
    RowScores,
    ScoredMarginals,
    compute_log_probs,
    compute_nll,
    compute_pit_bounds,
    compute_row_scores,
    get_outputs,
    map_all_rows,
    map_rows,
    mask_targets,
    score_classes,
    sum_row_scores,
)
from jaxnll.inference.survival_scores import choose_brier_time, compute_censored_brier
from jaxnll.training.rows import check_weights

Scores = Json


def evaluate(
    dist: Distribution,
    y: Data,
    *,
    where: Data = None,
    weights: Data = None,
    classes: Classes = None,
) -> Scores:
    """Compute the scores that suit the family, over the rows whose target is not missing.

    Always `rows`, `nll` and its standard error `nll_se`. For numbers, `crps`, `rmse`, the `bias`
    of the mean, and the fraction of the targets in the central intervals, `coverage_50` and
    `coverage_90`; a count on an interval's bound is counted in part. For classes, `accuracy`,
    `brier`, `calibration_error` and, for two, `auc`. For censored targets, `concordance`, and
    `brier` at `brier_time`. A `Product` has those of each part under `parts`.

    Args:
        dist: Predictions with any batch shape, each entry of which is a row; or one prediction
            for all rows, such as `model.baseline()`.
        y: The targets, as numbers or labels, with the batch shape of `dist`.
        where: A mask per row, per output or per part, as in `nll`.
        weights: A weight per row, or per sequence of rows.
        classes: `model.classes`, if `y` holds labels and `dist.classes` is None.

    Returns:
        The scores by name, as Python numbers.
    """
    if not isinstance(dist, Distribution):
        raise TypeError(
            f"dist is a {type(dist).__name__}, expected a prediction: model.predict(x)."
        )
    if not dist.shape:
        numbers = _encode_labels(dist, y, classes)
        first_axis = jax.tree.leaves(numbers)[0].shape[:1]
        dist = dist.broadcast_to(dist.family.target_batch(numbers, first_axis))
    return create_scorer(dist, read_targets(dist, y, classes, where))(read_weights(dist, weights))


def read_targets(
    dist: Distribution, y: Data, classes: Classes = None, where: Data = None
) -> HostTargets:
    """A user's targets as numbers in the batch shape of `dist`, with NaN where they are masked."""
    check_same_index(dist=dist, y=y, where=where)
    y = _encode_labels(dist, y, classes)
    jax.eval_shape(align_targets, dist.family, dist.raw, y)
    y = mask_targets(dist.family, y, _read_mask(where))
    dist.family.map_factors(_check_range_order, None, y)
    return y


def _encode_labels(dist: Distribution, y: Data, classes: Classes) -> HostTargets:
    classes = dist.classes if classes is None else as_classes(classes)
    try:
        return encode_targets(y, classes)
    except ValueError as error:
        kinds = {target.kind for target in (dist.family.target, *dist.family.target.parts.values())}
        if classes is not None or kinds.isdisjoint({"class", "ranking"}):
            raise
        raise ValueError(f"{error} For labels, pass classes=model.classes.") from None


def _read_mask(where: Data) -> PyTree[np.ndarray]:
    if isinstance(where, Mapping):
        return {name: _read_mask(part) for name, part in where.items()}
    return None if where is None else np.asarray(where, bool)


def _check_range_order(family: Family, _: None, y: np.ndarray) -> None:
    if family.target.kind == "range":
        family.validate(y, y[..., 0] > y[..., 1])


def read_weights(dist: Distribution, weights: Data) -> np.ndarray:
    """A user's weights as numbers in the batch shape of `dist`."""
    check_same_index(dist=dist, weights=weights)
    weights = np.ones(dist.shape) if weights is None else as_numbers(weights, "weights")
    if weights.shape != dist.shape[: weights.ndim]:
        raise ValueError(
            f"weights has shape {weights.shape}, expected {dist.shape}: one value per row, or per "
            "entry of the batch's first axes."
        )
    check_weights(weights)
    return np.broadcast_to(append_axes(weights, len(dist.shape)), dist.shape)


def create_scorer(dist: Distribution, y: HostTargets) -> Callable[[np.ndarray], Scores]:
    """`evaluate` as a function of the weights. Each row's scores are computed only once."""
    row_scores, target = compute_row_scores(dist, y, crps=True), dist.family.target
    _check_nll(row_scores.nll)
    parts = {name: create_scorer(dist[name], y[name]) for name in target.parts}

    def compute_scores(weights: np.ndarray) -> Scores:
        scores = create_metrics(*sum_row_scores(row_scores, weights)).compute()
        if parts:
            scores["parts"] = {name: score_part(weights) for name, score_part in parts.items()}
        if (outputs := row_scores.outputs) is None or not scores["rows"]:
            return scores
        weights = outputs.broadcast_weights(weights)
        if (classes := row_scores.classes) and classes.log_odds is not None:
            rows = weights > 0
            if (positive := classes.positive[rows]).max() > 0 and positive.min() < 1:
                scores["auc"] = compute_auc(classes.log_odds[rows], positive, weights[rows])
        return scores | (_score_survival(outputs, weights) if target.kind == "range" else {})

    return compute_scores


def _score_survival(outputs: ScoredMarginals, weights: np.ndarray) -> Scores:
    # The time comes from all rows, so that the folds of a cross-validation share it.
    time, rows, scores = choose_brier_time(outputs.y[outputs.mask]), weights > 0, {}
    ranges, weights = outputs.y[rows], weights[rows]

    def predict(method: Callable[..., jax.Array], argument: float) -> np.ndarray:
        return map_rows(method, rows, outputs.dist, np.full(rows.shape, argument))[rows]

    concordance = compute_concordance(predict(Distribution.quantile, 0.5), ranges, weights)
    if concordance is not None:
        scores["concordance"] = concordance
    if time is not None and (ranges[:, 0] > time).any():
        errors = (ranges[:, 0] <= time) - predict(Distribution.cdf, time).astype(float)
        scores["brier"] = compute_censored_brier(errors**2, ranges, time, weights)
        scores["brier_time"] = time
    return scores


def _check_nll(nll: np.ndarray) -> None:
    if np.isnan(nll).any():
        raise ValueError(f"The prediction for row {format_first_row(np.isnan(nll))} is NaN.")
    if np.isneginf(nll).any():
        raise ValueError(
            f"The density is infinite at the target of row {format_first_row(np.isneginf(nll))}, "
            "which would make any mean NLL -inf. If that target is 0, put the family inside a "
            "Hurdle."
        )


def format_first_row(mask: np.ndarray) -> str:
    """The index of the first true entry, for an error message."""
    index = tuple(np.argwhere(mask)[0].tolist())
    return str(index[0] if len(index) == 1 else index)


def compute_row_nll(dist: Distribution, y: HostTargets) -> np.ndarray:
    """Each row's NLL; NaN where its whole target is missing."""
    scores = compute_nll(dist, y)
    _check_nll(scores.nll)
    return np.where(scores.mask, scores.nll, np.nan)


def summarize_losses(losses: np.ndarray, weights: np.ndarray) -> Scores:
    """The `rows` that are not NaN, their mean `nll`, and its standard error `nll_se`."""
    return create_metrics(*sum_row_scores(RowScores(losses, ~np.isnan(losses)), weights)).compute()


class FlatOutputs(NamedTuple):
    """Each observed number, class or range of some targets: its marginal, value and row index."""

    dist: Distribution
    y: np.ndarray
    rows: tuple[np.ndarray, ...]


def flatten_outputs(dist: Distribution, y: HostTargets) -> FlatOutputs | None:
    """None where nothing is observed, and for rankings and named parts."""
    outputs = get_outputs(dist, y, np.ones(dist.shape, bool))
    if outputs is None or not outputs.mask.any():
        return None
    index = np.nonzero(outputs.mask)
    return FlatOutputs(outputs.dist[index], outputs.y[index], index[: len(dist.shape)])


def compute_pit_range(dist: Distribution, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """P(Y < y) and P(Y ≤ y), for every row."""
    return compute_pit_bounds(ScoredMarginals(dist, y, np.ones(dist.shape, bool)))


def pit(dist: Distribution, y: Data, *, seed: int = 0) -> np.ndarray:
    """The probability integral transform, uniform if the predictions are calibrated.

    Where the cdf jumps, as for counts, it is drawn at random within the jump.

    Args:
        dist: Predictions of one number each.
        y: The targets, which broadcast against the batch shape of `dist`.
        seed: Fixes the random draws.

    Returns:
        A value from 0 to 1 for each target.
    """
    y = as_numbers(y)
    if dist.shape[:1] != y.shape[:1] or not dist.shape:
        dist = dist.broadcast_to(np.broadcast_shapes(dist.shape, y.shape, (1,)))
        y = np.broadcast_to(y, dist.shape)
    lower, upper = compute_pit_range(dist, y)
    return lower + (upper - lower) * np.random.default_rng(seed).random(lower.shape)


def compute_class_probs(dist: Distribution) -> np.ndarray:
    """The predicted probabilities, of shape `(*batch, classes)`."""
    return np.exp(map_all_rows(compute_log_probs, dist).astype(float))


def compute_reliability(dist: Distribution, y: Data) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each occupied bin of confidence: its mean, the accuracy, and the fraction of the rows."""
    if (outputs := flatten_outputs(dist, read_targets(dist, y))) is None:
        raise ValueError(f"y has no observed class of {dist.family} to compare the predictions to.")
    scores = map_all_rows(score_classes, outputs.dist, outputs.y)
    _, bins, counts = np.unique(scores.confidence_bin, return_inverse=True, return_counts=True)
    confidence, accuracy = (
        np.bincount(bins, v) / counts for v in (scores.confidence, scores.accuracy)
    )
    return confidence, accuracy, counts / counts.sum()
