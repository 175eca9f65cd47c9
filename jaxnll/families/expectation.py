"""Means and modes of a single value, by quadrature of its density between its landmarks."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnll.families.arrays import PerRow
from jaxnll.families.law import Law
from jaxnll.families.layout import Unpacked
from jaxnll.families.support import Support
from jaxnll.special.elementary import get_epsilon, multiply_no_nan
from jaxnll.special.loops import WhileState, bounded_while
from jaxnll.special.quadrature import select_by_precision, sum_terms

# (y, log weight) -> g(y) · exp(log weight). In that form, a huge g can meet a tiny weight.
Integrand = Callable[[PerRow, PerRow], PerRow]
# A grid of up to this many values is simply summed.
SHORT_GRID = 300
# The pieces of a tail end this many spans of the landmarks beyond them. The last grow evenly.
REACHES = (0.15, 0.6, 2.5, 15, 127, 1023, 2**13, 2**16, 2**19)


def apply_log_weight(y: PerRow, log_weight: PerRow) -> PerRow:
    """The term of a plain mean."""
    return multiply_no_nan(jnp.exp(log_weight), y)


def compute_variance[P: Unpacked](
    family: Law[P], p: P, term: Integrand = apply_log_weight
) -> PerRow:
    """The variance of g(Y)."""
    integrate = _integrator(family, p)
    mean = integrate(term)
    centre = jnp.where(jnp.isfinite(mean), mean, 0)

    def square(y: PerRow, log_weight: PerRow) -> PerRow:
        return (term(y, log_weight / 2) - apply_log_weight(centre, log_weight / 2)) ** 2

    return jnp.where(jnp.isfinite(mean), integrate(square), jnp.abs(mean))


def compute_entropy[P: Unpacked](family: Law[P], p: P) -> PerRow:
    """The mean loss."""
    return compute_expectation(
        family, p, lambda y, log_weight: apply_log_weight(family.guarded_loss(p, y), log_weight)
    )


def compute_expectation[P: Unpacked](
    family: Law[P], p: P, term: Integrand = apply_log_weight
) -> PerRow:
    """E g(Y), which is infinite where a tail is too heavy for it."""
    return _integrator(family, p)(term)


def _integrator[P: Unpacked](family: Law[P], p: P) -> Callable[[Integrand], PerRow]:
    if (values := enumerate_support(family.support, p.like)) is not None:
        return partial(_over_values, family, p, values)
    return partial(_over_pieces, family, p, _edges(family, p))


def _sums[P: Unpacked](family: Law[P], p: P, term: Integrand, y: PerRow, weight: PerRow) -> Array:
    """One node's share of the probability, and of the integral."""
    loss = family.guarded_loss(p, y)
    counts = (weight > 0) & ~jnp.isinf(loss)
    log_weight = jnp.log(jnp.where(counts, weight, 1)) - jnp.where(counts, loss, 0)
    return jnp.where(counts[None], jnp.stack([jnp.exp(log_weight), term(y, log_weight)]), 0)


def _over_values[P: Unpacked](family: Law[P], p: P, values: Array, term: Integrand) -> PerRow:
    like = p.like
    return sum_terms(lambda y: _sums(family, p, term, like + y, like + 1)[1], like, values)


def _over_pieces[P: Unpacked](
    family: Law[P], p: P, edges: tuple[Array, Array, Array], term: Integrand
) -> PerRow:
    like, support = p.like, family.support
    zeros = jnp.stack([like, like])
    sums = partial(_sums, family, p, term)
    inner, (starts, ends) = edges[0], _list_pieces(*edges)
    outer = jnp.arange(len(starts)) >= len(inner) - 1
    low, high = (lax.stop_gradient(like + end) for end in family.ends(p))
    rule, nodes = _choose_rule(support, like)
    # The nodes at a piece's two edges come first: in a tail, they show whether the rest matter.
    turns = jnp.arange(nodes)
    numbers = jnp.roll(turns, 2)

    def add_piece(size: Array, piece: tuple[Array, ...]) -> tuple[Array, Array]:
        start, end, is_outer = piece
        long = (end - start >= nodes * support.step) | (start == end)
        points, weights = jax.vmap(lambda n: rule(support, (low, high), start, end, n, nodes))(
            numbers
        )
        has_weight = (weights > 0).any(range(1, weights.ndim))

        def after(turn: Array | int, found: Array) -> WhileState:
            following = jnp.where(has_weight & (turns > turn), turns, nodes).min()
            slight = long[None] & (jnp.abs(found) <= get_epsilon(like) * size / 400)
            is_over = (following == nodes) | (is_outer & (following >= 4) & slight.all())
            return ~is_over, following, found

        def add_node(state: WhileState) -> WhileState:
            _, turn, found = state
            return after(turn, found + sums(points[turn], weights[turn]))

        found = bounded_while(add_node, after(-1, zeros), nodes)[2]
        return size + lax.stop_gradient(jnp.abs(found)), found

    pieces = lax.scan(add_piece, zeros, (starts, ends, outer))[1]
    at_atoms = (sums(like + atom, like + 1) for atom in family.target.atoms)
    mass, total = sum(at_atoms, pieces.sum(0))
    for end, last in ((low, -1 - len(REACHES)), (high, -1)):
        total += jnp.where(jnp.isinf(end), _rest_of_series(pieces[last - 1, 1], pieces[last, 1]), 0)
    # Dividing by the mass cancels the rule's own error. With none, all landmarks are one float.
    return jnp.where(mass == 0, term(inner[0], like), total / jnp.where(mass == 0, 1, mass))


def _list_pieces(inner: Array, below: Array, above: Array) -> tuple[Array, Array]:
    """The start and the end of each piece."""
    starts = jnp.concatenate([inner[:-1], below[1:], above[:-1]])
    return starts, jnp.concatenate([inner[1:], below[:-1], above[1:]])


def _choose_rule(support: Support, like: Array) -> tuple[Callable[..., tuple[PerRow, PerRow]], int]:
    """The rule for a piece, and its number of nodes. That is even: on a grid they come in pairs."""
    if support.discrete:
        return _grid_node, select_by_precision(like, 8, 20) * 2
    return _line_node, select_by_precision(like, 12, 24)


def enumerate_nodes[P: Unpacked](family: Law[P], p: P) -> tuple[Array, Array] | None:
    """Points and weights, `(nodes, *batch)`, that integrate over a scalar target; else None."""
    if not family.target.is_scalar:
        return None
    like, support = p.like, family.support
    # The mass of classes is not smooth in their index, so all of them are summed.
    max_count = math.inf if family.target.kind == "class" else SHORT_GRID
    if (values := enumerate_support(support, like, max_count)) is not None:
        return jax.vmap(lambda value: (like + value, like + 1))(values)
    if "cdf" not in family.offers:
        return None
    rule, node_count = _choose_rule(support, like)
    low, high = (like + end for end in family.ends(p))

    def list_piece_nodes(start: Array, end: Array) -> tuple[Array, Array]:
        get_node = partial(rule, support, (low, high), start, end, nodes=node_count)
        return jax.vmap(get_node)(jnp.arange(node_count))

    inner, below, above = _edges(family, p, family.list_breakpoints(p))
    pieces = jax.vmap(list_piece_nodes)(*_list_pieces(_grade_edges(support, inner), below, above))
    points, weights = (lax.collapse(array, 0, 2) for array in pieces)
    for atom in family.target.atoms:
        # A node that has rounded onto an atom would take its probability for a density.
        weights = jnp.concatenate([jnp.where(points == atom, 0, weights), like[None] + 1])
        points = jnp.concatenate([points, like[None] + atom])
    return points, weights


def _grade_edges(support: Support, edges: Array) -> Array:
    """Each piece in three, so that a long one resolves the tail of a narrow peak beside it."""
    widths = jnp.diff(edges, axis=0)
    padded = jnp.concatenate([widths[:1], widths, widths[-1:]])
    first, last = (jnp.minimum(widths / 3, 2 * beside) for beside in (padded[:-2], padded[2:]))
    parts = jnp.stack([edges[:-1], edges[:-1] + first, edges[1:] - last], 1)
    return support.floor(jnp.concatenate([lax.collapse(parts, 0, 2), edges[-1:]]))


def enumerate_support(support: Support, like: Array, max_count: float = SHORT_GRID) -> Array | None:
    """Every value of the support, if it has few."""
    if not support.discrete or support.high - support.low > max_count * support.step:
        return None
    first, last = support.index(np.array([support.low, support.high], float))
    return jnp.asarray(support.value(np.arange(first, last + 1)), like.dtype)


def _edges[P: Unpacked](
    family: Law[P], p: P, marks: Array | None = None
) -> tuple[Array, Array, Array]:
    """The edges of the pieces: among `marks` or the landmarks, and outwards on each side."""
    support, frozen = family.support, lax.stop_gradient(p)
    marks = lax.stop_gradient(family.landmarks(frozen) if marks is None else marks)
    low, high = (p.like + end for end in family.ends(frozen))
    if support.circular:
        marks = jnp.sort(low[None] + (marks - low[None]) % (2 * math.pi), 0)
    if support.discrete:
        # A landmark may be a spike, so it gets a short piece of its own, which is summed exactly.
        marks = support.floor(marks)
        marks = jnp.sort(jnp.concatenate([marks - support.step, marks + support.step]), 0)
    reaches = jnp.stack([reach * (marks[-1] - marks[0]) for reach in (0, *REACHES)])
    largest = float(jnp.finfo(marks.dtype).max) / 4
    low, high = jnp.maximum(low - support.step, -largest), jnp.minimum(high + support.step, largest)
    inner, below, above = (
        jnp.clip(support.floor(edges), low[None], high[None])
        for edges in (marks, marks[:1] - reaches, marks[-1:] + reaches)
    )
    return inner, below, above


def _line_node(
    support: Support, ends: tuple[Array, Array], start: Array, end: Array, number: Array, nodes: int
) -> tuple[PerRow, PerRow]:
    """A Gauss-Legendre node and its weight, on the log scale of the distance to the nearer end.

    A density is often a power of that distance.
    """
    point, weight = (
        jnp.asarray(table, start.dtype)[number] for table in np.polynomial.legendre.leggauss(nodes)
    )
    share, (low, high) = (point + 1) / 2, ends
    pole = jnp.where(start - low < high - end, low - 2 * support.step, high + 2 * support.step)
    growth = jnp.log((end - pole) / (start - pole))
    bends = jnp.isfinite(growth) & (jnp.abs(growth) > 1e-3)
    stretch = jnp.where(bends, growth * jnp.exp(growth * share) / jnp.expm1(growth), 1)
    share = jnp.where(bends, jnp.expm1(growth * share) / jnp.expm1(growth), share)
    return start + (end - start) * share, (end - start) * stretch * weight / 2


def _grid_node(
    support: Support, ends: tuple[Array, Array], start: Array, end: Array, number: Array, nodes: int
) -> tuple[PerRow, PerRow]:
    """The same for a sum in which a piece's two edges count half.

    That sum is the integral of the straight lines between neighbours. A short piece is summed
    exactly, and in a long one each node is shared between the two values around it.
    """
    first = support.index(start)
    steps = jnp.round(support.index(end) - first)
    exact = jnp.clip(steps - number, 0, 1) / 2 + jnp.where((number > 0) & (number <= steps), 0.5, 0)
    y, weight = _line_node(support, ends, start, end, number // 2, nodes // 2)
    neighbour = jnp.floor(support.index(y)) + number % 2
    shared = weight / support.step * jnp.maximum(1 - jnp.abs(support.index(y) - neighbour), 0)
    short = steps < nodes
    index = jnp.where(short, first + number, neighbour)
    return support.value(index), jnp.where(short, exact, shared).astype(start.dtype)


def _rest_of_series(previous: PerRow, last: PerRow) -> PerRow:
    """What follows two terms of a geometric series, as the pieces of a power-law tail are."""
    previous, last = lax.stop_gradient((previous, last))
    ratio = jnp.abs(last / previous)
    return jnp.where(last == 0, 0, last * jnp.where(ratio < 0.99, ratio / (1 - ratio), jnp.inf))


def find_mode[P: Unpacked](
    family: Law[P], p: P, tilt: Callable[[PerRow], PerRow] = jnp.zeros_like
) -> PerRow:
    """Where the loss plus `tilt` is least. An atom wins only if it is likelier than not."""
    p, like, support = lax.stop_gradient(p), p.like, family.support
    low, high = family.ends(p)

    def consider(best: tuple[Array, ...], y: PerRow, stride: PerRow) -> tuple[Array, ...]:
        y = jnp.clip(support.floor(y), low, high)
        added = tilt(y)
        loss = family.guarded_loss(p, y) + jnp.where(jnp.isinf(added), jnp.inf, added)
        for atom in family.target.atoms:
            loss = jnp.where(y == atom, jnp.inf, loss)
        return jax.tree.map(partial(jnp.where, loss < best[0]), (loss, y, stride), best)

    best: tuple[Array, ...] = like + jnp.inf, like + jnp.nan, like
    if (values := enumerate_support(support, like)) is not None:
        return lax.scan(lambda best, y: (consider(best, like + y, like), None), best, values)[0][1]

    inner, below, above = _edges(family, p)
    edges = jnp.concatenate([below[:0:-1], inner, above[1:], above[-1:]])
    quarters = jnp.diff(edges, axis=0) / 4

    def look(number: Array, best: tuple[Array, ...]) -> tuple[Array, ...]:
        piece = number // 4
        y = edges[piece] + number % 4 * quarters[piece]
        # At a piece's edge, the peak may lie in the piece before.
        return consider(best, y, jnp.maximum(quarters[piece], quarters[jnp.maximum(piece - 1, 0)]))

    def refine(number: Array, best: tuple[Array, ...]) -> tuple[Array, ...]:
        # Step to either side in turn. A stride that fails shrinks, and rounds to whole steps.
        loss, y, stride = best
        move = jnp.ceil(stride / support.step) * support.step if support.discrete else stride
        return consider((loss, y, 0.8 * stride), y + jnp.where(number % 2, move, -move), stride)

    best = lax.fori_loop(0, 4 * len(quarters), look, best)
    found = lax.fori_loop(0, select_by_precision(like, 80, 160), refine, best)[1]
    for atom in family.target.atoms:
        found = jnp.where(family.guarded_loss(p, like + atom) <= np.log(2), atom, found)
    return found
