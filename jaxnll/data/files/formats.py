"""Text, spreadsheet and Parquet files as DuckDB relations.

Each file becomes `file0`, `file1`, ..., with the columns `c0`, `c1`, ... and the row number `n`.
Columns are known by position, so no name from a file ever reaches SQL.
"""

import csv
import glob
import gzip
import re
import shutil
import zlib
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from duckdb import DuckDBPyConnection
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from jaxnll.data.columns import MAX_COLUMN_COUNT
from jaxnll.data.files.cells import Conventions, build_membership_sql, quote_literal
from jaxnll.data.files.layout import TextLayout, build_encoding_error, find_layout
from jaxnll.data.labels import format_label, is_number

PARQUET_SUFFIXES = (".parquet", ".pq")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TOTAL_WORDS = ("total", "totals", "total:", "grand total", "sum")
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NO_PARTITION = ("__HIVE_DEFAULT_PARTITION__", "NULL")


class FileMetadata(NamedTuple):
    """The header and layout of an open table.

    Attributes:
        separator: None for Parquet.
        notes: What was skipped.
        time_zones: For Parquet, the time zone of each column whose Arrow type has one.
    """

    header: list[str]
    file_count: int
    separator: str | None
    notes: list[str]
    time_zones: dict[str, str]


def open_files(
    connection: DuckDBPyConnection, path: Path, temp_directory: Path, conventions: Conventions
) -> FileMetadata:
    if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
        return _open_parquet(connection, path, conventions.trained_formats is not None)
    copy, encoding = temp_directory / "table.csv", conventions.encoding
    is_spreadsheet = path.suffix.lower() in SPREADSHEET_SUFFIXES
    notes = _copy_sheet(path, copy) if is_spreadsheet else _copy_text(path, copy, encoding)
    layout = find_layout(copy, path, encoding)
    _check_width(path, layout.header)
    _load_text(connection, copy, layout)
    copy.unlink()
    _check_row_widths(connection, path, layout)
    _check_no_total_row(connection, path, layout.header)
    ((blank_count,),) = connection.sql(
        "SELECT max(line) - min(line) + 1 - count(*) FROM file0"
    ).fetchall()
    if layout.preamble_row_count > 1:
        notes.append(f"Skipped {layout.preamble_row_count - 1:,} row(s) above the header.")
    if blank_count:
        notes.append(f"{blank_count:,} blank row(s) among the others were left out.")
    return FileMetadata(layout.header, 1, layout.separator, notes, {})


def _check_width(path: Path, header: list[str]) -> None:
    if len(header) > MAX_COLUMN_COUNT:
        raise ValueError(
            f"{path} has {len(header):,} columns, and the limit is {MAX_COLUMN_COUNT:,}. "
            "Remove some."
        )


def _quote_path(path: Path) -> str:
    return quote_literal(glob.escape(str(path.resolve())))


def _copy_text(path: Path, copy: Path, encoding: str | None) -> list[str]:
    """Text with one kind of line end: where they are mixed, DuckDB drops characters."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with (
            open_file(path, "rt", encoding=encoding or "utf-8") as text,
            copy.open("w", encoding="utf-8") as out,
        ):
            shutil.copyfileobj(text, out)
    except UnicodeError:
        raise build_encoding_error(path, encoding) from None
    except LookupError:
        raise ValueError(
            f"data.encoding (--encoding) is {encoding!r}, expected the name of a text encoding, "
            'such as "windows-1252" or "utf-16".'
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}.") from None
    return []


def _copy_sheet(path: Path, copy: Path) -> list[str]:
    """The first visible sheet that holds anything, as CSV."""
    try:
        with CalamineWorkbook.from_path(str(path)) as workbook:
            selected = [
                s for s in workbook.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            ]
            sheets = [workbook.get_sheet_by_name(s.name, load_merged_cells=False) for s in selected]
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a spreadsheet: {error}.") from None
    sheets = [sheet for sheet in sheets if sheet.height]
    with copy.open("w", encoding="utf-8", newline="") as file:
        # In quotes, a cell's own semicolons cannot pass for the separator.
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for row in sheets[0].to_python() if sheets else ():
            values = (cell.total_seconds() if isinstance(cell, timedelta) else cell for cell in row)
            writer.writerow(map(format_label, values))
    if len(sheets) < 2:
        return []
    return [f"Read the sheet {sheets[0].name!r}, and left out {len(sheets) - 1} other(s)."]


def _load_text(connection: DuckDBPyConnection, copy: Path, layout: TextLayout) -> None:
    # One more column catches rows that are too long. An empty cell is '', an absent one NULL.
    names = [f"c{i}" for i in range(len(layout.header) + 1)]
    source = f"""read_csv({_quote_path(copy)}, auto_detect = false, header = false,
        delim = {quote_literal(layout.separator)}, quote = '"', escape = '"', nullstr = '\x01',
        null_padding = true, parallel = false, strict_mode = false, hive_partitioning = false,
        columns = {dict.fromkeys(names, "VARCHAR")})"""
    trimmed = ", ".join(f"trim({name}, e' \\t\\r\\n\u00a0\ufeff') AS {name}" for name in names)
    connection.execute(f"""CREATE TABLE file0 AS
        SELECT *, row_number() OVER (ORDER BY line) - {layout.preamble_row_count + 1} AS n
        FROM (SELECT {trimmed}, row_number() OVER () AS line FROM {source})
        WHERE concat({", ".join(names)}) <> '' QUALIFY n >= 0""")


def _check_row_widths(connection: DuckDBPyConnection, path: Path, layout: TextLayout) -> None:
    width = len(layout.header)
    joined = f"concat({', '.join(f'c{i}' for i in range(width + 1))})"
    has_separators = (
        f"len(string_split({joined}, {quote_literal(layout.separator)})) >= {max(width, 2)}"
    )
    for (row,) in connection.sql(
        f"SELECT n + 1 FROM file0 WHERE contains({joined}, chr(10)) AND {has_separators} LIMIT 1"
    ).fetchall():
        raise ValueError(f"Row {row} of {path} has a cell that holds whole rows. Close its quote.")
    last = max(i for i, name in enumerate(layout.header) if name)
    for row, is_long in connection.sql(
        f"SELECT n + 1, c{width} <> '' FROM file0 WHERE c{width} <> '' OR c{last} IS NULL LIMIT 1"
    ).fetchall():
        raise ValueError(
            f"Row {row} of {path} has {'more' if is_long else 'fewer'} cells than the header's "
            f"{last + 1}. Put quotes around cells that hold {layout.separator!r}, and delete notes "
            "below the table."
        )


def _check_no_total_row(connection: DuckDBPyConnection, path: Path, header: list[str]) -> None:
    """A word such as "Sum" can be a category, so its row must also have a sum or a blank."""
    ((count,),) = connection.sql("SELECT count(*) FROM file0").fetchall()
    if count < 4:
        return
    tail = connection.sql(f"FROM file0 WHERE n > {count - 100} ORDER BY n").fetchall()
    cells = [cell or "" for cell in tail[-1][: len(header)]]

    def evaluate_condition(condition: str, rows: str = "true") -> bool:
        return bool(
            connection.execute(f"SELECT {condition} FROM file0 WHERE {rows}").fetchall()[0][0]
        )

    def is_sum(index: int, tolerance: float, min_ratio: int) -> bool:
        digits = f"regexp_replace(c{index}, '[^-+0-9.,eE]', '', 'g')"
        for source, target in ((",", ""), (",.", ".")):
            # The last rows alone rule out most columns, with no query.
            table = str.maketrans(source[: len(target)], target, source[len(target) :])
            *others, last = (_parse_magnitude((row[index] or "").translate(table)) for row in tail)
            if last <= min_ratio * max(others):
                continue
            number = f"TRY_CAST(translate({digits}, '{source}', '{target}') AS DOUBLE)"
            last_value, other_rows = (
                f"sum({number}) FILTER (n = {count - 1})",
                f"FILTER (n < {count - 1})",
            )
            is_outlier = (
                f"abs({last_value}) > {min_ratio} * coalesce(max(abs({number})) {other_rows}, 0)"
            )
            equals_sum = (
                f"abs({last_value} - sum({number}) {other_rows}) < {tolerance} * abs({last_value})"
            )
            if evaluate_condition(f"{is_outlier} AND {equals_sum}"):
                return True
        return False

    numbers = [i for i, cell in enumerate(cells) if re.fullmatch(r"\W*\d[\d\W]*", cell)]
    words = [
        i
        for i, cell in enumerate(cells)
        if cell.lower() in TOTAL_WORDS
        and evaluate_condition(f"count_if({build_membership_sql(f'c{i}', TOTAL_WORDS)}) = 1")
    ]
    if words:
        lone_empty_cells = (
            evaluate_condition(f"count_if(c{i} = '') = 1")
            for i, cell in enumerate(cells)
            if not cell
        )
        selected = (
            words if any(lone_empty_cells) or any(is_sum(i, 1e-3, 0) for i in numbers) else []
        )
    else:
        selected = [i for i in numbers if is_sum(i, 1e-4, 2)]
    if selected:
        raise ValueError(
            f"Row {count}, the last of {path}, is a total: see column {header[selected[0]]!r}. "
            "Delete that row."
        )


def _parse_magnitude(text: str) -> float:
    digits = re.sub("[^-+0-9.eE]", "", text)
    return abs(float(digits)) if is_number(digits) else 0.0


def _list_parquet_files(directory: Path) -> list[Path]:
    """In natural order, which puts part 2 before part 10. A leading _ or . hides a name."""

    def get_natural_key(file: Path) -> list[int | str]:
        parts = re.split(r"(\d+)", file.as_posix())
        return [int(part) if i % 2 else part for i, part in enumerate(parts)]

    files = [
        file
        for file in directory.rglob("*")
        if file.suffix.lower() in PARQUET_SUFFIXES
        and file.is_file()
        and not any(p[0] in "._" and "=" not in p for p in file.relative_to(directory).parts)
    ]
    if not files:
        raise ValueError(f"{directory} is a directory with no .parquet file in it.")
    return sorted(files, key=get_natural_key)


def _parse_partitions(file: Path, directory: Path) -> dict[str, str]:
    """The columns that directories such as year=2024 stand for, with the SQL for their values."""
    pairs = (part.split("=", 1) for part in file.relative_to(directory).parts[:-1] if "=" in part)
    return {
        unquote(name): quote_literal("" if value in _NO_PARTITION else unquote(value))
        for name, value in pairs
    }


def _read_arrow_fields(file: Path) -> list[tuple[str, int | None, str | None]]:
    """Each column's name, its ticks per second if it is a duration, and its time zone.

    DuckDB ignores all three: it renames a column whose name differs from another only in case.
    """
    import pyarrow.parquet  # Only Parquet needs it, and it is slow to import.

    try:
        schema = pyarrow.parquet.read_schema(file)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{file} cannot be read: {error}") from None
    return [
        (
            field.name.strip(),
            TICKS_PER_SECOND[field.type.unit] if pyarrow.types.is_duration(field.type) else None,
            getattr(field.type, "tz", None),
        )
        for field in schema
    ]


def _open_parquet(
    connection: DuckDBPyConnection, path: Path, use_arrow_schema: bool
) -> FileMetadata:
    files = _list_parquet_files(path) if path.is_dir() else [path]
    header: list[str] = []
    time_zones: dict[str, str] = {}
    for index, file in enumerate(files):
        source = (
            f"read_parquet({_quote_path(file)}, file_row_number = true, hive_partitioning = false)"
        )
        if use_arrow_schema:
            fields = _read_arrow_fields(file)
        else:
            fields = [
                (n.strip(), None, None) for n in connection.sql(f"FROM {source}").columns[:-1]
            ]
        names = [name for name, _, _ in fields]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"{file} has two columns named {name!r}. Rename one.")
        time_zones = {name: zone for name, _, zone in fields if zone} | time_zones
        columns = _parse_partitions(file, path) | {
            name: f"s{i} / {ticks}" if ticks else f"s{i}"
            for i, (name, ticks, _) in enumerate(fields)
        }
        header = header or list(dict.fromkeys([*names, *columns]))
        _check_width(path, header)
        if columns.keys() != set(header):
            raise ValueError(f"{file} has other columns than {files[0]}. Make them the same.")
        selected = ", ".join(f"{columns[name]} AS c{i}" for i, name in enumerate(header))
        aliases = ", ".join(f"s{i}" for i in range(len(names)))
        connection.execute(
            f"CREATE VIEW file{index} AS SELECT {selected}, n FROM {source} AS t({aliases}, n)"
        )
    return FileMetadata(header, len(files), None, [], time_zones)
