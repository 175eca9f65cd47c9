"""What remains of log Γ and log I₀ once their leading terms have cancelled on paper.

Most take the log of their argument. Each returns its value and its derivative in that log. One
`exp` and a polynomial on each side of a joint replace `lgamma`, `digamma` and the Bessel functions.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxnll.special.elementary import HALF_LOG_2PI, evaluate_polynomial
from jaxnll.special.quadrature import select_by_precision


def clip_log_shape(log_shape: Array) -> Array:
    """Hold a log shape where its family equals its limit to the last digit, short of overflow."""
    largest = select_by_precision(log_shape, 65, 600)
    return jnp.where(log_shape > largest, largest, log_shape)


def _evaluate_branches(name: str, below: Array, w: Array) -> tuple[Array, Array]:
    x = 2 * w - 1
    value, derivative = (
        w
        * jnp.where(
            below, evaluate_polynomial(f"{part}_below", x), evaluate_polynomial(f"{part}_above", x)
        )
        for part in (name, f"{name}_derivative")
    )
    return value, derivative


def stirling(log_a: Array) -> tuple[Array, Array]:
    """log Γ(a) - (a - ½) log a + a - ½ log 2π."""
    below = log_a < 0
    w = jnp.exp(jnp.where(below, log_a, -log_a))
    value, derivative = _evaluate_branches("stirling", below, w)
    return (
        value - jnp.where(below, (w + 0.5) * log_a + HALF_LOG_2PI, 0),
        derivative - jnp.where(below, w * log_a + 0.5, 0),
    )


def stirling_from_one(inverse: Array) -> tuple[Array, Array]:
    """`stirling` at half the cost, from 1 / a, where a ≥ 1."""
    x = 2 * inverse - 1
    value, derivative = (
        evaluate_polynomial(f"{part}_above", x) for part in ("stirling", "stirling_derivative")
    )
    return inverse * value, inverse * derivative


def log_gamma_half_ratio(log_a: Array) -> tuple[Array, Array]:
    """log Γ(a) - log Γ(a + ½) + ½ log a."""
    below = log_a < 0
    value, derivative = _evaluate_branches(
        "half_step", below, jnp.exp(jnp.where(below, log_a, -log_a))
    )
    return (
        value - jnp.where(below, (log_a + math.log(math.pi)) / 2, 0),
        jnp.where(below, derivative - 0.5, derivative),
    )


def log_i0e(log_k: Array) -> tuple[Array, Array]:
    """log I₀(k) - k. Its derivative is -k (1 - I₁/I₀)."""
    past_joint = log_k - math.log(4)
    below = past_joint < 0
    w = jnp.exp(jnp.where(below, past_joint, -past_joint))
    value, derivative = _evaluate_branches("bessel", below, jnp.where(below, w * w, w))
    return (
        value - jnp.where(below, 4 * w, HALF_LOG_2PI + log_k / 2),
        derivative - jnp.where(below, 4 * w, 0.5),
    )
