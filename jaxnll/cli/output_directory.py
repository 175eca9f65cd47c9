"""A run's output directory, which is updated atomically.

A fit locks the directory, works in its `in-progress` subdirectory, and then publishes the finished
files. Files that jaxnll did not write are never modified.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import jax
import numpy as np
from filelock import FileLock, Timeout

from jaxnll.checks import Json
from jaxnll.files import write_atomically
from jaxnll.models.schema import MODEL_FILE
from jaxnll.training.sharding import all_gather_arrays

WORK_DIRECTORY = "in-progress"
# Either file identifies a work directory. Some platforms delete the lock file on release.
LOCK_FILE, MARKER_FILE = "jaxnll.lock", "jaxnll.marker"
CONFIG_FILE, HISTORY_FILE, METRICS_FILE, REPORT_FILE = (
    "config.toml",
    "history.jsonl",
    "metrics.json",
    "report.html",
)
EVENTS_FILE = "events.out.tfevents.jaxnll"
RUN_FILES = (MODEL_FILE, CONFIG_FILE, HISTORY_FILE, REPORT_FILE, METRICS_FILE, EVENTS_FILE)
SWEEP_FILE = "sweep.csv"
# By training stage, where its model is saved in the work directory until the run is published.
STAGE_MODEL_FILES = {"steps": MODEL_FILE, "refit": "refit.safetensors"}
# Marker files for the two phases of publishing. A bucket mount cannot rename a directory.
COMMITTED_FILE, MOVING_FILE = "committed", "moving"


@dataclass(frozen=True)
class OutputDirectory:
    """A directory that this process has locked, with the --overwrite and --resume flags."""

    path: Path
    overwrite: bool
    resume: bool

    @property
    def work_directory(self) -> Path:
        """Holds the config, history, checkpoints and models of the run in progress."""
        return self.path / WORK_DIRECTORY

    @property
    def staging_directory(self) -> Path:
        """Holds the files to publish."""
        return self.work_directory / "draft"

    @property
    def has_started(self) -> bool:
        return (self.work_directory / CONFIG_FILE).exists()

    def clear_work_directory(self) -> None:
        # The config goes first, so that a partly cleared directory is never resumed.
        (self.work_directory / CONFIG_FILE).unlink(missing_ok=True)
        for entry in self.work_directory.iterdir():
            if entry.name not in (LOCK_FILE, MARKER_FILE):
                _remove_path(entry)

    def publish(self) -> None:
        """Replace the directory's run with the files in the staging directory."""
        _check_no_user_files(self.path, _list_files(self.staging_directory))
        (self.work_directory / COMMITTED_FILE).touch()
        _finish_publishing(self.path)


def read_metrics(directory: Path) -> Json | None:
    """The metrics of the run in `directory`, or None if it contains no run."""
    with suppress(OSError, ValueError, TypeError):
        metrics = json.loads((directory / METRICS_FILE).read_text("utf-8"))
        if {"families", "training"} <= set(metrics) and (directory / MODEL_FILE).exists():
            return metrics
    return None


def _list_sweep_runs(directory: Path) -> list[Path]:
    return [entry for entry in directory.iterdir() if entry.name.isdigit() and entry.is_dir()]


def list_run_files(directory: Path) -> set[Path]:
    """The files of the run or sweep in `directory`, as relative paths."""
    runs = [run for run in (directory, *_list_sweep_runs(directory)) if read_metrics(run)]
    files = {run.relative_to(directory) / name for run in runs for name in RUN_FILES}
    with suppress(OSError):
        if directory / "1" in runs and (directory / SWEEP_FILE).read_bytes().startswith(b"run,"):
            files.add(Path(SWEEP_FILE))
    return {file for file in files if (directory / file).is_file()}


def list_model_files(output: OutputDirectory) -> list[Path]:
    """The published and unpublished models of a run, or of each run of a sweep."""
    sweeps = [path for path in (output.path, output.staging_directory) if path.is_dir()]
    runs = [output.path, *(run for sweep in sweeps for run in sorted(_list_sweep_runs(sweep)))]
    names = [Path(MODEL_FILE), *(Path(WORK_DIRECTORY, name) for name in STAGE_MODEL_FILES.values())]
    paths = (run / name for run in runs for name in names)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _is_work_directory(work_directory: Path) -> bool:
    return (work_directory / LOCK_FILE).exists() or (work_directory / MARKER_FILE).exists()


def _contains_run(directory: Path) -> bool:
    """Whether `directory` contains a published or started run or sweep."""
    work_directories = (run / WORK_DIRECTORY for run in (directory, *_list_sweep_runs(directory)))
    return bool(list_run_files(directory)) or any(
        _is_work_directory(path) and (path / CONFIG_FILE).exists() for path in work_directories
    )


def _list_files(directory: Path) -> set[Path]:
    return {file.relative_to(directory) for file in directory.rglob("*") if file.is_file()}


def _check_no_user_files(directory: Path, names: set[Path]) -> None:
    for name in sorted(names - list_run_files(directory)):
        if (directory / name).exists():
            raise FileExistsError(
                f"{directory / name} is not part of a run, and would be overwritten. Move it, or "
                "choose another --out."
            )


def _check_overwrite_allowed(output: OutputDirectory) -> None:
    path = output.path
    if _contains_run(path):
        _check_no_user_files(path, set(map(Path, (*RUN_FILES, SWEEP_FILE))))
        if not (output.overwrite or output.resume):
            raise FileExistsError(
                f"{path} is not empty. Choose another --out, or pass --overwrite or --resume."
            )
    elif any(
        file.is_file() and not file.name.startswith(".") and not _is_work_file(file)
        for file in path.rglob("*")
    ):
        raise FileExistsError(f"{path} is not empty, and holds no run. Choose another --out.")


def _is_work_file(file: Path) -> bool:
    return file.parent.name == WORK_DIRECTORY and _is_work_directory(file.parent)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _replace_with_symlink(name: Path, target: Path, work_directory: Path) -> None:
    """Atomically replace the file at `name`, if any, with a symbolic link to `target`."""
    link = work_directory / "link"
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(target, name.parent))
    link.replace(name)


def _switch_symlinks(directory: Path) -> None:
    """Replace each run file with a link through `current`, then point `current` at the new run.

    No system call replaces several files, and `directory` may be a mount point or contain the
    user's files. Until the last line a reader sees only the old run, and then only the new one.
    """
    work_directory = directory / WORK_DIRECTORY
    old, new, current = work_directory / "old", work_directory / "draft", work_directory / "current"
    replaced = list_run_files(directory)
    for name in replaced:
        if (directory / name).resolve() != (old / name).resolve():
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(directory / name, old / name)
    _replace_with_symlink(current, old, work_directory)
    for name in sorted(replaced | _list_files(new)):
        (directory / name).parent.mkdir(exist_ok=True)
        _replace_with_symlink(directory / name, current / name, work_directory)
    _replace_with_symlink(current, new, work_directory)


def _remove_old_run(directory: Path) -> None:
    """Expose the new run through links, and delete the old files that it does not replace."""
    work_directory = directory / WORK_DIRECTORY
    if (work_directory / "current").resolve() != (work_directory / "draft").resolve():
        # Without symbolic links, the later file moves still publish the complete run.
        with suppress(OSError):
            _switch_symlinks(directory)
    stale = _list_files(work_directory / "old") - _list_files(work_directory / "draft")
    for name in stale:
        (directory / name).unlink(missing_ok=True)
    for run in _list_sweep_runs(directory):
        if _is_work_directory(run / WORK_DIRECTORY):
            shutil.rmtree(run / WORK_DIRECTORY)
        if not any(run.iterdir()) and any(name.parent.name == run.name for name in stale):
            run.rmdir()
    _remove_path(work_directory / "old")


def _finish_publishing(directory: Path) -> None:
    """Each step is idempotent, so the next lock holder completes what a killed process began."""
    work_directory = directory / WORK_DIRECTORY
    new = work_directory / "draft"
    if (work_directory / COMMITTED_FILE).exists():
        _remove_old_run(directory)
        # A repeated removal would mistake the files already moved for the old run's.
        (work_directory / COMMITTED_FILE).replace(work_directory / MOVING_FILE)
    if (work_directory / MOVING_FILE).exists():
        for name in sorted(_list_files(new)):
            (directory / name).parent.mkdir(exist_ok=True)
            (new / name).replace(directory / name)
        for path in (work_directory / "current", new, work_directory / MOVING_FILE):
            _remove_path(path)


def _check_file_system(output: OutputDirectory) -> None:
    """Try the file operations that a run needs, so that none of them first fails after training."""
    source, destination = (
        output.work_directory / "probe" / "file",
        output.work_directory / "probe-file",
    )
    try:
        (output.work_directory / MARKER_FILE).touch()
        source.parent.mkdir(exist_ok=True)
        write_atomically(source, b"probe")
        write_atomically(destination, b"probe")
        source.replace(destination)
        destination.unlink()
        shutil.rmtree(source.parent)
    except OSError as error:
        raise OSError(
            f"--out {output.path} cannot hold a run: writing, renaming or deleting a file there "
            f"failed with {error}. Choose another --out, and copy the finished run."
        ) from error


@contextmanager
def _acquire_lock(output: OutputDirectory) -> Iterator[None]:
    path, work_directory = output.path, output.work_directory
    if path.is_file():
        raise FileExistsError(f"{path} is a file. Choose another --out.")
    if (
        work_directory.exists()
        and not _is_work_directory(work_directory)
        and (work_directory.is_file() or any(work_directory.iterdir()))
    ):
        raise FileExistsError(
            f"{work_directory} is not part of a run. Move it, or choose another --out."
        )
    work_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work_directory / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(
            f"Another fit is writing to {path}. Wait for it, or choose another --out."
        ) from None
    with lock:
        try:
            _check_file_system(output)
            _finish_publishing(path)
            if not output.has_started:
                output.clear_work_directory()
            _check_overwrite_allowed(output)
            yield
        finally:
            _clean_work_directory(output)


def _clean_work_directory(output: OutputDirectory) -> None:
    """Delete the work directory unless it is resumable, and the output directory if it is empty."""
    resumable = (
        *STAGE_MODEL_FILES,
        *STAGE_MODEL_FILES.values(),
        COMMITTED_FILE,
        MOVING_FILE,
        "draft/1",
    )
    if any((output.work_directory / name).exists() for name in resumable):
        return
    with suppress(OSError):
        output.clear_work_directory()
        (output.work_directory / MARKER_FILE).unlink(missing_ok=True)
        (output.work_directory / LOCK_FILE).unlink()
        output.work_directory.rmdir()
        output.path.rmdir()


def run_on_first_host(action: Callable[[], object]) -> bool:
    """Call `action` on the first host. All hosts return its truth value, or all raise."""
    status = np.int8(-1)
    try:
        if jax.process_index() == 0:
            status = np.int8(bool(action()))
    finally:
        status = all_gather_arrays(status)[0]
    if status < 0:
        raise OSError("The first host could not use --out. See its error message.")
    return bool(status)


@contextmanager
def lock_output_directory(
    path: Path, *, overwrite: bool = False, resume: bool = False
) -> Iterator[OutputDirectory]:
    """Lock `path` for this process, creating it if needed.

    Raises:
        FileExistsError: If it is locked, holds a run and neither flag is set, or holds other files.
    """
    output = OutputDirectory(path, overwrite, resume)
    with ExitStack() as stack:
        run_on_first_host(lambda: stack.enter_context(_acquire_lock(output)))
        yield output


def create_output_directory(name: Path) -> Path:
    """Create and return `name`, or else name-2, name-3, ... The path is unique across processes."""
    for number in count(1):
        path = name.with_name(f"{name.name}-{number}") if number > 1 else name
        if not os.path.lexists(path):
            name.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
    return path
