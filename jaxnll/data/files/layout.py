"""Where the table is in a text file: its separator, and the row that holds its header."""

import csv
import io
import re
from collections import Counter
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

from jaxnll.data.labels import MISSING_VALUES

SEPARATORS = (",", "\t", ";", "|")
SAMPLE_LINE_COUNT, MAX_COMMENT_LINES = 200, 10_000
COMMENT_PREFIXES = ("#", "//", "%")
_NUMERIC_CELL = re.compile(r"\W*\d([\d\W]|(?<=\d)[eETZ])*")
_YEAR = re.compile(r"(19|20)\d\d")
_TITLE_CELL = re.compile(r".*(:|\b\d+\b.*)")


def build_encoding_error(path: Path, encoding: str | None) -> ValueError:
    """The error for a file that is not text in `encoding`, which is UTF-8 if it is None."""
    return ValueError(
        f"{path} is not {encoding or 'UTF-8'} text. Set data.encoding (--encoding) to the file's "
        'encoding, such as "windows-1252", "utf-16" or "utf-8".'
    )


class TextLayout(NamedTuple):
    separator: str
    header: list[str]
    # The non-blank rows before the data, including the header.
    preamble_row_count: int


def find_layout(copy: Path, path: Path, encoding: str | None) -> TextLayout:
    """`copy` holds the text of the user's file `path`."""
    with copy.open(encoding="utf-8-sig") as file:
        lines = []
        for line in islice(file, MAX_COMMENT_LINES):
            lines.append(line)
            if line.strip() and not line.startswith(COMMENT_PREFIXES):
                break
        text = "".join([*lines, *islice(file, SAMPLE_LINE_COUNT - 1)])
    if "\0" in text:
        raise build_encoding_error(path, encoding)
    try:
        parsed = {separator: _parse_rows(text, separator) for separator in SEPARATORS}
    except csv.Error as error:
        raise ValueError(
            f"{path} cannot be read as a table: {error}. Look for an unclosed quote."
        ) from None
    if not parsed[","]:
        raise ValueError(f"{path} is empty. It needs a header, and rows below it.")

    def score_separator(separator: str) -> tuple[bool, int, bool]:
        # Decimal commas split a semicolon file evenly too, but not its header.
        width, rows = Counter([*map(len, _drop_comments(parsed[separator])), 0]).most_common(1)[0]
        return width > 1, rows, separator != ","

    separator = max(SEPARATORS, key=score_separator)
    rows = parsed[separator]
    index = _find_header_index(rows)
    header = rows[index]
    if all(re.fullmatch(r"[-+]?[\d.,]*(e[-+]?\d+)?", cell) for cell in header) and header != [
        str(i) for i in range(len(header))
    ]:
        raise ValueError(
            f"{path} has no header: its first row is {header[:5]}. Add a row of column names."
        )
    return TextLayout(separator, header, index + 1)


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith(COMMENT_PREFIXES)


def _drop_comments(rows: list[list[str]]) -> list[list[str]]:
    return list(dropwhile(_is_comment, rows)) or rows


def _count_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _find_header_index(rows: list[list[str]]) -> int:
    body = _drop_comments(rows)
    # Titles can outnumber the rows of a short table.
    body = body[len(body) // 3 :]
    width = Counter(map(len, body)).most_common(1)[0][0]
    filled = Counter(map(_count_filled, body)).most_common(1)[0][0]
    # A title fills a few cells from the left; a header may leave its index columns unnamed.
    min_filled = max(filled - 1, min(filled, 2))
    candidates = [
        index
        for index, row in enumerate(rows)
        if len(row) >= width - 1
        and (_count_filled(row) >= min_filled or (len(row) == width and row[-1]))
    ]
    for index in candidates[1:]:
        row, above = rows[index], rows[candidates[0] : index]
        if _is_comment(row) or not all(_is_title(title, row) for title in above):
            continue
        # Rows with fewer cells than the table cannot be its header, so less evidence is needed.
        are_too_short = all(len(title) < _count_filled(row) == width for title in above)
        has_names = not any(_NUMERIC_CELL.fullmatch(c) and not _YEAR.fullmatch(c) for c in row)
        if (are_too_short and has_names) or _is_header(row, rows[index + 1 :]):
            return index
    # A header may itself start with "#", as NumPy writes it.
    return next(
        (i for i in candidates if not _is_comment(rows[i]) or len(rows[i]) == width), candidates[0]
    )


def _is_title(row: list[str], header: list[str]) -> bool:
    """Whether `row` can be a title above `header`, and not the header above a row of units."""
    if _is_comment(row) or _count_filled(row) < _count_filled(header):
        return True
    return _count_filled(row) == 2 and any(map(_TITLE_CELL.fullmatch, row))


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """Whether `row` has only names, and one of them is above a column of numbers or dates."""
    if any(_NUMERIC_CELL.fullmatch(cell) for cell in row):
        return False
    for index, name in enumerate(row):
        cells = [other[index] for other in below[:5] if index < len(other)]
        cells = [cell for cell in cells if cell.lower() not in MISSING_VALUES]
        if (
            cells
            and name.lower() not in MISSING_VALUES
            and all(map(_NUMERIC_CELL.fullmatch, cells))
        ):
            return True
    return False


def _parse_rows(text: str, separator: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader)
    return [row for row in rows if any(row)]
