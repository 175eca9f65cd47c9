"""The sinh-arcsinh family."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxnll.families import parameters
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.special import sampling
from jaxnll.special.elementary import HALF_LOG_2PI, LOG_2, log1p_exp
from jaxnll.special.incomplete import normal_tails
from jaxnll.special.quadrature import select_by_precision, sum_terms

# asinh of a standard normal variable has no mass to speak of beyond this.
MAX_ASINH = 3.5


class SinhArcsinh(Parametric):
    """Skewed real targets: y = loc + scale · sinh(τ (asinh w + ε)), for a standard normal w.

    ε is the skewness and τ the tail weight; ε = 0 and τ = 1 is the normal (Jones and Pewsey, 2009).
    With z = (y - loc) / scale, the loss is ½ log 2π + log(scale · τ) + w² / 2 +
    ½ log((1 + z²) / (1 + w²)). Raw outputs: loc, log scale, skewness, log tail weight.

    Attributes:
        loc: The shift.
        scale: The scale, above 0.
        skewness: ε. Above 0, the upper tail is the longer one.
        tail_weight: τ. Above 1, the tails are heavier than a normal's.

    >>> normal = SinhArcsinh().of(loc=0.0, scale=1.0, skewness=0.0, tail_weight=1.0)
    >>> round(float(normal.nll(1.0)), 4)
    1.4189
    """

    loc: float | None = parameters.location()
    scale: float | None = parameters.scale()
    skewness: float | None = parameters.real()
    tail_weight: float | None = parameters.positive()

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        rate, lightness = jnp.exp(-p.log_scale), jnp.exp(-p.log_tail_weight)
        z = (y - p.loc) * rate
        angle, radius = _asinh(z)
        t = angle * lightness - p.skewness
        w, cosh = _sinh_cosh(t)
        log_jacobian = p.log_scale + p.log_tail_weight + _log_cosh(angle) - _log_cosh(t)
        by_t = w * w * (w / cosh)
        by_z = (z / radius + by_t * lightness) / radius
        gradients = -by_z * rate, 1 - by_z * z, -by_t, 1 - by_t * angle * lightness
        return HALF_LOG_2PI + log_jacobian + w * w / 2, gradients

    def draw(self, p: Values, key: Array) -> Array:
        return _transform_normal(p, sampling.normal(key, p.loc))

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        angle = _asinh((y - p.loc) / p.scale)[0]
        return normal_tails(_sinh_cosh(angle / p.tail_weight - p.skewness)[0])

    def quantile_of(self, p: Values, q: Array) -> Array:
        return _transform_normal(p, ndtri(q))

    def mean_of(self, p: Values) -> Array:
        growth = 1 + _compute_cosh_excess(p.tail_weight)
        return p.loc + p.scale * _sinh_cosh(p.tail_weight * p.skewness)[0] * growth

    def variance_of(self, p: Values) -> Array:
        once, twice = _compute_cosh_excess(p.tail_weight), _compute_cosh_excess(2 * p.tail_weight)
        lean = _sinh_cosh(p.tail_weight * p.skewness)[0]
        return p.scale**2 * (twice / 2 + lean**2 * (twice - once * (2 + once)))

    def mode_of(self, p: Values) -> Array:
        # The loss has one minimum in t = asinh w. Halve a bracket by the sign of its derivative.
        def halve(number: Array, t: Array) -> Array:
            (w, cosh), angle = _sinh_cosh(t), p.tail_weight * (t + p.skewness)
            gradient = w * w * (w / cosh) + p.tail_weight * jnp.tanh(angle)
            return t - jnp.sign(gradient) * MAX_ASINH * 0.5 ** (number + 1).astype(t.dtype)

        t = lax.fori_loop(0, select_by_precision(p.loc, 26, 55), halve, p.like)
        return _transform_normal(p, _sinh_cosh(t)[0])

    def entropy_of(self, p: Values) -> Array:
        def log_stretch(t: Array) -> Array:
            return _log_cosh(p.tail_weight * (t + p.skewness)) - _log_cosh(t)

        return (
            HALF_LOG_2PI
            + 0.5
            + p.log_scale
            + p.log_tail_weight
            + _compute_expectation(log_stretch, p.like)
        )


def _transform_normal(p: Values, w: Array) -> Array:
    return p.loc + p.scale * _sinh_cosh(p.tail_weight * (_asinh(w)[0] + p.skewness))[0]


def _asinh(z: Array) -> tuple[Array, Array]:
    """asinh z and √(1 + z²). XLA's CPU back end does not vectorise its own."""
    size = jnp.where(z < 0, -z, z)
    far = size > 1e8
    near = jnp.where(far, 0, size)
    radius = jnp.where(far, size, jnp.sqrt(1 + near * near))
    angle = jnp.log1p(size + jnp.where(far, size - 1, near * near / (1 + radius)))
    return jnp.where(z < 0, -angle, angle), radius


def _sinh_cosh(t: Array) -> tuple[Array, Array]:
    cosh = (jnp.exp(t) + jnp.exp(-t)) / 2
    return jnp.tanh(t) * cosh, cosh


def _log_cosh(t: Array) -> Array:
    size = jnp.where(t < 0, -t, t)
    return size + log1p_exp(-2 * size) - LOG_2


def _compute_cosh_excess(rate: Array) -> Array:
    """E cosh(rate · asinh w) - 1."""
    return _compute_expectation(lambda t: 2 * _sinh_cosh(rate * t / 2)[0] ** 2, rate)


def _compute_expectation(function: Callable[[Array], Array], like: Array) -> Array:
    """E function(asinh w), by the trapezoid rule, which converges exponentially here."""
    limit = MAX_ASINH if like.dtype == jnp.float64 else 2.75
    count = select_by_precision(like, 65, 257)
    points = jnp.linspace(-limit, limit, count, dtype=like.dtype)
    w, cosh = _sinh_cosh(points)
    weights = jnp.exp(-w * w / 2 - HALF_LOG_2PI) * cosh * (2 * limit / (count - 1))
    return sum_terms(lambda t, weight: weight * function(t), like, points, weights)
