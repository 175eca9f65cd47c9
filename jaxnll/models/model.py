"""A fitted model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import Json
from jaxnll.compilation import jit_with_export_cache
from jaxnll.families.arrays import Data
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.chunks import align_rows, map_in_chunks
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known, nest_known_paths
from jaxnll.families.validation import check_known_values
from jaxnll.files import write_atomically
from jaxnll.inference.ensembles import Uncertainty, bind_members, mix_ensemble
from jaxnll.inference.output_transform import Calibration, OutputTransform
from jaxnll.inference.targets import count_rows
from jaxnll.models.exporting import serialize_predictor
from jaxnll.models.preprocessor import Preprocessor
from jaxnll.models.schema import FORMAT_VERSION, ModelRecord
from jaxnll.models.serialization import describe_network, serialize_ensemble
from jaxnll.models.storage import write_model_file
from jaxnll.networks.base import Network
from jaxnll.networks.ensemble import Ensemble
from jaxnll.networks.function import create_function_ensemble
from jaxnll.training.fitting import HeldOutRows
from jaxnll.training.rows import Rows, broadcast_known, merge_required_offset


@dataclass(frozen=True, repr=False, eq=False)
class Model[P: Preprocessor]:
    """What `fit` and `from_function` return, and `load` reads.

    Attributes:
        encoder: The preprocessor, from a user's inputs to arrays.
        ensemble: The networks, their weights, and the map from their outputs to the family's.
        has_offset: Whether it was fitted with an offset, and so needs one to predict.
        classes: The labels of a target that had them, in the order of their numbers; for a
            `Product`, a dict of them by part.
        history: A dict per evaluation: step, train_nll and, with validation, validation_nll.
        summary: Plain facts about the fit: rows, missing_targets, best_step, the recipe and more.
        extras: Anything JSON can hold that should be saved with the model.
    """

    encoder: P
    ensemble: Ensemble
    has_offset: bool = False
    classes: list[str] | dict[str, Any] | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    summary: Json = field(default_factory=dict)
    extras: Json = field(default_factory=dict)
    held_out_rows: HeldOutRows | None = None

    @staticmethod
    def from_function(
        apply: Callable[[PyTree, PyTree], Data] | None,
        params: PyTree,
        family: Family,
        *,
        calibration: Calibration | None = None,
        classes: Sequence[str] | None = None,
        has_offset: bool = False,
    ) -> Model:
        """Make a model of a function that you trained, to predict, judge, save and export it.

        Args:
            apply: `apply(params, x)` gives raw outputs, `(rows, ..., outputs)`, and treats rows
                separately. None calls `params`, an NNX or Equinox module.
            params: Any pytree. NNX and Equinox modules in it are copied in inference mode.
            family: The distribution of the target.
            calibration: What `fit_calibration` returned for these raw outputs.
            classes: The label of each class, in the order of their numbers.
            has_offset: Whether it was trained with an offset, so that `predict` must have one.

        Returns:
            A model of one member, whose inputs reach `apply` as they are.
        """
        check_is_family(family)
        if not callable(params if apply is None else apply):
            raise TypeError(f"apply must be a function of (params, x), not {apply!r}.")
        if calibration is not None and calibration.family != family:
            raise ValueError(f"calibration is for {calibration.family}, but family is {family}.")
        if classes is not None and len(classes) != family.support.high + 1:
            raise ValueError(f"classes has {len(classes)} labels, which does not fit {family}.")
        ensemble = create_function_ensemble(apply, params, family, calibration)
        return Model(
            Preprocessor(), ensemble, has_offset, None if classes is None else [*map(str, classes)]
        )

    def __repr__(self) -> str:
        return f"Model({self.family}, members={self.members}, rows={self.summary.get('rows')})"

    @property
    def family(self) -> Family:
        """The family of each member."""
        return self.ensemble.architecture.family

    @property
    def network(self) -> Network:
        """The network of each member, with its widths filled in."""
        return self.ensemble.architecture.network

    @property
    def members(self) -> int:
        """The number of networks in the ensemble."""
        return self.ensemble.member_count

    def get_network(self, index: int = 0) -> Any:
        """One member's trained network, without the head.

        Args:
            index: Which member.

        Returns:
            An NNX or Equinox module in inference mode, or a Linen module that is bound to its
            variables. It takes `expand_inputs(x)`. For a model from a function, its `params`.
        """
        if not 0 <= index < self.members:
            raise IndexError(f"index is {index}, but the model has {self.members} member(s).")
        return self.ensemble.architecture.build_member(self.ensemble.weights, index)

    def expand_inputs(self, x: Data) -> PyTree[Array]:
        """Compute what a member's network takes.

        Args:
            x: Inputs of the form that the model was fitted to.

        Returns:
            The standardised array or pytree or, for a table, its matrix of numbers and indicators.
        """
        constants = self.ensemble.weights.constants
        return self.ensemble.architecture.expand_inputs(constants, self.encode(x))

    def encode(self, x: Data) -> PyTree[np.ndarray]:
        """Preprocess inputs with NumPy.

        Args:
            x: Inputs of the form that the model was fitted to.

        Returns:
            What `apply` takes. For a table or an array, that is `numbers`, standardised; which are
            `missing`; the `codes` of text; and `effects`. For a pytree, it is the pytree,
            standardised if the model comes from `fit`.
        """
        return self.encoder.encode(x)

    def apply(
        self, inputs: PyTree, *, offset: Data = None, known: Known | None = None
    ) -> Distribution:
        """`predict` as a pure function, for `jit`, `grad` and `jax.export`.

        Args:
            inputs: What `encode` returns.
            offset: As in `predict`.
            known: As in `predict`.

        Returns:
            A distribution with batch shape `(rows,)`.
        """
        known = merge_required_offset(self.has_offset, known, offset)
        return jit_with_export_cache(Ensemble.predict)(self.ensemble, inputs, known)

    def predict(self, x: Data, *, offset: Data = None, known: Known | None = None) -> Distribution:
        """Predict the distribution of each row's target, in its own units.

        Args:
            x: Inputs of the form that the model was fitted to, with any number of rows.
            offset: One value or one per row, if the model was fitted with an offset.
            known: One value or one per row for each `KNOWN` parameter, by name.

        Returns:
            The members' mixture, with batch shape `(rows,)`, taken part by part for a `Product`.
            For classes that is again a `Bernoulli` or a `Categorical`, and with one member it is
            the family itself.
        """
        dist = self.predict_encoded(*self._read_inputs(x, offset, known))
        dist.classes, dist.index = self.classes, self.encoder.get_index(x)
        return dist

    def predict_encoded(self, inputs: PyTree, known: Known | None = None) -> Distribution:
        """`apply` for any number of rows, a chunk at a time.

        Args:
            inputs: What `encode` returns.
            known: Arrays with a value per row, and any offset under "offset".

        Returns:
            A distribution with batch shape `(rows,)`.
        """
        return self.ensemble.apply_in_chunks(Ensemble.predict, inputs, known)

    def predict_members(
        self, x: Data, *, offset: Data = None, known: Known | None = None
    ) -> Distribution:
        """Predict with each member alone. The arguments are those of `predict`.

        Returns:
            A distribution with batch shape `(members, rows)`.
        """
        inputs, known = self._read_inputs(x, offset, known)
        dist = self.ensemble.apply_in_chunks(Ensemble.predict_members, inputs, known, row_axis=1)
        dist.classes = self.classes
        return dist

    def uncertainty(
        self, x: Data, *, offset: Data = None, known: Known | None = None
    ) -> Uncertainty:
        """Split `predict(x).variance()` in two. The arguments are those of `predict`.

        Returns:
            The members' mean variance, `aleatoric`, and the variance of their means, `epistemic`.
        """
        inputs, known = self._read_inputs(x, offset, known)
        return self.ensemble.apply_in_chunks(Ensemble.compute_uncertainty, inputs, known)

    def baseline(self, *, offset: Data = None, known: Known | None = None) -> Distribution:
        """The family's best fit that ignores the inputs. The arguments are those of `predict`.

        Returns:
            A distribution with batch shape `()` or, if values are known by row, `(rows,)`.
        """
        if isinstance(self.ensemble.transform, Calibration):
            raise ValueError("A model from a function has no baseline. See `initialize_outputs`.")
        known = self._convert_known(known, offset)
        check_known_values(self.family, known)
        predict_rows = partial(_predict_marginal, self.ensemble.transform)
        if batch := max((np.shape(values)[:1] for values in jax.tree.leaves(known)), default=()):
            known = jax.tree.map(lambda values: align_rows(values, batch, "known"), known)
            dist = map_in_chunks(predict_rows, batch, known)
        else:
            dist = predict_rows(known)
        dist.classes = self.classes
        return dist

    def held_out(self) -> tuple[Distribution, Rows]:
        """The fit's validation rows, each predicted by the members that never trained on it.

        They chose the best step and the calibration, so their scores are a little too good. A
        saved model has none.

        Returns:
            The predictions, and the rows with their `y`, `weights` and `position` in the data.
        """
        if self.held_out_rows is None:
            raise ValueError("The model has no validation rows: it was loaded, or held none out.")
        outputs, rows = self.held_out_rows
        index = np.flatnonzero(rows.weights > 0)
        return _mix_fold(self.ensemble.transform, outputs, rows.known)[index], rows.take(index)

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write one safetensors file, whole or not at all.

        Args:
            path: The file, in a directory that exists.
            overwrite: Replace a file that is there.
        """
        _check_overwrite(path, overwrite)
        record: ModelRecord = {
            "version": FORMAT_VERSION,
            "family": repr(self.family),
            "network": describe_network(self.network),
            "shared": list(self.ensemble.architecture.shared),
            "members": self.members,
            "mixed_precision": self.ensemble.architecture.mixed_precision,
            "offset": self.has_offset,
            "encoder": self.encoder.to_record(),
            "classes": self.classes,
            "history": self.history,
            "summary": self.summary,
            "extras": self.extras,
        }
        arrays = serialize_ensemble(self.ensemble) | self.encoder.to_arrays()
        write_model_file(Path(path), record, arrays)

    def export(
        self,
        path: str | PathLike[str],
        *,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
        example: Data = None,
        known: Known | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write a function of any number of rows, which `jax.export.deserialize` loads.

        The function takes the inputs of `predict` or, for a table or the default network,
        `encode(x)._asdict()`; and, if the model needs them, a dict of known values. It returns a
        dict of arrays.

        Args:
            path: The file, in a directory that exists.
            quantiles: The levels along the last axis of the result's "quantiles".
            example: Some inputs, for their shapes. Only a model from a function needs them.
            known: Known values for some rows, for their shapes, with any offset under "offset".
                By default each is one number per row.
            overwrite: Replace a file that is there.
        """
        _check_overwrite(path, overwrite)
        x, encode = self.encoder.prepare_export(example)
        if known is None:
            names = *self.family.known_names, *["offset"] * self.has_offset
            known = nest_known_paths(dict.fromkeys(names, np.ones(1)))

        def predict_rows(x: PyTree, known: Known | None = None) -> Distribution:
            return self.apply(encode(x), known=known)

        examples = [x, self.encoder.convert_known(known)] if known else [x]
        chunk_size = self.ensemble.choose_chunk_size(encode(x), row_count=1)
        write_atomically(
            Path(path), serialize_predictor(predict_rows, examples, quantiles, chunk_size)
        )

    def _convert_known(self, known: Known | None, offset: Data, x: Data = None) -> Known | None:
        known = merge_required_offset(self.has_offset, known, offset)
        return self.encoder.convert_known(known, x) if known else None

    def _read_inputs(
        self, x: Data, offset: Data, known: Known | None
    ) -> tuple[PyTree, Known | None]:
        inputs = self.encode(x)
        known = broadcast_known(self._convert_known(known, offset, x), count_rows(inputs))
        check_known_values(self.family, known)
        return inputs, known


def _check_overwrite(path: str | PathLike[str], overwrite: bool) -> None:
    if Path(path).exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True.")


@jax.jit
def _mix_fold(transform: OutputTransform, outputs: Array, known: Known | None) -> Distribution:
    # The corrections are for the mixture of all members, and these are one fold's.
    zeros = jnp.zeros_like(transform.mean_correction)
    raw = transform._replace(variance_correction=zeros, mean_correction=zeros).apply(outputs)
    return mix_ensemble(bind_members(transform.family, raw, known))


@jit_with_export_cache
def _predict_marginal(transform: OutputTransform, known: Known | None) -> Distribution:
    batch = max((jnp.shape(values)[:1] for values in jax.tree.leaves(known)), default=())
    raw = transform.scaler.apply(jnp.asarray(transform.marginal))
    return transform.family(jnp.broadcast_to(raw, (*batch, len(raw))), known=known)
