"""Scores for censored targets, each a pair (lower, upper)."""

import numpy as np


def estimate_kaplan_meier(
    times: np.ndarray, is_event: np.ndarray, weights: np.ndarray, events_first: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The unique times, and the estimated survival function at each.

    Unless `events_first`, the rows that are censored at a time are not at risk at that time.
    """
    unique_times, time_index = np.unique(times, return_inverse=True)
    exits, events = np.bincount(time_index, weights), np.bincount(time_index, weights * is_event)
    at_risk = exits[::-1].cumsum()[::-1] - (0 if events_first else exits - events)
    return unique_times, np.cumprod(1 - events / np.where(events > 0, at_risk, 1))


def choose_brier_time(ranges: np.ndarray) -> float | None:
    """The median time of follow-up, if every row is exact or censored on the right."""
    low, high = ranges.T
    if not (((low == high) | (high == np.inf)) & np.isfinite(low)).all():
        return None
    # Some rows must be followed beyond it, which ties at the end of a study can prevent.
    earlier = low[low < low.max()]
    return float(min(np.median(low), earlier.max())) if len(earlier) else None


def compute_censored_brier(
    squared_errors: np.ndarray, ranges: np.ndarray, time: float, weights: np.ndarray
) -> float:
    """The mean of the squared errors of P(Y > time), as Graf and others (1999) define it.

    Rows that were censored by `time` are dropped, and the rest get inverse probability of
    censoring weights.
    """
    low, high = ranges.T
    unique_times, uncensored = estimate_kaplan_meier(low, low < high, weights, events_first=False)
    has_survived, has_ended = low > time, high <= time
    index = np.where(
        has_ended, np.searchsorted(unique_times, low), np.searchsorted(unique_times, time, "right")
    )
    errors = (has_survived | has_ended) * squared_errors / np.r_[1, uncensored][index]
    return float(np.average(errors, weights=weights))
