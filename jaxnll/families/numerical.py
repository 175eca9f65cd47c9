"""What follows for any family from its loss and its tails."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxnll.families.law import Law
from jaxnll.families.layout import Unpacked
from jaxnll.special.elementary import LOG_2, get_epsilon, log1mexp, multiply_no_nan, wrap_angle
from jaxnll.special.incomplete import gamma_guess
from jaxnll.special.quadrature import integrate, select_by_precision, sum_terms
from jaxnll.special.roots import (
    QuantileBracket,
    RowSelector,
    attach_quantile_gradient,
    solve_quantile,
)
from jaxnll.special.xla_cpu import map_points

_LOWER_LEVELS = (1e-6, 1e-4, 3e-3, 0.03, 0.2)
LEVELS = (*_LOWER_LEVELS, 0.5, *(1 - level for level in reversed(_LOWER_LEVELS)))


def compute_log_tails[P: Unpacked](family: Law[P], p: P, y: Array) -> tuple[Array, Array]:
    """log cdf and log sf at any y."""
    support = family.support
    y = support.floor(y)
    if support.discrete:
        before, after = y <= support.low - support.step / 2, y >= support.high - support.step / 2
    else:
        before = y < support.low if support.low in family.target.atoms else y <= support.low
        after = y >= support.high
    log_cdf, log_sf = family.log_tails(p, jnp.where(before | after, support.inner, y))
    return (
        jnp.where(before, -jnp.inf, jnp.where(after, 0, log_cdf)),
        jnp.where(before, 0, jnp.where(after, -jnp.inf, log_sf)),
    )


def compute_log_mass[P: Unpacked](family: Law[P], p: P, low: Array, high: Array) -> Array:
    """log P(low < Y ≤ high), from the tails."""
    support = family.support
    log_cdfs, log_sfs = map_points(partial(compute_log_tails, family), p, jnp.stack([low, high]))
    # Subtract in whichever tail the range lies, where both terms keep their precision.
    upper = log_sfs[0] < -LOG_2
    larger, smaller = jnp.where(upper[None], log_sfs, log_cdfs[::-1])
    empty = smaller >= larger
    log_ratio = jnp.where(empty | (smaller == -jnp.inf), -jnp.inf, smaller - larger)
    if support.discrete:
        return jnp.where(empty, -jnp.inf, larger + log1mexp(log_ratio))
    # In a narrow range even that cancels, but the density is nearly flat: integrate it. The
    # error of three nodes grows as the sixth power of the width, and meets the rounding here.
    is_narrow = empty | (log_ratio > -0.7 * get_epsilon(low) ** (1 / 6))
    is_narrow &= (low > support.low) & (high < support.high) & (low < high)
    for atom in family.target.atoms:
        is_narrow &= (atom <= low) | (atom > high)
    start, width = jnp.where(is_narrow, low, support.inner), jnp.where(is_narrow, high - low, 0)
    points, weights = np.polynomial.legendre.leggauss(3)
    nodes = jnp.stack([start + width * (float(point) + 1) / 2 for point in points])
    losses = map_points(family.guarded_loss, p, nodes)
    left, middle, right = jnp.unstack(losses)
    variation = jnp.abs(left - middle) + jnp.abs(right - middle)
    # Far in a tail, the losses differ by their rounding alone.
    flat = is_narrow & (variation < 0.1 + 32 * get_epsilon(low) * jnp.abs(middle))
    is_resolved = flat & (variation < 0.1)
    sides = sum(jnp.exp(jnp.where(is_resolved, middle - side, 0)) for side in (left, right))
    mean = float(weights[1] / 2) + float(weights[0] / 2) * sides
    integrated = jnp.log(jnp.where(flat, width, 1) * mean) - jnp.where(flat, middle, 0)
    subtracted = jnp.where(empty, -jnp.inf, larger + log1mexp(jnp.where(flat, -1, log_ratio)))
    return jnp.where(flat, integrated, subtracted)


def compute_log_mass_of_width[P: Unpacked](
    family: Law[P], p: P, low: Array, high: Array, width: Array
) -> Array:
    """`log_mass` of a range whose `width` is more accurate than its rounded ends."""
    coarse = family.log_mass(p, low, high)
    if family.target.has_atom:
        return coarse
    low, high, width = lax.stop_gradient((low, high, width))
    rounding, width_error = 4 * get_epsilon(low) * jnp.abs(high), width - (high - low)
    # A larger gap is no rounding: it is a tail, or a width that was only estimated.
    usable = jnp.isfinite(width_error) & (jnp.abs(width_error) <= rounding) & (width > 0)
    loss = family.guarded_loss(p, jnp.where(usable, high, family.support.inner))
    usable &= jnp.isfinite(loss)
    tiny = usable & (width < rounding)
    usable &= ~tiny & jnp.isfinite(coarse)
    fraction = jnp.where(usable, width_error, 0) * jnp.exp(jnp.where(usable, -loss - coarse, 0))
    corrected = coarse + jnp.log1p(jnp.where(jnp.abs(fraction) < 0.9, fraction, 0))
    return jnp.where(tiny, jnp.log(jnp.where(tiny, width, 1)) - loss, corrected)


def compute_unwrapped_cdf[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    """The cdf of an angle, continued so that it gains 1 with every turn."""
    offset = y - family.mean_of(p)
    return family.cdf_of(p, y) + jnp.round((offset - wrap_angle(offset)) / (2 * math.pi))


def compute_tails_and_loss[P: Unpacked](
    family: Law[P], p: P, y: Array
) -> tuple[Array, Array, Array]:
    return *compute_log_tails(family, p, y), family.guarded_loss(p, y)


def reparameterize_draws[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    """Draws `y`, differentiated as quantiles at constant levels. Those on an atom stay there."""
    y, is_atom = lax.stop_gradient(y), jnp.zeros_like(y, bool)
    for atom in family.target.atoms:
        is_atom |= y == atom
    moved = attach_quantile_gradient(
        partial(compute_tails_and_loss, family),
        jnp.where(is_atom, family.support.inner, y),
        p,
        p.like,
    )
    return jnp.where(is_atom, y, moved)


def compute_quantile[P: Unpacked](
    family: Law[P], p: P, q: Array, pick: RowSelector | None = None
) -> Array:
    """The quantile, by solving for it. On a grid the solver counts steps."""
    support = family.support
    search = family.quantile_search(p, q) or QuantileBracket(
        jnp.full_like(q, support.inner), *family.ends(p)
    )
    if not support.discrete:
        y = solve_quantile(
            partial(compute_tails_and_loss, family), p, q, search, support.move, pick=pick
        )
        for atom in family.target.atoms:
            at = jnp.full_like(q, atom)
            within = (family.cdf_of(p, family.target.before(at)) < q) & (q <= family.cdf_of(p, at))
            y = jnp.where(within, atom, y)
        return y

    def by_index(p: P, index: Array) -> tuple[Array, Array, Array]:
        return compute_tails_and_loss(family, p, support.value(index))

    search = QuantileBracket(*(support.index(jnp.zeros_like(q) + point) for point in search))
    index = solve_quantile(by_index, p, q, search, support.move, integer=True, pick=pick)
    return support.value(index)


def bracket_quantile[P: Unpacked](family: Law[P], p: P, q: Array) -> QuantileBracket:
    """The family's guess at a quantile, or the quantile itself if it makes no guess."""
    return family.quantile_search(p, q) or QuantileBracket(*[family.quantile_of(p, q)] * 3)


def bracket_count_quantile[P: Unpacked](
    family: Law[P], p: P, q: Array, skewness: Array
) -> QuantileBracket:
    """The Cornish-Fisher guess at a count's quantile."""
    z = ndtri(q)
    skew_correction = jnp.clip(skewness, -2, 2) * (z * z - 1) / 6
    guess = family.mean_of(p) + jnp.sqrt(family.variance_of(p)) * (z + skew_correction)
    return QuantileBracket(guess, *family.ends(p))


def compute_quantile_landmarks[P: Unpacked](
    family: Law[P], p: P, levels: tuple[float, ...] = LEVELS
) -> Array:
    frozen = lax.stop_gradient(p)
    return lax.map(
        lambda level: family.quantile_of(frozen, jnp.full_like(p.like, level)),
        jnp.asarray(levels, p.like.dtype),
    )


def approximate_landmarks(guess: Callable[[Array], Array], like: Array) -> Array:
    """Landmarks that need no solver, from an increasing guess at the quantile of each level."""
    levels = jnp.asarray(LEVELS, like.dtype)
    return lax.stop_gradient(jax.vmap(lambda level: guess(jnp.zeros_like(like) + level))(levels))


def approximate_count_landmarks[P: Unpacked](family: Law[P], p: P) -> Array:
    """A count's landmarks, from the gamma law with its mean and variance."""
    mean = jnp.maximum(family.mean_of(p), 1e-15)
    log_shape = jnp.log(mean) - jnp.log(jnp.maximum(family.variance_of(p) / mean, 1))
    marks = approximate_landmarks(lambda q: mean * jnp.exp(gamma_guess(log_shape, q)), p.like)
    return jnp.concatenate([jnp.maximum(jnp.floor(marks[:1]) - 2, 0), jnp.ceil(marks[1:])])


def subtract_tilted_losses[P: Unpacked](
    family: Law[P], centred: P, tilt: Array, y: Array, anchor: Array
) -> Array:
    """`subtract_losses` for masses proportional to exp(tilt · y) times those of `centred`.

    `centred` has its mean near `anchor`, so neither of its losses is large.
    """
    losses = map_points(family.guarded_loss, centred, jnp.stack([y, anchor]))
    return losses[0] - losses[1] - tilt * (y - anchor)


def compute_count_entropy[P: Unpacked](family: Law[P], p: P) -> Array:
    """A sum over the first counts, and the Euler-Maclaurin integral of the smooth rest."""
    like, head = p.like, select_by_precision(p.like, 64, 1024)
    last = family.ends(p)[1]

    def term(count: Array | int) -> Array:
        count = jnp.zeros_like(like) + count
        loss = family.loss(p, jnp.minimum(count, last))
        return jnp.where(count > last, 0, multiply_no_nan(jnp.exp(-loss), loss))

    low, centre, high = compute_quantile_landmarks(family, p, (1e-6, 0.5, 1 - 1e-6))
    stretch = select_by_precision(like, 1, 2)
    low, high = low - (centre - low) * stretch / 2, high + (high - centre) * stretch / 2
    start = jnp.maximum(low, head - 0.5)
    span = jnp.log(jnp.maximum(high, start) / start)

    def smooth(s: Array) -> Array:
        count = start * jnp.exp(span * s)
        return count * term(count)

    rest = span * integrate(smooth, like, select_by_precision(like, 48, 96))
    joint = (term(head) - term(head - 1)) / 24
    return sum_terms(term, like, jnp.arange(head, dtype=like.dtype)) + rest + joint


def apply_limit_at_zero(y: Array, log_power: Array, flat: Array, loss: Array) -> Array:
    """`loss`, but at y = 0 the limit for a density like y^(power - 1): `flat` if power is 1."""
    limit = jnp.where(log_power > 0, jnp.inf, jnp.where(log_power < 0, -jnp.inf, flat))
    return jnp.where(y == 0, limit, loss)


def log_cdf_from_hazard(log_hazard: Array) -> Array:
    """log(1 - exp(-hazard)), which is the log hazard long before that underflows."""
    rare = log_hazard < -40
    hazard = jnp.exp(jnp.where(rare, 0, jnp.minimum(log_hazard, 7)))
    return jnp.where(rare, log_hazard, log1mexp(-hazard))
