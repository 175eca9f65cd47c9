"""Each row's scores and their weighted sums, for both `compute_metrics` and `evaluate`.

NaN marks a target that is missing or masked. With JAX targets everything can be traced. With NumPy
targets the predictions are computed in chunks, and the rest in float64 on the host.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxnll.checks import append_axes, check_row_shape
from jaxnll.families.arrays import Data
from jaxnll.families.base import Family
from jaxnll.families.distribution import Distribution, compute_inclusive_log_tails
from jaxnll.inference.chunked import evaluate_in_chunks
from jaxnll.special.xla_cpu import make_column_index, prevent_fusion, take_columns

COVERAGE_LEVELS = {"coverage_50": 0.5, "coverage_90": 0.9}
CONFIDENCE_BIN_COUNT = 10


class ScoredMarginals(NamedTuple):
    """The single numbers, classes or ranges in the targets: the marginal of each, and its mask."""

    dist: Distribution
    y: Data
    mask: Data

    def apply(self, function: Callable[..., PyTree], *arguments: Data) -> PyTree:
        """`function(dist, *arguments)`, whose result is only meaningful within `mask`."""
        return map_rows(function, self.mask, self.dist, *arguments)

    def broadcast_weights(self, weights: Data) -> Data:
        return mask_weights(weights, self.mask)


class ClassScores(NamedTuple):
    """Per output: the top class's probability, whether it is right, and the Brier score.

    With two classes there are also the predicted log odds and the true probability of class 1.
    """

    confidence: Data
    accuracy: Data
    brier: Data
    log_odds: Data = None
    positive: Data = None

    @property
    def confidence_bin(self) -> Data:
        index = (self.confidence * CONFIDENCE_BIN_COUNT).astype(np.int32)
        return index.clip(0, CONFIDENCE_BIN_COUNT - 1)


class RowScores(NamedTuple):
    """All that does not depend on the weights. `mask` holds the rows that have a target."""

    nll: Data
    mask: Data
    outputs: ScoredMarginals | None = None
    numbers: dict[str, Data] | None = None
    classes: ClassScores | None = None


def mask_targets(family: Family, y: PyTree, where: PyTree = None) -> PyTree:
    """Float targets, with NaN for what `where` drops and for a ranking that is all padding."""

    def mask_ranking(factor: Family, _: None, y: PyTree) -> PyTree:
        is_ranking = factor.target.kind == "ranking"
        return _apply_mask((y != -1).any(-1), y) if is_ranking else y

    y = family.map_factors(mask_ranking, None, y)
    return y if where is None else _apply_mask(where, y)


def _apply_mask(where: PyTree, y: PyTree) -> PyTree:
    if isinstance(where, dict) and (not isinstance(y, dict) or set(where) != set(y)):
        expected = f"the keys {list(y)}" if isinstance(y, dict) else "an array"
        raise ValueError(f"where has the keys {list(where)}, but expected {expected}, as in y.")
    if isinstance(y, dict):
        masks = where if isinstance(where, dict) else dict.fromkeys(y, where)
        return {name: _apply_mask(masks[name], part) for name, part in y.items()}
    if where is None:
        return y
    check_row_shape(where.shape, y.shape, "where")
    return y.__array_namespace__().where(append_axes(where, y.ndim), y, np.nan)


def mask_weights(weights: Data, mask: Data) -> Data:
    """Weights for the leading axes of `mask`, in its shape, and 0 outside it."""
    return mask.__array_namespace__().where(mask, append_axes(weights, mask.ndim), 0)


def _is_complete(y: Data, rank: int) -> Data:
    return ~y.__array_namespace__().isnan(y).any(tuple(range(rank, y.ndim)))


def map_rows(
    function: Callable[..., PyTree], mask: Data, dist: Distribution, *arguments: PyTree
) -> PyTree:
    """`function(dist, *arguments)`. On the host, the rows outside `mask` may be skipped."""
    if isinstance(mask, Array):
        return function(dist, *arguments)
    rows = mask.ravel() if mask.any() and not mask.all() else slice(None)

    def select_rows(array: Data) -> np.ndarray:
        return np.asarray(array).reshape(mask.size, *array.shape[mask.ndim :])[rows]

    def restore_rows(values: np.ndarray) -> np.ndarray:
        result = np.zeros((mask.size, *values.shape[1:]), values.dtype)
        result[rows] = values
        return result.reshape(mask.shape + values.shape[1:])

    selected = jax.tree.map(select_rows, (dist, *arguments))
    return jax.tree.map(restore_rows, evaluate_in_chunks(function, *selected))


def map_all_rows(function: Callable[..., PyTree], dist: Distribution, *arguments: PyTree) -> PyTree:
    """`function(dist, *arguments)` as NumPy arrays, in chunks, for any batch shape."""
    return map_rows(function, np.ones(dist.shape, bool), dist, *arguments)


def compute_nll(dist: Distribution, y: PyTree) -> RowScores:
    """Each row's NLL over its observed targets."""
    factors, rank = dist.family.map_factors(lambda factor, _: factor, None), len(dist.shape)
    if isinstance(factors, dict):
        # The losses of independent parts add, and each part needs a program of its own anyway.
        parts = [compute_nll(dist[name], y[name]) for name in factors]
        return RowScores(sum(part.nll for part in parts), reduce(or_, (p.mask for p in parts)))
    if isinstance(jax.tree.leaves(y)[0], Array):
        nll, observed = _trace_nll(dist, y)
    else:
        observed = dist.family.observed(y, rank)
        nll = map_all_rows(Distribution.nll, dist, y, observed).astype(float)
    masks = (mask.any(tuple(range(rank, mask.ndim))) for mask in jax.tree.leaves(observed))
    return RowScores(nll, reduce(or_, masks))


def _trace_nll(dist: Distribution, y: PyTree) -> tuple[Array, PyTree]:
    """The NLL and the mask of observed targets, where `family.observed` cannot read `y`."""
    rank = len(dist.shape)

    def find_observed(first_value: float) -> PyTree:
        # One concrete row shows how many axes the family's mask has.
        def create_row(part: Array) -> np.ndarray:
            shape = (1,) * rank + part.shape[rank:]
            return np.r_[first_value, np.zeros(math.prod(shape) - 1)].reshape(shape)

        masks = dist.family.observed(jax.tree.map(create_row, y), rank)
        return jax.tree.map(lambda part, mask: _is_complete(part, mask.ndim), y, masks)

    coarse, fine = find_observed(0), find_observed(np.nan)
    pairs = zip(jax.tree.leaves(coarse), jax.tree.leaves(fine), strict=True)
    differs = [(append_axes(a, b.ndim) != b).any() for a, b in pairs if a.ndim < b.ndim]
    if not differs:
        return dist.nll(y, fine), fine
    # The marginal of a partly observed vector costs far more than its whole density.
    branches = (partial(dist.nll, y, mask) for mask in (fine, coarse))
    return lax.cond(reduce(or_, differs), *branches), fine


def get_marginals(dist: Distribution) -> PyTree[Distribution]:
    """The distribution of each output alone; for a `Product`, a dict of them."""
    return dist.family.map_marginals(Distribution, dist.raw)


def get_outputs(dist: Distribution, y: PyTree, row_mask: Data) -> ScoredMarginals | None:
    """None for rankings and named parts, and on the host if `row_mask` is empty."""
    target = dist.family.target
    if target.kind in ("parts", "ranking") or not (isinstance(y, Array) or row_mask.any()):
        return None
    marginal = dist if target.is_scalar else map_rows(get_marginals, row_mask, dist)
    rank = len(marginal.shape)
    mask = _is_complete(y, rank) & append_axes(row_mask, rank)
    # NaN would keep an iterative cdf running to its limit.
    y = y.__array_namespace__().where(append_axes(mask, y.ndim), y, marginal.family.support.inner)
    return ScoredMarginals(marginal, y, mask)


def compute_row_scores(dist: Distribution, y: PyTree, crps: bool | None) -> RowScores:
    """The scores that suit the family, without those of its named parts."""
    scores, kind = compute_nll(dist, y), dist.family.target.kind
    outputs = get_outputs(dist, y, scores.mask)
    if outputs is None or kind == "range":
        return scores._replace(outputs=outputs)
    if kind == "class":
        return scores._replace(outputs=outputs, classes=outputs.apply(score_classes, outputs.y))
    return scores._replace(outputs=outputs, numbers=_score_numbers(outputs, crps))


def _score_numbers(outputs: ScoredMarginals, crps: bool | None) -> dict[str, Data]:
    family, y = outputs.dist.family, outputs.y
    scores: dict[str, Data] = {}
    if "mean" in family.offers:
        errors, xp = outputs.apply(Distribution.mean) - y, y.__array_namespace__()
        if family.target.kind == "angle":
            errors = xp.arctan2(xp.sin(errors), xp.cos(errors))
        scores |= {"squared_error": errors**2, "bias": errors}
    if "cdf" in family.offers:
        bounds = compute_pit_bounds(outputs)
        scores |= {key: compute_coverage(*bounds, level) for key, level in COVERAGE_LEVELS.items()}
        if family.has_crps_formula if crps is None else crps:
            scores["crps"] = outputs.apply(Distribution.crps, y)
    return scores


def compute_pit_bounds(outputs: ScoredMarginals) -> tuple[Data, Data]:
    """P(Y < y) and P(Y ≤ y)."""
    y, xp = outputs.y, outputs.y.__array_namespace__()
    log_tails = outputs.apply(compute_inclusive_log_tails, y)
    at_most, at_least = (xp.exp(log_tail.astype(y.dtype)) for log_tail in log_tails)
    has_atom = outputs.dist.family.target.has_atom
    return xp.minimum(1 - at_least, at_most) if has_atom else at_most, at_most


def compute_pit_fraction(lower: Data, upper: Data, level: float) -> Data:
    """The probability that a PIT, uniform from `lower` to `upper`, is at most `level`."""
    jump, xp = upper - lower, upper.__array_namespace__()
    fraction = xp.clip((level - lower) / xp.maximum(jump, 1e-9), 0, 1)
    return xp.where(jump <= 1e-9, upper <= level, fraction)


def compute_coverage(lower: Data, upper: Data, level: float) -> Data:
    """The probability that such a PIT lies in the central interval."""
    high, low = (compute_pit_fraction(lower, upper, (1 + side) / 2) for side in (level, -level))
    return high - low


def compute_log_probs(dist: Distribution) -> Array:
    return dist.family.map_marginals(lambda f, raw: f.log_probs(f.unpack(raw)), dist.raw)


def score_classes(dist: Distribution, y: Array) -> ClassScores:
    """`y` holds a label, a Bernoulli's proportion, or a probability for each class."""
    log_probs = compute_log_probs(dist)
    if log_probs.shape[-1] == 2:
        positive = y if y.ndim < log_probs.ndim else y[..., 1]
        scores = _score_probabilities(log_probs, jnp.stack([1 - positive, positive], -1))
        # The log odds still order the rows where a probability has rounded to 1.
        log_odds = log_probs[..., 1] - log_probs[..., 0]
        # With two classes, the convention is to score one of them.
        scores = scores._replace(brier=scores.brier / 2, log_odds=log_odds, positive=positive)
    else:
        scores = (_score_labels if y.ndim < log_probs.ndim else _score_probabilities)(log_probs, y)
    return scores._replace(accuracy=jnp.where(jnp.isnan(scores.brier), jnp.nan, scores.accuracy))


def _score_probabilities(log_probs: Array, y: Array) -> ClassScores:
    is_top = make_column_index(log_probs) == log_probs.argmax(-1, keepdims=True)
    accuracy, brier = jnp.where(is_top, y, 0), (jnp.exp(log_probs) - y) ** 2
    return ClassScores(jnp.exp(log_probs.max(-1)), accuracy.sum(-1), brier.sum(-1))


def _score_labels(log_probs: Array, y: Array) -> ClassScores:
    """`_score_probabilities` of one-hot labels, in half the passes over the classes."""
    label = jnp.clip(y, 0, log_probs.shape[-1] - 1).astype(jnp.int32)[..., None]
    true = take_columns(log_probs, label)[..., 0]
    others = prevent_fusion(jnp.where(make_column_index(log_probs) == label, -jnp.inf, log_probs))
    best_other = others.max(-1)
    # The first of tied classes wins. An `argmax` is slow on a CPU, and ties are rare.
    is_correct = lax.cond(
        (is_tied := true == best_other).any(),
        lambda: jnp.where(is_tied, others.argmax(-1) > label[..., 0], true > best_other),
        lambda: true > best_other,
    )
    brier = jnp.exp(2 * others).sum(-1) + jnp.expm1(true) ** 2
    return ClassScores(jnp.exp(jnp.maximum(true, best_other)), is_correct.astype(y.dtype), brier)


def apply_weights(weights: Data, values: Data) -> Data:
    """The product, which is 0 at a weight of 0 even if the value is infinite or NaN."""
    return weights * weights.__array_namespace__().where(weights == 0, 0, values)


def _sum_weighted(weights: Data, values: Data) -> Data:
    terms = apply_weights(weights, values)
    return (prevent_fusion(terms) if isinstance(terms, Array) else terms).sum()


@np.errstate(invalid="ignore")
def sum_row_scores(scores: RowScores, weights: Data) -> tuple[Data, dict[str, Data]]:
    """The number of rows that count, and the weighted sums that a `Metrics` holds."""
    weights = mask_weights(weights, scores.mask)
    sums = {
        "weight": _sum_weighted(weights, 1),
        "nll": _sum_weighted(weights, scores.nll),
        **{f"moment_{k}": _sum_weighted(weights**2, scores.nll**k) for k in range(3)},
    }
    row_count, values = (weights != 0).sum(), scores.numbers or {}
    if scores.outputs is None:
        return row_count, sums
    weights = scores.outputs.broadcast_weights(weights)
    if classes := scores.classes:
        values = {"accuracy": classes.accuracy, "brier": classes.brier}
        gaps, bins = classes.confidence - classes.accuracy, classes.confidence_bin
        sums["calibration_gaps"] = weights.__array_namespace__().stack(
            [_sum_weighted(weights * (bins == k), gaps) for k in range(CONFIDENCE_BIN_COUNT)]
        )
    values = values | {"output_weight": 1}
    return row_count, sums | {key: _sum_weighted(weights, value) for key, value in values.items()}
