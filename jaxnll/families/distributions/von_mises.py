"""The von Mises family."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from jaxnll.checks import Keywords
from jaxnll.families import numerical, parameters
from jaxnll.families.layout import Output
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import ANGLE, REAL
from jaxnll.special import sampling
from jaxnll.special.divergences import compute_bregman_divergence
from jaxnll.special.elementary import HALF_LOG_2PI, complete_tails, sin_cos, wrap_angle
from jaxnll.special.normalisers import log_i0e
from jaxnll.special.quadrature import integrate, select_by_precision
from jaxnll.special.roots import QuantileBracket, attach_quantile_gradient, solve_quantile


def _normalize_direction(pair: Array) -> tuple[Array, Array]:
    """(a, b), scaled exactly to a length near 1. (0, 0) points along a, as in the loss."""
    a, b = pair
    longer = lax.stop_gradient(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    factor = jnp.ldexp(jnp.ones_like(longer), -jnp.frexp(longer)[1])
    return jnp.where(longer == 0, a + 1, a * factor), b * factor


DIRECTION = parameters.Constraint(
    "a finite angle",
    "towards_",
    lambda pair: jnp.arctan2(*_normalize_direction(pair)[::-1]),
    lambda xp, angle: xp.stack([xp.cos(angle), xp.sin(angle)], -1),
    np.isfinite,
)


class VonMises(Parametric):
    """Angles in radians, of any turn: log 2πI₀(κ) - κ cos(y - loc).

    Raw outputs: a, b and log κ, with loc = atan2(b, a).

    Attributes:
        loc: The mean direction in radians.
        concentration: κ, above 0.
    """

    loc: parameters.Setting = parameters.declare(
        DIRECTION, width=2, start=lambda y: np.angle(np.exp(1j * y).mean())
    )
    concentration: parameters.Setting = parameters.concentration()
    support = ANGLE

    @property
    def outputs(self) -> tuple[Output, ...]:
        # Near (0, 0) the direction would swing round at every step.
        changes: dict[str, Keywords] = {
            "towards loc[0]": {"label": "a", "starts_direction": True, "initial_value": 1.0},
            "towards loc[1]": {"label": "b"},
        }
        return tuple(o._replace(**changes.get(o.label, {})) for o in super().outputs)

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        length = np.clip(np.abs(np.exp(1j * y).mean()), 0.01, 1 - 1e-7)
        return {"concentration": length * (2 - length**2) / (1 - length**2)}

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        (a, b), (sin, cos) = p.towards_loc, sin_cos(y)
        # atan2(0, 0) is 0, so a head that starts at zero points along a. Dividing by the longer
        # side keeps the squares in range.
        longer = lax.stop_gradient(jnp.maximum(jnp.abs(a), jnp.abs(b)))
        shrink = 1 / jnp.where(longer == 0, 1, longer)
        a, b = jnp.where(longer == 0, a + 1, a * shrink), b * shrink
        inverse = lax.rsqrt(a * a + b * b)
        a, b, kappa = a * inverse, b * inverse, p.concentration
        misfit = kappa * ((a - cos) ** 2 + (b - sin) ** 2) / 2
        torque = kappa * (a * sin - b * cos) * inverse * shrink
        norm, norm_derivative = log_i0e(p.log_concentration)
        return 2 * HALF_LOG_2PI + norm + misfit, (b * torque, -a * torque, norm_derivative + misfit)

    def draw(self, p: Values, key: Array) -> Array:
        offset = sampling.von_mises_offset(key, p.concentration)
        return wrap_angle(
            p.loc
            + attach_quantile_gradient(_compute_tails_and_loss, offset, p.log_concentration, p.like)
        )

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return _compute_tails_and_loss(p.log_concentration, wrap_angle(y - p.loc))[:2]

    def quantile_search(self, p: Values, q: Array) -> QuantileBracket:
        return QuantileBracket(p.loc, *self.ends(p))

    def quantile_of(self, p: Values, q: Array) -> Array:
        search = QuantileBracket(_guess_offset(p, q), -math.pi, math.pi)
        return p.loc + solve_quantile(
            _compute_tails_and_loss, p.log_concentration, q, search, REAL.move
        )

    def landmarks(self, p: Values) -> Array:
        return numerical.approximate_landmarks(lambda q: p.loc + _guess_offset(p, q), p.like)

    def mean_of(self, p: Values) -> Array:
        return p.loc

    mode_of = mean_of

    def variance_of(self, p: Values) -> Array:
        log_kappa = jnp.maximum(p.log_concentration, -60)
        return -log_i0e(log_kappa)[1] * jnp.exp(-log_kappa)

    def entropy_of(self, p: Values) -> Array:
        norm, norm_derivative = log_i0e(p.log_concentration)
        return 2 * HALF_LOG_2PI + norm - norm_derivative

    def kl_of(self, q: Values, p: Values) -> Array:
        (a, b), (c, d) = _normalize_direction(q.towards_loc), _normalize_direction(p.towards_loc)
        angle = jnp.arctan2(a * (d - b) - b * (c - a), a * c + b * d)
        by_angle = 2 * p.concentration * (1 - self.variance_of(q)) * jnp.sin(angle / 2) ** 2
        log_ratio = p.log_concentration - q.log_concentration
        by_concentration = compute_bregman_divergence(log_i0e, q.log_concentration, log_ratio)
        return by_concentration + jnp.where(by_angle < 0, 0, by_angle)


def _compute_tails_and_loss(log_kappa: Array, offset: Array) -> tuple[Array, Array, Array]:
    """Both tails and the loss, at an angle from the centre."""
    kappa, distance = (
        jnp.exp(log_kappa),
        jnp.minimum(jnp.where(offset > 0, offset, -offset), math.pi),
    )
    sin, cos = sin_cos(distance / 2)
    # Integrate to the far side of the circle, or to where the density has become negligible.
    fall = select_by_precision(offset, 9, 20) / kappa
    short = fall < cos * cos
    half_sine = fall / (
        jnp.sqrt(sin * sin + fall) * cos + sin * jnp.sqrt(jnp.abs(cos * cos - fall))
    )
    span = jnp.where(short, 2 * jnp.arcsin(lax.stop_gradient(half_sine)), math.pi - distance)

    def relative_density(s: Array) -> Array:
        step_sin, step_cos = sin_cos(span * s / 2)
        midpoint_sin = 2 * sin * cos * step_cos + (cos * cos - sin * sin) * step_sin
        return jnp.exp(-2 * kappa * midpoint_sin * step_sin)

    mass = span * integrate(relative_density, offset, select_by_precision(offset, 16, 40))
    loss = 2 * HALF_LOG_2PI + log_i0e(log_kappa)[0] + 2 * kappa * sin * sin
    return *complete_tails(jnp.log(mass) - loss, offset > 0), loss


def _guess_offset(p: Values, q: Array) -> Array:
    """Roughly how far a quantile lies from the mean direction."""
    kappa = p.concentration
    peaked = 2 * jnp.arcsin(jnp.clip(ndtri(q) / jnp.sqrt(4 * kappa), -0.99, 0.99))
    flat = 2 * jnp.arctan(jnp.tan(math.pi * (q - 0.5)) * jnp.exp(-kappa))
    # The density is least at the far side, which bounds how close to it a quantile can lie.
    least = jnp.exp(-2 * (HALF_LOG_2PI + kappa) - log_i0e(p.log_concentration)[0])
    distance = jnp.abs(jnp.where(kappa > 1.5, peaked, flat))
    distance = jnp.maximum(distance, math.pi - jnp.minimum(q, 1 - q) / least)
    return jnp.sign(q - 0.5) * distance
