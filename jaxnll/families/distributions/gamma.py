"""The gamma family."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnll.families import numerical, parameters
from jaxnll.families.bijections import Exp
from jaxnll.families.law import Latent
from jaxnll.families.layout import get_settings
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import POSITIVE
from jaxnll.special import sampling
from jaxnll.special.divergences import compute_gamma_shape_kl
from jaxnll.special.elementary import exp_remainder
from jaxnll.special.incomplete import gamma_guess, gamma_tails, log_gamma_loss
from jaxnll.special.normalisers import log_gamma_half_ratio
from jaxnll.special.roots import QuantileBracket


class _LogGamma(Parametric):
    """The log of a gamma variable, which does not underflow at a small concentration."""

    mean: parameters.Setting = parameters.size()
    concentration: parameters.Setting = parameters.concentration()

    def loss(self, p: Values, y: Array) -> Array:
        return log_gamma_loss(p.log_concentration, y - p.log_mean)[0]

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return gamma_tails(p.log_concentration, y - p.log_mean)

    def draw(self, p: Values, key: Array) -> Array:
        return p.log_mean + sampling.log_gamma_ratio(key, p.log_concentration)


class Gamma(Parametric):
    """Positive sizes: log Γ(k) - k log(k y / mean) + k y / mean + log y, for concentration k.

    The variance is mean² / k. Raw outputs: log mean, log concentration.

    Attributes:
        mean: The mean, above 0.
        concentration: The shape k, above 0.
    """

    mean: parameters.Setting = parameters.size()
    concentration: parameters.Setting = parameters.concentration()
    support = POSITIVE

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        return {"concentration": (y.mean() / parameters.spread(y)) ** 2}

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        log_y = jnp.log(jnp.where(y == 0, 1, y))
        loss, by_mean, by_shape = log_gamma_loss(p.log_concentration, log_y - p.log_mean)
        loss = numerical.apply_limit_at_zero(y, p.log_concentration, p.log_mean, loss + log_y)
        flat = (p.log_concentration == 0).astype(y.dtype)
        return loss, (jnp.where(y == 0, flat, by_mean), jnp.where(y == 0, 0, by_shape))

    def log_spread(self, p: Values) -> Array | None:
        if self.concentration is not None:
            return None
        # The noise grows with the mean, but only the concentration may narrow it.
        return lax.stop_gradient(p.log_mean) - p.log_concentration / 2

    def draw(self, p: Values, key: Array) -> Array:
        return POSITIVE.inside(jnp.exp(_LogGamma().draw(p, key)))

    @property
    def latent(self) -> Latent:
        return Latent(_LogGamma(**get_settings(self)), Exp())

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return gamma_tails(p.log_concentration, jnp.log(y) - p.log_mean)

    def quantile_search(self, p: Values, q: Array) -> QuantileBracket:
        return QuantileBracket(
            jnp.exp(p.log_mean + gamma_guess(p.log_concentration, q)), 0, jnp.inf
        )

    def landmarks(self, p: Values) -> Array:
        return numerical.approximate_landmarks(lambda q: self.quantile_search(p, q).guess, p.like)

    def mean_of(self, p: Values) -> Array:
        return p.mean

    def mode_of(self, p: Values) -> Array:
        return p.mean * jnp.maximum(-jnp.expm1(-p.log_concentration), 0)

    def variance_of(self, p: Values) -> Array:
        return p.mean**2 / p.concentration

    def crps_of(self, p: Values, y: Array) -> Array:
        log_shape = p.log_concentration
        loss = log_gamma_loss(log_shape, jnp.log(jnp.where(y == 0, 1, y)) - p.log_mean)[0]
        density = jnp.where(y == 0, 0, jnp.exp(-loss - log_shape))
        pair = jnp.exp(-log_gamma_half_ratio(log_shape)[0] - log_shape / 2) / math.sqrt(math.pi)
        return (y - p.mean) * (2 * self.cdf_of(p, y) - 1) + p.mean * (2 * density - pair)

    def entropy_of(self, p: Values) -> Array:
        at_mean, _, by_shape = log_gamma_loss(p.log_concentration, p.like)
        return p.log_mean + at_mean + by_shape * jnp.expm1(-p.log_concentration)

    def kl_of(self, q: Values, p: Values) -> Array:
        by_mean = p.concentration * exp_remainder(q.log_mean - p.log_mean)
        log_ratio = p.log_concentration - q.log_concentration
        return by_mean + compute_gamma_shape_kl(q.log_concentration, log_ratio)
