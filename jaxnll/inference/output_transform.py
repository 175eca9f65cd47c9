"""The map from a network's standardised outputs to raw outputs in the target's own units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxnll.families.arrays import Data, HostTargets, as_raw
from jaxnll.families.base import Family
from jaxnll.families.known import Known
from jaxnll.families.parametric import inverse_softplus
from jaxnll.special.elementary import log_sigmoids

INVERSE_SOFTPLUS_OF_ONE = float(np.log(np.e - 1))

type Outputs = Float[Array, "... outputs"]
type PerOutput = Float[Array | np.ndarray, " outputs"]


class OutputScaler(NamedTuple):
    """raw = start + unit · output, softly clipped between `low` and `high`."""

    family: Family
    start: PerOutput
    unit: PerOutput
    low: PerOutput
    high: PerOutput

    @staticmethod
    def from_targets(
        family: Family, y: HostTargets, known: Known | None, bounded: bool, dtype: type = np.float32
    ) -> OutputScaler:
        origin = family.origin(y, known)
        arrays = origin if bounded else origin.unbounded()
        return OutputScaler(family, *(array.astype(dtype) for array in arrays))

    def soft_clip(self, outputs: Outputs) -> Outputs:
        low = _align(outputs, (self.low - self.start) / self.unit)
        high = _align(outputs, (self.high - self.start) / self.unit)
        # Only the nearer bound matters, so one softplus serves both sides.
        above, below = high - outputs, outputs - low
        excess = -log_sigmoids(4 * jnp.minimum(above, below))[0] / 4
        return jnp.where(above < below, outputs - excess, outputs + excess)

    def apply(self, outputs: Outputs) -> Outputs:
        """The raw outputs for standardised ones."""
        is_softplus = np.array([output.softplus for output in self.family.outputs])
        if not is_softplus.any():
            return self._rescale(outputs)
        mask = _align(outputs, is_softplus)
        logs = jnp.log(jax.nn.softplus(jnp.maximum(outputs, -60) + INVERSE_SOFTPLUS_OF_ONE))
        raw = self._rescale(jnp.where(mask, logs, outputs))
        return jnp.where(mask, inverse_softplus(jnp, jnp.exp(jnp.where(mask, raw, 0))), raw)

    def _rescale(self, outputs: Outputs) -> Outputs:
        return _align(outputs, self.start) + _align(outputs, self.unit) * self.soft_clip(outputs)


class OutputTransform(NamedTuple):
    """Everything between a network's outputs and their family.

    Attributes:
        marginal: The standardised outputs that ignore the inputs. A network's are added to them.
        calibration: A log slope and a shift of the network's outputs, for each named parameter.
        variance_correction: Added to the raw outputs, where all members are mixed.
        mean_correction: Added likewise, so that the predicted total is the observed one.
    """

    scaler: OutputScaler
    marginal: PerOutput
    calibration: Float[Array | np.ndarray, "... 2 parameters"]
    variance_correction: PerOutput
    mean_correction: PerOutput

    @staticmethod
    def create_uncalibrated(scaler: OutputScaler, marginal: PerOutput) -> OutputTransform:
        calibration = _create_zero_calibration(scaler.family)
        zeros = np.zeros(scaler.unit.shape, np.float32)
        return OutputTransform(scaler, marginal, calibration, zeros, zeros)

    @property
    def family(self) -> Family:
        return self.scaler.family

    def apply_uncalibrated(self, outputs: Outputs) -> Outputs:
        return self.scaler.apply(_align(outputs, self.marginal) + outputs)

    def apply(self, outputs: Outputs) -> Outputs:
        """The raw outputs for a network's outputs, both `(..., family.num_outputs)`."""
        log_slope, shift = _expand_calibration(self.family, self.calibration, outputs.ndim)
        marginal = _align(outputs, self.marginal)
        # Clipped first, an output that trained far past its bound can still be brought back.
        center = self.scaler.soft_clip(marginal)
        deviation = self.scaler.soft_clip(marginal + outputs) - center
        raw = self.scaler.apply(center + deviation * jnp.exp(log_slope) + shift)
        return raw + _align(raw, self.variance_correction + self.mean_correction)


class Calibration(NamedTuple):
    """What `fit_calibration` returns: a pytree that rescales a model's raw outputs.

    Attributes:
        center: The raw outputs about which the slopes act.
        unit: The size of a shift of 1, for each raw output.
        calibration: A log slope and a shift for each named parameter, in alphabetical order.
    """

    family: Family
    center: PerOutput
    unit: PerOutput
    calibration: Float[Array | np.ndarray, "... 2 parameters"]

    @staticmethod
    def create_identity(family: Family) -> Calibration:
        zeros = np.zeros(family.num_outputs, np.float32)
        return Calibration(family, zeros, zeros + 1, _create_zero_calibration(family))

    def apply(self, raw: Data) -> Outputs:
        """The calibrated raw outputs, in the shape of `raw`, which may have any batch shape."""
        flat = self.family.flatten(as_raw(raw))
        log_slope, shift = _expand_calibration(self.family, self.calibration, flat.ndim)
        # A logit of -inf stays as it is, and gives the slope no gradient.
        deviation = jnp.where(jnp.isfinite(flat), flat - _align(flat, self.center), 0)
        change = deviation * jnp.expm1(log_slope) + _align(flat, self.unit) * shift
        return (flat + change).reshape(np.shape(raw))


def _create_zero_calibration(family: Family) -> np.ndarray:
    return np.zeros((2, _index_parameters(family).max() + 1), np.float32)


def _expand_calibration(family: Family, calibration: Data, rank: int) -> tuple[Array, ...]:
    """The log slope and the shift of each raw output, in arrays of this rank."""
    # As a product, not a gather, its gradient needs no scatter.
    one_hot = np.eye(calibration.shape[-1], dtype=np.float32)[:, _index_parameters(family)]
    by_output = jnp.matmul(calibration, one_hot, precision="highest")
    return jnp.unstack(jnp.expand_dims(by_output, range(rank + 1 - by_output.ndim)), axis=-2)


def _index_parameters(family: Family) -> np.ndarray:
    """For each raw output, the alphabetical index of its named parameter."""
    return np.unique([output.qualified_name for output in family.outputs], return_inverse=True)[1]


def _align(outputs: Outputs, vector: ArrayLike) -> Array:
    return jnp.expand_dims(vector, range(outputs.ndim - 1))
