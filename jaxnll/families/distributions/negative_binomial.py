"""The negative binomial family."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnll.families import numerical, parameters
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import COUNT
from jaxnll.special import sampling
from jaxnll.special.elementary import HALF_LOG_2PI, deviance, log_sigmoids, sigmoids
from jaxnll.special.incomplete import beta_tails
from jaxnll.special.normalisers import clip_log_shape, stirling, stirling_from_one
from jaxnll.special.quadrature import select_by_precision, sum_terms
from jaxnll.special.roots import QuantileBracket


class NegativeBinomial(Parametric):
    """Counts with variance mean + mean² / r, for concentration r. Raw outputs: log mean, log r.

    P(y) = Γ(y + r) / (Γ(r) y!) · sʳ (1 - s)ʸ, where s = r / (r + mean).

    Attributes:
        mean: The mean, above 0.
        concentration: r, above 0. As it grows, the family tends to `Poisson`.
    """

    mean: parameters.Setting = parameters.size()
    concentration: parameters.Setting = parameters.declare(parameters.POSITIVE, width_power=-2)
    support = COUNT

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        mean = y.mean() or 1.0
        return {"concentration": mean**2 / max(y.var() - mean, mean / 10)}

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        log_size = clip_log_shape(p.log_concentration)
        zero, certain = y == 0, jnp.isinf(p.log_mean)
        log_mean, count = jnp.where(certain, 0, p.log_mean), jnp.where(zero, 1, y)
        size, log_count = jnp.exp(log_size), jnp.log(count)
        total = count + size
        log_total = jnp.log(total)
        share, log_share = sigmoids(log_size - log_mean), log_sigmoids(log_size - log_mean)
        expected = jnp.exp(log_size + log_share[1])
        gap = y * share[0] - expected
        # Two deviances, of the size and of the count, each from its share of their total.
        excess = gap / jnp.maximum(size, float(jnp.finfo(y.dtype).tiny))
        log_ratio = log_share[0] + jnp.where(zero, 0, log_total - log_size)
        size_misfit = deviance(size, jnp.where(size > 0, excess, 1), gap, log_ratio)
        per_count, per_total = 1 / count, 1 / total
        count_misfit = deviance(count, -gap * per_count, -gap, log_share[1] + log_total - log_count)
        of_size, size_derivative = stirling(log_size)
        of_total, total_derivative = stirling_from_one(per_total)
        of_count = stirling_from_one(per_count)[0]
        norm = of_size - of_total + of_count + (log_count + log_total - log_size) / 2
        norm_derivative = size_derivative - (size * total_derivative + count / 2) * per_total
        loss = size_misfit + jnp.where(zero, expected, count_misfit + norm + HALF_LOG_2PI)
        limit = jnp.where(zero & (p.log_mean < 0), 0, jnp.inf)
        gradient = -gap, size_misfit + jnp.where(zero, 0, norm_derivative)
        return jnp.where(certain, limit, loss), [jnp.where(certain, 0, term) for term in gradient]

    def subtract_losses(self, p: Values, y: Array, anchor: Array) -> Array:
        log_mean, log_size = jnp.log1p(anchor), p.log_concentration
        centred = Values(NegativeBinomial, [log_mean, log_size])
        tilt = log_sigmoids(p.log_mean - log_size)[0] - log_sigmoids(log_mean - log_size)[0]
        return numerical.subtract_tilted_losses(self, centred, tilt, y, anchor)

    def draw(self, p: Values, key: Array) -> Array:
        rate_key, count_key = jax.random.split(key)
        log_ratio = sampling.log_gamma_ratio(rate_key, clip_log_shape(p.log_concentration))
        return sampling.poisson(count_key, p.log_mean + log_ratio)

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        log_size, log_next = jnp.minimum(p.log_concentration, 50), jnp.log1p(y)
        log_total = jnp.logaddexp(log_size, log_next)
        return beta_tails(log_size - log_next, log_total, log_size - p.log_mean)

    def quantile_search(self, p: Values, q: Array) -> QuantileBracket:
        skewness = (1 + 2 * p.mean / p.concentration) / jnp.sqrt(self.variance_of(p))
        return numerical.bracket_count_quantile(self, p, q, skewness)

    def landmarks(self, p: Values) -> Array:
        return numerical.approximate_count_landmarks(self, p)

    def mean_of(self, p: Values) -> Array:
        return p.mean

    def variance_of(self, p: Values) -> Array:
        return p.mean * (1 + p.mean / p.concentration)

    def mode_of(self, p: Values) -> Array:
        return jnp.floor(p.mean * jnp.maximum(-jnp.expm1(-p.log_concentration), 0))

    def crps_of(self, p: Values, y: Array) -> Array:
        count = jnp.floor(y)
        mass = p.mean * (1 + count / p.concentration) * jnp.exp(-self.loss(p, count))
        side = 2 * self.cdf_of(p, y) - 1
        return (
            (y - p.mean) * side
            + 2 * mass
            - _compute_half_mean_distance(self.variance_of(p), p.concentration)
        )

    def entropy_of(self, p: Values) -> Array:
        return numerical.compute_count_entropy(self, p)


def _compute_half_mean_distance(variance: Array, size: Array) -> Array:
    """½ E|X - X'| = σ² ₂F₁(size + 1, ½; 2; -c), by Euler's integral with tan θ = width · sinh v."""
    c = 4 * variance / size
    width = lax.stop_gradient(lax.rsqrt(1 + c * (size + 1)))
    nodes = select_by_precision(size, 40, 200)
    step = (
        jnp.minimum(
            jnp.arcsinh(1 / width) + select_by_precision(size, 5, 12),
            select_by_precision(size, 16, 36),
        )
        / nodes
    )

    def height(index: Array) -> Array:
        growth = jnp.exp((index + 0.5) * step)
        square = (width * (growth - 1 / growth) / 2) ** 2
        cos_square = 1 / (1 + square)
        decay = jnp.exp(-(size + 1) * jnp.log1p(c * square * cos_square))
        return (growth + 1 / growth) * cos_square**2 * decay

    total = sum_terms(height, size, jnp.arange(nodes, dtype=size.dtype))
    return 2 / math.pi * variance * width * step * total
