"""Samplers that work on whole arrays at once and hold at any shape in float32."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxnll.special.elementary import deviance, get_epsilon, sin_cos
from jaxnll.special.incomplete import gamma_tails, log_gamma_loss
from jaxnll.special.roots import attach_quantile_gradient


def _draw_uniform_pairs(key: Array, shape: tuple[int, ...], like: Array) -> Array:
    """Draws from (0, 1) of shape `(*shape, 2)`. Each depends on its flat index, not on `shape`."""
    if like.dtype == jnp.float64:
        return jax.random.uniform(key, (*shape, 2), like.dtype) + get_epsilon(like) / 2
    # A split key holds both of the cipher's words, which `jax.random.uniform` folds into one.
    words = jax.random.key_data(jax.random.split(key, shape))[..., :2]
    return ((words >> 9).astype(like.dtype) + 0.5) * get_epsilon(like)


def uniform_pair(key: Array, like: Array) -> list[Array]:
    """Two arrays of draws from the open interval (0, 1), each with the shape and type of `like`."""
    return list(jnp.unstack(_draw_uniform_pairs(key, like.shape, like), axis=-1))


def uniform(key: Array, like: Array) -> Array:
    """One such array."""
    pairs = _draw_uniform_pairs(key, (-(-like.size // 2),), like)
    return pairs.ravel()[: like.size].reshape(like.shape)


def normal(key: Array, like: Array) -> Array:
    return _to_normal(uniform(key, like))


def _to_normal(level: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * level - 1)


def draw_by_rejection(
    propose: Callable[[Array, Array], tuple[Array, Array]], key: Array, like: Array
) -> Array:
    """Call `propose(uniform, uniform) -> (draw, rejected)` until every entry has been accepted."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, draws, waiting = state
        draw, rejected = propose(*uniform_pair(jax.random.fold_in(key, number), like))
        return number + 1, jnp.where(waiting, draw, draws), waiting & rejected

    start = jnp.uint32(0), jnp.zeros_like(like), jnp.ones_like(like, bool)
    return lax.while_loop(lambda state: state[2].any(), attempt, start)[1]


def log_gamma_ratio(key: Array, log_shape: Array) -> Array:
    """log(x / mean) of gamma draws, by Marsaglia and Tsang (2000)."""
    frozen = lax.stop_gradient(log_shape)
    shape, small = jnp.exp(frozen), frozen < 0
    shift = jnp.where(small, 2 / 3, -1 / 3).astype(shape.dtype)
    base = shape + shift

    def propose(first: Array, second: Array) -> tuple[Array, Array]:
        z = _to_normal(first)
        t = z * lax.rsqrt(9 * base)
        excess, log_cube = t * (3 + t * (3 + t)), 3 * jnp.log1p(t)
        margin = z * z / 2 - deviance(base, excess, base * excess, log_cube)
        # Given acceptance this is the log of a new uniform draw, which a shape below 1 needs.
        log_slack = jnp.log(second) - margin
        return log_cube + jnp.where(small, log_slack / shape, 0), (t <= -1) | (log_slack > 0)

    draws = draw_by_rejection(propose, key, shape) + jnp.log1p(shift / shape)
    return attach_quantile_gradient(_log_gamma_profile, draws, log_shape, jnp.zeros_like(draws))


def _log_gamma_profile(log_shape: Array, log_ratio: Array) -> tuple[Array, Array, Array]:
    return *gamma_tails(log_shape, log_ratio), log_gamma_loss(log_shape, log_ratio)[0]


def poisson(key: Array, log_mean: Array) -> Array:
    """By inversion: the cdf at a close guess, and a short walk from there by the mass's ratios."""
    log_mean = lax.stop_gradient(jnp.maximum(log_mean, -60))
    mean, level = jnp.exp(log_mean), uniform(key, log_mean)
    z = ndtri(level)
    count = jnp.maximum(
        jnp.round(mean + jnp.sqrt(mean) * z + (z * z - 1) / 6 * jnp.minimum(4 * mean, 1)), 0
    )
    log_next = jnp.log1p(count)
    cdf = jnp.exp(gamma_tails(log_next, log_mean - log_next)[1])
    mass = jnp.exp(-log_gamma_loss(log_next, log_mean - log_next)[0] - log_mean)

    def direction(state: tuple[Array, ...]) -> tuple[Array, Array]:
        count, cdf, mass = state
        return (cdf < level) & (mass > get_epsilon(mean) ** 2), (cdf - mass >= level) & (count > 0)

    def walk(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        (count, cdf, mass), (up, down) = state, direction(state)
        ratio = jnp.where(up, mean, count) / jnp.where(up, count + 1, mean)
        return (
            jnp.where(up, count + 1, jnp.where(down, count - 1, count)),
            jnp.where(up, cdf + mass * ratio, jnp.where(down, cdf - mass, cdf)),
            jnp.where(up | down, mass * ratio, mass),
        )

    return lax.fori_loop(0, 4, walk, (count, cdf, mass))[0]


def von_mises_offset(key: Array, concentration: Array) -> Array:
    """Angles from the centre, by Best and Fisher's (1979) wrapped Cauchy envelope."""
    twice = 2 * lax.stop_gradient(concentration)
    least = (1 + 1 / (jnp.hypot(1, twice) + twice)) / 2
    width = jnp.sqrt(least / (twice + least))

    def propose(first: Array, second: Array) -> tuple[Array, Array]:
        sin, cos = sin_cos(math.pi * (first - 0.5))
        tangent = width * sin / jnp.abs(cos)
        c = least + twice / (1 + tangent**-2)
        return tangent, second > c * jnp.exp(1 - c)

    return 2 * jnp.arctan(draw_by_rejection(propose, key, twice))
