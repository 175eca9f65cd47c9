"""The host's stage before a network."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.families.arrays import Data, as_host
from jaxnll.families.known import Known
from jaxnll.models.schema import Arrays, EncoderRecord, StandardizerRecord


class Preprocessor:
    """Passes any pytree of arrays on as it is. The encoder of tables is a subclass."""

    def encode(self, x: Data) -> PyTree[np.ndarray]:
        """A user's inputs as arrays with a row per first index."""
        return np.asarray(x) if _is_one_array(x) else jax.tree.map(np.asarray, x)

    def convert_known(self, known: Known, x: Data = None) -> Known:
        """A user's known values as arrays of floats, if their rows are those of `x`."""
        return as_host(known)

    def get_index(self, x: Data) -> Any:
        """The labels of the rows of `x`, if it has any."""
        return None

    def summarize_inputs(self, x: Any) -> Any:
        """What it must know of all training rows, as a pytree with a `merge` method."""
        return None

    def create_example_row(self) -> PyTree[np.ndarray]:
        """What `encode` gives for one row, or None if the inputs' shapes are not known."""
        return None

    def prepare_export(self, example: Data) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
        """Arrays like those that an exported model takes, and the traceable rest of `encode`."""
        if example is None:
            raise ValueError("The shapes of the model's inputs are unknown. Pass some as example=.")
        return self.encode(example), lambda x: x

    def to_record(self) -> EncoderRecord | StandardizerRecord | None:
        return None

    def to_arrays(self) -> Arrays:
        """What is too large for the record."""
        return {}


def _is_one_array(x: Data) -> bool:
    """Nested lists of numbers are one array, and not a pytree."""
    return isinstance(x, list) and all(np.isscalar(leaf) for leaf in jax.tree.leaves(x))
