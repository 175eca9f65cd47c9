"""The Laplace family."""

import jax.numpy as jnp
from jax import Array

from jaxnll.families import parameters
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.special.elementary import LOG_2, complete_tails, exp_remainder, log1mexp, scale_distance


class Laplace(Parametric):
    """Real targets with outliers: log 2b + |y - loc| / b. Raw outputs: loc, log scale.

    `Laplace(scale=1.0)` is absolute error.

    Attributes:
        loc: The median.
        scale: b, the mean absolute deviation.
    """

    loc: parameters.Setting = parameters.location()
    scale: parameters.Setting = parameters.scale()

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        rate = jnp.exp(-p.log_scale)
        distance = jnp.abs(y - p.loc) * rate
        return LOG_2 + p.log_scale + distance, (jnp.sign(p.loc - y) * rate, 1 - distance)

    def cdf_of(self, p: Values, y: Array) -> Array:
        z = (y - p.loc) / p.scale
        tail = jnp.exp(jnp.where(z > 0, -z, z)) / 2
        return jnp.where(z > 0, 1 - tail, tail)

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        z = (y - p.loc) / p.scale
        return complete_tails(jnp.where(z > 0, -z, z) - LOG_2, z > 0)

    def log_mass(self, p: Values, low: Array, high: Array) -> Array:
        # The general rule for narrow ranges takes the density to be smooth, but it has a kink.
        empty, rate = low >= high, jnp.exp(-p.log_scale)
        low, high = jnp.where(empty, 0, low), jnp.where(empty, 1, high)
        a, b, width = (scale_distance(rate, gap) for gap in (low - p.loc, high - p.loc, high - low))
        across = (a < 0) & (b > 0)
        both = -jnp.expm1(jnp.where(across, a, -1)) - jnp.expm1(jnp.where(across, -b, -1))
        one_side = jnp.where(a >= 0, -a, b) + log1mexp(-width)
        return jnp.where(empty, -jnp.inf, jnp.where(across, jnp.log(both), one_side) - LOG_2)

    def quantile_of(self, p: Values, q: Array) -> Array:
        depth = jnp.log(2 * jnp.where(q > 0.5, 1 - q, q))
        return p.loc + p.scale * jnp.where(q > 0.5, -depth, depth)

    def mean_of(self, p: Values) -> Array:
        return p.loc

    mode_of = mean_of

    def variance_of(self, p: Values) -> Array:
        return 2 * p.scale**2

    def crps_of(self, p: Values, y: Array) -> Array:
        distance = jnp.abs(y - p.loc)
        return distance + p.scale * (jnp.exp(-distance / p.scale) - 0.75)

    def entropy_of(self, p: Values) -> Array:
        return 1 + LOG_2 + p.log_scale

    def kl_of(self, q: Values, p: Values) -> Array:
        log_ratio, distance = q.log_scale - p.log_scale, jnp.abs(q.loc - p.loc) / q.scale
        return exp_remainder(log_ratio) + jnp.exp(log_ratio) * exp_remainder(-distance)
