"""A table as named columns of numbers, dates or labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import date, timedelta
from numbers import Number
from typing import Any, TypeGuard

import narwhals.stable.v2 as nw
import numpy as np

from jaxnll.checks import format_alternatives
from jaxnll.data.cell_formats import Cell, ColumnFormat, parse_date, parse_number
from jaxnll.data.cell_types import TextSource, infer_cell_type
from jaxnll.data.identifiers import is_named_id
from jaxnll.data.kinds import Columns, get_kind, is_missing
from jaxnll.data.labels import (
    MISSING_VALUES,
    as_text,
    format_labels,
    is_number,
    normalize_text,
    parse_number_labels,
)
from jaxnll.data.times import NOT_A_TIME, Timestamps
from jaxnll.families.arrays import Data

MAX_COLUMN_COUNT = 2_000


_FRAME = TextSource(
    is_frame=True,
    decimal_hint="Convert the column to numbers or, if they are labels, to a categorical type.",
    date_hint="Convert the column with `pd.to_datetime` and {formats} or, if these are labels, to "
    "a categorical type.",
)


def find_column(name: str, names: Iterable[str]) -> str:
    names = list(names)
    matches = (
        [name] if name in names else [n for n in names if normalize_text(n) == normalize_text(name)]
    )
    if len(matches) != 1:
        raise ValueError(
            f"The table has no column {name!r}. {format_alternatives(name, names, 'It has')}"
        )
    return matches[0]


def _is_sparse(values: object) -> bool:
    return hasattr(values, "todense")


def check_dense(name: str, values: object) -> None:
    """Raise a `ValueError` if `values`, the argument `name`, is a SciPy or JAX sparse array."""
    if _is_sparse(values):
        raise ValueError(
            f"{name} is sparse ({type(values).__name__}), expected a dense array or a data frame. "
            "Convert it with `.todense()`, or pass categories as text columns of a data frame."
        )


def is_table(x: object) -> bool:
    # SciPy's DOK format is a dict.
    return (isinstance(x, Mapping) and not _is_sparse(x)) or nw.dependencies.is_into_dataframe(x)


def _get_native_columns(table: Data) -> dict[str, Data]:
    if isinstance(table, Mapping):
        return {str(name): values for name, values in table.items()}
    frame = nw.from_native(table, eager_only=True)
    return {str(name): frame.get_column(name) for name in frame.columns}


def get_native_column(table: Data, name: str) -> Data:
    """One column as the table stores it."""
    native_columns = _get_native_columns(table)
    return native_columns[find_column(name, native_columns)]


def to_columns(table: Data, names: Iterable[str] | None = None) -> Columns:
    """Convert a table to NumPy columns.

    Args:
        table: A pandas or Polars frame, or a dict of arrays of shape `(rows,)`.
        names: The columns to convert. By default all are, and a frame's text that holds dates or
            formatted numbers is parsed.

    Returns:
        An array of shape `(rows,)` per name: float64 with NaN for a missing value, datetime64 with
        NaT, or strings with "". Times with a zone or an offset are in UTC.
    """
    parsed = _parse_columns(table, names)
    return {name: _to_array(values, "UTC") for name, (values, _) in parsed.items()}


def infer_features(table: Data) -> tuple[Columns, dict[str, ColumnFormat]]:
    """The columns of a training table, with times on their local clock, and their formats."""
    columns, formats = {}, {}
    for name, (values, column_format) in _parse_columns(table, None).items():
        if isinstance(values, Timestamps):
            column_format = replace(column_format, time_zone=values.infer_time_zone())
        columns[name], formats[name] = _to_array(values, column_format.time_zone), column_format
    return columns, formats


def convert_features(
    table: Data, kinds: Mapping[str, str], formats: Mapping[str, ColumnFormat]
) -> Columns:
    """The columns of a later table, given each one's kind and format in training."""
    columns = {}
    for name, (values, _) in _parse_columns(table, kinds).items():
        if kinds[name] != "text" and _is_text(values):
            values, _ = _parse_text(name, values, kinds[name], formats[name])
        columns[name] = _to_array(values, formats[name].time_zone)
    return columns


def _parse_columns(
    table: Data, names: Iterable[str] | None
) -> dict[str, tuple[np.ndarray | Timestamps, ColumnFormat]]:
    is_dict, native_columns = isinstance(table, Mapping), _get_native_columns(table)
    columns = {}
    for name in native_columns if names is None else names:
        native = native_columns[
            name if name in native_columns else find_column(name, native_columns)
        ]
        values = _convert_values(name, native)
        ndim = values.utc.ndim if isinstance(values, Timestamps) else values.ndim
        if ndim == 0:
            raise ValueError(f"Column {name!r} is one value. For a single row, put each in a list.")
        if ndim != 1:
            raise build_nested_column_error(name)
        columns[name] = values, ColumnFormat()
        is_new = names is None and not is_dict
        if is_new and native.dtype in (nw.String, nw.Object) and _is_text(values):
            columns[name] = _parse_text(name, values, None, ColumnFormat())
    return columns


def _is_text(values: np.ndarray | Timestamps) -> TypeGuard[np.ndarray]:
    return isinstance(values, np.ndarray) and get_kind(values) == "text"


def _to_array(values: np.ndarray | Timestamps, time_zone: str) -> np.ndarray:
    return values.to_local(time_zone) if isinstance(values, Timestamps) else values


def _parse_text(
    name: str, labels: np.ndarray, kind: str | None, trained: ColumnFormat
) -> tuple[np.ndarray | Timestamps, ColumnFormat]:
    """Labels as `kind` or, if that is None, as the kind that they show; else as they are."""
    first_rows = dict(zip(labels[::-1], range(len(labels) - 1, -1, -1), strict=True))
    cells = [Cell(text, first_rows[text], count) for text, count in Counter(labels).items() if text]
    kind, column_format = infer_cell_type(name, cells, kind, trained, _FRAME)
    if kind == "text":
        return labels, column_format
    texts = [cell.text for cell in cells if cell.text.lower() not in MISSING_VALUES]
    indices = {text: index for index, text in enumerate(texts)}
    index = np.array([indices.get(text, -1) for text in labels], int)
    if kind == "number":
        numbers = [parse_number(text, column_format) for text in texts]
        return np.array([*numbers, np.nan])[index], column_format
    times = [parse_date(text, column_format) for text in texts]
    utc, local, _ = Timestamps.from_datetimes([*times, None])
    return Timestamps(utc[index], local[index]), column_format


def to_column(name: str, values: Data) -> np.ndarray:
    """A series, array or list as numbers, dates in UTC or labels. A duration becomes seconds."""
    return _to_array(_convert_values(name, values), "UTC")


def _convert_values(name: str, values: Data) -> np.ndarray | Timestamps:
    check_dense(name, values)
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return _convert_series(name, series)
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise build_nested_column_error(name) from None
    return _convert_array(name, array)


def build_nested_column_error(name: str) -> ValueError:
    return ValueError(
        f"Column {name!r} holds lists or records, not one value per row. Spread it over several "
        "columns, or leave it out."
    )


def _convert_series(name: str, series: nw.Series[Any]) -> np.ndarray | Timestamps:
    dtype = series.dtype
    if dtype.is_nested():
        raise build_nested_column_error(name)
    if dtype.is_numeric() or dtype == nw.Boolean:
        if dtype in (nw.Int64, nw.UInt64):
            # Arrow refuses a cast that rounds, as one of an integer above 2**53 does.
            numbers = series.fill_null(0).to_numpy().astype(float)
            numbers[series.is_null().to_numpy()] = np.nan
        else:
            numbers = series.cast(nw.Float64).to_numpy()
        # Long ids would merge as floats.
        if not (dtype.is_integer() and is_named_id(name) and (abs(numbers) > 2**53).any()):
            return numbers
        return format_labels(_to_objects(series))
    if dtype in (nw.Datetime, nw.Date, nw.Duration):
        if time_zone := getattr(dtype, "time_zone", None):
            utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
            return Timestamps.from_utc(utc.astype("datetime64[us]"), time_zone)
        return _convert_array(name, series.to_numpy())
    if dtype in (nw.Categorical, nw.Enum, nw.String):
        return format_labels(_to_objects(series))
    return _convert_array(name, _to_objects(series))


def _to_objects(series: nw.Series[Any]) -> np.ndarray:
    objects = np.fromiter(series.to_list(), object, len(series))
    objects[series.is_null().to_numpy()] = None
    return objects


def _convert_array(name: str, values: np.ndarray) -> np.ndarray | Timestamps:
    if values.dtype.kind == "M":
        return Timestamps(np.full(values.shape, NOT_A_TIME), values.astype("datetime64[us]"))
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s")
    if values.dtype.kind not in "OUST":
        return values.astype(float, copy=False)
    objects = values.astype(object).ravel()
    objects[[str(value) in ("nan", "NaT", "<NA>") for value in objects]] = None
    types = set(map(type, objects)) - {type(None)}
    if any(issubclass(kind, list | tuple | set | Mapping | np.ndarray) for kind in types):
        raise build_nested_column_error(name)
    if types and all(issubclass(kind, date) for kind in types):
        utc, local, time_zone = Timestamps.from_datetimes(objects.tolist())
        return Timestamps(utc.reshape(values.shape), local.reshape(values.shape), time_zone)
    for value_type, dtype in ((timedelta, "m8[us]"), (Number | np.bool_, "f8")):
        if types and all(issubclass(kind, value_type) for kind in types):
            return _convert_array(name, objects.astype(dtype).reshape(values.shape))
    return format_labels(objects).reshape(values.shape)


def get_pandas_index(value: Data) -> Data:
    """A pandas object's index, and otherwise None."""
    return value.index if hasattr(getattr(value, "index", None), "equals") else None


def check_same_index(**arguments: object) -> None:
    """Raise a `ValueError` if pandas objects of one length have different indexes."""

    def iterate_indexes(name: str, value: Data) -> Iterator[tuple[str, Data]]:
        if isinstance(value, Mapping):
            for key, part in value.items():
                yield from iterate_indexes(f"{name}[{key!r}]", part)
        elif (index := get_pandas_index(value)) is not None:
            yield name, index

    indexes = [pair for name, value in arguments.items() for pair in iterate_indexes(name, value)]
    for name, index in indexes[1:]:
        first, expected = indexes[0]
        if len(index) == len(expected) and not index.equals(expected):
            raise ValueError(
                f"The index of {name} differs from that of {first}, so their rows may not match. "
                f"Align them with {name}.loc[{first}.index], or pass {name}.to_numpy() to pair "
                "them by position."
            )


def parse_date_labels(name: str, values: np.ndarray) -> np.ndarray:
    """Dates in UTC in place of labels that are mostly dates; any other column as it is."""
    if get_kind(values) != "text":
        return values
    return _to_array(_parse_text(name, values, "date", ColumnFormat())[0], "UTC")


def as_kind(name: str, values: np.ndarray, kind: str) -> np.ndarray:
    """A column as the kind that it was in training, where no guess is needed."""
    if kind == "text":
        return as_text(values)
    values = parse_date_labels(name, values) if kind == "date" else values
    if get_kind(values) == kind:
        return values
    if (missing := is_missing(values)).all():
        return np.full(len(values), np.nan if kind == "number" else np.datetime64("NaT", "us"))
    if (kind, get_kind(values)) == ("number", "text"):
        numbers = parse_number_labels(values)
        if numbers is not None:
            return numbers
        missing |= np.array([is_number(label) for label in values])
    raise ValueError(
        f"Column {name!r} was a {kind} in training, but now holds {get_kind(values)} such as "
        f"{str(values[~missing][0])!r}. Convert it, as `pd.to_numeric` does, or `pd.to_datetime` "
        "with its format."
    )
