"""Streaming metrics: sums that merge across batches and devices."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import Json, check_row_shape
from jaxnll.families.arrays import Data, as_target, is_concrete
from jaxnll.families.base import Family
from jaxnll.families.distribution import Distribution
from jaxnll.families.layout import align_targets
from jaxnll.families.target import Target
from jaxnll.inference.binned_scores import bin_log_odds, bin_survival, score_survival_bins
from jaxnll.inference.rank_scores import integrate_roc
from jaxnll.inference.row_scores import (
    COVERAGE_LEVELS,
    compute_row_scores,
    mask_targets,
    sum_row_scores,
)
from jaxnll.special.sharding import use_argument_mesh

# Two int32 digits in this base count to 10¹⁴, and leave room for a `psum` over 32,768 devices.
COUNT_BASE = 2**16
MEAN_KEYS = ("bias", *COVERAGE_LEVELS, "crps", "accuracy", "brier")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Metrics:
    """What `compute_metrics` returns: a pytree of sums, so `jax.lax.psum` merges it too.

    Attributes:
        row_count: The number of rows that count, as two integer digits.
        sums: Each weighted sum, stacked with the rounding error of its merges.
        parts: The metrics of each part of a `Product`.
        time_grid: As given to `compute_metrics`.
    """

    row_count: Array
    sums: dict[str, Array]
    parts: dict[str, Metrics] = field(default_factory=dict)
    time_grid: tuple[float, ...] = field(default=(), metadata={"static": True})

    @staticmethod
    def empty(family: Family, *, crps: bool | None = None, time_grid: Data = None) -> Metrics:
        """Create the metrics of no rows, as the initial carry of a loop or a `scan`.

        Args:
            family: The family of the predictions, `dist.family`.
            crps: As in `compute_metrics`.
            time_grid: As in `compute_metrics`.

        Returns:
            Zeros in the structure that `compute_metrics` gives for that family.
        """

        def create_targets(target: Target) -> PyTree:
            parts = {name: create_targets(part) for name, part in target.parts.items()}
            return parts or jnp.zeros((1, *target.shape))

        def score_one_row() -> Metrics:
            bound = family.bound
            dist = Distribution(bound, jnp.zeros((1, bound.num_outputs)))
            return compute_metrics(
                dist, create_targets(family.target), crps=crps, time_grid=time_grid
            )

        shapes = jax.eval_shape(score_one_row)
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def merge(self, other: Metrics) -> Metrics:
        """Combine two sets of rows, in any order. The sums are compensated.

        Args:
            other: Metrics of the same family, computed with the same options.

        Returns:
            The metrics of both sets together.
        """
        if len({jax.tree.structure(self), jax.tree.structure(other)}) > 1:
            raise ValueError(
                f"other has the sums {sorted(other.sums)} and the parts {sorted(other.parts)}, but "
                f"expected {sorted(self.sums)} and {sorted(self.parts)}. Compute both from the "
                "same family, with the same crps and time_grid."
            )
        return _merge_metrics(self, other)

    @np.errstate(invalid="ignore", divide="ignore")
    def compute(self) -> Json:
        """Turn the sums into scores.

        Returns:
            The keys and values of `evaluate`, as Python numbers. Under `jit` they are arrays, and
            a score that `evaluate` would leave out is NaN.
        """
        on_host = is_concrete(self)
        xp = np if on_host else jnp
        sums = {key: xp.asarray(pair, float).sum(0) for key, pair in self.sums.items()}
        high, low = xp.asarray(self.row_count, float)
        row_count = high * COUNT_BASE + low
        scores = _average_nll(sums, row_count)
        if row_count > 0 if on_host else True:
            scores |= _average_outputs(sums)
        if on_host:
            if not ("auc_bins" in sums and sums["auc_bins"].any(0).all()):
                scores.pop("auc", None)
            scores = {key: float(value) for key, value in scores.items()}
        if "survival_bins" in sums:
            scores |= score_survival_bins(sums["survival_bins"], sums["error_bins"], self.time_grid)
        if self.parts:
            scores["parts"] = {name: part.compute() for name, part in self.parts.items()}
        return {"rows": int(row_count) if on_host else row_count} | scores


def create_metrics(
    row_count: Data,
    sums: dict[str, Data],
    parts: dict[str, Metrics] | None = None,
    time_grid: tuple[float, ...] = (),
) -> Metrics:
    """The metrics of one batch, from NumPy or JAX sums."""
    xp = row_count.__array_namespace__()
    pairs = {key: xp.stack([total, xp.zeros_like(total)]) for key, total in sums.items()}
    return Metrics(xp.stack(divmod(row_count, COUNT_BASE)), pairs, parts or {}, time_grid)


def _average_nll(sums: dict[str, Data], row_count: Data) -> dict[str, Data]:
    xp, mean = row_count.__array_namespace__(), sums["nll"] / sums["weight"]
    # Σ w² (nll - mean)², from the sums of w² nllᵏ.
    squares = sums["moment_2"] - mean * (2 * sums["moment_1"] - mean * sums["moment_0"])
    error = xp.sqrt(xp.maximum(squares, 0) * row_count / (row_count - 1)) / sums["weight"]
    return {"nll": mean, "nll_se": xp.where(row_count > 1, error, np.nan)}


def _average_outputs(sums: dict[str, Data]) -> dict[str, Data]:
    weight, scores = sums.get("output_weight"), {}
    if "squared_error" in sums:
        scores["rmse"] = (sums["squared_error"] / weight) ** 0.5
    scores |= {key: sums[key] / weight for key in MEAN_KEYS if key in sums}
    if "calibration_gaps" in sums:
        scores["calibration_error"] = abs(sums["calibration_gaps"]).sum() / weight
    if "auc_bins" in sums:
        scores["auc"] = integrate_roc(*sums["auc_bins"].T)
    return scores


@jax.jit
def _merge_metrics(first: Metrics, second: Metrics) -> Metrics:
    def merge_leaves(a: Array, b: Array) -> Array:
        if jnp.issubdtype(a.dtype, jnp.integer):
            carry, low = divmod(a[1] + b[1], COUNT_BASE)
            return jnp.stack([a[0] + b[0] + carry, low])
        total, error = _add_exactly(a[0], b[0])
        return jnp.stack(_add_exactly(total, error + (a[1] + b[1])))

    return jax.tree.map(merge_leaves, first, second)


def _add_exactly(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its rounding error, by Dekker's Fast2Sum."""
    # Selecting the operands also keeps XLA from folding (a + constant) - constant.
    is_larger = jnp.abs(a) >= jnp.abs(b)
    larger, smaller = jnp.where(is_larger, a, b), jnp.where(is_larger, b, a)
    total = larger + smaller
    return total, jnp.where(jnp.isfinite(total), smaller - (total - larger), 0)


def compute_metrics(
    dist: Distribution,
    y: Data,
    *,
    where: Data = None,
    weights: Data = None,
    crps: bool | None = None,
    time_grid: Data = None,
) -> Metrics:
    """Sum the scores of one batch, under `jit`, `scan`, `vmap` and sharding too.

    The rank scores are binned, and so approximate those of `evaluate`: `auc` over 16,384 bins of
    the log odds, and those of a censored target over `time_grid`.

    Args:
        dist: The predictions, with any batch shape, such as `(batch, time)`.
        y: Numeric targets with that batch shape; for a `Product`, a dict. NaN marks a missing one.
        where: A mask per row, per output or per part, as in `nll`.
        weights: A weight per row, or per sequence of rows. A negative one makes the scores NaN.
        crps: Whether to compute the CRPS. By default it is computed if the family has a formula;
            True integrates it numerically for the others, which is slow.
        time_grid: Concrete times that span the follow-up of a `Censored` target, such as 100
            quantiles of the training times. `concordance` and `brier` need it.

    Returns:
        Sums to `merge` with those of other batches, and then to `compute`.

    >>> import jax.numpy as jnp, jaxnll as jn
    >>> dist = jn.Normal().of(loc=jnp.zeros(2), scale=1.0)
    >>> first, second = (jn.compute_metrics(dist, jnp.full(2, y)) for y in (1.0, 7.0))
    >>> scores = first.merge(second).compute()
    >>> scores["rows"], scores["rmse"]
    (4, 5.0)
    """
    if not isinstance(dist, Distribution):
        raise TypeError(f"dist is a {type(dist).__name__}, expected a prediction: family(raw).")
    grid = () if time_grid is None else tuple(np.unique(np.asarray(time_grid, float)).tolist())
    if time_grid is not None and (len(grid) < 2 or not np.isfinite(grid).all()):
        raise ValueError(f"time_grid is {time_grid}, expected 2 or more distinct finite times.")
    weights = as_target(1.0 if weights is None else weights)
    check_row_shape(weights.shape, dist.shape, "weights")
    return _sum_batch(dist.family, crps, grid, dist.raw, as_target(y), as_target(where), weights)


@use_argument_mesh
@partial(jax.jit, static_argnums=range(3))
def _sum_batch(
    family: Family,
    crps: bool | None,
    time_grid: tuple[float, ...],
    raw: Array,
    y: PyTree,
    where: PyTree,
    weights: Array,
) -> Metrics:
    raw, y = align_targets(family, raw, y)
    y = mask_targets(family, jax.tree.map(lambda part: part.astype(raw.dtype), y), where)
    weights = jnp.where(weights < 0, jnp.nan, weights).astype(float)

    def sum_scores(dist: Distribution, y: PyTree) -> Metrics:
        scores, target = compute_row_scores(dist, y, crps), dist.family.target
        row_count, sums = sum_row_scores(scores, weights)
        if outputs := scores.outputs:
            if scores.classes and scores.classes.log_odds is not None:
                sums["auc_bins"] = bin_log_odds(scores.classes, outputs.broadcast_weights(weights))
            if target.kind == "range" and time_grid:
                sums["survival_bins"], sums["error_bins"] = bin_survival(
                    outputs, weights, time_grid
                )
        parts = {name: sum_scores(dist[name], y[name]) for name in target.parts}
        return create_metrics(row_count, sums, parts, time_grid)

    return sum_scores(Distribution(family, raw), y)
