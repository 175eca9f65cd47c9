"""Elementary functions in forms that do not cancel.

Branches use `where`, never `abs` or `maximum`, so that second derivatives hold at the joins.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
from jax import Array, lax

from jaxnll.special.xla_cpu import dispatch_on_platform, max_along_axis, sum_along_axis

LOG_2 = math.log(2)
HALF_LOG_2PI = math.log(2 * math.pi) / 2
_POLYNOMIALS = json.loads(Path(__file__).with_name("polynomials.json").read_text())


def get_epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def evaluate_polynomial(name: str, x: Array) -> Array:
    """A fit from experiments/derive_polynomials.py, at x in [-1, 1]."""
    first, *rest = _POLYNOMIALS[x.dtype.name][name]
    total = x.dtype.type(first)
    for coefficient in rest:
        total = lax.add(lax.mul(x, total), x.dtype.type(coefficient))
    return total


def deviance(weight: Array | float, excess: Array, weighted: Array, log_ratio: Array) -> Array:
    """weight · (r - 1 - log r), from `excess` = r - 1, `weighted` = weight · excess and log r."""
    near = jnp.abs(excess) < 0.25
    excess = jnp.where(near, excess, 0)
    series = weighted * excess * evaluate_polynomial("deviance", 4 * excess)
    return jnp.where(near, series, weighted - weight * log_ratio)


def log1p_exp(x: Array) -> Array:
    """log(1 + eˣ) for x ≤ 0."""
    w = jnp.exp(x)
    return w * evaluate_polynomial("log1p", 2 * w - 1)


def log_sigmoids(x: Array) -> tuple[Array, Array]:
    """log σ(x) and log σ(-x)."""
    negative = x < 0
    shared = log1p_exp(jnp.where(negative, x, -x))
    return jnp.where(negative, x, 0) - shared, jnp.where(negative, 0, -x) - shared


def sigmoids(x: Array) -> tuple[Array, Array]:
    """σ(x) and σ(-x), each to full relative precision."""
    negative = x < 0
    odds = jnp.exp(jnp.where(negative, x, -x))
    larger = 1 / (1 + odds)
    return jnp.where(negative, odds, 1) * larger, jnp.where(negative, 1, odds) * larger


def log1mexp(x: Array) -> Array:
    """log(1 - eˣ) for x ≤ 0."""
    near = x > -LOG_2
    return jnp.where(near, jnp.log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(jnp.where(near, -1, x))))


def complete_tails(log_tail: Array, is_upper: Array) -> tuple[Array, Array]:
    """(log cdf, log sf) from the log of one of them."""
    other = log1mexp(log_tail)
    return jnp.where(is_upper, other, log_tail), jnp.where(is_upper, log_tail, other)


def subtract_maximum(x: Array, top: Array) -> Array:
    """x - top, where equal infinities give 0."""
    return jnp.where(jnp.isinf(x) & (x == top), 0, x - top)


def log_sum_exp(x: Array, axis: int = -1) -> Array:
    """log Σ eˣ, with no NaN in value or gradient where entries are infinite."""
    top = lax.stop_gradient(x.max(axis, keepdims=True))
    return top.squeeze(axis) + jnp.log(jnp.exp(subtract_maximum(x, top)).sum(axis))


def log_add_exp(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ), with no NaN in value or gradient where either is infinite."""
    gap = subtract_maximum(a, b)
    return jnp.where(gap > 0, a, b) + jnp.log1p(jnp.exp(jnp.where(gap > 0, -gap, gap)))


def log_softmax(x: Array) -> Array:
    """Log probabilities along the last axis; entries of +inf share all the mass."""
    top, log_total, _ = softmax_parts(x)
    return jnp.where(x == jnp.inf, 0, x - top) - log_total


def softmax_parts(
    x: Array, axis: int = -1, exp: Callable[[Array], Array] = jnp.exp
) -> tuple[Array, Array, Array]:
    """Along an axis: the maximum, log Σ exp(x - maximum), and the softmax.

    The fast form for a loss. +inf counts as the largest float, and a row of -inf gives zeros.
    `exp` is `jnp.exp`, or a faster equivalent for this shape.
    """
    largest = float(jnp.finfo(x.dtype).max)
    top = lax.stop_gradient(jnp.clip(max_along_axis(x, axis), -largest, largest))
    shifted = jnp.minimum(x, largest) - top
    weights = exp(shifted)
    total = sum_along_axis(weights, axis)
    total = jnp.where(total == 0, 1, total)
    return top, jnp.log(total), weights * (1 / total)


def multiply_no_nan(weight: Array, value: Array) -> Array:
    """weight · value, where a zero weight cancels an infinite value."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


def scale_distance(rate: Array, distance: Array) -> Array:
    """distance · rate, with no NaN in the gradient where the distance is infinite."""
    infinite = jnp.isinf(distance)
    return jnp.where(infinite, distance, jnp.where(infinite, 0, distance) * rate)


def wrap_angle(angle: Array) -> Array:
    """The same direction in [-π, π]."""
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))


def _sin_cos_by_polynomial(angle: Array) -> tuple[Array, Array]:
    half_turns = jnp.round(angle * (1 / math.pi))
    # π in two parts, the first so short that its multiples are exact.
    rest = (angle - half_turns * 3.140625) - half_turns * (math.pi - 3.140625)
    rest = jnp.clip(rest, -1.6, 1.6)
    sign = 1 - 2 * (half_turns - 2 * jnp.floor(half_turns / 2))
    square = rest * rest
    x = square * (8 / math.pi**2) - 1
    return sign * rest * evaluate_polynomial("sin", x), sign * (
        1 - square * evaluate_polynomial("cos", x)
    )


def sin_cos(angle: Array) -> tuple[Array, Array]:
    """Sine and cosine. XLA's CPU back end does not vectorise its own."""
    return dispatch_on_platform(_sin_cos_by_polynomial, lambda a: (jnp.sin(a), jnp.cos(a)), angle)


def exp_remainder(x: Array) -> Array:
    """eˣ - 1 - x."""
    excess = jnp.expm1(x)
    return jnp.where(x == jnp.inf, x, deviance(1, excess, excess, x))
