"""The model file: safetensors, with one JSON document as its metadata. Nothing in it is run."""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from jaxnll.files import write_atomically
from jaxnll.models.migrations import MIGRATIONS
from jaxnll.models.schema import FORMAT_VERSION, Arrays, ModelRecord


class DamagedFileError(ValueError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(
            f"{path} is truncated, damaged or not a jaxnll model ({reason}). Copy or fit it again."
        )


def write_model_file(path: Path, record: ModelRecord, arrays: Arrays) -> None:
    text = json.dumps(record, default=lambda array: array.tolist())
    # safetensors reads an array's memory as if it were contiguous.
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    metadata = {"jaxnll": text, "sha256": _compute_checksum(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_model_file(path: Path) -> tuple[ModelRecord, Arrays]:
    """What a file of any known format holds, in the current format."""
    if not path.exists():
        raise FileNotFoundError(f"There is no model at {path}.")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        record = json.loads(metadata["jaxnll"])
        version = record["version"]
        has_checksum = len(metadata) > 1 or 1 < version <= FORMAT_VERSION
        if has_checksum and metadata.get("sha256") != _compute_checksum(metadata["jaxnll"], arrays):
            raise ValueError("its checksum does not match")
        for old_version in range(version, FORMAT_VERSION):
            record, arrays = MIGRATIONS[old_version](record, arrays)
        if version <= FORMAT_VERSION and (missing := ModelRecord.__required_keys__ - set(record)):
            raise ValueError(f"it lacks {sorted(missing)}")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(path, error) from None
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxnll reads up to {FORMAT_VERSION}. "
            "Upgrade jaxnll."
        )
    return record, arrays


def _compute_checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
