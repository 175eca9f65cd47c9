"""The beta family."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from jaxnll.families import numerical, parameters
from jaxnll.families.bijections import Sigmoid
from jaxnll.families.law import Latent
from jaxnll.families.layout import get_settings
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import UNIT
from jaxnll.special import sampling
from jaxnll.special.divergences import compute_dirichlet_kl, compute_log_ratios
from jaxnll.special.elementary import log_sigmoids, sigmoids
from jaxnll.special.incomplete import beta_tails, gamma_guess, logit_beta_loss
from jaxnll.special.normalisers import log_gamma_half_ratio, stirling
from jaxnll.special.roots import QuantileBracket


class _LogitBeta(Parametric):
    """The logit of a beta variable, where both tails are straight and 1 - y keeps its digits."""

    mean: parameters.Setting = parameters.probability()
    concentration: parameters.Setting = parameters.concentration()

    def loss(self, p: Values, y: Array) -> Array:
        return logit_beta_loss(p.logit_mean, p.log_concentration, sigmoids(y), log_sigmoids(y))[0]

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return beta_tails(p.logit_mean, p.log_concentration, y)

    def draw(self, p: Values, key: Array) -> Array:
        a, b = map(
            sampling.log_gamma_ratio, jax.random.split(key), _compute_log_shapes(p), strict=True
        )
        return p.logit_mean + a - b

    def quantile_search(self, p: Values, q: Array) -> QuantileBracket:
        a, b = map(jnp.exp, _compute_log_shapes(p))
        z, variance = ndtri(q), 1 / a + 1 / b
        skew_correction = jnp.clip((z * z + 2) / 6 * (1 / b - 1 / a), -3, 3)
        return QuantileBracket(
            p.logit_mean + z * jnp.sqrt(variance) + skew_correction, -jnp.inf, jnp.inf
        )


_LOGIT_FAMILY = _LogitBeta()


class Beta(Parametric):
    """Proportions between 0 and 1: log B(a, b) - (a - 1) log y - (b - 1) log(1 - y).

    The concentration is a + b, and the mean is a / (a + b). Raw outputs: logit mean, log (a + b).

    Attributes:
        mean: The mean, from 0 to 1.
        concentration: a + b, above 0.
    """

    mean: parameters.Setting = parameters.probability()
    concentration: parameters.Setting = parameters.concentration()
    support = UNIT

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        mean = np.clip(y.mean(), 1e-30, 1 - 1e-7)
        return {"mean": mean, "concentration": mean * (1 - mean) / parameters.spread(y) ** 2}

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        certain, end = jnp.isinf(p.logit_mean), jnp.where(y > 0.5, 1 - y, y)
        special = certain | (end == 0)
        x = jnp.where(special, 0.5, y)
        logs = jnp.log(x), jnp.log1p(-x)
        logit = jnp.where(certain, 0, p.logit_mean)
        loss, *gradient = logit_beta_loss(logit, p.log_concentration, (x, 1 - x), logs)
        log_a, log_b = _compute_log_shapes(p)
        near, other = jnp.where(y > 0.5, log_b, log_a), jnp.where(y > 0.5, log_a, log_b)
        loss = jnp.where(certain & (end > 0), jnp.inf, loss + logs[0] + logs[1])
        return numerical.apply_limit_at_zero(end, near, -other, loss), [
            jnp.where(special, 0, s) for s in gradient
        ]

    def draw(self, p: Values, key: Array) -> Array:
        return UNIT.inside(sigmoids(_LOGIT_FAMILY.draw(p, key))[0])

    @property
    def latent(self) -> Latent:
        return Latent(_LogitBeta(**get_settings(self)), Sigmoid())

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return _LOGIT_FAMILY.log_tails(p, Sigmoid().inverse(y))

    def quantile_of(self, p: Values, q: Array) -> Array:
        return sigmoids(_LOGIT_FAMILY.quantile_of(p, q))[0]

    def landmarks(self, p: Values) -> Array:
        # The odds are a ratio of two gamma variables.
        log_a, log_b = _compute_log_shapes(p)

        def guess(q: Array) -> Array:
            return sigmoids(p.logit_mean + gamma_guess(log_a, q) - gamma_guess(log_b, 1 - q))[0]

        return numerical.approximate_landmarks(guess, p.like)

    def mean_of(self, p: Values) -> Array:
        return p.mean

    def mode_of(self, p: Values) -> Array:
        a, b = (jnp.expm1(log_shape) for log_shape in _compute_log_shapes(p))
        peaked = (a > 0) & (b > 0)
        edge = jnp.where((a == 0) & (b == 0), 0.5, (a > b).astype(a.dtype))
        return jnp.where(peaked, a / jnp.where(peaked, a + b, 1), edge)

    def variance_of(self, p: Values) -> Array:
        mean, rest = sigmoids(p.logit_mean)
        return mean * rest / (1 + p.concentration)

    def crps_of(self, p: Values, y: Array) -> Array:
        edge = (y == 0) | (y == 1)
        x = jnp.where(edge, 0.5, y)
        density = jnp.where(edge, 0, x * (1 - x) * jnp.exp(-self.loss(p, x)))
        log_a, log_b = _compute_log_shapes(p)
        steps = (
            log_gamma_half_ratio(p.log_concentration)[0]
            - log_gamma_half_ratio(log_a)[0]
            - log_gamma_half_ratio(log_b)[0]
        )
        pair = jnp.exp(steps + (log_a + log_b - p.log_concentration) / 2) / math.sqrt(math.pi)
        side = 2 * self.cdf_of(p, y) - 1
        return (y - p.mean) * side + (2 * density - pair) / p.concentration

    def entropy_of(self, p: Values) -> Array:
        (log_a, log_b), (bias_a, bias_b) = _compute_log_shapes(p), _compute_log_biases(p)
        at_mean = _LOGIT_FAMILY.loss(p, p.logit_mean) + sum(log_sigmoids(p.logit_mean))
        return at_mean - jnp.expm1(log_a) * bias_a - jnp.expm1(log_b) * bias_b

    def kl_of(self, q: Values, p: Values) -> Array:
        log_q, log_p = (jnp.stack(log_sigmoids(each.logit_mean), -1) for each in (q, p))
        differences = jnp.stack([p.logit_mean - q.logit_mean, q.like], -1)
        log_ratios = compute_log_ratios(log_q, log_p, differences)
        log_total_ratio = p.log_concentration - q.log_concentration
        return compute_dirichlet_kl(q.log_concentration, log_total_ratio, log_q, log_p, log_ratios)


def _compute_log_shapes(p: Values) -> tuple[Array, Array]:
    log_mean, log_rest = log_sigmoids(p.logit_mean)
    return p.log_concentration + log_mean, p.log_concentration + log_rest


def _compute_log_biases(p: Values) -> tuple[Array, Array]:
    """E log y - log E y, for y and for 1 - y."""
    a, b, both = (
        (stirling(log)[1] - 0.5) * jnp.exp(-log)
        for log in (*_compute_log_shapes(p), p.log_concentration)
    )
    return a - both, b - both
