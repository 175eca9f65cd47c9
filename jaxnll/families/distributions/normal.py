"""The normal family."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erf, ndtri

from jaxnll.families import parameters
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.special import sampling
from jaxnll.special.elementary import HALF_LOG_2PI, exp_remainder
from jaxnll.special.incomplete import normal_tails


class Normal(Parametric):
    """Real targets: ½ log 2πσ² + (y - loc)² / 2σ². Raw outputs: loc, log variance.

    `Normal(scale=1.0)` is least squares.

    Attributes:
        loc: The mean.
        scale: σ, the standard deviation.

    >>> round(float(Normal().of(loc=0.0, scale=1.0).nll(1.0)), 4)
    1.4189
    """

    loc: parameters.Setting = parameters.location()
    scale: parameters.Setting = parameters.scale(power=2)

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        precision = jnp.exp(-p.log_scale)
        z = (y - p.loc) * precision
        return HALF_LOG_2PI + p.log_scale + z * z / 2, (-z * precision, 1 - z * z)

    def draw(self, p: Values, key: Array) -> Array:
        return p.loc + p.scale * sampling.normal(key, p.loc)

    def cdf_of(self, p: Values, y: Array) -> Array:
        return lax.erfc((p.loc - y) / p.scale * 0.5**0.5) / 2

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return normal_tails((y - p.loc) / p.scale)

    def quantile_of(self, p: Values, q: Array) -> Array:
        return p.loc + p.scale * ndtri(q)

    def mean_of(self, p: Values) -> Array:
        return p.loc

    mode_of = mean_of

    def variance_of(self, p: Values) -> Array:
        return p.scale**2

    def crps_of(self, p: Values, y: Array) -> Array:
        return _compute_absolute_mean(y - p.loc, p.scale) - p.scale / math.sqrt(math.pi)

    def mean_distance(self, p: Values, other: Values) -> Array:
        return _compute_absolute_mean(p.loc - other.loc, jnp.hypot(p.scale, other.scale))

    def entropy_of(self, p: Values) -> Array:
        return HALF_LOG_2PI + 0.5 + p.log_scale

    def kl_of(self, q: Values, p: Values) -> Array:
        z = (q.loc - p.loc) / p.scale
        return (exp_remainder(2 * (q.log_scale - p.log_scale)) + z * z) / 2


def _compute_absolute_mean(loc: Array, scale: Array) -> Array:
    z = loc / scale
    return loc * erf(z * 0.5**0.5) + 2 * scale * jnp.exp(-z * z / 2 - HALF_LOG_2PI)
