"""A table in a file or a directory, read as typed columns, whole or in chunks."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import accumulate, batched
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np

from jaxnll.checks import Keywords
from jaxnll.data.cell_formats import Cell, ColumnFormat, find_decimal_marks, split_unit
from jaxnll.data.columns import build_nested_column_error, find_column
from jaxnll.data.files import cells
from jaxnll.data.files.cells import Conventions, Conversion, build_membership_sql
from jaxnll.data.files.formats import SPREADSHEET_SUFFIXES, FileMetadata, open_files
from jaxnll.data.kinds import Columns
from jaxnll.data.labels import MISSING_VALUES
from jaxnll.data.times import NOT_A_TIME, Timestamps

MAX_EXAMINED_CELLS = 20_000
# A query has a fixed cost, and each of its threads buffers a row group of every column it reads.
COLUMNS_PER_QUERY = 64
MIN_MEMORY_MB, MEMORY_PER_THREAD_MB = 1_000, 128
TIME_ZONE_SAMPLE_ROWS = 2**20
_GROUPED_OR_DECIMAL = r"[-+]?[1-9]\d{0,2}\.\d{3}"
_NUMERIC = re.compile(r"U?[A-Z]*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\(.*\)|BOOLEAN")
_NESTED = re.compile(r".*\]|(STRUCT|MAP|UNION)\(.*", re.DOTALL)
_FILL_VALUES: dict[str, float | np.datetime64 | str] = {
    "f": np.nan,
    "M": NOT_A_TIME,
    "O": "",
}

# How to read each column: as "number", "date" or "text"; as "label", which is text in which "NA"
# is not missing; as "verbatim"; or, with None, as what it turns out to hold.
Kinds = Mapping[str, str | None]


class Chunk(NamedTuple):
    """Consecutive rows of one file, counted from 0 within it."""

    file: int
    start: int
    stop: int


class PlainNumbers(NamedTuple):
    """A column of text in which every cell is a number in the syntax of Python.

    Attributes:
        has_point: Whether some cell has a point.
        has_decimal_point: Whether some cell has a point that cannot group thousands.
        exceeds_one: Whether some number's magnitude is above 1.
    """

    has_point: bool
    has_decimal_point: bool
    exceeds_one: bool


def build_duckdb_settings(temp_directory: str) -> Keywords:
    """A thread for each core that this process may use, and a memory limit that suits them."""
    thread_count = os.process_cpu_count() or 1
    return {
        "temp_directory": temp_directory,
        "threads": thread_count,
        "async_threads": thread_count,
        "memory_limit": f"{max(MIN_MEMORY_MB, MEMORY_PER_THREAD_MB * thread_count)}MB",
        "autoinstall_known_extensions": False,
    }


@contextmanager
def open_table(path: Path, conventions: Conventions) -> Iterator[Table]:
    """`path` is a file, or a directory of Parquet files with the same columns."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file at {path}.")
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        conventions = replace(conventions, decimal=".")
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        duckdb.connect(config=build_duckdb_settings(temp_directory)) as connection,
    ):
        try:
            connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
            connection.execute("SET GLOBAL parquet_metadata_cache = true")
            metadata = open_files(connection, path, Path(temp_directory), conventions)
            yield Table(connection, path, metadata, conventions)
        except duckdb.Error as error:
            raise ValueError(f"{path} cannot be read: {str(error).splitlines()[0]}") from None


def _build_union_sql(queries: list[str]) -> str:
    """Nested by halves, as DuckDB limits the depth of a query."""
    if len(queries) == 1:
        return queries[0]
    half = len(queries) // 2
    return f"({_build_union_sql(queries[:half])}) UNION ALL ({_build_union_sql(queries[half:])})"


class Table:
    """Rows are numbered from 1 below the header, blank ones left out."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        path: Path,
        metadata: FileMetadata,
        conventions: Conventions,
    ) -> None:
        self.path = path
        # Parquet marks its missing values, and text spells them.
        self.is_parquet = self.has_nulls = metadata.separator is None
        self._connection = connection
        self._metadata = metadata
        self._conventions = conventions
        self._get_cells = cache(self._find_cells)
        self._get_file_mark = cache(self._find_file_mark)
        self._get_plain_number_batch = cache(self._find_plain_numbers)
        self._get_time_zone = cache(self._find_time_zone)
        self._get_conversion = cache(self._infer_conversion)
        files = range(metadata.file_count)
        self._sizes = [self._fetch_rows(f"SELECT count(*) FROM file{i}")[0][0] for i in files]
        self._offsets = [0, *accumulate(self._sizes)]
        self.row_count = self._offsets[-1]
        if not self.row_count:
            raise ValueError(f"{path} has a header, but no rows.")
        # Binding a view takes time for each of its columns, in every query.
        self._all_rows = "file0"
        if metadata.file_count > 1:
            parts = [f"SELECT * REPLACE (n + {self._offsets[i]} AS n) FROM file{i}" for i in files]
            self._fetch_rows(f"CREATE VIEW all_files AS {_build_union_sql(parts)}")
            self._all_rows = "all_files"
        self._types = [row[1] for row in self._fetch_rows(f"DESCRIBE {self._all_rows}")]
        self._indices: dict[str, int] = {}
        for index, name in enumerate(metadata.header):
            if name or self._get_cells(index):
                name = name or f"column {index + 1}"
                if name in self._indices:
                    raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
                self._indices[name] = index
        self.names = list(self._indices)
        self.row_size = len(self.names)

    def _fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        return self._connection.execute(query).fetchall()

    def _find_name(self, name: str) -> str:
        return name if name in self._indices else find_column(name, self.names)

    def _build_text_sql(self, index: int) -> str:
        return f"trim(c{index}::VARCHAR)" if self.is_parquet else f"c{index}"

    def _find_cells(self, index: int, condition: str = "true") -> list[Cell]:
        text = self._build_text_sql(index)
        found = self._fetch_rows(f"""SELECT {text}, min(n) + 1 AS first, count(*)
            FROM {self._all_rows}
            WHERE NOT {build_membership_sql(text, MISSING_VALUES)} AND {condition}
            GROUP BY 1 ORDER BY first LIMIT {MAX_EXAMINED_CELLS}""")
        return [Cell(*row) for row in found]

    def _build_stack_sql(self, expressions: Mapping[int, str]) -> str:
        """A relation with a row for each cell: its `column_index` and its value, `cell`."""
        return f"""(SELECT unnest({list(expressions)}) AS column_index,
            unnest([{", ".join(expressions.values())}]) AS cell FROM {self._all_rows})"""

    def _find_plain_numbers(self, indices: range) -> dict[int, PlainNumbers]:
        number = cells.convert_plain_number("cell").sql
        may_group = f"regexp_full_match(cell, '{_GROUPED_OR_DECIMAL}')"
        found = self._fetch_rows(f"""SELECT column_index, bool_or(contains(cell, '.')),
                bool_or(contains(cell, '.') AND NOT {may_group}),
                bool_or(abs(value) > 1)
            FROM (SELECT *, {number} AS value
                FROM {self._build_stack_sql({i: self._build_text_sql(i) for i in indices})}
                WHERE NOT {build_membership_sql("cell", MISSING_VALUES)})
            GROUP BY 1 HAVING count(value) = count(*)""")
        return {index: PlainNumbers(*flags) for index, *flags in found}

    def _get_plain_numbers(self, index: int) -> PlainNumbers | None:
        """None if the text column at `index` holds anything else."""
        # In Parquet few columns are text, and those that are not needed must not be scanned.
        size = 1 if self.is_parquet else COLUMNS_PER_QUERY
        start = index - index % size
        indices = range(start, min(start + size, len(self._metadata.header)))
        return self._get_plain_number_batch(indices).get(index)

    def _find_file_mark(self) -> str | None:
        """The decimal mark that the file's other columns show."""
        file_marks = set()
        for index in self._indices.values():
            if not self.is_parquet and (plain := self._get_plain_numbers(index)):
                file_marks |= {"."} if plain.has_decimal_point else set()
            elif self._types[index] == "VARCHAR":
                marks = find_decimal_marks(split_unit(self._get_cells(index, "n < 2000"))[0])
                file_marks |= marks if len(marks) == 1 else set()
        return file_marks.pop() if len(file_marks) == 1 else None

    def _infer_conversion(self, name: str, kind: str | None) -> Conversion:
        index = self._indices[name]
        text, sql_type = self._build_text_sql(index), self._types[index]
        if kind == "verbatim":
            return Conversion(kind, text)
        if _NESTED.fullmatch(sql_type):
            raise build_nested_column_error(name)
        if kind in ("text", "label"):
            return (
                cells.convert_label(text)
                if (kind, sql_type) == ("label", "VARCHAR")
                else cells.convert_text(text)
            )
        if kind != "date" and _NUMERIC.fullmatch(sql_type):
            return Conversion("number", f"c{index}::DOUBLE")
        if kind != "date" and sql_type == "INTERVAL":
            return Conversion("number", f"epoch(c{index})")
        if kind != "number" and sql_type.startswith(("DATE", "TIMESTAMP")):
            return Conversion("date", f"c{index}::TIMESTAMP")
        conversion = self._infer_text_conversion(name, kind)
        # Parquet marks its missing values, so none is spelled as a word.
        return (
            cells.convert_label(text)
            if self.is_parquet and conversion.kind == "text"
            else conversion
        )

    def _infer_text_conversion(self, name: str, kind: str | None) -> Conversion:
        index = self._indices[name]

        def find_invalid_cells(conversion: Conversion) -> list[Cell]:
            return self._get_cells(index, f"({conversion.sql}) IS NULL")

        def infer_from_cells(examined: list[Cell], kind: str | None) -> Conversion:
            sql = self._build_text_sql(index)
            return cells.infer_conversion(
                name, sql, examined, kind, conventions, self._get_file_mark
            )

        conventions, trained = self._conventions, self._conventions.get_trained_format(name)
        if self.path.suffix.lower() in SPREADSHEET_SUFFIXES and trained.unit == "%":
            # A spreadsheet stores 150% as 1.5.
            conventions = replace(conventions, trained_formats={})
        if kind != "date" and (
            conversion := self._find_plain_conversion(index, trained, conventions)
        ):
            return conversion
        conversion = infer_from_cells(self._get_cells(index), kind)
        if conversion.kind != "text" and find_invalid_cells(conversion):
            conversion = infer_from_cells(
                self._get_cells(index) + find_invalid_cells(conversion), conversion.kind
            )
            for cell in find_invalid_cells(conversion):
                raise ValueError(
                    f"Column {name!r} has {cell.text!r} in row {cell.row}, which cannot be read as "
                    f"a {conversion.kind}. Correct the cell or empty it."
                )
        return conversion

    def _find_plain_conversion(
        self, index: int, trained: ColumnFormat, conventions: Conventions
    ) -> Conversion | None:
        """The common case, which needs no query of its own; None where the cells must decide."""
        plain = self._get_plain_numbers(index)
        if not plain or (trained.unit == "%" and plain.exceeds_one):
            return None
        if plain.has_point and conventions.decimal != ".":
            # Where commas may be decimal marks, so may points be grouping thousands.
            may_group = not plain.has_decimal_point and (
                self._metadata.separator not in (",", None) or self._get_file_mark() == ","
            )
            if may_group or "," in (conventions.decimal, trained.decimal):
                return None
        found = ColumnFormat("." if plain.has_point else None, "" if plain.exceeds_one else None)
        return cells.convert_plain_number(self._build_text_sql(index))._replace(format=found)

    def _find_time_zone(self, name: str) -> str:
        conventions = self._conventions
        if conventions.trained_formats is None or conventions.trained_formats:
            return conventions.get_trained_format(name).time_zone
        if conventions.time_zone:
            return conventions.time_zone
        stop = self._sizes[last := max(i for i, size in enumerate(self._sizes) if size)]
        chunk = Chunk(last, max(stop - TIME_ZONE_SAMPLE_ROWS, 0), stop)
        return self._read_timestamps(name, chunk).infer_time_zone()

    def get_format(self, name: str, kind: str | None = None) -> ColumnFormat:
        """The format of the column `name` when it is read as `kind`, for a run to store."""
        conversion = self.get_conversion(name, kind)
        if conversion.kind == "date":
            return replace(conversion.format, time_zone=self._get_time_zone(name))
        if conversion.kind != "number" or self.is_parquet:
            return conversion.format
        if self.path.suffix.lower() in SPREADSHEET_SUFFIXES:
            return replace(conversion.format, decimal=None)
        return replace(
            conversion.format, decimal=conversion.format.decimal or self._get_file_mark()
        )

    def get_conversion(self, name: str, kind: str | None = None) -> Conversion:
        """How a column is read, as the given kind or as the kind that it turns out to be."""
        return self._get_conversion(self._find_name(name), kind)

    def get_kind(self, name: str) -> str:
        return self.get_conversion(name).kind

    def get_shape(self, name: str) -> tuple[int, ...]:
        """The shape of one row's value, which in a file is always a scalar."""
        return ()

    def count_labels(self, name: str, max_count: int) -> dict[str, int]:
        """A column's commonest labels as they are written, and the rows that hold each."""
        labels = f"SELECT {self.get_conversion(name, 'label').sql} AS label FROM {self._all_rows}"
        counts = f"SELECT label, count(*) AS rows FROM ({labels}) WHERE label <> '' GROUP BY 1"
        return dict(self._fetch_rows(f"{counts} ORDER BY rows DESC, label LIMIT {max_count}"))

    def list_notes(self, kinds: Kinds) -> list[str]:
        """What reading these columns skips, strips or takes for missing."""
        notes, missing_counts = list(self._metadata.notes), []
        for batch in batched(kinds.items(), COLUMNS_PER_QUERY, strict=False):
            missing_cells = {}
            for index, (name, kind) in enumerate(batch):
                conversion = self.get_conversion(name, kind)
                if unit := conversion.format.unit:
                    action = "divided by 100" if unit == "%" else f"without its {unit!r}"
                    notes.append(f"Read {name!r} as numbers, {action}.")
                text = self._build_text_sql(self._indices[self._find_name(name)])
                is_missing = f"coalesce({conversion.sql}, '') IN ('', 'nan', '-nan')"
                if conversion.kind == "number":
                    is_missing = f"coalesce(isnan({conversion.sql}), true)"
                elif conversion.kind == "date":
                    is_missing = f"({conversion.sql}) IS NULL"
                missing_cells[index] = f"CASE WHEN {is_missing} THEN coalesce({text}, '') END"
            counts = self._fetch_rows(f"""SELECT column_index, list(cell ORDER BY cell),
                    sum(row_count)
                FROM (SELECT *, count(*) AS row_count FROM {self._build_stack_sql(missing_cells)}
                    WHERE cell IS NOT NULL GROUP BY column_index, cell)
                GROUP BY 1 ORDER BY 1""")
            for index, spellings, count in counts:
                words = ", ".join(repr(word) for word in spellings if word)
                written = f" (written as {words})" if words else ""
                missing_counts.append(f"{count:,} in {batch[index][0]!r}{written}")
        return notes + [f"Missing values: {'; '.join(missing_counts)}."] * bool(missing_counts)

    def list_chunks(self, max_rows: int) -> list[Chunk]:
        return [
            Chunk(i, start, min(start + max_rows, size))
            for i, size in enumerate(self._sizes)
            for start in range(0, size, max_rows)
        ]

    def get_first_row(self, chunk: Chunk | None) -> int:
        return self._offsets[chunk.file] + chunk.start + 1 if chunk else 1

    def read(self, kinds: Kinds, chunk: Chunk | None = None) -> Columns:
        """The named columns, each as its kind: of one chunk, or else of the whole table.

        Times with a zone or an offset are in UTC.
        """
        expressions = [self.get_conversion(name, kind).sql for name, kind in kinds.items()]
        return dict(zip(kinds, self._select_columns(expressions, chunk), strict=True))

    def read_local_times(self, name: str, chunk: Chunk | None = None) -> np.ndarray:
        """The date column `name` on its local clock, which after training is the trained one."""
        return self._read_timestamps(name, chunk).to_local(self._get_time_zone(name))

    def _read_timestamps(self, name: str, chunk: Chunk | None) -> Timestamps:
        name = self._find_name(name)
        conversion = self.get_conversion(name, "date")
        if conversion.timestamps_sql:
            utc, local = self._select_columns(conversion.timestamps_sql, chunk)
            return Timestamps(utc, local)
        (times,) = self._select_columns([conversion.sql], chunk)
        if self._types[self._indices[name]] in ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS"):
            return Timestamps.from_utc(times, self._metadata.time_zones.get(name, "UTC"))
        return Timestamps(np.full(times.shape, NOT_A_TIME), times)

    def _select_columns(self, expressions: Iterable[str], chunk: Chunk | None) -> list[np.ndarray]:
        rows = self._all_rows
        if chunk:
            rows = f"file{chunk.file} WHERE n >= {chunk.start} AND n < {chunk.stop}"
        arrays = []
        for batch in batched(expressions, COLUMNS_PER_QUERY, strict=False):
            selected = ", ".join(f"{sql} AS v{i}" for i, sql in enumerate(batch))
            # Without ORDER BY, DuckDB returns a long table out of order, differently in each query.
            # A cursor of its own lets a loading thread read beside the main one.
            found = self._connection.cursor().execute(f"SELECT {selected} FROM {rows} ORDER BY n")
            arrays += [
                np.ma.filled(a, _FILL_VALUES[a.dtype.kind]) for a in found.fetchnumpy().values()
            ]
        return arrays
