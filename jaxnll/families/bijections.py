"""Monotone maps of the real line, for `Transformed`."""

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from jaxnll.checks import check_number
from jaxnll.families.known import ParameterSource
from jaxnll.special.elementary import LOG_2, log_sigmoids, multiply_no_nan, sigmoids

# In `known`, this tells an `Affine`'s scale from that of its base.
AFFINE_PREFIX = "affine_"


@dataclass_transform(frozen_default=True)
class Bijection(ABC):
    """A smooth map of each number that is strictly increasing, or strictly decreasing.

    Subclass it with `forward` and `inverse`. Annotated attributes become its settings. Each
    method works elementwise, on arrays of any shape.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    @abstractmethod
    def forward(self, x: Array) -> Array:
        """The target, from the base's value. At ±inf it must give its limit."""

    @abstractmethod
    def inverse(self, y: Array) -> Array:
        """The base's value, from the target."""

    def log_jacobian(self, x: Array) -> Array:
        """log |d forward / dx|. Write it out if the derivative can underflow."""
        return jnp.log(jnp.abs(jax.jvp(self.forward, (x,), (jnp.ones_like(x),))[1]))

    def weighted(self, x: Array, log_weight: Array) -> Array:
        """forward(x) · exp(log_weight), a term of a moment."""
        return multiply_no_nan(jnp.exp(log_weight), self.forward(x))


class Exp(Bijection):
    """y = exp(x), onto the positive numbers."""

    def forward(self, x: Array) -> Array:
        return jnp.exp(x)

    def inverse(self, y: Array) -> Array:
        return jnp.log(y)

    def log_jacobian(self, x: Array) -> Array:
        return x

    def weighted(self, x: Array, log_weight: Array) -> Array:
        return jnp.exp(x + log_weight)


class Sigmoid(Bijection):
    """y = 1 / (1 + exp(-x)), onto (0, 1)."""

    def forward(self, x: Array) -> Array:
        return sigmoids(x)[0]

    def inverse(self, y: Array) -> Array:
        return jnp.log(y) - jnp.log1p(-y)

    def log_jacobian(self, x: Array) -> Array:
        return jnp.add(*log_sigmoids(x))


class Tanh(Bijection):
    """y = tanh(x), onto (-1, 1)."""

    def forward(self, x: Array) -> Array:
        return jnp.tanh(x)

    def inverse(self, y: Array) -> Array:
        size = jnp.where(y < 0, -y, y)
        return jnp.where(y < 0, -0.5, 0.5) * jnp.log1p(2 * size / (1 - size))

    def log_jacobian(self, x: Array) -> Array:
        return 2 * LOG_2 + jnp.add(*log_sigmoids(2 * x))


class Affine(Bijection):
    """y = shift + scale · x.

    Attributes:
        shift: A number, or `KNOWN` for each row's value in `known["affine_shift"]`.
        scale: A number, or `KNOWN` for each row's positive value in `known["affine_scale"]`. A
            negative number mirrors the base.
    """

    shift: Any = 0.0
    scale: Any = 1.0

    def __post_init__(self) -> None:
        for name in ("shift", "scale"):
            if not isinstance(value := getattr(self, name), ParameterSource):
                hint = f"For values that differ by row, set {name}=jaxnll.KNOWN."
                object.__setattr__(self, name, check_number(value, f"Affine's {name}", hint))
        if self.scale == 0:
            raise ValueError("Affine's scale must not be 0: it would map every value to the shift.")

    def forward(self, x: Array) -> Array:
        return self.shift + self.scale * x

    def inverse(self, y: Array) -> Array:
        return (y - self.shift) / self.scale

    def log_jacobian(self, x: Array) -> Array:
        return jnp.full_like(x, math.log(abs(self.scale)))
