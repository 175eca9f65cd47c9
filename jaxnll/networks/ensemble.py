"""Trained members and their output transform: from preprocessed inputs to predictions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.compilation import jit_with_export_cache
from jaxnll.families.arrays import transfer_result
from jaxnll.families.chunks import assemble_chunks
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known
from jaxnll.inference.chunked import choose_chunk_size
from jaxnll.inference.ensembles import Uncertainty, bind_members, mix_ensemble, split_variance
from jaxnll.networks.architecture import Architecture, Weights
from jaxnll.networks.input_layer import MemberRaw


class Ensemble(NamedTuple):
    """A pytree whose methods are pure functions. Known values are one per row."""

    architecture: Architecture
    weights: Weights
    transform: Any  # An `OutputTransform` from a fit, or else a `Calibration`.

    @property
    def member_count(self) -> int:
        return self.architecture.count_members(self.weights)

    def predict_members(self, x: PyTree, known: Known | None) -> Distribution:
        """Each member's prediction, with batch shape `(members, rows)`."""
        architecture, family = self.architecture, self.architecture.family

        def predict_raw(x: PyTree) -> MemberRaw:
            return self.transform.apply(architecture.apply_members(self.weights, x))

        raw = architecture.input_layer.predict_raw(family, self.weights.constants, predict_raw, x)
        return bind_members(family, raw, known)

    def predict(self, x: PyTree, known: Known | None) -> Distribution:
        """The members' mixture, with batch shape `(rows,)`."""
        return mix_ensemble(self.predict_members(x, known))

    def compute_uncertainty(self, x: PyTree, known: Known | None) -> Uncertainty:
        return split_variance(self.predict_members(x, known))

    def choose_chunk_size(self, x: PyTree, row_count: int) -> int:
        input_width = max(math.prod(np.shape(leaf)[1:]) for leaf in jax.tree.leaves(x))
        output_width = self.architecture.count_row_outputs(self.weights, x)
        return choose_chunk_size(row_count, max(input_width, output_width))

    def apply_in_chunks(
        self, method: Callable[..., PyTree], x: PyTree, known: Known | None, row_axis: int = 0
    ) -> PyTree:
        """One of the methods above for any number of rows, from a bounded number of programs."""
        order = self.architecture.input_layer.order_rows(self.weights.constants, x)
        size = self.choose_chunk_size(x, len(order))
        ensemble, arrays = jax.device_put(self), jax.tree.map(np.asarray, (x, known))

        def compute_chunk(start: int) -> PyTree:
            chunk = jax.tree.map(lambda a: _pad_rows(a[order[start : start + size]], size), arrays)
            return jit_with_export_cache(method)(ensemble, *chunk)

        return transfer_result(assemble_chunks(compute_chunk, len(order), size, order, row_axis))


def _pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    return np.pad(array, [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1))
