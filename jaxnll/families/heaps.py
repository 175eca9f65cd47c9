"""Heaps: values, such as 40 hours a week, recorded far more often than their neighbours."""

from typing import NamedTuple

import numpy as np

# A heap holds this share of the rows at least, and this many times its neighbours' median.
MIN_FRACTION, MIN_RATIO = 0.004, 2.5
# A peak is only as sharp as the knots beside it are low, so they start this far below the data.
NEIGHBOR_DENSITY_DIVISOR = 20


class Outline(NamedTuple):
    """A density with a peak on each heap: its knots, its height at each, and the targets' step."""

    knots: np.ndarray
    heights: np.ndarray
    step: float


def fit_outline(y: np.ndarray, size: int) -> Outline | None:
    """An outline with `size` knots, if three heaps or more hold most of the targets."""
    values, counts = np.unique(y, return_counts=True)
    if len(values) < 3:
        return None
    step = float(np.diff(values).min())
    heaps = _find_heaps(values, counts, step)[: (size - 1) // 2]
    if len(heaps) < 3 or counts[heaps].sum() < len(y) / 2:
        return None
    peaks, fractions = values[np.sort(heaps)], counts[np.sort(heaps)] / len(y)
    gaps = np.diff(peaks)
    knots = np.r_[peaks[0] - gaps[0] / 2, peaks, peaks[1:] - gaps / 2, peaks[-1] + gaps[-1] / 2]
    knots.sort()
    while len(knots) < size:
        widest = np.diff(knots).argmax()
        knots = np.insert(knots, widest + 1, knots[widest : widest + 2].mean())

    cells = np.r_[knots[0], (knots[1:] + knots[:-1]) / 2, knots[-1]]
    heights = (np.histogram(y[~np.isin(y, peaks)], cells)[0] + 1) / len(y) / np.diff(cells)
    at = np.searchsorted(knots, peaks)
    heights[np.union1d(at - 1, at + 1)] /= NEIGHBOR_DENSITY_DIVISOR
    # A piece of a linear rational spline holds its width times the root of its two heights.
    widths, roots = np.diff(knots), np.sqrt(heights)
    heights[at] = (fractions / (widths[at - 1] * roots[at - 1] + widths[at] * roots[at + 1])) ** 2
    return Outline(knots, heights, step)


def _find_heaps(values: np.ndarray, counts: np.ndarray, step: float) -> np.ndarray:
    """The indices of the heaps, from the one that a smooth density would miss the most."""
    common = np.flatnonzero(counts >= max(MIN_FRACTION * counts.sum(), 10))
    neighbors = values[common, None] + step * np.array([-2, -1, 1, 2])
    first, last = (np.searchsorted(values, neighbors + side * step / 2) for side in (-1, 1))
    running = np.r_[0, counts.cumsum()]
    neighbor_counts = np.maximum(np.median(running[last] - running[first], 1), 1)
    ratios = counts[common] / neighbor_counts
    order = np.argsort(-counts[common] * (np.log(ratios) - 1) - neighbor_counts)
    return common[order][ratios[order] >= MIN_RATIO]
