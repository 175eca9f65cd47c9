"""The Weibull family."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from jaxnll.families import numerical, parameters
from jaxnll.families.parametric import Parametric, Values
from jaxnll.families.support import POSITIVE
from jaxnll.special.divergences import compute_gamma_shape_kl
from jaxnll.special.elementary import LOG_2, evaluate_polynomial, exp_remainder
from jaxnll.special.incomplete import gamma_tails


class Weibull(Parametric):
    """Lifetimes with survival exp(-H), for H = (y / scale)ᵏ: H - log H + log(y / k).

    Raw outputs: log scale, and the log of the concentration k.

    Attributes:
        scale: The lifetime at which H is 1.
        concentration: The shape k. Above 1, the hazard rises with y.
    """

    scale: parameters.Setting = parameters.size()
    concentration: parameters.Setting = parameters.concentration(power=1)
    support = POSITIVE

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        return {"concentration": 1 / parameters.spread(np.log(y))}

    def loss(self, p: Values, y: Array) -> Array:
        log_y = jnp.log(jnp.where(y == 0, 1, y))
        log_hazard = jnp.where(y == 0, 0, p.concentration * (log_y - p.log_scale))
        loss = _compute_cumulative_hazard(log_hazard) - log_hazard - p.log_concentration + log_y
        return numerical.apply_limit_at_zero(y, p.log_concentration, p.log_scale, loss)

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        log_hazard = p.concentration * (jnp.log(y) - p.log_scale)
        return numerical.log_cdf_from_hazard(log_hazard), -_compute_cumulative_hazard(log_hazard)

    def quantile_of(self, p: Values, q: Array) -> Array:
        return jnp.exp(p.log_scale + jnp.log(-jnp.log1p(-q)) / p.concentration)

    def mean_of(self, p: Values) -> Array:
        return jnp.exp(p.log_scale + gammaln(1 + 1 / p.concentration))

    def mode_of(self, p: Values) -> Array:
        return p.scale * jnp.maximum(-jnp.expm1(-p.log_concentration), 0) ** (1 / p.concentration)

    def variance_of(self, p: Values) -> Array:
        x = 1 / p.concentration
        # log Γ(1 + 2x) - 2 log Γ(1 + x), by the duplication formula where it would cancel.
        small = x * (2 * LOG_2 - evaluate_polynomial("half_step_below", 2 * jnp.minimum(x, 1) - 1))
        log_ratio = jnp.where(x < 1, small, gammaln(1 + 2 * x) - 2 * gammaln(1 + x))
        return self.mean_of(p) ** 2 * jnp.expm1(log_ratio)

    def crps_of(self, p: Values, y: Array) -> Array:
        log_hazard = p.concentration * (jnp.log(jnp.where(y == 0, 1, y)) - p.log_scale)
        log_shape = jnp.log1p(1 / p.concentration)
        below = jnp.where(y == 0, 0, jnp.exp(gamma_tails(log_shape, log_hazard - log_shape)[0]))
        side = 2 * self.cdf_of(p, y) - 1
        return y * side + self.mean_of(p) * (2 ** (-1 / p.concentration) - 2 * below)

    def entropy_of(self, p: Values) -> Array:
        return 1 + p.log_scale - p.log_concentration + np.euler_gamma * (1 - 1 / p.concentration)

    def kl_of(self, q: Values, p: Values) -> Array:
        log_ratio = p.log_concentration - q.log_concentration
        # log Γ(r) + γ (r - 1), for the ratio r of the concentrations.
        by_shape = compute_gamma_shape_kl(q.like, log_ratio)
        by_shape += jnp.exp(log_ratio) * exp_remainder(-log_ratio)
        log_factorial = by_shape + log_ratio - np.euler_gamma * jnp.expm1(log_ratio)
        shift = p.concentration * (q.log_scale - p.log_scale)
        return by_shape + exp_remainder(shift + log_factorial)


def _compute_cumulative_hazard(log_hazard: Array) -> Array:
    """Where it overflows its gradient is 0, so that a mixture or a range can discard it."""
    overflows = log_hazard > np.log(jnp.finfo(log_hazard.dtype).max) - 0.01
    return jnp.where(overflows, jnp.inf, jnp.exp(jnp.where(overflows, 0, log_hazard)))
