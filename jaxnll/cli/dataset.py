"""A table as a config describes it, split into training and test rows."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import NamedTuple

import jax
import numpy as np

from jaxnll.checks import Keywords
from jaxnll.cli.config import Config
from jaxnll.cli.features import resolve_features
from jaxnll.cli.reading import list_reading_notes, read_rows, to_fit_arguments
from jaxnll.cli.targets import RunTargets, resolve_target
from jaxnll.data import splits
from jaxnll.data.cell_formats import ColumnFormat
from jaxnll.data.files.arrays import AnyTable
from jaxnll.data.files.table import Chunk
from jaxnll.data.target_columns import TargetColumns
from jaxnll.families.base import Family
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.reader import stream_batches
from jaxnll.training.duplicates import are_equal_rows_copies
from jaxnll.training.hashing import hash_rows, shuffle_keys
from jaxnll.training.rows import Rows, concatenate_rows
from jaxnll.training.sources import label_copies

MIN_STREAMED_CELLS = 50_000_000
CHUNK_ROWS, SAMPLE_CHUNK_COUNT, SAMPLE_CHUNK_ROWS = 2**13, 32, 2**12
MAX_STREAMED_TEST_ROWS = 100_000


class KeyedRows(NamedTuple):
    """Rows and their split keys: a time, or else a hash of the group or of the copied row.

    Rows with equal keys stay together, and those with the highest keys are the test rows.
    """

    rows: Rows
    split_keys: np.ndarray

    def take(self, index: np.ndarray) -> KeyedRows:
        return KeyedRows(self.rows.take(index), self.split_keys[index])


class Dataset:
    """Resolves a config against its table.

    Attributes:
        config: With the features, ids and classes filled in. A family may still be None.
        has_arrays: Whether some feature has rank 2 or more, so that the inputs are not a table.
        kinds: How each feature is read.
    """

    def __init__(self, table: AnyTable, config: Config) -> None:
        self.table = table
        is_large = table.row_count * table.row_size > MIN_STREAMED_CELLS
        stream = config.data.stream
        self.is_streamed = jax.process_count() > 1 or (
            is_large and not config.split.folds if stream is None else stream
        )
        if self.is_streamed and config.split.folds:
            raise ValueError("Folds need the table in memory, on one host. Leave out --folds.")
        specs = {name: resolve_target(table, name, spec) for name, spec in config.targets.items()}
        self.targets = RunTargets(specs)
        self.config, self._feature_notes = resolve_features(
            table,
            config.model_copy(update={"targets": specs}),
            table.list_chunks(16 * CHUNK_ROWS)[0] if self.is_streamed else None,
        )
        data = self.config.data
        features = data.features or []
        self.has_arrays = any(map(table.get_shape, features))
        if self.has_arrays and len(features) > 1 and not config.network.factory:
            raise ValueError(
                f"A built-in network takes columns or one array, but the features are {features}. "
                "List one in data.features, or set network.factory."
            )
        self.kinds = {
            name: "text" if name in data.categorical else table.get_kind(name) for name in features
        } | dict.fromkeys(features if self.has_arrays else (), "array")

    def list_notes(self) -> list[str]:
        """The choices that were made for the user, and what reading skipped or merged."""
        return self._feature_notes + list_reading_notes(self.table, self.config, self.kinds)

    @cached_property
    def _sample_chunks(self) -> list[Chunk | None]:
        if not self.is_streamed:
            return [None]
        chunks = self.table.list_chunks(SAMPLE_CHUNK_ROWS)
        indices = np.unique(np.linspace(0, len(chunks) - 1, SAMPLE_CHUNK_COUNT).astype(int))
        return [chunks[index] for index in indices]

    def read_column(self, name: str, kind: str) -> np.ndarray:
        """A column of `sample`'s rows."""
        parts = [self.table.read({name: kind}, chunk)[name] for chunk in self._sample_chunks]
        return np.concatenate(parts)

    def read_target_values(self, name: str) -> np.ndarray:
        """A target's values in `sample`, and for a streamed table its extremes over all rows."""
        target, rows = self.targets.specs[name], self.sample.rows
        y = self.targets.split(rows.y)[name][rows.weights > 0]
        if self.is_streamed and y.ndim == 1 and not target.classes:
            return np.append(y, self._compute_extremes(target))
        return y

    def _compute_extremes(self, target: TargetColumns) -> list[float]:
        extremes: list[float] = []
        for chunk in self.table.list_chunks(64 * CHUNK_ROWS):
            values = np.append(target.values(self.table.read(target.kinds, chunk)), extremes)
            extremes = [np.fmin.reduce(values), np.fmax.reduce(values)]
        return extremes

    def _read_rows(self, chunk: Chunk | None) -> Rows:
        return read_rows(self.table, self.config, self.kinds, chunk)

    @cached_property
    def _are_equal_rows_copies(self) -> bool:
        rows = concatenate_rows([self._read_rows(chunk) for chunk in self._sample_chunks])
        return are_equal_rows_copies(rows.x, rows.y, self.table.row_count)

    def _read_keyed_rows(self, chunk: Chunk | None) -> KeyedRows:
        rows, split = self._read_rows(chunk), self.config.split
        first_row = self.table.get_first_row(chunk)
        if split.time:
            time = self.table.read({split.time: None}, chunk)[split.time]
            return KeyedRows(rows, splits.compute_time_keys(time, split.time, first_row))
        if split.group:
            labels = self.table.read({split.group: "label"}, chunk)[split.group]
            keys = splits.compute_group_keys(labels, split.group, first_row)
        elif not self.is_streamed:
            keys = label_copies(rows) + first_row
        else:
            keys = hash_rows(rows.x, rows.y) if self._are_equal_rows_copies else rows.position
        return KeyedRows(rows, shuffle_keys(keys, split.seed))

    @cached_property
    def sample(self) -> KeyedRows:
        """All rows or, if the table is streamed, evenly spaced chunks of them."""
        return concatenate_rows([self._read_keyed_rows(chunk) for chunk in self._sample_chunks])

    @property
    def groups(self) -> np.ndarray | None:
        """The group of each row of `sample`, under a split by group."""
        split = self.config.split
        return self.sample.split_keys if split.group and not split.time else None

    @property
    def times(self) -> np.ndarray | None:
        """The time of each row of `sample` as a number, under a split by time."""
        return self.sample.split_keys if self.config.split.time else None

    @cached_property
    def _min_test_key(self) -> np.generic:
        rows, split_keys = self.sample
        return splits.find_min_test_key(split_keys[rows.is_scored], self.config.split.test)

    def _is_test(self, split_keys: np.ndarray) -> np.ndarray:
        if self.config.split.folds or not self.config.split.test:
            return np.zeros(len(split_keys), bool)
        return split_keys >= self._min_test_key

    def get_column_formats(self) -> dict[str, ColumnFormat]:
        """The format of each feature, target and weight column, which later tables must match."""
        kinds = self.targets.kinds | self.kinds
        kinds |= {self.config.data.weights: "number"} if self.config.data.weights else {}
        return {name: self.table.get_format(name, kind) for name, kind in kinds.items()}

    def compute_checksum(self) -> str:
        rows = self.sample.rows
        hashes = hash_rows(rows.x, rows.y, rows.weights, rows.known or {}, rows.position)
        return f"{int(hashes.sum()):016x} ({self.table.row_count:,} rows)"

    def build_fit_arguments(self, family: Family, include_test_rows: bool = False) -> Keywords:
        """The arguments that pass the training rows, and optionally the test rows, to `fit`."""

        def find_training_rows(keyed: KeyedRows) -> np.ndarray:
            if include_test_rows:
                return np.arange(keyed.rows.row_count)
            return np.flatnonzero(~self._is_test(keyed.split_keys))

        index = find_training_rows(self.sample)
        rows = self.sample.rows if include_test_rows else self.sample.rows.take(index)
        if not self.is_streamed:
            groups = splits.assign_validation_groups(self.groups, self.times, index)
            return to_fit_arguments(rows) | {"groups": groups}
        host_count, seed, epochs = jax.process_count(), self.config.training.seed, count()
        chunk_rows = min(CHUNK_ROWS, max(self.table.row_count // (8 * host_count), 1))
        chunks = self.table.list_chunks(chunk_rows)[jax.process_index() :: host_count]

        def iterate_batches() -> Iterator[Keywords]:
            for index in np.random.default_rng((seed, next(epochs))).permutation(len(chunks)):
                keyed = self._read_keyed_rows(chunks[index])
                yield to_fit_arguments(keyed.rows.take(find_training_rows(keyed)))

        encoder = None if self.has_arrays else Encoder.infer(rows.x, {})
        return {"x": stream_batches(family, iterate_batches, seed, encoder)}

    @cached_property
    def test(self) -> KeyedRows:
        """The test rows or, of a large streamed table, an evenly spaced subset of them."""
        if not self.is_streamed:
            return self.sample.take(self._is_test(self.sample.split_keys))
        test_count = self.table.row_count * self.config.split.test
        stride = max(int(test_count // MAX_STREAMED_TEST_ROWS), 1)
        parts = map(self._read_keyed_rows, self.table.list_chunks(16 * CHUNK_ROWS))
        return concatenate_rows(
            [part.take(np.flatnonzero(self._is_test(part.split_keys))[::stride]) for part in parts]
        )

    def create_folds(self) -> list[splits.Fold]:
        """The indices in `sample` of the training and test rows: one split, or one per fold."""
        (rows, split_keys), split = self.sample, self.config.split
        if split.folds:
            groups = None if split.time else split_keys
            return splits.resolve_folds(rows, split.folds, groups, self.times, split.seed)
        is_test = self._is_test(split_keys)
        return [splits.Fold(np.flatnonzero(~is_test), np.flatnonzero(is_test))]
