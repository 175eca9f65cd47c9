"""The network, optimiser and callback that a config names, built in or imported."""

import hashlib
import json
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

import optax

from jaxnll.checks import Json, Keywords
from jaxnll.cli.config import Config
from jaxnll.data.target_columns import resolve_family
from jaxnll.imports import (
    check_signature,
    get_signature,
    import_object,
    is_import_path,
    report_user_errors,
)
from jaxnll.networks.adapters import as_network
from jaxnll.networks.base import Network
from jaxnll.networks.mlp import MLP
from jaxnll.tabular.network import TabularNetwork
from jaxnll.training.optimizer import Optimizer
from jaxnll.training.trainer import Callback

# A network factory's parameter of one of these names gets each member's random key.
KEY_PARAMETERS = ("key", "rng", "rngs")
# What `fit` may pass to a module besides its inputs.
MODE_PARAMETERS = ("train", "training", "deterministic", "key")


def add_import_directory(directory: Path | None) -> None:
    """Search `directory`, by default the current one, for a user's modules."""
    if (entry := str(directory or Path.cwd())) not in sys.path[:1]:
        sys.path.insert(0, entry)
    invalidate_caches()


def check_components(config: Config) -> None:
    """Import all that `config` names, and raise a `ValueError` for a wrong path or signature."""
    has_plugins = config.data.loader or config.optimizer or config.logging
    if has_plugins or config.list_model_imports():
        add_import_directory(config.import_from)
    for target in config.targets.values():
        if target.family and is_import_path(target.family):
            resolve_family(target.family)
    if path := config.data.loader:
        check_signature(path, import_object(path), **config.data.arguments or {})
    if config.logging and config.logging.tensorboard:
        import_summary_writer()
    build_callback(config, None)
    build_optimizer(config)
    build_network(config)


def hash_sources(config: Config) -> Json:
    """A hash of each module that defines the run's families, network or optimiser."""
    paths = [*config.list_model_imports(), config.optimizer and config.optimizer.name]
    modules = [path.partition(":")[0] for path in paths if path and is_import_path(path)]
    files = {name: getattr(import_module(name), "__file__", None) for name in modules}
    return {
        f"the checksum of {name}": hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
        for name, file in files.items()
        if file
    }


def _list_parameters(function: Any) -> list[str]:
    return list(get_signature(function).parameters) if callable(function) else []


def build_network(config: Config) -> Network:
    section = config.network
    if path := section.factory:
        return _call_network_factory(path, import_object(path), json.dumps(section.arguments or {}))
    if section.frequencies is None and section.hidden != []:
        return TabularNetwork(tuple(section.hidden) if section.hidden else None)
    return MLP(MLP.hidden if section.hidden is None else tuple(section.hidden), section.frequencies)


# The caches let a sweep's runs share one object, and so its compiled programs.
@cache
def _call_network_factory(path: str, factory: Callable[..., Any], arguments_json: str) -> Network:
    arguments: Keywords = json.loads(arguments_json)
    key_names = [name for name in _list_parameters(factory) if name in KEY_PARAMETERS]
    check_signature(path, factory, **dict.fromkeys(key_names) | arguments)

    def create_module(key: Any) -> Any:
        keys = {n: import_module("flax.nnx").Rngs(key) if n == "rngs" else key for n in key_names}
        return factory(**keys | arguments)

    with report_user_errors(f"network.factory {path!r}"):
        network = as_network(create_module if key_names else factory(**arguments))
    if callable(module := getattr(network, "module", None)):
        modes = [name for name in _list_parameters(module.__call__) if name in MODE_PARAMETERS]
        check_signature(f"{path}.__call__", module.__call__, "x", **dict.fromkeys(modes))
    return network


def build_optimizer(config: Config) -> Optimizer | None:
    if not (section := config.optimizer):
        return None
    path = section.name if is_import_path(section.name) else f"optax:{section.name}"
    return _call_optimizer_factory(path, import_object(path), json.dumps(section.arguments or {}))


@cache
def _call_optimizer_factory(path: str, factory: Callable[..., Any], arguments_json: str) -> Any:
    arguments: Keywords = json.loads(arguments_json)
    is_scheduled = "learning_rate" in _list_parameters(factory) and "learning_rate" not in arguments
    schedule = {"learning_rate": optax.constant_schedule(0.01)} if is_scheduled else {}
    check_signature(path, factory, **arguments | schedule)
    with report_user_errors(f"optimizer.name {path!r}"):
        optimizer = factory(**arguments | schedule)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(
            f"{path!r} gave a {type(optimizer).__name__}, expected an Optax optimiser."
        )
    return partial(factory, **arguments) if is_scheduled else optimizer


def build_callback(config: Config, directory: Path | None) -> Callback | None:
    """The user's callback. If it has a parameter `directory`, that gets the output directory."""
    if not (path := config.logging and config.logging.callback):
        return None
    callback = import_object(path)
    keywords = {"directory": directory} if "directory" in _list_parameters(callback) else {}
    check_signature(path, callback, {}, **keywords)
    return partial(callback, **keywords)


def import_summary_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise ValueError(
            "logging.tensorboard needs tensorboardX. Install the extra jaxnll[tensorboard]."
        ) from None
    return SummaryWriter
