"""A density in pieces: linear rational ones between knots, and an exponential tail at each end."""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnll.special import rational
from jaxnll.special.elementary import LOG_2, complete_tails, softmax_parts
from jaxnll.special.xla_cpu import make_column_index

# A tail has no mass, to the last digit, this many decay lengths past any point of it.
MAX_TAIL_DEPTH = 50


class PieceGradients(NamedTuple):
    """A loss's derivatives within one piece.

    Attributes:
        shift: By moving the target to the right.
        stretch: By the log of the target's reach; the piece's log width has the opposite effect.
        tilt: By the piece's tilt.
    """

    shift: Array
    stretch: Array
    tilt: Array


class SplinePiece(NamedTuple):
    """One piece for each row.

    Attributes:
        number: Its index, from the left.
        side: -1 left of the middle knot, and 1 right of it.
        start, end: Its knots. A tail has one, which stands for both.
        width: The distance between them; for a tail, its decay length.
        log_density: The log of its mass over its width.
        tilt: Half the fall of the log density across it.
    """

    number: Array
    side: Array
    is_tail: Array
    start: Array
    end: Array
    width: Array
    log_density: Array
    tilt: Array

    def position(self, z: Array) -> rational.Position:
        """Where z lies in an inner piece."""
        passed = jnp.where(self.is_tail, 1, z - self.start)
        left = jnp.where(self.is_tail, 1, self.end - z)
        return passed / (passed + left), left / (passed + left)

    def reach(self, z: Array) -> Array:
        """How far z lies past the end that faces the middle knot."""
        return jnp.where(self.side < 0, self.end - z, z - self.start)

    def loss(self, z: Array) -> tuple[Array, PieceGradients]:
        """-log density."""
        inner, by_position, by_tilt = rational.loss(self.position(z), self.tilt)
        loss = jnp.where(self.is_tail, self.reach(z) / self.width, inner) - self.log_density
        shift = jnp.where(self.is_tail, self.side, by_position) / self.width
        return loss, PieceGradients(shift, self.side * shift * self.reach(z) - 1, by_tilt)

    def range_loss(self, ends: Array, inside: Array, gap: Array) -> tuple[Array, PieceGradients]:
        """-log mass between two ends, `gap` apart. An end that is not `inside` is a knot."""
        losses, by_position, by_tilt = jax.vmap(
            lambda z: rational.loss(self.position(z), self.tilt)
        )(ends)
        reaches = jnp.where(self.is_tail[None], 0, jax.vmap(self.reach)(ends))
        shifts = jnp.where(inside, by_position, 0) / (2 * self.width[None])
        # Between knots, the mean density is the geometric mean of those at the ends.
        span = jnp.where(self.is_tail, 1, gap)
        inner = (losses[0] + losses[1]) / 2 - jnp.log(span)
        closing = (inside[0].astype(gap.dtype) - inside[1]) / span
        cut = jnp.where(inside[0], reaches[0], reaches[1])
        by_gap = jnp.where(inside[0] & inside[1], -1, self.side * closing * cut)
        stretch = by_gap + self.side * (shifts[0] * reaches[0] + shifts[1] * reaches[1])

        # Only a tail's outer end can be infinite, and past DEEPEST it might as well be.
        depth = self.reach(jnp.where(self.side < 0, ends[1], ends[0])) / self.width
        length = (
            jnp.where(gap < MAX_TAIL_DEPTH * self.width, gap, MAX_TAIL_DEPTH * self.width)
            / self.width
        )
        kept = -jnp.expm1(-length)
        odds = jnp.exp(-length) / kept
        outward = jnp.where(inside[0] & inside[1], 1, -odds) / self.width

        loss = jnp.where(self.is_tail, depth - jnp.log(self.width * kept), inner)
        return loss - self.log_density, PieceGradients(
            jnp.where(self.is_tail, self.side * outward, closing + shifts[0] + shifts[1]),
            jnp.where(self.is_tail, depth - odds * length, stretch),
            (by_tilt[0] + by_tilt[1]) / 2,
        )


class SplinePieces(NamedTuple):
    """All the pieces, along a last axis. `share` is the mass of each; see `Piece` for the rest."""

    start: Array
    width: Array
    log_density: Array
    tilt: Array
    share: Array

    @staticmethod
    def of(log_widths: Array, log_heights: Array) -> SplinePieces:
        """From the pieces' widths and the unnormalised density at the knots between them."""
        widths = jnp.exp(log_widths)
        left = jnp.concatenate([log_heights[..., :1], log_heights], -1)
        right = jnp.concatenate([log_heights, log_heights[..., -1:]], -1)
        top, log_total, shares = softmax_parts(log_widths + (left + right) / 2)
        log_densities = (left + right) / 2 - top - log_total
        starts = _multiply_matrix(widths, widths_to_starts(widths.shape[-1]))
        return SplinePieces(starts, widths, log_densities, (left - right) / 2, shares)

    @property
    def bins(self) -> int:
        return self.width.shape[-1]

    @property
    def is_tail(self) -> Array:
        index = make_column_index(self.width)
        return (index == 0) | (index == self.bins - 1)

    def at(self, index: Array) -> SplinePiece:
        return SplinePiece(
            number=index,
            side=jnp.where(index < self.bins // 2, -1, 1).astype(self.width.dtype),
            is_tail=(index == 0) | (index == self.bins - 1),
            start=_take_entry(self.start, index),
            end=_take_entry(self.start, jnp.minimum(index + 1, self.bins - 1)),
            width=_take_entry(self.width, index),
            log_density=_take_entry(self.log_density, index),
            tilt=_take_entry(self.tilt, index),
        )

    def holding(self, z: Array) -> SplinePiece:
        """A knot belongs to the piece on its right."""
        return self.at(_find_last_true(self.start <= z[..., None]))

    def mass_between(self, first: Array, last: Array) -> Array:
        """Of the pieces strictly between two indices."""
        index = make_column_index(self.share)
        between = (index > first[..., None]) & (index < last[..., None])
        return jnp.where(between, self.share, 0).sum(-1)

    def mass_around(self, index: Array) -> tuple[Array, Array]:
        """Of all the pieces before one, and of all after it."""
        before_all, after_all = jnp.full_like(index, -1), jnp.full_like(index, self.bins)
        return self.mass_between(before_all, index), self.mass_between(index, after_all)

    def loss(self, z: Array) -> tuple[Array, Array, Array, Array]:
        """-log density, and its derivatives by z, the log widths and the log heights."""
        piece = self.holding(z)
        loss, rates = piece.loss(z)
        own = make_column_index(self.share) == piece.number[..., None]
        return loss, *self._gradients(own.astype(z.dtype), [(piece, rates)])

    def range_loss(self, low: Array, high: Array, gap: Array) -> tuple[Array, Array, Array, Array]:
        """The same for the mass of a range. It is a sum of parts, so that nothing cancels."""
        first = _find_last_true(self.start <= low[..., None])
        last = jnp.maximum(_find_last_true(self.start < high[..., None]), first)

        def part(index: Array) -> tuple[SplinePiece, Array, PieceGradients]:
            piece, inside = self.at(index), jnp.stack([index == first, index == last])
            ends = jnp.where(inside, jnp.stack([low, high]), jnp.stack([piece.start, piece.end]))
            own_gap = jnp.where(first == last, gap, ends[1] - ends[0])
            return piece, *piece.range_loss(ends, inside, own_gap)

        pieces, losses, rates = jax.vmap(part)(jnp.stack([first, last]))
        whole = self.mass_between(first, last)
        # Masses are held relative to the larger end's, unless whole pieces lie between the two.
        unit = lax.stop_gradient(jnp.where(whole > 0, 0, jnp.minimum(losses[0], losses[1])))
        masses = jnp.exp(unit[None] - losses) * jnp.where(first == last, 0.5, 1)[None]
        total = whole + masses[0] + masses[1]

        index = make_column_index(self.share)
        between = (index > first[..., None]) & (index < last[..., None])
        counted = jnp.where(between, self.share, 0) * (1 / total)[..., None]
        ends = []
        for end, weight in enumerate(masses / total[None]):
            piece, own = jax.tree.map(itemgetter(end), (pieces, rates))
            counted += jnp.where(index == piece.number[..., None], weight[..., None], 0)
            ends.append((piece, PieceGradients(*(weight * rate for rate in own))))
        return unit - jnp.log(total), *self._gradients(counted, ends)

    def _gradients(
        self, counted: Array, ends: list[tuple[SplinePiece, PieceGradients]]
    ) -> tuple[Array, Array, Array]:
        """From each piece's part in the likelihood, and the rates where the target has an end."""
        index, middle = make_column_index(self.share), self.bins // 2
        knot = make_column_index(self.share, self.bins - 1)
        by_z, by_widths = jnp.zeros_like(ends[0][1].shift), self.share - counted
        halves = by_widths * jnp.where(self.is_tail, 1, 0.5)
        by_heights = halves[..., :-1] + halves[..., 1:]
        for piece, rates in ends:
            own, by_z = piece.number[..., None], by_z + rates.shift
            # Widening a piece that lies between the middle knot and this one carries it outward.
            between = ((index > own) & (index < middle)) | ((index < own) & (index >= middle))
            by_widths -= jnp.where(between, self.width * (piece.side * rates.shift)[..., None], 0)
            by_widths -= jnp.where(index == own, rates.stretch[..., None], 0)
            by_left = jnp.where(piece.is_tail, 0, rates.tilt / 2)[..., None]
            by_heights += jnp.where(knot == own - 1, by_left, jnp.where(knot == own, -by_left, 0))
        return by_z, by_widths, by_heights

    def log_tails(self, z: Array) -> tuple[Array, Array]:
        piece = self.holding(z)
        log_share = piece.log_density + jnp.log(piece.width)
        share, (before, after) = jnp.exp(log_share), self.mass_around(piece.number)
        below, above = rational.tails(piece.position(z), piece.tilt)
        below, above = before + share * below, after + share * above
        depth = jnp.where(piece.is_tail, piece.reach(z) / piece.width, 1)
        far_out = piece.is_tail & (log_share - depth < -LOG_2)
        # A tail that holds most of the mass is entered from its knot, where nothing cancels.
        inward = jnp.where(piece.side > 0, before, after) - share * jnp.expm1(-depth)
        smaller = jnp.where(piece.is_tail, inward, jnp.where(above < below, above, below))
        log_smaller = jnp.where(far_out, log_share - depth, jnp.log(jnp.where(far_out, 1, smaller)))
        upper = jnp.where(piece.is_tail, (piece.side > 0) == far_out, above < below)
        return complete_tails(log_smaller, upper)

    def quantile(self, q: Array) -> Array:
        # Mass is counted from the nearer end, where it keeps its relative precision.
        upper, earlier = q > 0.5, np.tri(self.bins, k=-1).T
        reached = jnp.where(
            upper[..., None],
            _multiply_matrix(self.share, 1 - earlier) >= (1 - q)[..., None],
            _multiply_matrix(self.share, earlier) < q[..., None],
        )
        piece = self.at(_find_last_true(reached))
        before, after = self.mass_around(piece.number)
        share = jnp.exp(piece.log_density) * piece.width
        below = jnp.where(upper, share - (1 - q - after), q - before)
        above = jnp.where(upper, 1 - q - after, share - (q - before))
        level = jnp.clip(below / share, 0, 1), jnp.clip(above / share, 0, 1)
        inner = rational.tails(level, -piece.tilt)[0]
        beyond = jnp.where(piece.side > 0, 1 - q, q) / jnp.where(piece.is_tail, share, 1)
        position = jnp.where(piece.is_tail, -piece.side * jnp.log(beyond), inner)
        return piece.start + piece.width * position

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance."""
        mean, variance = rational.moments(self.tilt)
        outward = jnp.where(make_column_index(mean) == 0, -1, 1)
        means = self.start + self.width * jnp.where(self.is_tail, outward, mean)
        variances = self.width**2 * jnp.where(self.is_tail, 1, variance)
        centre = (self.share * means).sum(-1, keepdims=True)
        return centre[..., 0], (self.share * (variances + (means - centre) ** 2)).sum(-1)

    def entropy(self) -> Array:
        within = jnp.where(self.is_tail, 1, rational.entropy(self.tilt))
        return (self.share * (within - self.log_density)).sum(-1)


def widths_to_starts(count: int) -> np.ndarray:
    """The matrix that adds up widths outward from the middle knot, which is at 0."""
    piece, knot = np.arange(count)[:, None], np.maximum(np.arange(count), 1)
    return (piece < knot).astype(float) - (piece < count // 2)


def _multiply_matrix(table: Array, matrix: np.ndarray) -> Array:
    return jnp.tensordot(table, jnp.asarray(matrix, table.dtype), 1, precision="highest")


def _take_entry(table: Array, index: Array) -> Array:
    return jnp.take_along_axis(
        table, index[..., None], -1, mode="promise_in_bounds", wrap_negative_indices=False
    )[..., 0]


def _find_last_true(flags: Array) -> Array:
    """Along the last axis; 0 if none is."""
    return jnp.where(flags, make_column_index(flags), 0).max(-1)
