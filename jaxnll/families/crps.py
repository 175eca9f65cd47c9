"""The CRPS of a family that has no formula for it, by integrating its cdf in pieces.

A density costs far less than a cdf, so where it can, it fills in between a piece's ends.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnll.families.law import Law
from jaxnll.families.layout import Unpacked
from jaxnll.families.numerical import compute_log_tails, compute_unwrapped_cdf
from jaxnll.families.support import Support
from jaxnll.special.elementary import subtract_maximum
from jaxnll.special.loops import WhileState, bounded_while
from jaxnll.special.quadrature import integrate, make_running_rule, select_by_precision

MAX_CELL_COUNT = 32
# All of a piece's nodes are taken at once while the parameters hold fewer numbers than this.
MAX_VECTORIZED_VALUES = 2**24


def compute_crps[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    """The score of any y: beyond an end, that of the end plus the distance to it."""
    nearest = jnp.where(jnp.isinf(y), family.support.inner, y)
    if not family.support.circular:
        low, high = family.ends(p)
        nearest = jnp.where(nearest < low, low, jnp.where(nearest > high, high, nearest))
    return family.crps_of(p, nearest) + jnp.abs(y - nearest)


def integrate_crps[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    """∫ (cdf(x) - 1[x ≥ y])² dx, in pieces between the family's landmarks and y."""
    marks, support = family.landmarks(p), family.support
    if support.circular:
        return _integrate_circular_crps(family, p, y, marks)
    if not support.discrete and support.high - support.low < math.inf:
        # No piece may reach from near one end of the support to near the other.
        middle = jnp.clip((support.low + support.high) / 2, marks[:1], marks[-1:])
        marks = jnp.concatenate([marks, middle])
    edges = jnp.concatenate([marks, y[None]])

    def tails_at(edge: Array) -> Array:
        return jnp.exp(jnp.stack(compute_log_tails(family, p, edge)))

    def exact_piece(start: Array, end: Array) -> Array:
        def compute_squared_error(s: Array) -> Array:
            cdf, sf = tails_at(start + (end - start) * s)
            return jnp.where(start >= y, sf, cdf) ** 2

        return (end - start) * integrate(compute_squared_error, y, select_by_precision(y, 8, 16))

    def advance(state: WhileState) -> WhileState:
        _, start, end, tails, total = state
        if not support.discrete and set(family.target.atoms) - {support.low}:
            total += exact_piece(start, end)
        else:
            before, tails = tails, tails_at(end)
            cdfs, sfs = jnp.stack([before, tails], 1)
            piece = _integrate_discrete_piece if support.discrete else _integrate_continuous_piece
            total += piece(family, p, start, end, jnp.where((start >= y)[None], sfs, cdfs))
        following = _find_next_edge(edges, end)
        return (following > end).any(), end, following, tails, total

    # The first piece is empty: it finds the tails at the first edge, with no second copy of them.
    lowest, zero = edges.min(0), jnp.zeros_like(y)
    first = (zero == 0).any(), lowest, lowest, jnp.stack([zero, zero]), zero
    return bounded_while(advance, first, len(edges))[-1]


def _find_next_edge(edges: Array, edge: Array) -> Array:
    """The nearest edge above this one, or this one if it is the last."""
    above = jnp.where(edges > edge[None], edges, jnp.inf).min(0)
    return jnp.where(above < jnp.inf, above, edge)


def _compute_losses[P: Unpacked](family: Law[P], p: P, points: Array) -> Array:
    loss = partial(family.guarded_loss, p)
    at_once = sum(leaf.size for leaf in jax.tree.leaves(p)) < MAX_VECTORIZED_VALUES
    return jax.vmap(loss)(points) if at_once else lax.map(loss, points)


def _integrate_continuous_piece[P: Unpacked](
    family: Law[P], p: P, start: Array, end: Array, errors: Array
) -> Array:
    """∫ error², where the cdf's error goes from `errors[0]` to `errors[1]` as the mass adds up."""
    rule = make_running_rule(start, select_by_precision(start, 10, 20))
    fractions, spacings = _space_nodes(family.support, start, end, rule.points)
    losses = _compute_losses(family, p, start[None] + (end - start)[None] * fractions)
    heights = spacings * jnp.exp(-subtract_maximum(losses, lax.stop_gradient(losses.min(0))[None]))
    mass_fractions = rule.running(heights) / rule.total(heights)[None]
    squares = (errors[:1] + (errors[1:] - errors[:1]) * mass_fractions) ** 2
    return (end - start) * rule.total(spacings * squares)


def _space_nodes(support: Support, start: Array, end: Array, nodes: Array) -> tuple[Array, Array]:
    """Fractions of a piece, and their spacing: even in the log of the distance to the nearer end.

    At an end of its support a density can be infinite, but on that scale it is smooth.
    """
    if (support.low, support.high) == (-math.inf, math.inf):
        return nodes, jnp.ones_like(nodes)
    below, above = start - support.low, support.high - end
    gap = jnp.minimum(below, above)
    growth = jnp.log1p((end - start) / jnp.where(gap > 0, gap, jnp.inf))
    rate = lax.stop_gradient(jnp.where(below < above, 1, -1) * jnp.clip(growth, 1e-3, 20))[None]
    return jnp.expm1(rate * nodes) / jnp.expm1(rate), rate * jnp.exp(rate * nodes) / jnp.expm1(rate)


def _integrate_discrete_piece[P: Unpacked](
    family: Law[P], p: P, start: Array, end: Array, errors: Array
) -> Array:
    """The same for counts: exact for up to `MAX_CELL_COUNT` values, and by midpoints beyond."""
    support = family.support
    start, end = support.index(start), support.index(end)
    # `errors` holds at the counts that the two ends round down to. These counts lie between.
    origin, span = jnp.floor(start) + 1, jnp.floor(end) - jnp.floor(start)
    lowest = support.index(jnp.full_like(start, support.low))
    distance = jnp.minimum(jnp.maximum(origin - lowest, 0) + 1, 1e3 * span + 1)
    growth = jnp.log1p(span / distance) / MAX_CELL_COUNT
    cells = jnp.where(span > 0, jnp.minimum(span, MAX_CELL_COUNT), 0).max(initial=0)

    def edge(index: Array) -> Array:
        # Cells widen with the count, since a skewed mass changes fastest near the lowest.
        passed = jnp.maximum(jnp.floor(distance * jnp.expm1(growth * index)), index)
        return origin + jnp.where(index == MAX_CELL_COUNT, span, jnp.minimum(passed, span))

    def cell(sums: WhileState) -> WhileState:
        _, index, total, linear, square = sums
        first, last = edge(index), edge(index + 1)
        counts, middle = last - first, (first + last - 1) / 2
        middle = jnp.where(index % 2 == 0, jnp.floor(middle), jnp.ceil(middle))
        mass = jnp.exp(-family.guarded_loss(p, support.value(middle)))
        reached = total + mass * (counts + jnp.minimum(counts, 1)) / 2
        after = total + mass * counts
        # The piece ends within the step of its last count, where the whole mass has been reached.
        excess = jnp.where((last > end) & (counts > 0), last - end, 0)
        linear += counts * reached - excess * after
        square += counts * reached**2 - excess * after**2
        return index + 1 < cells, index + 1, after, linear, square

    initial = cells > 0, jnp.zeros((), start.dtype), *(jnp.zeros_like(start),) * 3
    *_, total, linear, square = bounded_while(cell, initial, MAX_CELL_COUNT)
    rate = (errors[1] - errors[0]) / jnp.where(total > 1e-15, total, 1)
    steps = (end - start) * errors[0] ** 2 + rate * (2 * errors[0] * linear + rate * square)
    return support.step * steps


def _integrate_circular_crps[P: Unpacked](family: Law[P], p: P, y: Array, marks: Array) -> Array:
    """The score in arc length: the squared mass of each half circle that misses y, integrated."""
    edges = jnp.concatenate([(marks - y[None]) % math.pi, jnp.full_like(y, math.pi)[None]])
    rule = make_running_rule(y, select_by_precision(y, 10, 20))

    def advance(state: WhileState) -> WhileState:
        _, start, mass, total = state
        end = _find_next_edge(edges, start)
        points = (y + start)[None] + (end - start)[None] * rule.points
        # As the half circle turns, it gains mass at its far end and loses it at the near one.
        losses = _compute_losses(family, p, jnp.concatenate([points + math.pi, points]))
        gained, lost = jnp.split((end - start)[None] * jnp.exp(-losses), 2)
        masses = mass[None] + rule.running(gained - lost)
        total += (end - start) * rule.total(masses**2)
        return (end < edges[-1]).any(), end, mass + rule.total(gained - lost), total

    near, far = lax.map(partial(compute_unwrapped_cdf, family, p), jnp.stack([y, y + math.pi]))
    first = jnp.bool(True), jnp.zeros_like(y), far - near, jnp.zeros_like(y)
    return bounded_while(advance, first, len(edges))[-1]
