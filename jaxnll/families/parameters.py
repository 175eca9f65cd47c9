"""Declarations of a family's parameters.

A field such as `scale: float | None = scale()` states once the parameter's constraint, where a
fit starts it, and how it follows a rescaled target. Passing a value to the constructor fixes it,
and passing `KNOWN` takes it from the data. Each declaration returns a dataclass field.
"""

import dataclasses
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxnll.families.arrays import Data
from jaxnll.families.known import ParameterSource
from jaxnll.families.layout import Location

# A parameter in a constructor: its fixed value, `KNOWN`, or None to have it predicted.
type Setting = float | ParameterSource | None
type VectorSetting = (
    ArrayLike | Sequence[float] | Sequence[Sequence[float]] | ParameterSource | None
)
# A dataclass field, which stands in for a value of whatever type it is annotated with.
type Field = Any


class Constraint(NamedTuple):
    """The valid values of a parameter, and an unconstrained coordinate for them.

    Attributes:
        wording: What a value must be, as an error message puts it.
        prefix: What the coordinate's name has before the parameter's, such as "log_".
        value: The value from the coordinate.
        free: The coordinate, from an array module and the value. Starting values use NumPy.
        allows: Where NumPy values are valid.
    """

    wording: str
    prefix: str
    value: Callable[[PyTree[Array]], Array]
    free: Callable[[ModuleType, Data], Data]
    allows: Callable[[np.ndarray], np.ndarray | np.bool]

    def check(self, value: Data, name: str, hint: str = "") -> None:
        """Raise a `ValueError` that names the parameter and its first invalid value, if any."""
        is_valid = self.allows(value := np.asarray(value, float))
        if not np.all(is_valid):
            invalid = value[~is_valid][0].tolist() if value.ndim else value.item()
            raise ValueError(f"{name} must be {self.wording}, not {invalid}. {hint}".strip())


REAL = Constraint("finite", "", lambda x: x, lambda xp, v: v, np.isfinite)
POSITIVE = Constraint(
    "finite and above 0", "log_", jnp.exp, lambda xp, v: xp.log(v), lambda v: (v > 0) & (v < np.inf)
)
UNIT = Constraint(
    "from 0 to 1",
    "logit_",
    jax.nn.sigmoid,
    lambda xp, v: xp.log(v) - xp.log1p(-v),
    lambda v: (v >= 0) & (v <= 1),
)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter of a family.

    Attributes:
        start: Its starting value, from the training targets.
        unit: The size of a typical change in its coordinate, from the training targets.
        width: Its number of raw outputs. A function of the family makes it a vector along a last
            axis; a number above 1 makes it a tuple of columns.
        power: The raw output is that of this power of the parameter: 2 for a variance.
        narrowing: How far its coordinate moves when the prediction narrows by a given log factor.
        least: The least coordinate that the default fit allows.
        is_spread: Whether it is the scale of the noise around a location.
        redundant: Whether its first raw output can be held at 0 at no loss.
        location, width_power: As in `Output`.
        predicted: Whether a model can predict it. If not, it is fixed or `KNOWN`.
    """

    constraint: Constraint
    start: Callable[[np.ndarray], ArrayLike] = lambda y: 0.0
    unit: Callable[[np.ndarray], ArrayLike] = lambda y: 1.0
    width: Callable[[Any], int] | int = 1
    power: int = 1
    narrowing: Callable[[np.ndarray], np.ndarray | float] = lambda log_factor: 0.0
    least: float = -np.inf
    is_spread: bool = False
    redundant: bool = False
    location: Location = ""
    width_power: int = 0
    predicted: bool = True

    @property
    def is_vector(self) -> bool:
        return callable(self.width)


def declare(constraint: Constraint, **details: Any) -> Field:
    """The dataclass field for a `Parameter`.

    Args:
        constraint: Its valid values, such as `POSITIVE`.
        **details: The other attributes of a `Parameter`.
    """
    metadata = {"parameter": Parameter(constraint, **details)}
    return dataclasses.field(default=None, kw_only=True, metadata=metadata)


def given(constraint: Constraint) -> Field:
    """The field for a required argument that is one number or `KNOWN`, and is never predicted."""
    return dataclasses.field(metadata={"parameter": Parameter(constraint, predicted=False)})


def spread(y: np.ndarray) -> np.ndarray:
    """The standard deviation along axis 0, unless outliers dominate it; 1 for a constant."""
    deviation, quartiles = y.std(0), np.ptp(np.quantile(y, [0.25, 0.75], axis=0), axis=0)
    robust = np.where(quartiles > 0, np.minimum(deviation, 3 * quartiles), deviation)
    return np.where(robust > 0, robust, 1.0)


def log_resolution(y: np.ndarray) -> np.ndarray:
    """The log of how much narrower than its spread a target could be, given its rounding."""

    def rounding(column: np.ndarray) -> float:
        gaps = np.diff(np.unique(column))
        return float(np.quantile(gaps, 0.1)) / 12**0.5 if len(gaps) else 0.01

    return np.log(np.maximum(spread(y) / np.apply_along_axis(rounding, 0, y), 3))


def location() -> Field:
    """A real parameter in the target's units, which shifts and scales with it."""
    return declare(REAL, start=lambda y: np.median(y, 0), unit=spread, location="linear")


def scale(power: int = 1) -> Field:
    """The width of the noise: positive, and scales with the target.

    Args:
        power: The raw output is the log of this power of the scale: 2 for a log variance.
    """
    return declare(
        POSITIVE,
        start=spread,
        power=power,
        narrowing=np.negative,
        is_spread=True,
        width_power=power,
    )


def size() -> Field:
    """A positive parameter of the order of the target's mean."""
    return declare(
        POSITIVE,
        start=lambda y: y.mean() or 0.5 / len(y),
        unit=lambda y: min(spread(y) / (y.mean() or 1), 1),
        narrowing=np.negative,
        location="log",
    )


def concentration(power: int = 2) -> Field:
    """A positive parameter with no units, which grows as this power of 1 / the noise's width.

    Args:
        power: The exponent: 2 for a gamma's shape, and 1 for a Weibull's.
    """
    return declare(
        POSITIVE,
        start=lambda y: 1.0,
        narrowing=lambda log_factor: power * log_factor,
        width_power=-power,
    )


def positive(start: float = 1.0) -> Field:
    """A positive parameter with no units, such as a shape.

    Args:
        start: The value at which a fit starts it.
    """
    return declare(POSITIVE, start=lambda y: start)


def real(start: float = 0.0) -> Field:
    """A real parameter with no units.

    Args:
        start: The value at which a fit starts it.
    """
    return declare(REAL, start=lambda y: start)


def probability() -> Field:
    """A parameter from 0 to 1, which starts at the target's mean."""
    return declare(UNIT, start=lambda y: (y.sum() + 0.5) / (len(y) + 1))
