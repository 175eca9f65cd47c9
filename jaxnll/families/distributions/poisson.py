"""The Poisson family."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import i0e, i1e

from jaxnll.families import numerical, parameters
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import COUNT
from jaxnll.special import sampling
from jaxnll.special.elementary import HALF_LOG_2PI, deviance, exp_remainder
from jaxnll.special.incomplete import gamma_tails
from jaxnll.special.normalisers import stirling_from_one
from jaxnll.special.roots import QuantileBracket


class Poisson(Parametric):
    """Counts whose variance equals their mean: mean - y log mean + log y!. Raw output: log mean.

    Attributes:
        mean: The mean, above 0.
    """

    mean: parameters.Setting = parameters.size()
    support = COUNT

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        count = jnp.where(y == 0, 1, y)
        log_count, residual = jnp.log(count), p.mean - y
        inverse = 1 / count
        misfit = deviance(count, residual * inverse, residual, p.log_mean - log_count)
        loss = misfit + stirling_from_one(inverse)[0] + log_count / 2 + HALF_LOG_2PI
        return jnp.where((y == 0) | (residual == jnp.inf), residual, loss), (residual,)

    def subtract_losses(self, p: Values, y: Array, anchor: Array) -> Array:
        log_mean = jnp.log1p(anchor)
        centred = Values(Poisson, [log_mean])
        return numerical.subtract_tilted_losses(self, centred, p.log_mean - log_mean, y, anchor)

    def draw(self, p: Values, key: Array) -> Array:
        return sampling.poisson(key, p.log_mean)

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        log_next = jnp.log1p(y)
        return gamma_tails(log_next, p.log_mean - log_next)[::-1]

    def quantile_search(self, p: Values, q: Array) -> QuantileBracket:
        return numerical.bracket_count_quantile(self, p, q, jnp.exp(-p.log_mean / 2))

    def landmarks(self, p: Values) -> Array:
        return numerical.approximate_count_landmarks(self, p)

    def mean_of(self, p: Values) -> Array:
        return p.mean

    variance_of = mean_of

    def mode_of(self, p: Values) -> Array:
        return jnp.floor(p.mean)

    def crps_of(self, p: Values, y: Array) -> Array:
        mass, pair = jnp.exp(-self.loss(p, jnp.floor(y))), i0e(2 * p.mean) + i1e(2 * p.mean)
        return (y - p.mean) * (2 * self.cdf_of(p, y) - 1) + p.mean * (2 * mass - pair)

    def entropy_of(self, p: Values) -> Array:
        return numerical.compute_count_entropy(self, p)

    def kl_of(self, q: Values, p: Values) -> Array:
        log_ratio = jnp.where(q.mean == 0, 0, p.log_mean - q.log_mean)
        return jnp.where(q.mean == 0, p.mean, q.mean * exp_remainder(log_ratio))
