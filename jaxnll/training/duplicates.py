"""Telling the copies of a row from rows that are equal by chance."""

import numpy as np

from jaxnll.training.hashing import RowArrays, convert_to_bits, hash_rows, iterate_matrices

# Equal rows are copies where chance explains less than this fraction of the repetition.
MAX_CHANCE_FRACTION = 0.05


def _count_match_fraction(keys: np.ndarray) -> np.ndarray:
    """For each row, the fraction of the rows that are others with its key."""
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return (counts[group] - 1) / len(keys)


def _estimate_value_probability(column: np.ndarray) -> np.ndarray:
    """For each value, about how likely an unrelated row is to have it too."""
    floor = 1 / len(column)
    if column.dtype.kind in "iuf":
        values = np.unique(column[np.isfinite(column)]).astype(float)
        floor = np.diff(values).min() / np.ptp(values) / 2 if len(values) > 1 else floor
    return np.maximum(_count_match_fraction(convert_to_bits(column)), floor)


def _estimate_row_probability(arrays: RowArrays, index: np.ndarray) -> np.ndarray:
    """The same for whole rows, if their columns were independent."""
    probability = np.ones(len(index))
    for column in (column for matrix in iterate_matrices(arrays) for column in matrix.T):
        probability *= _estimate_value_probability(column[index])
        if probability.max() < 1e-15:
            break
    return probability


def _estimate_chance_matches(
    x: RowArrays, y: RowArrays, distinct: np.ndarray, row_count: int
) -> np.ndarray:
    """For each distinct row, how many equal ones chance would put among `row_count` rows."""
    # Dependent inputs match more often than independent ones would. That shows in rows with equal
    # inputs and different targets.
    observed = _count_match_fraction(hash_rows(x)[distinct])
    floor = np.maximum(observed, np.quantile(observed, 0.75))
    x_probability = np.maximum(_estimate_row_probability(x, distinct), floor)
    return row_count * x_probability * _estimate_row_probability(y, distinct)


def find_original_rows(x: RowArrays, y: RowArrays) -> np.ndarray:
    """For each row, the index of the first row that it is a copy of, or else its own index.

    In data of few distinct values, equal rows are separate observations and not copies.
    """
    _, distinct, group = np.unique(hash_rows(x, y), return_index=True, return_inverse=True)
    index = np.arange(len(group))
    if len(distinct) == len(group):
        return index
    match_count = min(len(group) / len(distinct) - 1, 4)
    chance_matches = _estimate_chance_matches(x, y, distinct, len(group))
    is_copied = chance_matches < MAX_CHANCE_FRACTION * match_count
    return np.where(is_copied[group], distinct[group], index)


def are_frequency_weights(x: RowArrays, y: RowArrays, weights: np.ndarray) -> bool:
    """Whether each weight is a number of separate observations.

    Chance must explain that many equal rows. It does not explain a survey's weights, or copies.
    """
    if not len(weights) or weights.max() < 2 or weights.sum() > 2**53 or (weights % 1).any():
        return False
    matches = _estimate_chance_matches(x, y, np.arange(len(weights)), int(weights.sum()))
    explained = np.minimum(matches / MAX_CHANCE_FRACTION, weights - 1)
    return bool(explained.sum() > (weights - 1).sum() / 2)


def are_equal_rows_copies(x: RowArrays, y: RowArrays, row_count: int) -> bool:
    """Judged from a sample, for `row_count` rows that do not fit in memory."""
    distinct = np.unique(hash_rows(x, y), return_index=True)[1]
    matches = _estimate_chance_matches(x, y, distinct, row_count)
    return bool(np.quantile(matches, 0.99) < MAX_CHANCE_FRACTION)
