"""Keeping trained models on disk when a command fails, and reporting their paths."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxnll.cli.output_directory import WORK_DIRECTORY, OutputDirectory, list_model_files
from jaxnll.cli.terminal import log_message
from jaxnll.models.model import Model
from jaxnll.models.schema import MODEL_FILE


@contextmanager
def save_models_on_failure() -> Iterator[list[Model]]:
    """Yield a list. If the block raises, each model in it is saved in a temporary directory."""
    models: list[Model] = []
    try:
        yield models
    except BaseException:
        for model in models:
            try:
                path = Path(tempfile.mkdtemp(prefix="jaxnll-"), MODEL_FILE)
                model.save(path)
                log_message(f"The trained {model.family} model is saved in {path}")
            except OSError as error:
                log_message(f"The trained {model.family} model could not be saved: {error}")
        raise


@contextmanager
def report_models_on_failure(output: OutputDirectory) -> Iterator[None]:
    """If the block raises, print the path of each model except those published before it began."""

    def get_versions() -> list[tuple[Path, int]]:
        with suppress(OSError):
            return [(path, path.stat().st_mtime_ns) for path in list_model_files(output)]
        return []

    previous = {
        (path, modified)
        for path, modified in get_versions()
        if WORK_DIRECTORY not in path.relative_to(output.path).parts
    }
    try:
        yield
    except BaseException:
        paths = [path for path, modified in get_versions() if (path, modified) not in previous]
        for path in paths:
            log_message(f"The trained model is saved in {path}")
        if paths:
            log_message(
                f"To complete the run, repeat the command with --out {output.path} --resume."
            )
        raise
