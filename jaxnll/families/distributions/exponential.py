"""The exponential family."""

import jax.numpy as jnp
from jax import Array

from jaxnll.families import parameters
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import NON_NEGATIVE
from jaxnll.special.elementary import exp_remainder, log1mexp, multiply_no_nan


class Exponential(Parametric):
    """Sizes and waiting times from 0 up: log mean + y / mean. Raw output: log mean.

    Attributes:
        mean: The mean, above 0.
    """

    mean: parameters.Setting = parameters.size()
    support = NON_NEGATIVE

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        ratio = multiply_no_nan(y, jnp.exp(-p.log_mean))
        return jnp.where(ratio == jnp.inf, ratio, p.log_mean + ratio), (1 - ratio,)

    def cdf_of(self, p: Values, y: Array) -> Array:
        return -jnp.expm1(-jnp.where(y < 0, 0, y) / p.mean)

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        log_sf = -y / p.mean
        return log1mexp(log_sf), log_sf

    def quantile_of(self, p: Values, q: Array) -> Array:
        return -p.mean * jnp.log1p(-q)

    def mean_of(self, p: Values) -> Array:
        return p.mean

    def mode_of(self, p: Values) -> Array:
        return p.like

    def variance_of(self, p: Values) -> Array:
        return p.mean**2

    def crps_of(self, p: Values, y: Array) -> Array:
        return y + p.mean * (2 * jnp.exp(-y / p.mean) - 1.5)

    def entropy_of(self, p: Values) -> Array:
        return 1 + p.log_mean

    def kl_of(self, q: Values, p: Values) -> Array:
        return exp_remainder(q.log_mean - p.log_mean)
