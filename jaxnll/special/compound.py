"""A Poisson number of gamma terms: sums over that number, at a fixed cost for any parameters.

Each sum is taken in a window around its largest term (Dunn and Smyth, 2005). A wide window is
crossed in strides: the terms are then so smooth that a stride loses nothing. `shape` is that of
one gamma term, and `peak` the likeliest number of terms given their total.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnll.special.elementary import complete_tails, deviance, log_add_exp
from jaxnll.special.incomplete import gamma_tails, log_gamma_loss
from jaxnll.special.normalisers import stirling, stirling_from_one
from jaxnll.special.quadrature import select_by_precision


class SeriesWindow(NamedTuple):
    """The counts first, first + stride, ... `offset` is first - centre, without its rounding."""

    first: Array
    offset: Array
    stride: Array
    span: Array


def _find_series_window(
    centre: Array, left: Array | float, right: Array | float, terms: int
) -> SeriesWindow:
    """Where terms like a Poisson's raised to these powers matter, by Bernstein's bounds."""
    depth = select_by_precision(centre, 16, 38)
    below = jnp.sqrt(2 * depth / left * centre)
    above = depth / right / 3 + jnp.sqrt((depth / right / 3) ** 2 + 2 * depth / right * centre)
    first = jnp.floor(centre - below)
    offset = jnp.where(first < 1, 1 - centre, -below - (centre - below - first))
    span = jnp.maximum(above - offset, 0) + 1
    window = SeriesWindow(jnp.maximum(first, 1), offset, jnp.ceil(span / (terms - 1)), span)
    return lax.stop_gradient(window)


def log_series(logs: tuple[Array, Array], _: None) -> tuple[Array, tuple[Array, Array]]:
    """log Σⱼ exp(-(1 + shape) (j log(j / peak) - j + peak) - s(j) - s(j · shape)).

    `logs` holds the logs of the peak and the shape, and s is Stirling's remainder. The gradient
    by both comes with the value.
    """
    log_peak, log_shape = logs
    peak, shape, terms = (
        jnp.exp(log_peak),
        jnp.exp(log_shape),
        select_by_precision(log_peak, 32, 80),
    )
    window = _find_series_window(peak, 1 + shape, 1 + shape, terms)
    offset = window.offset - (peak - lax.stop_gradient(peak))
    # The log of a ratio near 1 keeps digits that a difference of two logs would lose.
    pivot, log_pivot = lax.stop_gradient((jnp.maximum(peak, 1), jnp.maximum(log_peak, 0)))

    def add(sums: tuple[Array, ...], number: Array) -> tuple[tuple[Array, ...], None]:
        top, total, by_peak, by_shape = sums
        count, gap = window.first + number * window.stride, offset + number * window.stride
        inverse = 1 / count
        log_ratio = jnp.log(pivot * inverse)
        misfit = deviance(count, -gap * inverse, -gap, log_ratio + (log_peak - log_pivot))
        remainder, by_remainder = stirling(log_pivot - log_ratio + log_shape)
        term = -(1 + shape) * misfit - stirling_from_one(inverse)[0] - remainder
        # The sums are kept relative to the largest term so far.
        rises = term > top
        ratio = jnp.exp(jnp.where(rises, top - term, term - top))
        old, new = jnp.where(rises, ratio, 1), jnp.where(rises, 1, ratio)
        return (
            jnp.where(rises, term, top),
            old * total + new,
            old * by_peak + new * gap,
            old * by_shape - new * (shape * misfit + by_remainder),
        ), None

    zero = jnp.zeros_like(peak)
    start: tuple[Array, ...] = (zero + jnp.finfo(zero.dtype).min, zero, zero, zero)
    top, total, by_peak, by_shape = lax.scan(add, start, jnp.arange(terms, dtype=zero.dtype))[0]
    return top + jnp.log(total * window.stride), ((1 + shape) * by_peak / total, by_shape / total)


def compound_tails(log_rate: Array, log_shape: Array, log_ratio: Array) -> tuple[Array, Array]:
    """(log cdf, log sf) at log(y / mean), where `rate` is the mean number of terms."""
    rate, shape, terms = (
        jnp.exp(log_rate),
        jnp.exp(log_shape),
        select_by_precision(log_rate, 64, 192),
    )
    peak = jnp.exp(log_rate + log_ratio * shape / (1 + shape))
    upper = (log_ratio > 0) | (log_rate < 0)
    # On the side where a gamma's tail nears 1, the terms fall only as fast as the Poisson's.
    centre = jnp.where(upper, jnp.maximum(peak, rate), peak)
    left = jnp.where(upper & (log_ratio > 0), 1 + shape, 1)
    window = _find_series_window(centre, left, jnp.where(upper, 1, 1 + shape), terms)

    def add(total: Array, number: Array) -> Array:
        log_count = jnp.log(window.first + number * window.stride)
        log_mass = -log_gamma_loss(log_count, log_rate - log_count)[0] - log_count
        below, above = gamma_tails(log_count + log_shape, log_ratio + log_rate - log_count)
        return log_add_exp(total, log_mass + jnp.where(upper, above, below))

    def add_if_needed(total: Array, number: Array) -> tuple[Array, None]:
        needed = (number * window.stride <= window.span).any()
        return lax.cond(needed, add, lambda total, _: total, total, number), None

    nothing = jnp.full_like(rate, -jnp.inf)
    total = lax.scan(add_if_needed, nothing, jnp.arange(terms, dtype=rate.dtype))[0]
    total = log_add_exp(total + jnp.log(window.stride), jnp.where(upper, -jnp.inf, -rate))
    return complete_tails(total, upper)
