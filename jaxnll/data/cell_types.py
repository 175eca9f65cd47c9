"""Whether a column of text holds numbers, dates or labels, decided alike for frames and files."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jaxnll.data import cell_formats
from jaxnll.data.cell_formats import NUMBER_PATTERNS, UNIT_SIGNS, Cell, ColumnFormat, is_majority
from jaxnll.data.identifiers import is_named_id
from jaxnll.data.kinds import Kind
from jaxnll.data.labels import MISSING_VALUES, is_number

_NUMBER_WITH_AFFIXES = re.compile(rf"[-+−(<>~{UNIT_SIGNS} ]*\d[\d., ]*[^\d]{{0,8}}")


class TextSource(NamedTuple):
    """The table that a column of text comes from.

    Attributes:
        is_frame: A frame has numeric and date types, so text in it is more likely to be labels.
        decimal_hint, date_hint: The remedies for an ambiguous number and for an invalid date.
        specified: The parts of the format that the user specified.
        get_table_mark: Returns the decimal mark that the table's other columns show.
    """

    is_frame: bool
    decimal_hint: str
    date_hint: str
    specified: ColumnFormat = ColumnFormat()
    get_table_mark: Callable[[], str | None] = lambda: None


def infer_cell_type(
    name: str, all_cells: list[Cell], kind: str | None, trained: ColumnFormat, source: TextSource
) -> tuple[Kind, ColumnFormat]:
    """The kind and format of the column `name`. `kind` and `trained` are those in training."""
    cells = [cell for cell in all_cells if cell.text.lower() not in MISSING_VALUES]
    is_plain = source.is_frame and all(is_number(cell.text) for cell in cells)
    # In a frame, plain digits such as "01234" are codes.
    are_codes = source.is_frame and kind is None and (is_plain or is_named_id(name))
    if kind != "date" and not are_codes:
        decimal = "." if is_plain and not trained.decimal else source.specified.decimal
        if number_format := cell_formats.infer_number_format(
            name, cells, trained, decimal, source.get_table_mark, source.decimal_hint
        ):
            return "number", number_format
    if _has_dates(cells, kind, trained, source):
        return "date", cell_formats.infer_date_format(
            name, cells, trained, source.specified, source.date_hint
        )
    if not (source.is_frame and (kind or is_named_id(name))):
        _check_no_invalid_numbers(name, all_cells, kind, trained, source)
    return "text", ColumnFormat()


def _has_dates(
    cells: list[Cell], kind: str | None, trained: ColumnFormat, source: TextSource
) -> bool:
    if not source.is_frame:
        pattern = source.specified.date_format
        return (
            kind == "date"
            or (kind is None and is_majority(cell_formats.find_date_like_cells(cells), cells))
            or (pattern is not None and cell_formats.can_parse_dates(cells, pattern))
        )
    if kind == "date" and trained.date_format:
        return bool(cells)
    # Codes such as 2024-13-45 have the shape of a date, but are not valid.
    sample, patterns = cells[:: len(cells) // 50 + 1], (None, *cell_formats.DATE_FORMATS)
    valid_count = sum(
        any(cell_formats.can_parse_dates([cell], pattern) for pattern in patterns)
        for cell in cell_formats.find_date_like_cells(sample)
    )
    return kind != "number" and 2 * valid_count > len(sample)


def _check_no_invalid_numbers(
    name: str, cells: list[Cell], kind: str | None, trained: ColumnFormat, source: TextSource
) -> None:
    """Raise a `ValueError` if a few invalid cells keep a column from being numeric."""
    valid = {
        mark: {cell for cell in cells if NUMBER_PATTERNS[mark].fullmatch(cell.text)}
        for mark in source.specified.decimal or ".,"
    }
    numbers = valid[max(valid, key=lambda mark: (len(valid[mark]), mark == trained.decimal))]
    invalid = [cell for cell in cells if cell not in numbers]
    amounts = [cell for cell in cells if _NUMBER_WITH_AFFIXES.fullmatch(cell.text)]
    # A few values such as "1st" and "2nd" are labels; many, or any with a currency, are amounts.
    has_amounts = len(amounts) > 10 or any(set(cell.text) & {*UNIT_SIGNS, "."} for cell in amounts)
    if source.is_frame:
        is_numeric = 0 < len(invalid) < len(numbers)
    else:
        is_numeric = kind == "number" or is_majority(list(numbers), cells)
        is_numeric |= has_amounts and is_majority(amounts, cells)
    if not is_numeric:
        return
    words = [cell for cell in invalid if not _NUMBER_WITH_AFFIXES.fullmatch(cell.text)]
    cell = (words or invalid)[0]
    if source.is_frame:
        hint = source.decimal_hint
    elif words and not amounts:
        labels = [word.text[:20] for word in words[:5]]
        raise ValueError(
            f"Column {name!r} must hold numbers, but holds labels such as {labels}. Recode them; a "
            "flag such as an event is 1 or 0, yes or no."
        )
    else:
        hint = "Correct the cell or empty it"
        if not words:
            hint = "Write every cell in one way, with one unit or none"
        elif cell.row == 1:
            hint = (
                "If that row gives units or a second header, delete it. If it is the header, "
                "delete the title above it. Otherwise correct the cell"
            )
        hint += "." if kind else ", or list the column under --ignore or --categorical."
    raise ValueError(
        f"Column {name!r} holds numbers, but row {cell.row} is {cell.text[:60]!r}. {hint}"
    )
