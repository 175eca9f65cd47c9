"""The TOML config of a run."""

import copy
import dataclasses
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_type_hints

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    create_model,
    model_validator,
)

from jaxnll.checks import Json, Keywords, format_unknown_name
from jaxnll.data.files.cells import Conventions
from jaxnll.data.target_columns import TargetColumns
from jaxnll.data.times import load_time_zone
from jaxnll.families.catalog import parse_family
from jaxnll.imports import is_import_path
from jaxnll.training.recipe import Recipe

MAX_FOLD_COUNT = 100


def _check_keys(values: object, names: Collection[str]) -> object:
    for key in values if isinstance(values, dict) else ():
        if key not in names:
            raise ValueError(format_unknown_name("key", key, names))
    return values


class ConfigSection(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _check_section_keys(cls, values: object) -> object:
        return _check_keys(values, cls.model_fields)


class DataSection(ConfigSection):
    path: Path | None = None
    loader: str | None = None
    arguments: Json | None = None
    features: list[str] | None = None
    ignore: list[str] = []
    ids: list[str] | None = None
    categorical: list[str] = []
    weights: str | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    century_start: int | None = Field(default=None, ge=1000, le=9000)
    time_zone: Annotated[str, AfterValidator(lambda name: load_time_zone(name).key)] | None = None
    encoding: str | None = None
    stream: bool | None = None

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.path is None) == (self.loader is None) or (self.path and self.arguments):
            raise ValueError("Set either path, or loader and optionally its arguments.")
        return self

    @property
    def conventions(self) -> Conventions:
        return Conventions(
            self.decimal, self.date_format, self.encoding, self.century_start, self.time_zone
        )


class SplitSection(ConfigSection):
    test: float = Field(default=0.2, ge=0, lt=1)
    time: str | None = None
    group: str | None = None
    folds: int | None = Field(default=None, ge=2, le=MAX_FOLD_COUNT)
    refit: bool = False
    seed: int = Field(default=0, ge=0, lt=2**31)


def _check_target_keys(values: object) -> object:
    return _check_keys(values, [field.name for field in dataclasses.fields(TargetColumns)])


def _check_family(target: TargetColumns) -> TargetColumns:
    if target.family is not None and not is_import_path(target.family):
        parse_family(target.family, 2, 2, tuple(target.known))
    return target


TargetSection = Annotated[
    TargetColumns, BeforeValidator(_check_target_keys), AfterValidator(_check_family)
]


class NetworkSection(ConfigSection):
    hidden: list[PositiveInt] | None = Field(default=None, max_length=16)
    frequencies: int | None = Field(default=None, ge=0)
    shared: list[str] = []
    factory: str | None = None
    arguments: Json | None = None

    @model_validator(mode="after")
    def _check_one_network(self) -> Self:
        is_built_in = (self.hidden, self.frequencies) != (None, None)
        if is_built_in if self.factory else self.arguments:
            raise ValueError("Set either hidden and frequencies, or factory and its arguments.")
        return self


class OptimizerSection(ConfigSection):
    name: str
    arguments: Json | None = None


class LoggingSection(ConfigSection):
    tensorboard: bool = False
    callback: str | None = None


_RECIPE: Any = {
    f.name: (get_type_hints(Recipe)[f.name], f.default) for f in dataclasses.fields(Recipe)
}
_DEVICES: Any = Literal["batch", "members"] | None
TrainingSection: Any = create_model(
    "TrainingSection",
    __base__=ConfigSection,
    seed=(int, Field(0, ge=0)),
    validation=(float | None, None),
    devices=(_DEVICES, None),
    checkpoint_every=(float, 30.0),
    **_RECIPE,
)


class Config(ConfigSection):
    data: DataSection
    targets: dict[str, TargetSection] = Field(min_length=1)
    split: SplitSection = SplitSection()
    network: NetworkSection = NetworkSection()
    training: TrainingSection = TrainingSection()
    optimizer: OptimizerSection | None = None
    logging: LoggingSection | None = None
    sweep: dict[str, list[object]] = {}
    import_from: Path | None = None

    @model_validator(mode="after")
    def _check_weight_decay(self) -> Self:
        if self.optimizer and self.training.weight_decay is not None:
            raise ValueError(
                "training.weight_decay belongs to the default optimiser. With [optimizer], set "
                "optimizer.arguments.weight_decay."
            )
        return self

    def list_model_imports(self) -> list[str]:
        """The import paths that a saved model needs: those of its families and its network."""
        paths = (*(target.family for target in self.targets.values()), self.network.factory)
        return [path for path in paths if path and is_import_path(path)]

    @property
    def recipe(self) -> Keywords:
        return {name: getattr(self.training, name) for name in _RECIPE}

    def to_dict(self) -> Json:
        return self.model_dump(
            mode="json", exclude_none=True, exclude=None if self.sweep else {"sweep"}
        )

    def to_portable(self) -> Config:
        """A copy for sharing, which names no directory."""
        data = self.data.model_copy(update={"path": self.data.path and Path(self.data.path.name)})
        return self.model_copy(update={"data": data, "import_from": None})

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())

    def apply_overrides(self, overrides: Json) -> Config:
        return build_config(self.to_dict(), overrides)


def flatten_config(values: Json, prefix: str = "") -> Json:
    """Nested tables as dotted keys."""
    pairs = (
        flatten_config(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v}
        for k, v in values.items()
    )
    return {key: value for pair in pairs for key, value in pair.items()}


def parse_overrides(assignments: Iterable[str]) -> Json:
    """KEY=VALUE pairs. A value is TOML, or else plain text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set needs KEY=VALUE, such as training.seed=1, not {assignment!r}.")
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key.strip()] = text
    return overrides


def build_config(values: Json, overrides: Json) -> Config:
    """A validated config from its tables and from overrides by dotted key."""
    values = copy.deepcopy(values)
    for key, value in overrides.items():
        section, _, rest = key.partition(".")
        # A target's name, and a key to sweep, may hold dots.
        parts = {"targets": rest.rpartition(".")[::2], "sweep": [rest]}.get(
            section, rest.split(".")
        )
        *path, last = [section, *filter(None, parts)]
        table = values
        for name in path:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise ValueError(f"Cannot set {key}: {name} is not a table.")
        table[last] = value
    if isinstance(values.get("sweep"), dict):
        values["sweep"] = flatten_config(values["sweep"])
    try:
        config = Config(**values)
    except ValidationError as error:
        messages = (
            f"{'.'.join(map(str, e['loc'])) or 'the top level'}: "
            f"{e['msg'].removeprefix('Value error, ')}"
            for e in error.errors()
        )
        raise ValueError(f"In the config, at {'; at '.join(messages)}") from None
    Recipe(**config.recipe)
    data_path, directory = (p and p.resolve() for p in (config.data.path, config.import_from))
    data = config.data.model_copy(update={"path": data_path})
    return config.model_copy(update={"data": data, "import_from": directory})


def read_config(path: Path, overrides: Json) -> Config:
    """The file's paths are relative to its directory; those in `overrides`, to the current one."""
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None
    if isinstance(data := values.get("data"), dict) and isinstance(data.get("path"), str):
        data["path"] = str(path.parent / data["path"])
    if isinstance(directory := values.get("import_from", "."), str):
        values["import_from"] = str(path.parent / directory)
    return build_config(values, overrides)
