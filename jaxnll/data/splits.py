"""Train and test splits: random, by group or by time, with the copies of a row together."""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxnll.checks import check_count
from jaxnll.data.columns import parse_date_labels, to_column
from jaxnll.data.kinds import check_rows, get_kind, is_missing
from jaxnll.data.labels import as_text
from jaxnll.families.arrays import Data
from jaxnll.training.rows import Rows
from jaxnll.training.sources import label_copies

TIME_BLOCK_COUNT = 32


class Fold(NamedTuple):
    """The indices of the training rows and of the test rows."""

    train: np.ndarray
    test: np.ndarray


def _to_complete_column(name: str, values: Data, first_row: int) -> np.ndarray:
    column = to_column(name, values)
    check_rows(name, column, is_missing(column), first_row, "The split needs one in every row")
    return column


def compute_time_keys(time: Data, name: str = "time", first_row: int = 0) -> np.ndarray:
    """Numbers that sort as the column of times does."""
    values = parse_date_labels(name, _to_complete_column(name, time, first_row))
    if get_kind(values) == "text":
        raise ValueError(
            f"A split by time needs dates or numbers, but column {name!r} holds text such as "
            f"{values[0]!r}. Write dates like 2024-12-31."
        )
    return values.astype(np.int64) if get_kind(values) == "date" else values


def compute_group_keys(groups: Data, name: str = "groups", first_row: int = 0) -> np.ndarray:
    """A hash of each row's group label."""
    labels = as_text(_to_complete_column(name, groups, first_row))
    return np.fromiter((zlib.crc32(label.encode()) for label in labels), np.uint64, len(labels))


def find_min_test_key(keys: np.ndarray, fraction: float) -> np.generic:
    """The key that about `fraction` of the rows reach. Neither side of it is empty."""
    distinct, counts = np.unique(keys, return_counts=True)
    if len(distinct) < 2:
        raise ValueError("The rows cannot be split: there is only one row, time or group.")
    fractions = counts[::-1].cumsum()[::-1] / counts.sum()
    return distinct[1 + np.abs(fractions[1:] - fraction).argmin()]


def assign_time_blocks(time: Data, block_count: int = TIME_BLOCK_COUNT) -> np.ndarray:
    """Each row's block of consecutive times, from 0. Rows at one time share a block.

    The blocks have about equal sizes. There are `block_count`, unless there are fewer times.
    """
    _, index, counts = np.unique(compute_time_keys(time), return_inverse=True, return_counts=True)
    blocks = np.arange(min(block_count, len(counts)))
    starts = np.searchsorted(counts.cumsum() - counts, blocks * counts.sum() / len(blocks))
    # Each block needs at least one distinct time, however many rows one time has.
    slack = np.maximum.accumulate(starts - blocks)
    starts = np.minimum(slack, len(counts) - len(blocks)) + blocks
    return np.searchsorted(starts, index, side="right") - 1


def assign_validation_groups(
    groups: np.ndarray | None, times: np.ndarray | None, index: np.ndarray
) -> np.ndarray | None:
    """`fit`'s `groups` for the training rows at `index`, so that validation mirrors the test."""
    if times is None:
        return None if groups is None else groups[index]
    blocks = assign_time_blocks(times[index])
    return blocks if blocks.any() else None


def resolve_folds(
    rows: Rows,
    folds: int | Sequence[Fold],
    groups: np.ndarray | None,
    times: np.ndarray | None,
    seed: int,
) -> list[Fold]:
    """The folds of `rows`, from their count or from pairs of indices, which are checked."""
    if not isinstance(folds, Iterable):
        groups = label_copies(rows) if groups is None and times is None else groups
        return create_folds(
            rows.row_count, folds, groups=groups, time=times, is_scored=rows.is_scored, seed=seed
        )
    indices = np.arange(rows.row_count)
    resolved = [Fold(indices[train], indices[test]) for train, test in folds]
    tested = [index for fold in resolved for index in fold.test]
    has_overlap = any(np.isin(fold.test, fold.train).any() for fold in resolved)
    if has_overlap or len(set(tested)) < len(tested) or len(resolved) < 2:
        raise ValueError(
            "Give 2 or more folds that test no row twice, and none that they also train on."
        )
    return resolved


def create_folds(
    row_count: int,
    fold_count: int,
    *,
    groups: Data = None,
    time: Data = None,
    is_scored: np.ndarray | None = None,
    seed: int = 0,
) -> list[Fold]:
    """The folds of a cross-validation.

    At random or by `groups`, every row is tested once. With `time` the folds roll forward: each
    tests one period on a fit to all before it, so the first period is never tested. Groups are
    then series that share the periods. A period's size counts only the rows in `is_scored`.
    """
    check_count(fold_count, 2, "folds")
    for name, values in {"groups": groups, "time": time}.items():
        if values is not None and np.shape(values) != (row_count,):
            raise ValueError(
                f"There are {row_count} rows, but {name} has shape {np.shape(values)}. Give one "
                "per row."
            )
    if time is not None:
        keys = compute_time_keys(time)
        scored_keys = keys if is_scored is None else keys[is_scored]
        blocks = assign_time_blocks(scored_keys, fold_count + 1)
        _check_enough(fold_count, fold_count + 1, blocks.max(initial=-1) + 1, "distinct times")
        starts = [scored_keys[blocks == k].min() for k in range(1, fold_count + 1)]
        periods = np.searchsorted(starts, keys, side="right")
        return [
            Fold(np.flatnonzero(periods < k), np.flatnonzero(periods == k))
            for k in range(1, fold_count + 1)
        ]
    labels = np.arange(row_count) if groups is None else _to_complete_column("groups", groups, 0)
    _, group, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    _check_enough(fold_count, fold_count, len(sizes), "rows" if groups is None else "groups")
    # Assigning the groups by descending size, in serpentine order, balances the folds.
    order = np.lexsort((np.random.default_rng(seed).random(len(sizes)), -sizes))
    phase = np.argsort(order) % (2 * fold_count)
    fold = np.minimum(phase, 2 * fold_count - 1 - phase)[group]
    return [Fold(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(fold_count)]


def _check_enough(fold_count: int, required: int, actual: int, unit: str) -> None:
    if actual < required:
        raise ValueError(
            f"{fold_count} folds need {required} {unit}, but there are only {actual}. Ask for "
            "fewer folds."
        )
