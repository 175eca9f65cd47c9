"""The SQL that converts a column of text to numbers, dates or labels.

DuckDB's casts accept far more than is safe, such as 1_12 for 112, so each is given only the cells
that match a strict pattern.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxnll.data import cell_formats
from jaxnll.data.cell_formats import (
    BRACKETS,
    GROUP_SEPARATORS,
    NUMBER_PATTERNS,
    Cell,
    ColumnFormat,
)
from jaxnll.data.cell_types import TextSource, infer_cell_type
from jaxnll.data.labels import BOOLEANS, MISSING_LABELS, NUMBER, normalize_text
from jaxnll.data.times import ISO_DATE, OFFSET_SUFFIX, UTC_SUFFIX

_DECIMAL_HINT = 'Set data.decimal (--decimal) to "." or ",".'
_DATE_HINT = (
    "Set data.date_format (--date-format) to {formats}{century}, write the dates as 2024-12-31, or "
    "list the column in data.categorical."
)


@dataclass(frozen=True)
class Conventions:
    """How to read a file: the options of a config's `[data]`, and a saved run's formats.

    Attributes:
        trained_formats: Each column's format in the training table. It is None for a run that was
            saved without them, whose Parquet columns and two-digit years are read as they were in
            its training.
    """

    decimal: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    century_start: int | None = None
    time_zone: str | None = None
    trained_formats: Mapping[str, ColumnFormat] | None = field(default_factory=dict)

    def get_trained_format(self, name: str) -> ColumnFormat:
        """The format in training of the column `name`; an empty one if it has none."""
        formats = self.trained_formats or {}
        matches = (
            column_format
            for other, column_format in formats.items()
            if normalize_text(other) == normalize_text(name)
        )
        return formats.get(name) or next(matches, ColumnFormat())


class Conversion(NamedTuple):
    """A column's kind, and the SQL that converts it, which gives NULL where it cannot.

    Attributes:
        sql: For dates, it gives the time in UTC, or a naive time as it is.
        timestamps_sql: For dates that may have an offset, the SQL of both arrays of `Timestamps`.
    """

    kind: str
    sql: str
    format: ColumnFormat = ColumnFormat()
    timestamps_sql: tuple[str, str] | None = None


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def build_membership_sql(sql: str, spellings: tuple[str, ...]) -> str:
    return f"lower({sql}) IN ({', '.join(map(quote_literal, spellings))})"


def _build_guarded_sql(sql: str, pattern: str, converted: str) -> str:
    return f"CASE WHEN regexp_full_match({sql}, {quote_literal(pattern)}) THEN {converted} END"


def convert_plain_number(sql: str) -> Conversion:
    pattern = f"{NUMBER.pattern}|(?i)[-+]?inf(inity)?"
    return Conversion("number", _build_guarded_sql(sql, pattern, f"TRY_CAST({sql} AS DOUBLE)"))


def _convert_iso_date(sql: str) -> Conversion:
    suffix = f"(:[\\d.]+) ?({UTC_SUFFIX}|{OFFSET_SUFFIX})$"
    clock = f"TRY_CAST(regexp_replace({sql}, {quote_literal(suffix)}, '\\1') AS TIMESTAMP)"
    # DuckDB accepts an offset only after the seconds, and with no space before it.
    zone = f"regexp_extract({sql}, {quote_literal(suffix)}, 2)"
    converted = f"TRY_CAST(TRY_CAST({clock}::VARCHAR || regexp_replace({zone}, '{UTC_SUFFIX}', '')"
    time = _build_guarded_sql(sql, ISO_DATE.pattern, f"{converted} AS TIMESTAMPTZ) AS TIMESTAMP)")
    utc = f"CASE WHEN {zone} <> '' THEN {time} END"
    local = f"CASE WHEN NOT regexp_full_match({zone}, '{UTC_SUFFIX}') THEN {clock} END"
    return Conversion(
        "date", time, timestamps_sql=(utc, _build_guarded_sql(sql, ISO_DATE.pattern, local))
    )


def convert_label(sql: str) -> Conversion:
    """Labels as they are written, so that "NA" is one."""
    return Conversion("label", f"regexp_replace(nfc_normalize({sql}), '^(-?\\d+)\\.0$', '\\1')")


def convert_text(sql: str) -> Conversion:
    """Labels among which "NA" is a missing value."""
    is_missing = build_membership_sql(sql, MISSING_LABELS)
    return Conversion("text", f"CASE WHEN {is_missing} THEN '' ELSE {convert_label(sql).sql} END")


def infer_conversion(
    name: str,
    sql: str,
    cells: list[Cell],
    kind: str | None,
    conventions: Conventions,
    get_file_mark: Callable[[], str | None],
) -> Conversion:
    """How to convert the text `sql` to `kind` or, if that is None, to the kind of its `cells`."""
    if kind != "date" and all(cell.text.lower() in BOOLEANS for cell in cells):
        cases = " ".join(f"WHEN '{word}' THEN {value}" for word, value in BOOLEANS.items())
        return Conversion("number", f"(CASE lower({sql}) {cases} END)::DOUBLE")
    date_format = conventions.date_format
    if conventions.trained_formats is None:
        date_format = date_format or _find_two_digit_year_format(cells)
    specified = ColumnFormat(conventions.decimal, None, date_format, conventions.century_start)
    source = TextSource(False, _DECIMAL_HINT, _DATE_HINT, specified, get_file_mark)
    kind, column_format = infer_cell_type(
        name, cells, kind, conventions.get_trained_format(name), source
    )
    if kind == "text":
        return convert_text(sql)
    return (_convert_number if kind == "number" else _convert_date)(sql, column_format)


def _find_two_digit_year_format(cells: list[Cell]) -> str | None:
    """The only format with a trailing two-digit year that matches, if there is one."""
    patterns = (pattern for pattern in cell_formats.DATE_FORMATS if "%y" in pattern[1:])
    valid = [pattern for pattern in patterns if cell_formats.can_parse_dates(cells, pattern)]
    return valid[0] if len(valid) == 1 else None


def _convert_number(sql: str, column_format: ColumnFormat) -> Conversion:
    mark, unit = column_format.decimal or ".", column_format.unit or ""
    unitless = f"regexp_replace({sql}, {quote_literal(cell_formats.build_unit_pattern(unit))}, '')"
    unitless = f"regexp_replace({unitless}, {quote_literal(BRACKETS)}, '-\\1')"
    plain = f"translate({unitless}, {quote_literal(f'{mark}−{GROUP_SEPARATORS[mark]}')}, '.-')"
    number = _build_guarded_sql(
        unitless, NUMBER_PATTERNS[mark].pattern, f"TRY_CAST({plain} AS DOUBLE)"
    )
    return Conversion("number", f"{number} / 100" if unit == "%" else number, column_format)


def _convert_date(sql: str, column_format: ColumnFormat) -> Conversion:
    pattern, start = column_format.date_format, column_format.century_start
    if pattern is None:
        return _convert_iso_date(sql)

    def build_time_sql(text: str, pattern: str) -> str:
        time = f"try_strptime({text}, {quote_literal(pattern)})::TIMESTAMP"
        if start and "%y" in pattern:
            return f"({time} - to_years(100 * floor((year({time}) - {start}) / 100)::INTEGER))"
        # DuckDB's %Y also accepts two digits, as a year of the first century.
        return f"CASE WHEN year({time}) >= 100 THEN {time} END"

    time = build_time_sql(sql, pattern)
    if not pattern.endswith("%z"):
        return Conversion("date", time, column_format)
    clock = f"regexp_replace({sql}, {quote_literal(f' ?(Z|{OFFSET_SUFFIX})$')}, '')"
    return Conversion(
        "date", time, column_format, (time, build_time_sql(clock, pattern[:-2].rstrip()))
    )
