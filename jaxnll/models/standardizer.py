"""The preprocessor of inputs that are a pytree of arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.families.arrays import Data, fill_masked
from jaxnll.families.parameters import spread
from jaxnll.models.preprocessor import Preprocessor
from jaxnll.models.schema import StandardizerRecord
from jaxnll.models.structures import decode_structure, encode_structure
from jaxnll.networks.base import flatten_by_path, unflatten_by_path

# Past this, squares overflow in float32, and an input is far out by any measure.
MAX_STANDARDIZED_VALUE = 1e15


def is_token_type(dtype: np.dtype) -> bool:
    """Whether an array reaches a user's network unscaled. Pixels are uint8, and are scaled."""
    return dtype.kind in "iu" and dtype != np.uint8


def cast_exactly(array: Data, dtype: type, name: str) -> np.ndarray:
    """Tokens or flags in their type, or a `ValueError` if that changes a value on the host."""
    result = array.astype(dtype)
    if isinstance(array, np.ndarray) and (changed := array[result != array]).size:
        raise ValueError(
            f"{name} reaches the network unscaled as {result.dtype}, which cannot hold "
            f"{changed[0]}. To have it standardised, fit the model to floats."
        )
    return result


def fit_standardization(numbers: np.ndarray, fallback_width: Data) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the scale of each column. One that does not vary has `fallback_width`."""
    is_binary = ((numbers == 0) | (numbers == 1)).all(0)
    width = np.where(is_binary, 0.5, spread(numbers))
    width = np.where(np.ptp(numbers, axis=0) == 0, fallback_width, width)
    # A number that never varied in training is multiplied by 0: its weights mean nothing.
    scale = np.divide(1, width, out=np.zeros_like(width), where=width > 0)
    return np.where(is_binary, numbers.mean(0), np.median(numbers, 0)), scale


def apply_standardization(numbers: np.ndarray, center: Data, scale: Data) -> np.ndarray:
    shape = (1,) * (numbers.ndim - 1) + center.shape
    scaled = (numbers - center.reshape(shape)) * scale.reshape(shape)
    return scaled.clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Standardizer(Preprocessor):
    """Standardises each leaf along its last axis. Booleans and tokens pass as they are.

    Attributes:
        row_spec: The shape and type of one row of each leaf.
        scalings: The centre and the scale of each leaf that is standardised, by its path.
    """

    row_spec: PyTree[jax.ShapeDtypeStruct]
    scalings: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    @staticmethod
    def infer(x: PyTree) -> Standardizer:
        arrays = jax.tree.map(fill_masked, x)
        for path, array in flatten_by_path(arrays).items():
            if array.dtype.kind not in "biuf" or not array.ndim:
                raise ValueError(
                    f"x[{path!r}] has type {array.dtype} and shape {array.shape}. Each leaf of a "
                    "pytree of inputs must be an array of numbers with a row per first index."
                )
        return Standardizer(
            jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), arrays)
        )

    def encode(self, x: Data) -> PyTree[np.ndarray]:
        return self.standardize(self.convert_inputs(x))

    def encode_unscaled(self, x: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        return x

    def convert_inputs(self, x: Data) -> PyTree[np.ndarray]:
        specs = flatten_by_path(self.row_spec)
        try:
            arrays = jax.tree.map(lambda _, leaf: fill_masked(leaf), self.row_spec, x)
        except ValueError as error:
            raise ValueError(
                f"The model takes inputs with the leaves {list(specs)}. {error}"
            ) from None
        row_count = len(jax.tree.leaves(arrays)[0])
        for path, array in flatten_by_path(arrays).items():
            if array.shape != (expected := (row_count, *specs[path].shape)):
                raise ValueError(f"x[{path!r}] has shape {array.shape}, expected {expected}.")
            if len(invalid := np.argwhere(~np.isfinite(array))):
                raise ValueError(f"x[{path!r}] has NaN or inf in row {invalid[0, 0]}. Fill it.")
        return arrays

    def fit_scaling(self, sample: PyTree[np.ndarray], *_: object) -> Standardizer:
        scalings = {
            path: fit_standardization(
                a.reshape(-1, a.shape[-1] if a.ndim > 1 else 1).astype(float), 1.0
            )
            for path, a in flatten_by_path(sample).items()
            if not (a.dtype == bool or is_token_type(np.dtype(a.dtype)))
        }
        return Standardizer(self.row_spec, scalings)

    def standardize(self, x: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        def convert_leaf(path: str, array: Data) -> np.ndarray:
            if path in self.scalings:
                return apply_standardization(array, *self.scalings[path])
            return cast_exactly(
                array, bool if specs[path].dtype == bool else np.int32, f"x[{path!r}]"
            )

        specs = flatten_by_path(self.row_spec)
        leaves = {path: convert_leaf(path, array) for path, array in flatten_by_path(x).items()}
        return unflatten_by_path(self.row_spec, leaves)

    def create_example_row(self) -> PyTree[np.ndarray]:
        return self.standardize(self.prepare_export(None)[0])

    def prepare_export(self, example: Data) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
        row = jax.tree.map(lambda spec: np.zeros((1, *spec.shape), spec.dtype), self.row_spec)
        return row, self.standardize

    def to_record(self) -> StandardizerRecord:
        return {
            "kind": "pytree",
            "structure": encode_structure(self.row_spec),
            "scalings": dict(self.scalings),
        }

    @staticmethod
    def from_record(record: StandardizerRecord, example: PyTree) -> Standardizer:
        """`example` gives the structure where the file cannot hold it."""
        if record["structure"] is not None:
            row_spec = decode_structure(record["structure"])
        elif example is not None:
            row_spec = Standardizer.infer(example).row_spec
        else:
            raise ValueError(
                "The model's inputs are of a class of your own. Pass some as example=."
            )
        scalings = {path: (np.array(c), np.array(s)) for path, (c, s) in record["scalings"].items()}
        return Standardizer(row_spec, scalings)
