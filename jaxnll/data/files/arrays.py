"""Named arrays of any rank, from an .npz file or a user's loader, with the interface of `Table`."""

import math
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxnll.data.cell_formats import ColumnFormat
from jaxnll.data.columns import as_kind, find_column, is_table, to_column, to_columns
from jaxnll.data.files.table import Chunk, Kinds, Table
from jaxnll.data.kinds import Columns, get_kind
from jaxnll.data.labels import as_text
from jaxnll.inference.batches import BATCH_KEYS, RepetitionDetector, check_loader
from jaxnll.training.hashing import hash_rows

MAX_CHUNK_VALUES = 2**22


class ArrayTable:
    """Arrays with a row per first index. The kind "array" reads one as it is stored."""

    has_nulls = True

    def __init__(self, path: Path | str, arrays: Columns) -> None:
        self.path, self.names, self._arrays = path, list(arrays), arrays
        self.row_count = _count_rows(path, arrays)
        self.row_size = sum(math.prod(array.shape[1:]) for array in arrays.values())
        if not self.row_count:
            raise ValueError(f"{path} has no rows.")

    def _get_array(self, name: str) -> np.ndarray:
        return self._arrays[find_column(name, self.names)]

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._get_array(name).shape[1:]

    def get_kind(self, name: str) -> str:
        return get_kind(to_column(name, self._get_array(name)[:1]))

    def get_format(self, name: str, kind: str | None = None) -> ColumnFormat:
        return ColumnFormat()

    def count_labels(self, name: str, max_count: int) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for chunk in self.list_chunks(self.row_count):
            counts.update(self.read({name: "label"}, chunk)[name].ravel())
        del counts[""]
        return dict(counts.most_common(max_count))

    def list_notes(self, kinds: Kinds) -> list[str]:
        return []

    def list_chunks(self, max_rows: int) -> list[Chunk]:
        size = min(max_rows, max(MAX_CHUNK_VALUES // self.row_size, 1))
        return [Chunk(0, start, start + size) for start in range(0, self.row_count, size)]

    def get_first_row(self, chunk: Chunk | None) -> int:
        return chunk.start + 1 if chunk else 1

    def read(self, kinds: Kinds, chunk: Chunk | None = None) -> Columns:
        rows, columns = slice(chunk.start, chunk.stop) if chunk else slice(None), {}
        for name, kind in kinds.items():
            values = np.asarray(self._get_array(name)[rows])
            if kind in ("text", "label", "verbatim"):
                # Long ids would merge as floats.
                is_integer = values.dtype.kind in "iu"
                values = (
                    values.astype(str).astype(object) if is_integer else to_column(name, values)
                )
                values = as_text(values)
            elif kind != "array":
                values = to_column(name, values)
                values = as_kind(name, values, kind) if kind else values
            columns[name] = values
        return columns

    def read_local_times(self, name: str, chunk: Chunk | None = None) -> np.ndarray:
        return self.read({name: "date"}, chunk)[name]


type AnyTable = Table | ArrayTable


def _count_rows(source: Path | str, arrays: Columns) -> int:
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or () in lengths:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise ValueError(f"{source} has arrays of shapes {shapes}, expected equal first axes.")
    return lengths.pop()[0]


def read_npz(path: Path) -> ArrayTable:
    """The arrays of an .npz file, in memory. Pickled objects are never loaded."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
    except (ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as an .npz file of arrays: {error}") from None
    return ArrayTable(path, arrays)


def _convert_batch(source: str, batch: Any) -> Columns:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        batch = dict(zip(BATCH_KEYS, batch, strict=False))
    if not is_table(batch):
        raise ValueError(
            f"{source} gave a batch of type {type(batch).__name__}, expected a dict of arrays, a "
            "data frame or a pair (x, y)."
        )
    if not isinstance(batch, Mapping):
        return to_columns(batch)
    arrays = {str(name): np.asarray(values) for name, values in batch.items()}
    _count_rows(source, arrays)
    return {n: a if a.dtype.kind in "biuf" else to_column(n, a) for n, a in arrays.items()}


@contextmanager
def open_batches(source: str, result: Any) -> Iterator[ArrayTable]:
    """The `result` of the loader `source`: one batch, or an iterable of them.

    An iterable is read once into memory-mapped temporary files, so it may exceed the memory.
    """
    if isinstance(result, tuple) or is_table(result) or not isinstance(result, Iterable):
        yield ArrayTable(source, _convert_batch(source, result))
        return
    if not isinstance(result, Iterator):
        check_loader(result)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        yield ArrayTable(source, _spool_batches(source, result, Path(directory)))


def _spool_batches(source: str, batches: Iterable[Any], directory: Path) -> Columns:
    first_specs: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
    labels: dict[str, list[np.ndarray]] = {}
    detector = RepetitionDetector()
    for index, batch in enumerate(batches):
        arrays = _convert_batch(source, batch)
        specs = {name: (array.dtype, array.shape[1:]) for name, array in arrays.items()}
        first_specs = first_specs or specs
        if specs != first_specs:
            raise ValueError(
                f"Batch {index} of {source} has the types and row shapes {specs}, expected those "
                f"of the first batch, {first_specs}."
            )
        detector.check_batch(hash_rows(arrays))
        for number, name in enumerate(first_specs):
            if arrays[name].dtype == object:
                labels.setdefault(name, []).append(arrays[name])
            else:
                with (directory / str(number)).open("ab") as file:
                    arrays[name].tofile(file)
    if not first_specs:
        raise ValueError(f"{source} gave no batches.")
    return {
        name: np.concatenate(labels[name])
        if name in labels
        else np.memmap(directory / str(number), dtype, "r").reshape(-1, *shape)
        for number, (name, (dtype, shape)) in enumerate(first_specs.items())
    }
