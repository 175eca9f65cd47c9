"""The model file's JSON document and the names of its arrays.

These keys are the format. Code maps its own names to them explicitly, and a change to them needs a
new version and a migration.
"""

from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

FORMAT_VERSION = 3
MODEL_FILE = "model.safetensors"

type Arrays = dict[str, np.ndarray]
# Written as a list, and read as one.
type NumberList = list[float] | np.ndarray

# The prefixes of the members' arrays, and of the input layer's.
PARAMS, STATE, CONSTANTS = "params/", "state/", "constants/"
SCALER_ARRAYS = ("frame/start", "frame/unit", "frame/low", "frame/high")
TRANSFORM_ARRAYS = ("marginal", "calibration", "variance_correction", "mean_correction")
# In their place, for a model from a function.
CALIBRATION_ARRAYS = ("calibration/center", "calibration/unit", "calibration/parameters")
# For the target statistics of the i-th feature cross.
CROSS_KEYS, CROSS_STATISTICS = "effects/{}/keys", "effects/{}/statistics"


class NetworkRecord(TypedDict):
    kind: Literal["module", "function"]
    name: str
    settings: NotRequired[dict[str, Any]]
    # Only for a model from a function: the structure of its parameters, if JSON can hold it.
    parameters: NotRequired[dict[str, Any] | None]


class FormatRecord(TypedDict):
    decimal: str | None
    unit: str | None
    date_format: str | None
    century_start: int | None
    time_zone: str


class ColumnRecord(TypedDict):
    name: str
    kind: Literal["number", "date", "text"]
    gaps: bool
    levels: list[str]
    cycles: list[str]
    format: FormatRecord


class StatisticsRecord(TypedDict):
    rows: int
    low: NumberList
    high: NumberList
    gaps: NumberList
    codes: list[NumberList]


class EffectsRecord(TypedDict):
    # For each cross, each factor's column index and bin edges.
    crosses: list[list[tuple[int, list[float] | None]]]
    shape: tuple[int, int]


class EncoderRecord(TypedDict):
    kind: Literal["table"]
    columns: list[ColumnRecord] | None
    shape: tuple[int, ...]
    census: StatisticsRecord
    fill: NumberList | None
    centre: NumberList | None
    scale: NumberList | None
    effects: EffectsRecord | None


class StandardizerRecord(TypedDict):
    kind: Literal["pytree"]
    structure: dict[str, Any] | None
    # By each leaf's path, its centre and its scale.
    scalings: dict[str, tuple[NumberList, NumberList]]


class ModelRecord(TypedDict):
    version: int
    family: str
    network: NetworkRecord
    shared: list[str]
    members: int
    mixed_precision: bool
    offset: bool
    encoder: EncoderRecord | StandardizerRecord | None
    classes: list[str] | dict[str, Any] | None
    history: list[dict[str, float]]
    summary: dict[str, Any]
    extras: dict[str, Any]
