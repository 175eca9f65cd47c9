"""Rank scores: the AUC and the concordance index."""

import numpy as np

from jaxnll.families.arrays import Data


def compute_auc(score: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
    """The area under the ROC curve. `positive` is each row's true probability of class 1."""
    rank = np.unique(score, return_inverse=True)[1]
    return float(integrate_roc(*(np.bincount(rank, weights * p) for p in (positive, 1 - positive))))


def integrate_roc(positives: Data, negatives: Data) -> Data:
    """The AUC, from the weight of each class at each score in increasing order."""
    below = (negatives.cumsum() - negatives / 2) / negatives.sum()
    return (positives * below).sum() / positives.sum()


def compute_concordance(
    predicted: np.ndarray, ranges: np.ndarray, weights: np.ndarray
) -> float | None:
    """Harrell's C: the fraction of the comparable pairs that are predicted in their true order.

    A tie in the predictions counts as half. With no comparable pair, the result is None.
    """
    low, high = ranges.T
    # Every row has a start and an end. A pair is comparable if one ends before the other starts;
    # at one time, an exact value starts before the ends, and a censored one after them.
    times = np.r_[low, high]
    tie_order = np.r_[np.where(low == high, 0, 2), np.ones(len(low))]
    order = np.lexsort((tie_order, times))
    row, is_end = order % len(low), order >= len(low)
    ends, starts = weights[row] * is_end, weights[row] * ~is_end
    if not (pair_weight := starts @ ends.cumsum()):
        return None
    rank = np.unique(predicted, return_inverse=True)[1][row]
    concordant = _sum_increasing_pairs(rank, ends, starts)
    discordant = _sum_increasing_pairs(rank.max() - rank, ends, starts)
    return float(0.5 + (concordant - discordant) / (2 * pair_weight))


def _sum_increasing_pairs(rank: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """The sum of first[i] · second[j] over all i < j with rank[i] < rank[j], in n log² n steps."""
    total = 0.0
    for bit in range(int(rank.max()).bit_length()):
        # Each pair is counted at the highest bit in which its ranks differ.
        order = np.argsort(rank >> (bit + 1), kind="stable")
        prefix, is_high = rank[order] >> (bit + 1), (rank[order] >> bit) & 1
        earlier = np.r_[0, np.cumsum(first[order] * (1 - is_high))]
        earlier_in_prefix = earlier[:-1] - earlier[np.searchsorted(prefix, prefix)]
        total += (second[order] * is_high) @ earlier_in_prefix
    return total
