"""One piece of a linear rational spline: a law on [0, 1] with logit cdf(θ) = logit θ + tilt.

Its density falls by the factor exp(2 · tilt) from 0 to 1. Its quantile function is the cdf of the
piece with the opposite tilt. A position is the pair (θ, 1 - θ), so that neither end loses digits.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxnll.special.elementary import sigmoids

Position = tuple[Array, Array]
# Past this tilt, a piece's moments equal their limits to the last digit.
MAX_TILT = 40.0


def tails(position: Position, tilt: Array) -> tuple[Array, Array]:
    """The mass below and above a position, each to full relative precision."""
    left, right = sigmoids(tilt)
    below, above = position[0] * left, position[1] * right
    return below / (below + above), above / (below + above)


def loss(position: Position, tilt: Array) -> tuple[Array, Array, Array]:
    """-log density, and its derivatives by θ and by the tilt."""
    falling = tilt > 0
    steepness = jnp.where(falling, tilt, -tilt)
    ratio = jnp.exp(-steepness)
    left, right = jnp.where(falling, 1, ratio), jnp.where(falling, ratio, 1)
    below, above = position[0] * left, position[1] * right
    total = below + above
    return 2 * jnp.log(total) + steepness, 2 * (left - right) / total, (below - above) / total


def moments(tilt: Array) -> tuple[Array, Array]:
    """The mean and the variance."""
    tilt = jnp.clip(tilt, -MAX_TILT, MAX_TILT)
    half = _sinh_remainder(tilt / 2)
    sinh_ratio = 1 + half * tilt**2 / 4
    inverse_square = sinh_ratio**-2
    mean = 0.5 - tilt * _sinh_remainder(tilt) * inverse_square
    return mean, half * inverse_square * (sinh_ratio + 1) * inverse_square / 4


def entropy(tilt: Array) -> Array:
    """2 - tilt · coth(tilt / 2)."""
    flat = jnp.abs(tilt) < 1e-4
    safe = jnp.where(flat, 1, tilt)
    return jnp.where(flat, -(tilt**2) / 6, 2 - safe / jnp.tanh(safe / 2))


def _sinh_remainder(x: Array) -> Array:
    """(sinh x - x) / x³."""
    near = jnp.abs(x) < 1
    series = jnp.zeros_like(x)
    for power in range(19, 1, -2):
        series = series * x * x + 1 / math.factorial(power)
    far = jnp.where(near, 1, x)
    return jnp.where(near, series, ((jnp.exp(far) - jnp.exp(-far)) / 2 - far) / far**3)
