"""Checkpoints of a fit in progress, written by Orbax."""

import json
import re
import time
from functools import cached_property
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.checks import Json

if TYPE_CHECKING:
    from orbax.checkpoint import CheckpointManager

History = list[dict[str, float]]


def _import_orbax() -> ModuleType:
    """Import on first use: it takes a second, and most fits end before a checkpoint is due."""
    return import_module("orbax.checkpoint")


def check_local_path(directory: str | PathLike[str] | None) -> None:
    # A `Path` has already lost the second slash of gs://.
    if re.match(r"[A-Za-z][\w+.-]+:/", str(directory)):
        raise ValueError(
            f"checkpoints is the URL {directory}, expected a directory of the file system. Mount "
            "the bucket, and pass a directory in it."
        )


def check_settings_unchanged(directory: Path, previous: Json, current: Json) -> None:
    """Raise a `ValueError` that lists each setting that differs between the two dicts."""
    changes = [
        f"{name} was {previous.get(name)} and is {current.get(name)}"
        for name in current | previous
        if previous.get(name) != current.get(name)
    ]
    if changes:
        raise ValueError(
            f"Cannot resume from {directory}: {'; '.join(changes)}. Restore those settings, or "
            "start a new run."
        )


class CheckpointStore:
    """A directory that holds the latest state of one fit.

    Args:
        directory: Its path, which all hosts share.
        identity: The settings and checksums that must match to resume.
        interval_seconds: The time after which another checkpoint is due.
    """

    def __init__(
        self, directory: str | PathLike[str], identity: Json, interval_seconds: float
    ) -> None:
        self.directory, self.interval_seconds = Path(directory).resolve(), interval_seconds
        self.identity = json.loads(json.dumps(identity, default=lambda number: number.item()))
        self.last_save_time = time.monotonic()

    @cached_property
    def manager(self) -> CheckpointManager:
        # A commit file marks a complete checkpoint, since a bucket mount cannot rename directories.
        mode = _import_orbax().options.AtomicityMode.COMMIT_FILE
        options = _import_orbax().CheckpointManagerOptions(
            max_to_keep=2,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
            atomicity_options=_import_orbax().options.AtomicityOptions(mode),
        )
        return _import_orbax().CheckpointManager(self.directory, options=options)

    def restore(self, template: PyTree, resume: bool) -> tuple[PyTree, History] | None:
        """The latest arrays, with the structure of `template`, and the history; or None."""
        if not self.directory.exists() or (step := self.manager.latest_step()) is None:
            return None
        if not resume:
            raise FileExistsError(
                f"{self.directory} holds a checkpoint. Resume from it, or use another directory."
            )
        record = self.manager.restore(
            step, args=_import_orbax().args.Composite(record=_import_orbax().args.JsonRestore())
        ).record
        check_settings_unchanged(self.directory, record["identity"], self.identity)
        leaves, structure = jax.tree.flatten(template)
        arrays = _import_orbax().args.StandardRestore(_index_leaves(leaves))
        restored = self.manager.restore(
            step, args=_import_orbax().args.Composite(arrays=arrays)
        ).arrays
        return jax.tree.unflatten(
            structure, [restored.get(str(i), leaf) for i, leaf in enumerate(leaves)]
        ), record["history"]

    def is_due(self) -> bool:
        return time.monotonic() - self.last_save_time >= self.interval_seconds

    def save(self, step: int, arrays: PyTree, history: History) -> None:
        if step == self.manager.latest_step():
            return
        items = _import_orbax().args.Composite(
            arrays=_import_orbax().args.StandardSave(_index_leaves(jax.tree.leaves(arrays))),
            record=_import_orbax().args.JsonSave({"identity": self.identity, "history": history}),
        )
        try:
            self.manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not write a checkpoint to {self.directory}: {str(error)[:200]}. The last "
                "one is intact; free some space and resume."
            ) from error
        self.last_save_time = time.monotonic()


def _index_leaves(leaves: list[jax.Array]) -> dict[str, jax.Array]:
    """The leaves by index, except those of size 0, which Orbax rejects."""
    return {str(i): leaf for i, leaf in enumerate(leaves) if np.prod(leaf.shape)}
