"""Opening a saved run, and scoring it on another table."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jaxnll.checks import Json
from jaxnll.cli.components import add_import_directory, build_network
from jaxnll.cli.config import Config, build_config
from jaxnll.cli.fitting import HeldOutPredictions, count_unexpected_values
from jaxnll.cli.metrics import compute_test_scores, list_remarks
from jaxnll.cli.reading import list_reading_notes, open_data, read_rows
from jaxnll.cli.targets import RunTargets
from jaxnll.data.cell_formats import ColumnFormat
from jaxnll.data.files.cells import Conventions
from jaxnll.data.files.table import Kinds
from jaxnll.data.labels import MISSING_LABELS
from jaxnll.imports import is_import_path
from jaxnll.models.model import Model
from jaxnll.models.schema import MODEL_FILE
from jaxnll.models.storage import read_model_file
from jaxnll.tabular.loading import load
from jaxnll.training.rows import Rows
from jaxnll.warnings import UnseenCategoryWarning


class SavedRun(NamedTuple):
    """A model, its config as changed for a new file, and how to read each feature."""

    model: Model
    config: Config
    kinds: Kinds

    @property
    def targets(self) -> RunTargets:
        return RunTargets(self.config.targets)

    @property
    def conventions(self) -> Conventions:
        """The config's reading options, with the formats of the training table if it has them."""
        records = self.model.extras.get("column_formats")
        formats = records and {name: ColumnFormat(**record) for name, record in records.items()}
        return replace(self.config.data.conventions, trained_formats=formats)


def read_extras(path: Path) -> Json:
    """The `extras` of a model file, or of an output directory's. Nothing is imported."""
    return read_model_file(path / MODEL_FILE if path.is_dir() else path)[0]["extras"]


def load_model(path: Path, config: Config) -> Model:
    """Load a run's model, importing the families and the network that its `config` names."""
    network = build_network(config) if config.network.factory else None
    has_imported_family = any(is_import_path(spec.family) for spec in config.targets.values())
    family = RunTargets(config.targets).build_family() if has_imported_family else None
    return load(path, network=network, family=family)


def open_run(path: Path, source: Path, overrides: Json, import_from: Path | None) -> SavedRun:
    """Open a run for the file or loader `source`. Code is imported only if `import_from` is set."""
    if (saved := read_extras(path).get("config")) is None:
        raise ValueError(
            f"The model in {path} was saved from Python. Use jaxnll.load and predict there."
        )
    loader = str(source) if is_import_path(str(source)) and not source.exists() else None
    is_same_loader = loader and loader == saved["data"].get("loader")
    data = {
        "data.path": None if loader else source,
        "data.loader": loader,
        "data.arguments": saved["data"].get("arguments") if is_same_loader else None,
    }
    config = build_config(saved, overrides | data)
    if imports := config.list_model_imports() + ([loader] if loader else []):
        if import_from is None:
            raise ValueError(
                f"This command must import and run {', '.join(imports)}. If you trust that code, "
                "pass --import-from with the directory that holds it."
            )
        add_import_directory(import_from.resolve())
    model = load_model(path, config)
    if not getattr(model.encoder, "columns", None):
        return SavedRun(model, config, dict.fromkeys(config.data.features or (), "array"))
    kinds = {column.name: str(column.kind) for column in model.encoder.columns}
    for column in model.encoder.text_columns:
        if any(level.lower() in MISSING_LABELS for level in column.levels):
            kinds[column.name] = "label"
    return SavedRun(model, config, kinds)


def read_labelled_rows(run: SavedRun) -> tuple[Rows, list[str]]:
    """The rows of a file that has the targets, and notes on reading them."""
    data = run.config.data
    with open_data(data, run.conventions) as table:
        rows = read_rows(table, run.config, run.kinds)
        notes = list_reading_notes(table, run.config, run.kinds)
    if not rows.is_scored.any():
        raise ValueError(f"No row of {table.path} has a target. Use `jaxnll predict`.")
    unexpected = count_unexpected_values(run.model, rows.x)
    unexpected.pop(UnseenCategoryWarning, None)
    return rows, [*notes, *(str(warning(counts)) for warning, counts in unexpected.items())]


def evaluate_rows(run: SavedRun, rows: Rows) -> Json:
    predictions = HeldOutPredictions.from_model(run.model, rows)
    metrics = compute_test_scores(run.targets, predictions) | {
        "families": {name: spec.family for name, spec in run.config.targets.items()},
        "unseen_categories": count_unexpected_values(run.model, rows.x).get(
            UnseenCategoryWarning, {}
        ),
    }
    return metrics | {"remarks": list_remarks(metrics, run.targets, predictions)}
