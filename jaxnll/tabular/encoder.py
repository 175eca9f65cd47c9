"""From a user's inputs, an array or a table, to standardised numbers and integer codes."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnll.data.cell_formats import ColumnFormat
from jaxnll.data.columns import (
    MAX_COLUMN_COUNT,
    check_same_index,
    convert_features,
    get_pandas_index,
    is_table,
)
from jaxnll.data.kinds import Columns
from jaxnll.data.labels import count_spelling_variants
from jaxnll.data.targets import as_numbers
from jaxnll.families.arrays import Data
from jaxnll.families.known import Known
from jaxnll.models.preprocessor import Preprocessor
from jaxnll.models.schema import Arrays, EncoderRecord
from jaxnll.models.standardizer import (
    apply_standardization,
    cast_exactly,
    fit_standardization,
    is_token_type,
)
from jaxnll.tabular.inputs import (
    FIRST_LEVEL,
    MISSING,
    UNSEEN,
    Inputs,
    InputStatistics,
    UnscaledInputs,
    convert_array,
    flatten_leading_axes,
)
from jaxnll.tabular.schema import ColumnSchema
from jaxnll.tabular.target_encoder import TargetEncoder
from jaxnll.warnings import (
    InputValueWarning,
    MissingValueWarning,
    OutOfRangeWarning,
    SpellingWarning,
    UnseenCategoryWarning,
    issue_warning,
)

# A number is reported if it lies this many times its training range beyond that range.
OUT_OF_RANGE_FACTOR = 3
# Of each text column, this many categories are common: they get an indicator, and no mean target.
COMMON_LEVEL_COUNT = 32

# For each class of warning that applies, the number of values by column.
type UnexpectedValueCounts = dict[type[InputValueWarning], dict[str, int]]


@dataclass(frozen=True, eq=False)
class Encoder(Preprocessor):
    """A table's preprocessor: a layout from `infer`, then statistics from `fit_scaling`.

    Attributes:
        columns: How each column of a table is encoded; None for an array.
        shape: The shape of one row's numbers.
        statistics: The ranges and counts of the training rows.
        fill: The value that replaces a missing number.
        center, scale: What standardises the last axis; None where integers pass as they are.
        target_encoder: The target statistics, for a network that takes them.
    """

    columns: list[ColumnSchema] | None
    shape: tuple[int, ...]
    statistics: InputStatistics = InputStatistics(0, np.zeros(0), np.zeros(0), np.zeros(0), ())
    fill: np.ndarray | None = None
    center: np.ndarray | None = None
    scale: np.ndarray | None = None
    target_encoder: TargetEncoder | None = None

    @staticmethod
    def infer(x: Columns | np.ndarray, formats: Mapping[str, ColumnFormat]) -> Encoder:
        """The layout of typed columns, or of an array of numbers."""
        if isinstance(x, np.ndarray):
            return Encoder(None, x.shape[1:])
        if not 0 < len(x) <= MAX_COLUMN_COUNT:
            raise ValueError(
                f"There are {len(x):,} feature columns. Give 1 to {MAX_COLUMN_COUNT:,}."
            )
        columns = [
            ColumnSchema.infer(name, x[name], formats.get(name, ColumnFormat())) for name in x
        ]
        return Encoder(columns, (sum(len(column.number_names) for column in columns),))

    def replace_formats(self, formats: Mapping[str, ColumnFormat]) -> Encoder:
        """A copy that reads later tables in `formats`, which has an entry for each column."""
        columns = self.columns and [
            dataclasses.replace(column, format=formats[column.name]) for column in self.columns
        ]
        return dataclasses.replace(self, columns=columns)

    def summarize_inputs(self, x: UnscaledInputs) -> InputStatistics:
        sizes = [FIRST_LEVEL + len(column.levels) for column in self.text_columns]
        return InputStatistics.from_inputs(x, sizes)

    def fit_scaling(
        self, sample: UnscaledInputs, statistics: InputStatistics, keep_integers: bool
    ) -> Encoder:
        """With the scaling that suits a sample of the training rows, and all rows' statistics."""
        if keep_integers and is_token_type(sample.numbers.dtype):
            return Encoder(self.columns, self.shape, statistics)
        numbers = flatten_leading_axes(sample.numbers).astype(float)
        fill = np.nanmedian(np.where(np.isnan(numbers).all(0), 0, numbers), 0)
        numbers = np.where(np.isnan(numbers), fill, numbers)
        center, scale = fit_standardization(numbers, (statistics.high - statistics.low) / 2)
        return Encoder(self.columns, self.shape, statistics, fill, center, scale)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns or ()]

    @property
    def text_columns(self) -> list[ColumnSchema]:
        """The columns behind `Inputs.codes`."""
        return [column for column in self.columns or () if column.kind == "text"]

    @property
    def common_codes(self) -> list[np.ndarray]:
        """Of each text column, the codes of its commonest categories."""
        return [
            FIRST_LEVEL + np.argsort(-counts[FIRST_LEVEL:], stable=True)[:COMMON_LEVEL_COUNT]
            for counts in self.statistics.code_counts
        ]

    def encode(self, x: Data) -> Inputs:
        """A user's inputs as a network takes them, with a warning for unexpected values."""
        columns = self.convert_inputs(x)
        inputs = self.encode_unscaled(columns)
        self.check_spellings(columns)
        for warning, counts in self.count_unexpected_values(inputs).items():
            issue_warning(warning(counts))
        return self.standardize(inputs)

    def convert_known(self, known: Known, x: Data = None) -> Known:
        check_same_index(x=x, known=known)
        return as_numbers(known, "known")

    def get_index(self, x: Data) -> Any:
        return get_pandas_index(x)

    def convert_inputs(self, x: Data) -> Columns | np.ndarray:
        """A user's inputs as the typed columns of training, or as an array of numbers."""
        if self.columns is None:
            return convert_array(x)
        if not is_table(x):
            raise ValueError(
                f"The model was fitted to a table with the columns {self.names}, but x is a "
                f"{type(x).__name__}. Pass a data frame; for one row, `x.iloc[[0]]`."
            )
        kinds = {column.name: column.kind for column in self.columns}
        return convert_features(x, kinds, {column.name: column.format for column in self.columns})

    def encode_unscaled(self, x: Columns | np.ndarray) -> UnscaledInputs:
        if isinstance(x, np.ndarray):
            if x.shape[1:] != self.shape:
                raise ValueError(
                    f"x has shape {x.shape}, but the model takes rows of shape {self.shape}."
                )
            return UnscaledInputs(x, np.zeros((len(x), 0), np.int32))
        lengths = {name: len(values) for name, values in x.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of x differ in length: {lengths}.")

        def stack_columns(columns: list[np.ndarray], dtype: type) -> np.ndarray:
            empty: np.ndarray = np.zeros((max(lengths.values()), 0), dtype)
            return np.stack(columns, -1, dtype=dtype) if columns else empty

        numbers = [each for c in self.columns or () for each in c.encode_numbers(x[c.name])]
        codes = [column.encode_text(x[column.name]) for column in self.text_columns]
        return UnscaledInputs(stack_columns(numbers, float), stack_columns(codes, np.int32))

    def standardize(self, x: UnscaledInputs) -> Inputs:
        """What a network takes. Target statistics that `x` has are kept."""
        missing, codes = np.isnan(x.numbers), self._mark_untrained(x.codes)
        if self.center is None:
            return Inputs(cast_exactly(x.numbers, np.int32, "x"), missing, codes)
        inputs = Inputs(self.scale_numbers(self.fill_missing(x.numbers)), missing, codes, x.effects)
        if self.target_encoder is None or x.effects is not None:
            return inputs
        return inputs._replace(effects=self.target_encoder.encode(inputs))

    def _mark_untrained(self, codes: np.ndarray) -> np.ndarray:
        """The layout may list a category that no training row had, which is then unseen."""
        codes = codes.copy()
        for column, counts in zip(codes.T, self.statistics.code_counts, strict=True):
            column[(counts[column] == 0) & (column >= FIRST_LEVEL)] = UNSEEN
        return codes

    def fill_missing(self, numbers: np.ndarray) -> np.ndarray:
        return numbers if self.fill is None else np.where(np.isnan(numbers), self.fill, numbers)

    def scale_numbers(self, numbers: np.ndarray) -> np.ndarray:
        return apply_standardization(numbers, self.center, self.scale)

    def scale_extremes(self) -> np.ndarray:
        """The standardised minimum and maximum of each number in training, stacked."""
        return np.nan_to_num(
            self.scale_numbers(np.stack([self.statistics.low, self.statistics.high]))
        )

    def count_unexpected_values(self, x: UnscaledInputs) -> UnexpectedValueCounts:
        """The values of each kind that training did not have."""
        if self.columns is None:
            return {}
        number_names = [name for column in self.columns for name in column.number_names]
        text_names = [column.name for column in self.text_columns]

        def count_by_column(names: list[str], mask: np.ndarray) -> dict[str, int]:
            counts = dict(zip(names, mask.sum(0).tolist(), strict=True))
            return {name: counts[name] for name in self.names if counts.get(name)}

        is_missing = np.hstack([np.isnan(x.numbers), x.codes == MISSING])
        missing = count_by_column(number_names + text_names, is_missing)
        low, high = self.statistics.low, self.statistics.high
        margin = np.where(high > low, OUT_OF_RANGE_FACTOR * (high - low), np.inf)
        is_far = (x.numbers < low - margin) | (x.numbers > high + margin)
        counts_by_warning = {
            UnseenCategoryWarning: count_by_column(
                text_names, self._mark_untrained(x.codes) == UNSEEN
            ),
            MissingValueWarning: {
                c.name: missing[c.name]
                for c in self.columns
                if c.name in missing and not c.has_missing
            },
            OutOfRangeWarning: count_by_column(number_names, is_far),
        }
        return {warning: counts for warning, counts in counts_by_warning.items() if counts}

    def check_categories(self, x: UnscaledInputs) -> None:
        """Warn of categories that training did not have."""
        if counts := self.count_unexpected_values(x).get(UnseenCategoryWarning):
            issue_warning(UnseenCategoryWarning(counts))

    def check_spellings(self, x: Columns | np.ndarray) -> None:
        """Warn of labels that count as a category which is spelled in another way."""
        counts = {c.name: count_spelling_variants(x[c.name], c.levels) for c in self.text_columns}
        if counts := {name: count for name, count in counts.items() if count}:
            issue_warning(SpellingWarning(counts))

    def create_example_row(self) -> Inputs:
        codes = np.zeros((1, len(self.text_columns)), np.int32)
        return self.standardize(UnscaledInputs(np.zeros((1, *self.shape)), codes))

    def prepare_export(self, example: Data) -> tuple[Data, Callable[[Data], Inputs]]:
        row = self.create_example_row()
        if self.columns is None and self.target_encoder is None:
            scale = self.scale_numbers if self.center is not None else lambda tokens: tokens
            return row.numbers, lambda x: row._replace(numbers=scale(x))
        # Text and target statistics are looked up on the host. JAX alone cannot load `Inputs`.
        return row._asdict(), lambda fields: Inputs(**fields)

    def to_record(self) -> EncoderRecord:
        statistics = self.statistics
        return {
            "kind": "table",
            "columns": None if self.columns is None else [c.to_record() for c in self.columns],
            "shape": self.shape,
            "census": {
                "rows": statistics.row_count,
                "low": statistics.low,
                "high": statistics.high,
                "gaps": statistics.missing_counts,
                "codes": list(statistics.code_counts),
            },
            "fill": self.fill,
            "centre": self.center,
            "scale": self.scale,
            "effects": self.target_encoder.to_record() if self.target_encoder else None,
        }

    def to_arrays(self) -> Arrays:
        return self.target_encoder.to_arrays() if self.target_encoder else {}

    @staticmethod
    def from_record(record: EncoderRecord, arrays: Arrays) -> Encoder:
        def read_floats(*lists: Data) -> list[Data]:
            return [None if values is None else np.array(values, float) for values in lists]

        census, columns, effects = record["census"], record["columns"], record["effects"]
        low, high, missing_counts = read_floats(census["low"], census["high"], census["gaps"])
        fill, center, scale = read_floats(record["fill"], record["centre"], record["scale"])
        code_counts = [np.array(counts) for counts in census["codes"]]
        return Encoder(
            None if columns is None else [ColumnSchema.from_record(column) for column in columns],
            tuple(record["shape"]),
            InputStatistics(census["rows"], low, high, missing_counts, code_counts),
            fill,
            center,
            scale,
            TargetEncoder.from_record(effects, arrays) if effects else None,
        )
