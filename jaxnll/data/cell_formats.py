"""The format of numbers and dates that are stored as text, inferred alike for frames and files.

Nothing ambiguous is guessed. A later table is checked against the format of the training table.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from jaxnll.data.times import parse_iso_date

_YEAR_FIRST_SHORT = ("%y/%m/%d", "%y.%m.%d", "%y-%m-%d")
_DAYS = [
    *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y/%m/%d", "%Y-%m-%d"),
    *("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", *_YEAR_FIRST_SHORT),
    *("%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %y"),
    *("%b %d, %Y", "%B %d, %Y", "%Y-%m"),
]
_MONTHS = ("%Y %b", "%Y %B", "%Y-%b", "%b %Y", "%B %Y", "%b-%Y", "%B-%Y", "%m/%Y", "%Y/%m")
_MONTHS_SHORT = ("%b-%y", "%B-%y", "%b %y", "%B %y", "%b/%y", "%b '%y")
_MONTH = (
    "(?i:jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
DATE_FORMATS = [*(day + time for day in _DAYS for time in _TIMES), *_MONTHS, *_MONTHS_SHORT]
_DATE_LIKE = re.compile(
    r"\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{1,4}(\b|T\d).*"
    r"|[A-Za-z]{3,9} \d{1,2}, \d{4}.*|\d{4}-\d\d"
    r"|(0?[1-9]|1[0-2])/(19|20)\d\d|(19|20)\d\d/(0[1-9]|1[0-2])"
    rf"|\d{{4}}[- ]{_MONTH}|{_MONTH}([- ]\d{{4}}|([-/ ]| ')\d\d)"
)
# `strptime` reads %y as 1969 to 2068. From this year on, the previous century is as likely.
DEFAULT_CENTURY_START, MIN_AMBIGUOUS_YEAR = 1969, 2040

SPACES = " \u00a0\u202f"
GROUP_SEPARATORS = {".": ",'’" + SPACES, ",": ".'’" + SPACES}
# Digits are grouped in threes or, in the Indian system, in twos before the last three.
_GROUPED = {
    ".": rf"[1-9]\d{{0,2}}([{GROUP_SEPARATORS['.']}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}",
    ",": rf"[1-9]\d{{0,2}}([{GROUP_SEPARATORS[',']}]\d{{3}})+",
}
NUMBER_PATTERNS = {
    mark: re.compile(rf"[-+−]?(({grouped}|\d+)(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)?", re.ASCII)
    for mark, grouped in _GROUPED.items()
}
UNIT_SIGNS = "$€£¥₹%"
_UNIT = re.compile(rf"[A-Z]{{0,2}}\$|[{UNIT_SIGNS}]|(?<=\d[{SPACES}])[^\W\d][^\d\s]{{0,7}}$")
# Accounts put a negative amount in brackets.
BRACKETS = r"^\((.*)\)$"


@dataclass(frozen=True)
class ColumnFormat:
    """How a column's values are written. None means that the table did not show it.

    Attributes:
        decimal: The decimal mark.
        unit: The currency or unit; "" for numbers that have none and are not all fractions.
        date_format: The `strptime` format of dates that are not in ISO 8601.
        century_start: The earliest year that a two-digit year can mean.
        time_zone: The clock of a column of times, as in `jaxnll.data.times`.
    """

    decimal: str | None = None
    unit: str | None = None
    date_format: str | None = None
    century_start: int | None = None
    time_zone: str = "UTC"


class Cell(NamedTuple):
    """A distinct value of a column, the first row that holds it, and how many rows do."""

    text: str
    row: int
    row_count: int


def is_majority(subset: list[Cell], cells: list[Cell]) -> bool:
    """Whether `subset` has over half of the distinct values, or over half of the rows."""
    subset_rows, all_rows = (sum(cell.row_count for cell in each) for each in (subset, cells))
    return 2 * len(subset) > len(cells) or 2 * subset_rows > all_rows


def find_decimal_marks(cells: list[Cell]) -> set[str]:
    """The decimal marks under which every cell is a number."""
    return {
        mark
        for mark, pattern in NUMBER_PATTERNS.items()
        if all(pattern.fullmatch(cell.text) for cell in cells)
    }


def build_unit_pattern(unit: str) -> str:
    """A regular expression for `unit` and the spaces around it."""
    return f"[{SPACES}]*{re.escape(unit) if unit.isascii() else unit}[{SPACES}]*"


def _remove_unit(text: str, unit: str) -> str:
    return re.sub(BRACKETS, r"-\1", re.sub(build_unit_pattern(unit), "", text, count=1))


def split_unit(cells: list[Cell]) -> tuple[list[Cell], str]:
    """The cells without the one currency or unit that they all have, and that unit or ""."""
    units = {unit for cell in cells for unit in _UNIT.findall(cell.text)}
    if len(units) > 1 or not (units or any(cell.text[0] != "(" for cell in cells)):
        return cells, ""
    unit = "".join(units)
    # Beside 5%, a bare 5 could be either 5 or 0.05.
    if any(unit not in cell.text and cell.text.strip("0.,") for cell in cells):
        return cells, ""
    return [cell._replace(text=_remove_unit(cell.text, unit)) for cell in cells], unit


def parse_number(text: str, column_format: ColumnFormat) -> float:
    """The value of a cell of a column for which `infer_number_format` gave `column_format`."""
    mark, unit = column_format.decimal or ".", column_format.unit or ""
    table = str.maketrans(f"{mark}−", ".-", GROUP_SEPARATORS[mark])
    return float(_remove_unit(text, unit).translate(table)) / (100 if unit == "%" else 1)


def infer_number_format(
    name: str,
    cells: list[Cell],
    trained: ColumnFormat,
    decimal: str | None,
    get_table_mark: Callable[[], str | None],
    hint: str,
) -> ColumnFormat | None:
    """The format of a column of numbers, or None if some cell is not a number.

    Args:
        name: The column's name.
        cells: Its distinct values that are not missing.
        trained: Its format in training.
        decimal: The decimal mark that the user specified.
        get_table_mark: Returns the decimal mark that the table's other columns show.
        hint: The remedy for an ambiguous decimal mark.
    """
    bare, unit = split_unit(cells)
    marks = find_decimal_marks(bare) & set(decimal or ".,")
    if not marks:
        return None
    marked = [cell for cell in bare if "," in cell.text or "." in cell.text]
    mark = decimal
    if marked and not decimal:
        mark = _choose_decimal_mark(name, marked, trained.decimal, get_table_mark, hint)
    found = ColumnFormat(mark, unit)
    if not unit and all(abs(parse_number(cell.text, found)) <= 1 for cell in cells):
        return replace(found, unit=None)
    units = {unit, trained.unit}
    # A unit may be omitted, except that 12.5 and 12.5% are different numbers.
    if trained.unit not in (None, unit) and ("" not in units or "%" in units):
        cell = max(cells, key=lambda cell: abs(parse_number(cell.text, found)))
        expected = f"the unit {trained.unit!r}" if trained.unit else "no unit"
        raise ValueError(
            f"Column {name!r} had {expected} in training, but row {cell.row} is {cell.text!r}. "
            "Convert the column to the unit of the training table."
        )
    return found


def _choose_decimal_mark(
    name: str,
    cells: list[Cell],
    trained: str | None,
    get_table_mark: Callable[[], str | None],
    hint: str,
) -> str:
    marks = find_decimal_marks(cells)
    ambiguous = next((cell for cell in cells if len(find_decimal_marks([cell])) > 1), None)
    if ambiguous is None:
        return marks.pop()
    invalid = [cell for cell in cells if trained and trained not in find_decimal_marks([cell])]
    # A table in another format shows it in most cells, and a typing error in few.
    if invalid and not is_majority(invalid, cells):
        raise ValueError(
            f"Column {name!r} had the decimal mark {trained!r} in training, but row "
            f"{invalid[0].row} is {invalid[0].text!r}, and the other mark changes the value of "
            f"{ambiguous.text!r}. Correct the cell. If the table has another format: {hint}"
        )
    if len(marks) > 1:
        marks = {mark for mark in (trained, get_table_mark()) if mark}
    if len(marks) != 1:
        raise ValueError(
            f"Column {name!r} has {ambiguous.text!r} in row {ambiguous.row}, where the mark could "
            f"be a decimal or group thousands. {hint}"
        )
    return marks.pop()


def find_date_like_cells(cells: list[Cell]) -> list[Cell]:
    """The cells that have the shape of a date, whether or not they are valid."""
    return [c for c in cells if _DATE_LIKE.fullmatch(c.text) and not find_decimal_marks([c])]


def parse_date(text: str, column_format: ColumnFormat) -> datetime | None:
    """The time that `text` gives in `column_format`, or None if it is invalid."""
    pattern, start = column_format.date_format, column_format.century_start
    if pattern is None:
        return parse_iso_date(text)
    try:
        time = datetime.strptime(text, pattern)
        if start and "%y" in pattern:
            return time.replace(year=start + (time.year - start) % 100)
    except ValueError:
        return None
    return time


def can_parse_dates(cells: Iterable[Cell], pattern: str | None) -> bool:
    """Whether every cell is a date in the format `pattern`, or in ISO 8601 if that is None."""
    column_format = ColumnFormat(date_format=pattern)
    return all(parse_date(cell.text, column_format) for cell in cells)


def _get_field_order(pattern: str) -> str:
    """Such as "dmy"; "" for a format with a month name or a leading century, which is clear."""
    fields = "".join(re.findall("%([dmyY])", pattern))
    return fields.lower() if len(fields) == 3 and fields[0] != "Y" else ""


def list_date_formats(trained: ColumnFormat) -> list[str]:
    """The formats that a column may have: after training, those with the same field order."""
    if not trained.date_format:
        return DATE_FORMATS
    order = _get_field_order(trained.date_format)
    others = [each for each in DATE_FORMATS if not order or _get_field_order(each) in (order, "")]
    return [trained.date_format, *others]


def infer_date_format(
    name: str, cells: list[Cell], trained: ColumnFormat, specified: ColumnFormat, hint: str
) -> ColumnFormat:
    """The format of a column of dates. An invalid or ambiguous cell raises a `ValueError`.

    Args:
        name: The column's name.
        cells: Its distinct values that are not missing.
        trained: Its format in training.
        specified: The `date_format` and `century_start` that the user specified.
        hint: The remedy, in which `{formats}` and `{century}` are filled in.
    """
    if can_parse_dates(cells, None):
        return ColumnFormat()
    start = specified.century_start or trained.century_start
    if specified.date_format:
        patterns, start = [specified.date_format], start or DEFAULT_CENTURY_START
    else:
        patterns = list_date_formats(trained)
    valid = [pattern for pattern in patterns if can_parse_dates(cells, pattern)]
    if not valid:
        cell, pattern = _find_invalid_date(cells, patterns, trained.date_format)
        expected = f" It was {pattern!r} in training." if pattern == trained.date_format else ""
        raise ValueError(
            f"Column {name!r} holds dates, but row {cell.row} is {cell.text[:60]!r}, which does "
            f"not match their format.{expected} Correct the cell or empty it. Otherwise: "
            + hint.format(formats="the column's format", century="")
        )
    found = ColumnFormat(date_format=valid[0], century_start=start)
    if not specified.date_format:
        _check_unambiguous(name, cells, found, [] if trained.date_format in valid else valid, hint)
    return found


def _check_unambiguous(
    name: str, cells: list[Cell], found: ColumnFormat, patterns: list[str], hint: str
) -> None:
    """`patterns` are the formats that all cells match, unless training has settled the format."""

    def build_error(cell: Cell, reason: str, formats: list[str], century: str = "") -> ValueError:
        listed = " or ".join(f'"{pattern}"' for pattern in formats)
        return ValueError(
            f"Column {name!r} has {cell.text!r} in row {cell.row}, which is ambiguous: {reason}. "
            + hint.format(formats=listed, century=century)
        )

    pattern = found.date_format or ""
    for other in patterns[1:]:
        for cell in cells:
            times = [parse_date(cell.text, replace(found, date_format=p)) for p in (pattern, other)]
            if times[0] != times[1]:
                order = "year first" if other.startswith("%y") else "month first"
                reason = f"it could be {times[0]:%Y-%m-%d} or, {order}, {times[1]:%Y-%m-%d}"
                raise build_error(cell, reason, patterns)
    if "%y" not in pattern:
        return
    times = [parse_date(cell.text, found) for cell in cells]
    years = [time.year for time in times if time]
    # In a series of days such as Jan-24, Jan-25, consecutive values share their month.
    same_month_count = sum(a.text[:3] == b.text[:3] for a, b in pairwise(cells))
    if patterns and pattern in _MONTHS_SHORT and 2 * same_month_count > len(cells):
        raise build_error(cells[0], "the number could be a year or a day", [pattern])
    if not found.century_start and (year := max(years)) >= MIN_AMBIGUOUS_YEAR:
        century = f" and, for {year - 100}, data.century_start to the earliest possible year"
        reason = f"its century is missing, so the year could be {year - 100} or {year}"
        raise build_error(cells[years.index(year)], reason, [pattern], century)


def _find_invalid_date(
    cells: list[Cell], patterns: list[str], trained: str | None
) -> tuple[Cell, str]:
    """The first cell that the best matching format rejects, and that format."""
    best = max(
        [trained, None, *patterns] if trained in patterns else [None, *patterns],
        key=lambda pattern: sum(can_parse_dates([cell], pattern) for cell in cells[:50]),
    )
    return next(cell for cell in cells if not can_parse_dates([cell], best)), best or "ISO 8601"
