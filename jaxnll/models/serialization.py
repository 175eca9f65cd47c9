"""An ensemble as the named arrays of a model file, and back."""

from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.families.base import Family, check_is_family
from jaxnll.families.catalog import parse_family
from jaxnll.families.combinators.independent import Independent
from jaxnll.inference.output_transform import Calibration, OutputScaler, OutputTransform
from jaxnll.models import schema
from jaxnll.models.schema import Arrays, ModelRecord, NetworkRecord
from jaxnll.models.structures import decode_structure, encode_structure
from jaxnll.networks.adapters import is_module
from jaxnll.networks.architecture import Architecture
from jaxnll.networks.base import Network, flatten_by_path
from jaxnll.networks.ensemble import Ensemble
from jaxnll.networks.function import FunctionNetwork, create_function_ensemble

WEIGHT_PREFIXES = schema.PARAMS, schema.STATE, schema.CONSTANTS


def serialize_ensemble(ensemble: Ensemble) -> Arrays:
    is_function = isinstance(ensemble.transform, Calibration)
    names = (
        schema.CALIBRATION_ARRAYS if is_function else schema.SCALER_ARRAYS + schema.TRANSFORM_ARRAYS
    )
    arrays: dict[str, PyTree] = dict(zip(names, jax.tree.leaves(ensemble.transform), strict=True))
    for prefix, tree in zip(WEIGHT_PREFIXES, ensemble.weights, strict=True):
        arrays |= {prefix + path: leaf for path, leaf in flatten_by_path(tree).items()}
    return arrays


def describe_network(network: Network) -> NetworkRecord:
    if isinstance(network, FunctionNetwork):
        return {
            "kind": "function",
            "name": "function",
            "parameters": encode_structure(network.template),
        }
    return cast(NetworkRecord, {"kind": "module"} | network.to_record())


def create_fitted_template(
    architecture: Architecture, member_count: int, arrays: Arrays, x: PyTree
) -> Ensemble:
    """An ensemble with the shapes that a fit to inputs like `x` gives."""
    prefix, family = schema.CONSTANTS, architecture.family
    constants = {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}
    weights = jax.eval_shape(
        lambda c: architecture.initialize_weights(jax.random.key(0), member_count, c, x), constants
    )
    zeros = np.zeros(family.num_outputs, np.float32)
    transform = OutputTransform.create_uncalibrated(OutputScaler(family, *[zeros] * 4), zeros)
    return Ensemble(architecture, weights, transform)


def create_function_template(
    path: Path, record: NetworkRecord, family: Family, apply: Any, params: PyTree
) -> Ensemble:
    """The same for a model from a function. A module that holds its weights may be `apply`."""
    if apply is None:
        raise ValueError(f"{path} is a model from a function. Pass that function as network=.")
    if record["parameters"] is not None:
        params = decode_structure(record["parameters"])
    elif params is None and is_module(apply):
        apply, params = None, apply
    elif params is None:
        raise ValueError(f"The parameters in {path} are a module. Pass one like it as params=.")
    return create_function_ensemble(apply, params, family, None)


def restore_ensemble(path: Path, arrays: Arrays, template: Ensemble) -> Ensemble:
    """The ensemble in `arrays`, if they have the shapes of `template`'s."""
    expected = serialize_ensemble(template)
    for name in sorted(expected.keys() | arrays.keys()):
        saved_shape, shape = (a[name].shape if name in a else "nothing" for a in (arrays, expected))
        if saved_shape != shape:
            raise ValueError(
                f"{path} does not fit this network: for {name} it holds {saved_shape}, where "
                f"{shape} is needed."
            )
    structure = jax.tree.structure((template.transform, template.weights))
    transform, weights = jax.tree.unflatten(structure, [arrays[name] for name in expected])
    return Ensemble(template.architecture, weights, transform)


def restore_family(path: Path, record: ModelRecord, family: Family | None) -> Family:
    """The built-in family that the text names, or the user's own if it matches."""
    saved_text = record["family"]
    if family is None:
        try:
            return parse_family(saved_text)
        except ValueError:
            raise ValueError(
                f"{path} uses the family {saved_text}, which is not built in. Pass it as family=."
            ) from None
    check_is_family(family)
    if repr(family) != saved_text and (positions := record["summary"].get("positions")):
        family = Independent(family, positions)
    if repr(family) != saved_text:
        raise ValueError(f"{path} was fitted with {saved_text}, not {family}.")
    return family
