"""Logging a fit's history: as JSON lines, to TensorBoard, and to the user's callback."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxnll.cli.components import build_callback, import_summary_writer
from jaxnll.cli.config import Config
from jaxnll.cli.metrics import to_json
from jaxnll.cli.output_directory import EVENTS_FILE, HISTORY_FILE, OutputDirectory
from jaxnll.training.checkpoints import History
from jaxnll.training.trainer import Callback


def _write_scalars(writer: Any, record: dict[str, float]) -> None:
    for name in record.keys() - {"step"}:
        writer.add_scalar(name, record[name], record["step"])


@contextmanager
def open_history_log(config: Config, output: OutputDirectory, stage: str) -> Iterator[Callback]:
    """Yield `fit`'s callback for one training stage. Only the first host logs."""
    if jax.process_index():
        yield lambda _: None
        return
    callback, writer = build_callback(config, output.path), None

    def log_record(record: dict[str, float]) -> None:
        with (output.work_directory / HISTORY_FILE).open("a") as file:
            print(to_json(record, None), file=file)
        if writer:
            _write_scalars(writer, record)
            writer.flush()
        if callback:
            callback(record)

    with ExitStack() as stack:
        if config.logging and config.logging.tensorboard:
            directory = output.work_directory / "tensorboard" / stage
            writer = stack.enter_context(import_summary_writer()(str(directory)))
        yield log_record


def write_events_file(directory: Path, history: History) -> None:
    """Write a whole history, so that a resumed run repeats no step."""
    with import_summary_writer()(str(directory)) as writer:
        for record in history:
            _write_scalars(writer, record)
    (path,) = directory.glob("events.out.tfevents.*")
    path.replace(directory / EVENTS_FILE)
