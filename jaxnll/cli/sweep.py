"""Sweeps: a run for each combination of config values, summarised in one table."""

import csv
import io
import math
from itertools import product
from pathlib import Path

import numpy as np

from jaxnll.checks import Json
from jaxnll.cli.compare import check_has_test_rows
from jaxnll.cli.components import check_components
from jaxnll.cli.config import Config
from jaxnll.cli.output_directory import (
    SWEEP_FILE,
    OutputDirectory,
    list_run_files,
    lock_output_directory,
    read_metrics,
    run_on_first_host,
)
from jaxnll.cli.predict import escape_csv_formula
from jaxnll.cli.run import execute_run, start_run
from jaxnll.cli.terminal import TableRows, log_message
from jaxnll.files import write_atomically

MAX_RUN_COUNT = 1_000
SEED_KEYS = ("training.seed", "split.seed")


def execute_sweep(config: Config, output: OutputDirectory) -> TableRows:
    """Execute each combination in a numbered subdirectory. Returns a table row per run."""
    if not 0 < (run_count := math.prod(map(len, config.sweep.values()))) <= MAX_RUN_COUNT:
        raise ValueError(
            f"The sweep has {run_count:,} combinations. Expected 1 to {MAX_RUN_COUNT:,}."
        )
    settings = [
        dict(zip(config.sweep, values, strict=True)) for values in product(*config.sweep.values())
    ]
    configs = [config.apply_overrides(changes | {"sweep": {}}) for changes in settings]
    for run_config in configs:
        check_has_test_rows(run_config)
        check_components(run_config)
    is_staged = run_on_first_host(lambda: _start_staged_sweep(output, config))
    directory, rows = output.staging_directory if is_staged else output.path, []
    for number, (changes, run_config) in enumerate(zip(settings, configs, strict=True), 1):
        log_message(f"Run {number} of {run_count}: {changes}")
        with lock_output_directory(
            directory / str(number), overwrite=not output.resume, resume=output.resume
        ) as run_output:
            metrics = execute_run(run_config, run_output)
        if metrics and metrics["training"]["interrupted"]:
            raise KeyboardInterrupt
        if metrics:
            for remark in metrics.get("remarks", ()):
                log_message(remark)
            rows.append({"run": number, **changes, **_summarize_scores(metrics["test"])})
    if rows:
        _add_seed_means(config, rows)
        _write_csv(directory / SWEEP_FILE, rows)
        if is_staged:
            output.publish()
            output.clear_work_directory()
    return rows


def _start_staged_sweep(output: OutputDirectory, config: Config) -> bool:
    """Whether the sweep replaces a run, and so is built in the staging directory."""
    if (output.resume and output.has_started) or (output.overwrite and list_run_files(output.path)):
        start_run(output, config, {})
        return True
    if read_metrics(output.path):
        raise ValueError(
            f"{output.path} holds a single run. Pass --overwrite, or choose another --out."
        )
    return False


def _summarize_scores(test: Json) -> Json:
    parts = test["targets"].items()
    crps = {f"{name} crps": part["crps"] for name, part in parts if "crps" in part}
    return {"nll": float(test["nll"]), "nll_se": float(test["nll_se"]), **crps}


def _group_by_setting(config: Config, rows: TableRows) -> list[TableRows]:
    """The groups of two or more runs that differ only in their seeds."""
    groups: dict[str, TableRows] = {}
    for row in rows:
        setting = [row[key] for key in config.sweep if key not in SEED_KEYS]
        groups.setdefault(repr(setting), []).append(row)
    return [group for group in groups.values() if len(group) > 1]


def _add_seed_means(config: Config, rows: TableRows) -> None:
    for group in _group_by_setting(config, rows):
        values = np.array([row["nll"] for row in group])
        with np.errstate(invalid="ignore"):
            standard_error = values.std(ddof=1) / math.sqrt(len(values))
        for row in group:
            row |= {"mean_nll": float(values.mean()), "mean_nll_se": float(standard_error)}


def build_sweep_tables(config: Config, rows: TableRows) -> list[TableRows]:
    """A table with a row per run and, if seeds were swept, one with a row per setting."""
    means = ("mean_nll", "mean_nll_se")
    runs = [{key: row[key] for key in row if key not in means} for row in rows]
    settings = [
        {key: group[0][key] for key in config.sweep if key not in SEED_KEYS}
        | {"seeds": len(group)}
        | {key: group[0][key] for key in means}
        for group in _group_by_setting(config, rows)
    ]
    return [runs, settings] if settings else [runs]


def _write_csv(path: Path, rows: TableRows) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [names, *([row.get(name, "") for name in names] for row in rows)]
    csv.writer(text := io.StringIO()).writerows(
        [escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in cell_row]
        for cell_row in cells
    )
    write_atomically(path, text.getvalue().encode())
