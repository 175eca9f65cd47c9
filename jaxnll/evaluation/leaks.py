"""Target leakage: a column that alone nearly determines the target."""

import numpy as np

from jaxnll.families.arrays import HostTargets
from jaxnll.families.target import Target

# The fraction of the target's variation that one column must explain, by the kind of target.
MIN_CLASS_FRACTION, MIN_NUMBER_FRACTION = 0.9, 0.95
MIN_ROW_COUNT = 30


def is_target_leak(column: np.ndarray, y: HostTargets, target: Target) -> bool:
    """Whether rows that are neighbours in the column nearly agree on any output of the target.

    The rows must be in random order, so that those which tie in the column are too.
    """
    if target.parts:
        return any(is_target_leak(column, y[name], part) for name, part in target.parts.items())
    y = y[np.argsort(column, kind="stable")]
    if target.kind == "class" and y.ndim > len(target.shape) + 1:
        y = y.argmax(-1)
    threshold = MIN_CLASS_FRACTION if target.kind == "class" else MIN_NUMBER_FRACTION
    outputs = (values[~np.isnan(values)] for values in y.reshape(len(y), -1).T)
    return any(
        _compute_explained_fraction(values, target.kind) >= threshold
        for values in outputs
        if len(values) >= MIN_ROW_COUNT
    )


def _compute_explained_fraction(values: np.ndarray, kind: str) -> float:
    """1 minus the mean difference between neighbours, relative to that between any two rows."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return 0.0
    if kind in ("class", "ranking"):
        return 1 - np.mean(np.diff(index) != 0) / (1 - ((counts / len(values)) ** 2).sum())
    # Ranks keep a few extreme values from dominating.
    points = np.exp(1j * values) if kind == "angle" else (counts.cumsum() - counts / 2)[index]
    return 1 - np.mean(np.abs(np.diff(points)) ** 2) / (2 * points.var())
