"""Conditional losses and probabilities for a window far in a tail of a family.

There the log density and the log of the window's mass are both large, and their difference
cancels. These functions take everything relative to the anchor, the window's end that is nearer
to the mode. A continuous family integrates its hazard from there, and a grid sums its masses.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnll.families.arrays import PerRow, Raw
from jaxnll.families.law import Law
from jaxnll.families.layout import Unpacked
from jaxnll.families.numerical import compute_log_tails
from jaxnll.special.elementary import get_epsilon, log1mexp, log_sum_exp
from jaxnll.special.loops import is_true_in_any_lane
from jaxnll.special.quadrature import select_by_precision
from jaxnll.special.xla_cpu import detach_rows

# The rounding error of a log tail, in units in the last place.
TAIL_ERROR_ULPS = 32
# How many values of a grid are summed, from the end of a range that is nearer to the mode.
GRID_TERM_COUNT = 48


def is_far(log_mass: PerRow) -> PerRow:
    """Where the rounding of so large a log would show in a difference of order 1."""
    return log_mass < -select_by_precision(log_mass, 30, 1000)


def refine_far_rows(
    function: Callable[..., tuple[PerRow, PerRow]],
    family: Law,
    raw: Raw,
    log_mass: PerRow,
    points: tuple[PerRow, ...],
    direct: PerRow,
) -> PerRow:
    """`direct`, replaced by the more accurate `function` of this module in rows with a far window.

    `points` starts with the window's ends, and `log_mass` is its mass. A batch that has no such
    row skips the work.
    """
    is_far_row = is_far(log_mass)

    # Without the checkpoint, every batch would allocate this branch's intermediates.
    @jax.checkpoint
    def refine(raw: Raw, points: tuple[PerRow, ...], direct: PerRow) -> PerRow:
        p = family.unpack(detach_rows(raw, is_far_row))
        points = tuple(jnp.where(is_far_row, point, lax.stop_gradient(point)) for point in points)
        log_cdfs, log_sfs = jax.vmap(partial(compute_log_tails, family, p))(jnp.stack(points[:2]))
        # Between two peaks of a mixture, neither tail is small.
        is_in_tail = is_far_row & is_far(2 * jnp.minimum(log_sfs[0], log_cdfs[1]))
        value, found_log_mass = function(family, p, log_sfs[0] < log_cdfs[1], *points)
        is_complete = jnp.abs(found_log_mass - log_mass) <= _get_tolerance(log_mass)
        is_usable = is_in_tail & jnp.isfinite(value) & (is_complete | (not family.support.discrete))
        return jnp.where(is_usable, value, direct)

    is_needed = is_true_in_any_lane(is_far_row.any())
    return lax.cond(is_needed, refine, lambda _raw, _points, direct: direct, raw, points, direct)


def compute_conditional_loss[P: Unpacked](
    family: Law[P], p: P, is_upper: PerRow, before: PerRow, high: PerRow, y: PerRow
) -> tuple[PerRow, PerRow]:
    """The loss of y given before < Y ≤ high, and the log of that window's mass."""
    if family.support.discrete:
        anchor = _get_nearest_value(family, is_upper, before, high)
        log_kept = _sum_masses(family, p, is_upper, anchor, before, high)
        loss = _subtract_losses(family, p, anchor, y) + log_kept
        return loss, log_kept - family.guarded_loss(p, anchor)
    anchor, end = jnp.where(is_upper, before, high), jnp.where(is_upper, high, before)
    integrate = jax.vmap(partial(_integrate_hazard, family, p, is_upper, anchor))
    (decay, window_decay), (hazard, _), (log_tail, _) = integrate(jnp.stack([y, end]))
    is_regular = (hazard > 0) & jnp.isfinite(decay)
    for atom in family.target.atoms:
        is_regular &= y != atom
    log_kept = log1mexp(-window_decay)
    loss = decay - jnp.log(jnp.where(is_regular, hazard, 1)) + log_kept
    return jnp.where(is_regular, loss, jnp.nan), log_tail + log_kept


def compute_conditional_log_mass[P: Unpacked](
    family: Law[P], p: P, is_upper: PerRow, before: PerRow, high: PerRow, start: PerRow, end: PerRow
) -> tuple[PerRow, PerRow]:
    """log P(start < Y ≤ end) given before < Y ≤ high, and the log of that window's mass."""
    if family.support.discrete:
        anchor = _get_nearest_value(family, is_upper, before, high)
        sum_masses = jax.vmap(partial(_sum_masses, family, p, is_upper, anchor))
        log_mass, log_kept = sum_masses(jnp.stack([start, before]), jnp.stack([end, high]))
        return log_mass - log_kept, log_kept - family.guarded_loss(p, anchor)
    (anchor, near), (window_end, far) = (
        [jnp.where(is_upper, a, b) for a, b in pairs]
        for pairs in (((before, high), (start, end)), ((high, before), (end, start)))
    )
    integrate = jax.vmap(partial(_integrate_hazard, family, p, is_upper))
    decays, _, log_tails = integrate(
        jnp.stack([anchor, near, anchor]), jnp.stack([near, far, window_end])
    )
    is_empty, log_kept = ~(decays[1] > 0), log1mexp(-decays[2])
    log_mass = log1mexp(-jnp.where(is_empty, 1, decays[1])) - decays[0] - log_kept
    return jnp.where(is_empty, -jnp.inf, log_mass), log_tails[0] + log_kept


def _get_tolerance(log_tail: PerRow) -> PerRow:
    return TAIL_ERROR_ULPS * get_epsilon(log_tail) * jnp.abs(log_tail)


def _integrate_hazard[P: Unpacked](
    family: Law[P], p: P, is_upper: PerRow, start: PerRow, end: PerRow
) -> tuple[PerRow, PerRow, PerRow]:
    """log(tail at `start` / tail at `end`), the hazard at `end`, and the log tail at `start`."""

    def compute_tail(y: PerRow) -> tuple[PerRow, PerRow]:
        (log_cdf, log_sf), (rise, fall) = jax.jvp(
            partial(compute_log_tails, family, p), (y,), (jnp.ones_like(y),)
        )
        return jnp.where(is_upper, log_sf, log_cdf), jnp.where(is_upper, -fall, rise)

    width = jnp.where(jnp.isfinite(end - start), end - start, 0)
    nodes, weights = np.polynomial.legendre.leggauss(select_by_precision(start, 4, 8))
    points = [start, end, *(start + width * (float(node) + 1) / 2 for node in nodes)]
    log_tails, hazards = jax.vmap(compute_tail)(jnp.stack(points))
    mean_hazard = sum(float(w) / 2 * hazard for w, hazard in zip(weights, hazards[2:], strict=True))
    integral = jnp.where(is_upper, width, -width) * mean_hazard
    difference = log_tails[0] - log_tails[1]
    # Over a long range, a kink or an atom the rule fails, and the difference shows it.
    is_accurate = jnp.abs(integral - difference) <= _get_tolerance(log_tails[0])
    is_accurate &= difference < -log_tails[0] / 4
    return jnp.where(is_accurate, integral, difference), hazards[1], log_tails[0]


def _get_nearest_value(family: Law, is_upper: PerRow, before: PerRow, high: PerRow) -> PerRow:
    """Of the grid's values above `before` and up to `high`, the one nearest to the mode."""
    support = family.support
    value = jnp.where(is_upper, support.floor(before) + support.step, support.floor(high))
    return jnp.where(jnp.isfinite(value), value, support.inner)


def _subtract_losses[P: Unpacked](family: Law[P], p: P, anchor: PerRow, y: PerRow) -> PerRow:
    is_anchor = jnp.abs(y - anchor) < family.support.step / 2
    return jnp.where(is_anchor, 0, family.subtract_losses(p, y, anchor))


def _sum_masses[P: Unpacked](
    family: Law[P], p: P, is_upper: PerRow, anchor: PerRow, before: PerRow, high: PerRow
) -> PerRow:
    """log P(before < Y ≤ high) / P(Y = anchor), from the first GRID_TERM_COUNT values."""
    support, first = family.support, _get_nearest_value(family, is_upper, before, high)
    low, high = (support.floor(end) + support.step / 2 for end in (before, high))

    def compute_term(index: Array) -> PerRow:
        y = first + jnp.where(is_upper, index, -index) * support.step
        is_inside = (y > low) & (y < high)
        loss = _subtract_losses(family, p, anchor, jnp.where(is_inside, y, anchor))
        return jnp.where(is_inside, -loss, -jnp.inf)

    return log_sum_exp(lax.map(compute_term, jnp.arange(GRID_TERM_COUNT, dtype=anchor.dtype)), 0)
