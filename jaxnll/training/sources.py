"""Where training rows come from: memory, or batches that are read again for every epoch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnll.families.arrays import Data, HostTargets
from jaxnll.inference.batches import Batches, RepetitionDetector, iterate_epoch
from jaxnll.training.duplicates import are_frequency_weights, find_original_rows
from jaxnll.training.hashing import hash_rows, shuffle_keys
from jaxnll.training.rows import (
    Rows,
    check_one_per_row,
    check_target_range,
    compute_extremes,
    concatenate_rows,
)
from jaxnll.training.sharding import all_gather_arrays

MIN_ROWS = 10
# The limits of the sample, which serves for statistics and validation.
MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 32_768, 2**24
SHUFFLE_BUFFER_VALUES = 2**22
# A row whose weight counts observations is split into this many, which are held out separately.
FREQUENCY_SPLIT_COUNT = 32

# From inputs to a pytree of statistics that has a `merge` method, or to None.
type SummarizeInputs = Callable[[Any], Any]


class DatasetStatistics(NamedTuple):
    """What a sample could miss: counts and extremes over all rows that have a target.

    Attributes:
        missing_target_count: The targets that are missing, in any row with a weight.
        target_extremes: Two rows of targets, the minimum and the maximum.
        inputs: What the preprocessor needs to know of the inputs.
    """

    row_count: int
    missing_target_count: int
    target_extremes: HostTargets
    inputs: Any

    @staticmethod
    def from_rows(rows: Rows, summarize_inputs: SummarizeInputs) -> DatasetStatistics:
        missing = sum(np.isnan(part[rows.weights > 0]).sum() for part in jax.tree.leaves(rows.y))
        rows = rows.drop_unscored()
        extremes = jax.tree.map(compute_extremes, rows.y)
        return DatasetStatistics(rows.row_count, int(missing), extremes, summarize_inputs(rows.x))

    def merge(self, other: DatasetStatistics) -> DatasetStatistics:
        extremes = concatenate_rows([self.target_extremes, other.target_extremes])
        return DatasetStatistics(
            int(self.row_count + other.row_count),
            int(self.missing_target_count + other.missing_target_count),
            jax.tree.map(compute_extremes, extremes),
            self.inputs and self.inputs.merge(other.inputs),
        )


class PaddedSizes(NamedTuple):
    """The minimum lengths of a fit's arrays. Fits with equal sizes share compiled programs."""

    sample: int = 0
    held_out: int = 0


@dataclass(frozen=True)
class Source:
    """Checked training rows, in their own units.

    Attributes:
        sample: Rows drawn uniformly. Unless `has_groups`, they are those with the lowest `group`.
        row_width: How many values a row holds.
        read_chunks: Gives one epoch's rows, in chunks that fit in memory.
        compute_checksum: Of all rows, whatever their order.
        has_groups: Whether the user named groups, which may be larger than the sample.
        in_memory_rows: All of this host's rows, if they are in memory.
        observation_count: How many independent observations the rows hold, if that is known.
        host_weight: This host's row count, relative to the hosts' average.
    """

    sample: Rows
    statistics: DatasetStatistics
    row_width: int
    read_chunks: Callable[[], Iterable[Rows]]
    compute_checksum: Callable[[], int]
    has_groups: bool = False
    in_memory_rows: Rows | None = None
    observation_count: int | None = None
    padded_sizes: PaddedSizes = PaddedSizes()
    host_weight: float = 1.0

    @property
    def common_rows(self) -> Rows:
        """The most rows that every host holds."""
        return (jax.process_count() == 1 and self.in_memory_rows) or self.sample

    def map_rows(self, function: Callable[[Rows], Rows]) -> Source:
        """With `function` applied to all rows, and only once to those in memory."""
        rows = self.in_memory_rows and function(self.in_memory_rows)

        def read_chunks() -> Iterable[Rows]:
            return [rows] if rows else map(function, self.read_chunks())

        sample = function(self.sample)
        return replace(self, sample=sample, read_chunks=read_chunks, in_memory_rows=rows)

    def gather_hosts(self) -> Source:
        """With the sample and the statistics of all hosts, if those can be fitted."""
        samples, by_host = zip(*all_gather_arrays((self.sample, self.statistics)), strict=True)
        statistics = reduce(DatasetStatistics.merge, by_host)
        observation_count = self.observation_count if len(by_host) == 1 else None
        is_too_small = max(statistics.row_count, observation_count or 0) < MIN_ROWS
        if is_too_small or not all(host.row_count for host in by_host):
            raise ValueError(
                f"Only {statistics.row_count} row(s) have a target and a weight above 0. A fit "
                f"needs at least {MIN_ROWS}, and some on every host."
            )
        check_target_range(statistics.target_extremes)
        sample = concatenate_rows(samples)
        return replace(
            self,
            sample=sample if self.has_groups else _sort_by_group(sample),
            statistics=statistics,
            observation_count=observation_count,
            host_weight=self.statistics.row_count * len(by_host) / statistics.row_count,
        )

    def iterate_shuffled(self, row_count: int, seed: tuple[int, ...]) -> Iterator[Rows]:
        """`row_count` rows at a time, without end. Each epoch is shuffled within its chunks."""
        generator = np.random.default_rng(seed)
        parts: list[Rows] = []
        needed_count = row_count
        for epoch in count(1):
            is_empty = True
            for chunk in self.read_chunks():
                order = generator.permutation(chunk.row_count)
                while len(order):
                    index, order, is_empty = order[:needed_count], order[needed_count:], False
                    parts.append(chunk.take(index))
                    needed_count -= len(index)
                    if not needed_count:
                        yield concatenate_rows(parts)
                        parts, needed_count = [], row_count
            if is_empty:
                raise ValueError(
                    f"The source gave no rows in epoch {epoch}. It must start again when it is "
                    "read again."
                )


def create_memory_source(
    rows: Rows, groups: Data, seed: int, summarize_inputs: SummarizeInputs = lambda _: None
) -> Source:
    """`groups` labels the rows that must be held out together. By default copies of a row do."""
    statistics = DatasetStatistics.from_rows(rows, summarize_inputs)
    generator, observation_count = np.random.default_rng(seed), None
    if has_groups := groups is not None:
        check_one_per_row(rows.row_count, "groups", labels := np.asarray(groups))
        labels = (labels.astype(str) if labels.dtype == object else labels)[rows.is_scored]
    rows = rows.drop_unscored()
    if has_groups:
        rows = rows._replace(group=_number_randomly(labels, generator))
    elif are_frequency_weights((rows.x, rows.known), rows.y, rows.weights):
        observation_count, rows = int(rows.weights.sum()), _split_frequencies(rows, generator)
    else:
        rows = rows._replace(group=_number_randomly(label_copies(rows), generator))
        observation_count = len(np.unique(rows.group))
    order = generator.permutation(rows.row_count) if has_groups else rows.group.argsort(stable=True)

    def compute_checksum() -> int:
        return int((_hash_content(rows) * (2 * rows.group.astype(np.uint64) + np.uint64(1))).sum())

    return Source(
        rows.take(order[: _choose_sample_size(rows)]),
        statistics,
        rows.count_row_values(),
        lambda: [rows],
        compute_checksum,
        has_groups,
        rows,
        observation_count,
    )


def label_copies(rows: Rows) -> np.ndarray:
    """A label per row, which the copies of one row share."""
    return find_original_rows((rows.x, rows.known), rows.y)


def _number_randomly(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    distinct, index = np.unique(labels, return_inverse=True)
    return generator.permutation(len(distinct))[index]


def _split_frequencies(rows: Rows, generator: np.random.Generator) -> Rows:
    """Each row's observations, assigned at random to rows that can be held out one by one."""
    probabilities = np.full(FREQUENCY_SPLIT_COUNT, 1 / FREQUENCY_SPLIT_COUNT)
    counts = generator.multinomial(rows.weights.astype(np.int64), probabilities)
    index, split = np.nonzero(counts)
    # Folds go by a group's remainder, so each gets equally many of a row's splits.
    group = generator.permutation(rows.row_count)[index] * FREQUENCY_SPLIT_COUNT + split
    return rows.take(index)._replace(weights=counts[index, split].astype(float), group=group)


def _choose_sample_size(rows: Rows) -> int:
    return min(MAX_SAMPLE_ROWS, max(MAX_SAMPLE_VALUES // rows.count_row_values(), 64))


def _sort_by_group(rows: Rows, limit: int | None = None) -> Rows:
    return rows.take(rows.group.argsort(stable=True)[:limit])


def _hash_content(rows: Rows) -> np.ndarray:
    return hash_rows(jax.tree.leaves((rows.x, rows.y, rows.weights, rows.known)))


def create_streamed_source(
    batches: Batches,
    read_batch: Callable[..., Rows],
    seed: int,
    summarize_inputs: SummarizeInputs = lambda _: None,
) -> Source:
    """Read the batches once, by `read_batch(**batch, first_row=)`, to check and to sample them."""

    def assign_groups(rows: Rows) -> Rows:
        # By content, a row keeps its group when the loader shuffles. Where many rows are equal,
        # that would hold out every copy of one, and the position serves instead.
        keys = shuffle_keys(_hash_content(rows) if is_by_content else rows.position, seed)
        return rows._replace(group=(keys >> np.uint64(1)).astype(np.int64)).drop_unscored()

    samples: list[Rows] = []
    checksum = 0
    for rows in _read_chunks(batches, read_batch, RepetitionDetector()):
        hashes, latest = _hash_content(rows), DatasetStatistics.from_rows(rows, summarize_inputs)
        if not samples:
            is_by_content, statistics = len(np.unique(hashes)) > 0.5 * rows.row_count, latest
        else:
            statistics = statistics.merge(latest)
        checksum = (checksum + int(hashes.sum())) % 2**64
        candidates = concatenate_rows([*samples, assign_groups(rows)])
        samples = [_sort_by_group(candidates, _choose_sample_size(rows))]

    def read_chunks() -> Iterator[Rows]:
        return map(assign_groups, _read_chunks(batches, read_batch))

    return Source(samples[0], statistics, rows.count_row_values(), read_chunks, lambda: checksum)


def _read_chunks(
    batches: Batches, read_batch: Callable[..., Rows], detector: RepetitionDetector | None = None
) -> Iterator[Rows]:
    """One epoch's batches, checked, and joined into chunks large enough to shuffle."""
    buffer: list[Rows] = []
    row_count = value_count = 0
    for batch in iterate_epoch(batches):
        rows = read_batch(**batch, first_row=row_count)
        if detector:
            detector.check_batch(_hash_content(rows))
        buffer.append(rows)
        row_count += rows.row_count
        value_count += sum(leaf.size for leaf in jax.tree.leaves(rows.x))
        if value_count >= SHUFFLE_BUFFER_VALUES:
            yield concatenate_rows(buffer)
            buffer, value_count = [], 0
    if buffer:
        yield concatenate_rows(buffer)
