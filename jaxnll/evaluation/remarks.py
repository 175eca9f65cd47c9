"""A diagnostic message for intervals whose coverage differs significantly from their level."""

import numpy as np

from jaxnll.evaluation import scores
from jaxnll.families.arrays import Data
from jaxnll.families.base import Family
from jaxnll.families.distribution import Distribution
from jaxnll.families.target import Target
from jaxnll.inference.row_scores import compute_coverage, compute_pit_fraction

# Coverage is reported if it deviates by this many standard errors, and this fraction of the rows.
MIN_STANDARD_ERRORS, MIN_DEVIATION = 3.0, 0.03
MIN_ROW_COUNT = 20


def coverage_remark(
    dist: Distribution, y: Data, *, weights: Data = None, groups: Data = None
) -> str | None:
    """Describe how the 50% and 90% intervals miss their levels, and what to try.

    Classes, rankings and censored targets get no remark. For a `Product`, pass one part.

    Args:
        dist: The predictions, with batch shape `(rows,)`.
        y: The targets, one per row.
        weights: A weight per row.
        groups: A label per row. The standard error is clustered by it, for rows whose errors are
            correlated, such as those of one subject or one period.

    Returns:
        The message, or None if the coverage does not differ significantly from the levels.
    """
    y, weights = scores.read_targets(dist, y), scores.read_weights(dist, weights)
    target, outputs = dist.family.target, scores.flatten_outputs(dist, y)
    if target.kind in ("class", "range") or "cdf" not in dist.family.offers or outputs is None:
        return None
    weights = weights[outputs.rows]
    if np.count_nonzero(weights) < MIN_ROW_COUNT:
        return None
    labels = outputs.rows[0] if groups is None else np.asarray(groups)[outputs.rows[0]]
    group_index = np.unique(labels, return_inverse=True)[1]
    lower, upper = scores.compute_pit_range(outputs.dist, outputs.y)

    def test_level(hits: np.ndarray, level: float) -> tuple[float, int]:
        return _test_level(hits, level, weights / weights.sum(), group_index)

    coverage_50, sign_50 = test_level(compute_coverage(lower, upper, 0.5), 0.5)
    coverage_90, sign_90 = test_level(compute_coverage(lower, upper, 0.9), 0.9)
    if not (sign_50 or sign_90):
        return None
    summary = (
        f"The 50% intervals hold {coverage_50:.0%} of the observed values and the 90% intervals "
        f"{coverage_90:.0%}, which is further from their levels than chance explains."
    )
    below, sign_below = test_level(compute_pit_fraction(lower, upper, 0.5), 0.5)
    if sign_below and abs(below - 0.5) > 0.2 and sign_50 <= 0:
        return (
            f"{summary} The predictions are too {'high' if below > 0.5 else 'low'}: {below:.0%} of "
            "the values lie below the predicted median. If these rows are later than the training "
            "rows or otherwise unlike them, add features that carry the change, such as recent "
            "values."
        )
    advice = _format_advice(outputs.dist.family, sign_50, sign_90)
    return f"{summary} {advice} Conformal intervals hold their level under any family."


def _test_level(
    hits: np.ndarray, level: float, fractions: np.ndarray, group_index: np.ndarray
) -> tuple[float, int]:
    """The fraction of hits, and 1 or -1 if it is significantly above or below `level`, else 0."""
    observed = float(fractions @ hits)
    independent_variance = level * (1 - level) * (fractions**2).sum()
    group_residuals = np.bincount(group_index, fractions * (hits - observed))
    clustered_variance = (
        (group_residuals**2).sum() * len(group_residuals) / max(len(group_residuals) - 1, 1)
    )
    threshold = max(
        MIN_STANDARD_ERRORS * np.sqrt(max(independent_variance, clustered_variance)), MIN_DEVIATION
    )
    return observed, int(np.sign(observed - level)) * (abs(observed - level) > threshold)


def _format_advice(family: Family, sign_50: int, sign_90: int) -> str:
    if sign_50 * sign_90 < 0:
        diagnosis = "They have the wrong shape."
    elif sign_50 + sign_90 > 0:
        diagnosis = "They are too wide."
    else:
        diagnosis = "They are too narrow."
    # The prediction may be a mixture of members, or wrap its family in other ways.
    names = [name for name in _list_alternatives(family.target) if f"{name}(" not in repr(family)]
    return f"{diagnosis} Compare other families, such as {', '.join(names[:-1])} or {names[-1]}."


def _list_alternatives(target: Target) -> list[str]:
    if target.kind == "angle":
        return ["a Mixture of VonMises", "one with more components"]
    if target.kind == "count":
        return ["NegativeBinomial", "Hurdle", "a Discretized StudentT", "a Mixture"]
    if target.support.low == 0 and target.support.high == np.inf:
        zeros = [] if target.atoms else ["a Hurdle if there are zeros"]
        return ["Gamma", "Weibull", "LogNormal", "a Mixture", *zeros]
    return ["StudentT", "SinhArcsinh", "Spline", "a Mixture"]
