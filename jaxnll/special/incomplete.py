"""The logs of both tails of the gamma, beta and normal laws, and the densities they rest on."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri
from jaxtyping import PyTree

from jaxnll.special.elementary import HALF_LOG_2PI, complete_tails, deviance, log_sigmoids, sigmoids
from jaxnll.special.normalisers import stirling
from jaxnll.special.quadrature import log_tail_integral, select_by_precision


def log_gamma_loss(log_shape: Array, log_ratio: Array) -> tuple[Array, Array, Array]:
    """-log density of log(x / mean), and its derivatives in the log mean and the log shape."""
    shape, excess = jnp.exp(log_shape), jnp.exp(log_ratio) - 1
    misfit = deviance(shape, excess, shape * excess, log_ratio)
    remainder, remainder_derivative = stirling(log_shape)
    value = misfit + remainder - log_shape / 2 + HALF_LOG_2PI
    return value, -shape * excess, misfit + remainder_derivative - 0.5


def gamma_tails(log_shape: Array, log_ratio: Array) -> tuple[Array, Array]:
    """(log cdf, log sf) of a gamma variable at log(x / mean)."""
    upper = log_ratio > 0
    sign = jnp.where(upper, 1.0, -1.0).astype(log_ratio.dtype)
    shape = jnp.exp(log_shape)
    x = shape * jnp.exp(jnp.minimum(log_ratio, 80 - jnp.maximum(log_shape, 0)))
    tail = log_tail_integral(
        lambda t: x * jnp.expm1(sign * t) - shape * sign * t, jnp.abs(x - shape), x
    )
    return complete_tails(tail - log_gamma_loss(log_shape, log_ratio)[0], upper)


def gamma_guess(log_shape: Array, q: Array) -> Array:
    """log(x / mean) near a gamma's quantile, and increasing in q.

    It is the largest of Wilson and Hilferty's cube, the power law near 0, and the exponential tail.
    """
    shape, tiny = jnp.exp(log_shape), float(jnp.finfo(q.dtype).tiny)
    root = 1 - 1 / (9 * shape) + ndtri(q) / (3 * jnp.sqrt(shape))
    log_factorial = stirling(log_shape)[0] + log_shape / 2 + HALF_LOG_2PI
    power = (jnp.log(q) + log_factorial) / shape - 1
    depth = jnp.maximum(jnp.minimum(log_shape, 0) - jnp.log1p(-q), 0)
    largest = jnp.maximum(root**3, (depth - jnp.log1p(depth)) / shape)
    return jnp.maximum(jnp.where(largest > tiny, jnp.log(largest), -jnp.inf), power)


def logit_beta_loss(
    logit_mean: Array, log_total: Array, x: tuple[Array, Array], log_x: tuple[Array, Array]
) -> tuple[Array, Array, Array]:
    """-log density of logit x, and its derivatives in the logit of the mean and in log(a + b).

    `x` and `log_x` are pairs, for x and for 1 - x.
    """
    (mean, rest), (log_mean, log_rest) = sigmoids(logit_mean), log_sigmoids(logit_mean)
    total = jnp.exp(log_total)
    gap = jnp.where(logit_mean < 0, x[0] - mean, rest - x[1])
    log_ratio_a, log_ratio_b = log_x[0] - log_mean, log_x[1] - log_rest
    tiny = float(jnp.finfo(gap.dtype).tiny)
    misfit = deviance(
        total * mean, jnp.where(mean > tiny, gap / (mean + tiny), 1), total * gap, log_ratio_a
    ) + deviance(
        total * rest, jnp.where(rest > tiny, -gap / (rest + tiny), 1), -total * gap, log_ratio_b
    )
    (a, a_derivative), (b, b_derivative) = (
        stirling(log_total + log_mean),
        stirling(log_total + log_rest),
    )
    both, both_derivative = stirling(log_total)
    return (
        misfit + a + b - both - (log_total + log_mean + log_rest) / 2 + HALF_LOG_2PI,
        rest * (a_derivative - 0.5)
        - mean * (b_derivative - 0.5)
        + total * mean * rest * (log_ratio_b - log_ratio_a),
        misfit + a_derivative + b_derivative - both_derivative - 0.5,
    )


def beta_tails(logit_mean: Array, log_total: Array, logit_x: Array) -> tuple[Array, Array]:
    """(log cdf, log sf) of a beta variable at logit x."""
    x, upper = sigmoids(logit_x), logit_x > logit_mean
    a, b = (jnp.exp(log_total) * share for share in sigmoids(logit_mean))
    loss = logit_beta_loss(logit_mean, log_total, x, log_sigmoids(logit_x))[0]
    return complete_tails(beta_tail_ratio(a, b, x, upper) - loss, upper)


def beta_tail_ratio(a: Array, b: Array | float, x: tuple[Array, Array], upper: Array) -> Array:
    """The log of a beta's tail on the far side of its mean, over the density of logit x.

    `x` is the pair (x, 1 - x), and `upper` says whether x lies above the mean.
    """
    # Work from the nearer end of (0, 1), where x keeps its relative precision.
    low, total = x[0] < x[1], a + b
    near, shape, other_shape = jnp.where(low, *x), jnp.where(low, a, b), jnp.where(low, b, a)
    sign = jnp.where(upper == low, 1.0, -1.0).astype(near.dtype)

    def drop(t: Array) -> Array:
        # Past 60 the drop is a straight line, and expm1 would overflow.
        beyond = jnp.where(sign * t > 60, t - 60, 0)
        curved = sign * jnp.where(beyond > 0, 60, t)
        return total * jnp.log1p(near * jnp.expm1(curved)) - shape * curved + other_shape * beyond

    return log_tail_integral(drop, jnp.abs(total * near - shape), total * x[0] * x[1])


@jax.custom_jvp
def normal_tails(z: Array) -> tuple[Array, Array]:
    """(log cdf, log sf) of a standard normal variable."""
    return _normal_tails(z)[0]


@normal_tails.defjvp
def _normal_tails_rule(primals: tuple[Array], tangents: tuple[Array]) -> PyTree:
    tails, (rise, fall) = _normal_tails(*primals)
    return tails, (rise * tangents[0], -fall * tangents[0])


def _normal_tails(z: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The log of each tail, and the density over each."""
    upper = z > 0
    distance = jnp.where(upper, z, -z)
    far = distance > select_by_precision(z, 8, 24)
    log_density = -distance * distance / 2 - HALF_LOG_2PI
    density, tail = jnp.exp(log_density), lax.erfc(distance * 0.5**0.5) / 2
    beyond = jnp.where(far, jnp.minimum(distance, 1e30), 8)
    inverse_square, series = beyond**-2, jnp.ones_like(z)
    for odd in range(15, 0, -2):
        series = 1 - odd * inverse_square * series
    # Far out, the tail is held relative to the density.
    size = jnp.where(far, series / beyond, tail)
    small = jnp.log(size) + jnp.where(far, log_density, 0), jnp.where(far, 1, density) / size
    large = jnp.log1p(-tail), density / (1 - tail)
    logs, ratios = (
        (jnp.where(upper, a, b), jnp.where(upper, b, a)) for a, b in zip(large, small, strict=True)
    )
    return logs, ratios
