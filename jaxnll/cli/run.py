"""One run: from a config to an output directory with the model, metrics and report."""

import dataclasses
import json
import shutil
import time
from pathlib import Path

import jax
import numpy as np

from jaxnll.checks import Json
from jaxnll.cli.analysis import analyze_model
from jaxnll.cli.components import check_components, hash_sources
from jaxnll.cli.config import Config, build_config, flatten_config, read_config
from jaxnll.cli.dataset import Dataset
from jaxnll.cli.fitting import attach_config, fit_dataset, resolve_dataset
from jaxnll.cli.history import open_history_log, write_events_file
from jaxnll.cli.interrupts import propagate_interrupts
from jaxnll.cli.metrics import to_json
from jaxnll.cli.output_directory import (
    CONFIG_FILE,
    HISTORY_FILE,
    METRICS_FILE,
    REPORT_FILE,
    STAGE_MODEL_FILES,
    OutputDirectory,
    list_run_files,
    read_metrics,
    run_on_first_host,
)
from jaxnll.cli.reading import open_data
from jaxnll.cli.recovery import save_models_on_failure
from jaxnll.cli.saved_run import load_model, read_extras
from jaxnll.cli.terminal import log_message
from jaxnll.files import write_atomically
from jaxnll.models.model import Model
from jaxnll.models.schema import MODEL_FILE
from jaxnll.training.checkpoints import check_settings_unchanged

SOURCES_FILE = "sources.json"


def execute_run(config: Config, output: OutputDirectory) -> Json | None:
    """Fit, test and publish one run. Returns its metrics on the first host, and None on others."""
    is_first_host = jax.process_index() == 0
    check_components(config)
    with open_data(config.data) as table:
        dataset, sources = Dataset(table, config), hash_sources(config)
        request = extract_settings(dataset.config) | {
            "the data's checksum": dataset.compute_checksum()
        }
        request |= sources
        if run_on_first_host(lambda: _is_finished(output, dataset.config, request)):
            log_message(f"{output.path} is finished already; --overwrite fits it again.")
            return read_metrics(output.path) if is_first_host else None
        if config.split.folds:
            dataset.create_folds()  # Raises for too few groups or times, before any training.
        notes = dataset.list_notes()
        if not dataset.is_streamed and (
            unscored_count := np.count_nonzero(~dataset.sample.rows.is_scored)
        ):
            notes.append(
                f"Left out {unscored_count:,} row(s) that have no target, or a weight of 0."
            )
        for note in notes if is_first_host else ():
            log_message(note)
        run_on_first_host(lambda: start_run(output, dataset.config, sources))
        start_time = time.perf_counter()
        dataset, tested_model = _fit_stage(dataset, output, "steps", request)
        if (choice := tested_model.summary.get("choice")) and is_first_host:
            notes.append(choice)
            log_message(choice)
        model = tested_model
        split = dataset.config.split
        if (
            split.refit
            and split.test
            and not split.folds
            and not tested_model.summary["interrupted"]
        ):
            log_message("Fitting again, to all rows.")
            _, model = _fit_stage(dataset, output, "refit", request)
        seconds = time.perf_counter() - start_time
        if not is_first_host:
            return None
        if model.summary["interrupted"] and _contains_finished_run(output.path):
            log_message(f"{output.path} keeps its previous run; --resume continues the new one.")
            raise KeyboardInterrupt
        if split.folds:
            log_message(f"Testing in {split.folds} folds.")
        with propagate_interrupts():
            metrics = _write_run_files(
                dataset, tested_model, model, output.staging_directory, request, notes, seconds
            )
    output.publish()
    if not model.summary["interrupted"]:
        output.clear_work_directory()
    return metrics


def extract_settings(config: Config) -> Json:
    """The flattened settings that must match for two configs to describe the same run."""
    ignored = ("data.path", "training.checkpoint_every", "import_from", "logging.")
    settings = flatten_config(config.to_dict())
    return {key: value for key, value in settings.items() if not key.startswith(ignored)}


def start_run(output: OutputDirectory, config: Config, sources: Json) -> None:
    """Reset the work directory or, when resuming, check that its settings and sources match."""
    config_path, sources_path = (output.work_directory / n for n in (CONFIG_FILE, SOURCES_FILE))
    if output.resume and output.has_started:
        previous = extract_settings(read_config(config_path, {}))
        previous |= json.loads(sources_path.read_text()) if sources_path.exists() else {}
        check_settings_unchanged(output.path, previous, extract_settings(config) | sources)
    else:
        output.clear_work_directory()
        write_atomically(sources_path, json.dumps(sources).encode())
        write_atomically(config_path, config.to_toml().encode())


def _contains_finished_run(path: Path) -> bool:
    metrics = read_metrics(path)
    return not metrics["training"]["interrupted"] if metrics else bool(list_run_files(path))


def _is_finished(output: OutputDirectory, config: Config, request: Json) -> bool:
    """Whether --resume has nothing to do. Raises if the finished run has other data or settings."""
    if output.overwrite or not output.resume or output.has_started:
        return False
    if not _contains_finished_run(output.path):
        return False
    if not read_metrics(output.path):
        raise ValueError(f"{output.path} holds a sweep. Pass --overwrite, or choose another --out.")
    resolved = extract_settings(read_config(output.path / CONFIG_FILE, {}))
    previous = read_extras(output.path).get("request", {})
    # The run's resolved config.toml describes the same run as the original request.
    matching = {key: value for key, value in request.items() if resolved.get(key) == value}
    check_settings_unchanged(output.path, previous | matching, request)
    return True


def _fit_stage(
    dataset: Dataset, output: OutputDirectory, stage: str, request: Json
) -> tuple[Dataset, Model]:
    """Train one stage and save its model, or load it. Also returns the resolved dataset."""
    path = output.work_directory / STAGE_MODEL_FILES[stage]
    if run_on_first_host(path.exists):
        extras = read_extras(path)
        check_settings_unchanged(output.path, extras["request"], request)
        model = load_model(path, build_config(extras["config"], {}))
        if not model.summary["interrupted"]:
            return resolve_dataset(dataset, model), dataclasses.replace(model, classes=None)
    with open_history_log(dataset.config, output, stage) as callback:
        model = fit_dataset(
            dataset,
            include_test_rows=stage == "refit",
            callback=callback,
            checkpoints=output.work_directory / stage,
            checkpoint_every=dataset.config.training.checkpoint_every,
            resume=output.resume,
        )
    with save_models_on_failure() as unsaved:
        unsaved.append(model)
        dataset = resolve_dataset(dataset, model)
        unsaved[0] = attach_config(dataset, model, request=request)
        run_on_first_host(lambda: unsaved[0].save(path, overwrite=True))
    return dataset, model


def _write_run_files(
    dataset: Dataset,
    tested_model: Model,
    model: Model,
    staging_directory: Path,
    request: Json,
    notes: list[str],
    seconds: float,
) -> Json:
    """Stage the run's files. `model` is saved; `tested_model` was fitted without the test rows."""
    from jaxnll.cli.report import render_report  # Matplotlib is slow to import.

    config = dataset.config
    analysis = analyze_model(dataset, tested_model)
    summary_keys = ("rows", "missing_targets", "best_step", "interrupted")
    training = {key: model.summary[key] for key in summary_keys} | {
        "all_rows": model is not tested_model or not config.split.test or bool(config.split.folds),
        "seconds": round(seconds, 2),
    }
    metrics = analysis.metrics | {"training": training}
    files = {
        CONFIG_FILE: config.to_toml(),
        HISTORY_FILE: "".join(to_json(record, None) + "\n" for record in model.history),
        REPORT_FILE: render_report(dataset, model, metrics, analysis, notes),
        METRICS_FILE: to_json(metrics),
    }
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    saved = attach_config(dataset, model, request=request, conformity=analysis.conformity)
    saved.save(staging_directory / MODEL_FILE)
    if config.logging and config.logging.tensorboard:
        write_events_file(staging_directory, model.history)
    for name, text in files.items():
        write_atomically(staging_directory / name, text.encode())
    return metrics
