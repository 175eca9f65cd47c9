"""KL divergences as sums of non-negative terms, which do not cancel for nearly equal arguments."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnll.special.elementary import exp_remainder, get_epsilon
from jaxnll.special.normalisers import stirling
from jaxnll.special.quadrature import integrate, select_by_precision


def compute_log_ratios(log_q: Array, log_p: Array, logit_differences: Array) -> Array:
    """log p - log q along a last axis of classes; 0 where either probability is 0.

    `logit_differences` equals that up to a constant per row, without the rounding of the two logs.
    """
    is_possible = (log_q != -jnp.inf) & (log_p != -jnp.inf)
    rounded = jnp.where(is_possible, log_p - log_q, 0)
    log_q, log_p, estimate, differences = lax.stop_gradient(
        (log_q, log_p, rounded, logit_differences)
    )
    q, is_close = jnp.exp(log_q), is_possible & jnp.isfinite(differences) & (jnp.abs(estimate) < 1)
    weights = jnp.where(is_close, q, 0)
    offsets = weights * jnp.where(is_close, differences - estimate, 0)
    centred = differences - offsets.sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    # The changes in probability sum to 0, which determines the rest of the constant.
    changes = jnp.where(is_close, q * jnp.expm1(centred), jnp.exp(log_p) - q)
    refined = centred - jnp.log1p(changes.sum(-1, keepdims=True))
    tolerance = 16 * get_epsilon(q) * (1 - log_q)
    refined = jnp.where(is_close & (jnp.abs(refined - estimate) < tolerance), refined, estimate)
    return refined + (rounded - estimate)


def compute_discrete_kl(log_q: Array, log_p: Array, log_ratios: Array) -> Array:
    """KL(q ‖ p) = Σ q (r - 1 - log r), where `log_ratios` holds log r = log p - log q."""
    q, is_large = jnp.exp(log_q), (log_ratios > 1) | (log_q == -jnp.inf)
    small_terms = q * exp_remainder(jnp.where(is_large, 0, log_ratios))
    terms = jnp.where(is_large, jnp.exp(log_p) - q * (1 + log_ratios), small_terms)
    is_infinite = ((log_q > -jnp.inf) & (log_p == -jnp.inf)).any(-1)
    return jnp.where(is_infinite, jnp.inf, terms.sum(-1))


def compute_bregman_divergence(
    function: Callable[[Array], tuple[Array, Array]], log_start: Array, log_ratio: Array
) -> Array:
    """f(r x) - f(x) - f'(x) (r x - x) for a convex f, from `log_start` = log x and log r.

    `function(log x)` gives f and its derivative by log x. For r near 1 those terms cancel, and
    the result is Taylor's integral of the second derivative.
    """
    is_close = jnp.abs(log_ratio) < 1
    step = jnp.where(is_close, log_ratio, 0)

    def compute_integrand(fraction: Array) -> Array:
        point = log_start + fraction * step
        first, second = jax.jvp(lambda log_x: function(log_x)[1], (point,), (jnp.ones_like(point),))
        return jnp.expm1((1 - fraction) * step) * jnp.maximum(second - first, 0)

    integral = step * integrate(compute_integrand, step, select_by_precision(step, 4, 10))
    value, derivative = function(log_start)
    difference = function(log_start + log_ratio)[0] - value - derivative * jnp.expm1(log_ratio)
    return jnp.where(is_close, integral, jnp.maximum(difference, 0))


def compute_gamma_shape_kl(log_shape: Array, log_ratio: Array) -> Array:
    """KL(q ‖ p) of gamma laws with one mean, from q's log shape and log(p's shape / q's)."""

    def compute_normaliser(log_shape: Array) -> tuple[Array, Array]:
        remainder, derivative = stirling(log_shape)
        return remainder - log_shape / 2, derivative - 0.5

    return compute_bregman_divergence(compute_normaliser, log_shape, log_ratio)


def compute_dirichlet_kl(
    log_total: Array, log_total_ratio: Array, log_q: Array, log_p: Array, log_ratios: Array
) -> Array:
    """KL(q ‖ p) of Dirichlet laws: that of their gamma variables, less that of the sum.

    `log_total` is q's log total concentration and `log_total_ratio` is p's minus q's. `log_q` and
    `log_p` are the log mean shares, with the `log_ratios` of `compute_log_ratios`.
    """
    log_shapes, log_shape_ratios = (
        total[..., None] + jnp.concatenate([jnp.zeros_like(shares[..., :1]), shares], -1)
        for total, shares in ((log_total, log_q), (log_total_ratio, log_ratios))
    )
    by_shape = compute_gamma_shape_kl(log_shapes, log_shape_ratios)
    by_mean = jnp.exp(log_total + log_total_ratio) * compute_discrete_kl(log_p, log_q, -log_ratios)
    divergence = by_mean + by_shape[..., 1:].sum(-1) - by_shape[..., 0]
    return jnp.where(divergence < 0, 0, divergence)
