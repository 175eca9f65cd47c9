"""From a model file to a `Model`."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from jaxnll.checks import Json
from jaxnll.families.base import Family
from jaxnll.models.model import Model
from jaxnll.models.preprocessor import Preprocessor
from jaxnll.models.schema import MODEL_FILE, Arrays, NetworkRecord
from jaxnll.models.serialization import (
    create_fitted_template,
    create_function_template,
    restore_ensemble,
    restore_family,
)
from jaxnll.models.standardizer import Standardizer
from jaxnll.models.storage import DamagedFileError, read_model_file
from jaxnll.networks.adapters import as_network
from jaxnll.networks.base import Network
from jaxnll.networks.mlp import MLP
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.network import TabularNetwork, create_architecture
from jaxnll.warnings import NetworkMismatchWarning, issue_warning

# The networks that a file can name, each from its settings.
BUILT_IN_NETWORKS: dict[str, Callable[[Json], Network]] = {
    "MLP": lambda settings: MLP(tuple(settings["hidden"]), settings["frequencies"]),
    "TabularNetwork": lambda settings: TabularNetwork(tuple(settings["hidden"])),
}


def load(
    path: str | PathLike[str],
    *,
    network: object = None,
    family: Family | None = None,
    params: PyTree = None,
    example: PyTree = None,
) -> Model:
    """Read a model that `Model.save` or `jaxnll fit` wrote. No code in the file is run.

    Args:
        path: The file, or a directory that holds model.safetensors.
        network: The module or factory that was given to `fit`, unless it is built in. For a model
            from a function, its `apply` or, if that was None, a module like its `params`.
        family: The family, if it is or holds one of your own.
        params: For a model from a function whose `params` are not plain dicts, lists and tuples:
            a pytree of the same structure. Its values are replaced.
        example: For a fit to inputs that are not plain dicts, lists and tuples: some of them.

    Returns:
        A model that predicts exactly as the saved one.
    """
    path = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    record, arrays = read_model_file(path)
    family = restore_family(path, record, family)
    encoder, member_count = (
        _restore_encoder(path, record["encoder"], arrays, example),
        record["members"],
    )
    if record["network"]["kind"] == "function":
        template = create_function_template(path, record["network"], family, network, params)
    else:
        network = _restore_network(path, record["network"], network)
        settings = member_count, record["shared"], record["mixed_precision"]
        architecture = create_architecture(network, encoder, family, *settings)
        x = encoder.create_example_row()
        template = create_fitted_template(architecture, member_count, arrays, x)
    arrays = {name: arrays[name] for name in arrays.keys() - encoder.to_arrays().keys()}
    return Model(
        encoder,
        restore_ensemble(path, arrays, template),
        record["offset"],
        record["classes"],
        record["history"],
        record["summary"],
        record["extras"],
    )


def _restore_encoder(path: Path, record: Any, arrays: Arrays, example: PyTree) -> Preprocessor:
    if record is None:
        return Preprocessor()
    if record["kind"] == "pytree":
        return Standardizer.from_record(record, example)
    try:
        return Encoder.from_record(record, arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(path, error) from None


def _restore_network(path: Path, record: NetworkRecord, module: object) -> Network:
    if module is not None:
        network = as_network(module)
        if (name := network.to_record()["name"]) != record["name"]:
            issue_warning(NetworkMismatchWarning(record["name"], name))
        return network
    if "settings" not in record or record["name"] not in BUILT_IN_NETWORKS:
        raise ValueError(f"{path} was fitted with a {record['name']} network. Pass it as network=.")
    return BUILT_IN_NETWORKS[record["name"]](record["settings"])
