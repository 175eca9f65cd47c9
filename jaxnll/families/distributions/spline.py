"""The spline family: a density of any shape."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnll.checks import check_count
from jaxnll.families import heaps, parameters
from jaxnll.families.known import Known
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.policy import Origin
from jaxnll.special.elementary import scale_distance
from jaxnll.special.pieces import SplinePieces, widths_to_starts
from jaxnll.special.xla_cpu import define_gradient

# With raw outputs of 0, the knots span ±REACH scales and the tails decay over TAIL_LENGTH.
KNOT_RANGE, TAIL_LENGTH = 2.5, 0.5
# Depths in a tail, in decay lengths, that bound the pieces of an integral.
TAIL_LANDMARKS = (2.0, 6.0, 14.0)


class Spline(Parametric):
    """Real targets of any shape: skewed, many-peaked or sharp-edged.

    The line of z = (y - loc) / scale is cut into `bins` pieces, with the middle knot at 0. A
    fraction θ of the way between two knots of heights a and b, the density is proportional to
    ((1 - θ) / √a + θ / √b)⁻², so the cdf is a linear rational spline. The two outer pieces are
    exponential tails, whose widths are their decay lengths. Every moment is finite.

    Raw outputs: loc, log scale, `bins` log widths, `bins - 1` log heights. Widths and heights
    multiply those of a spline that follows the standard normal, so raw outputs of 0 are a bell.
    Under `Discretized`, where most targets lie on a few heaps, a fit starts with a peak on each.
    A heap takes two bins.

    Attributes:
        bins: The number of pieces.
        loc: The position of the middle knot.
        scale: The scale of z, above 0.
        widths: A positive factor on each piece's width, `(bins,)`.
        heights: A positive factor on each knot's density, `(bins - 1,)`.

    >>> bell = Spline()(jnp.zeros(Spline().num_outputs))
    >>> round(float(bell.cdf(1.0)), 2)
    0.84
    """

    bins: int = 32
    loc: float | None = parameters.location()
    scale: float | None = parameters.scale()
    widths: parameters.Setting = parameters.declare(
        parameters.POSITIVE, width=lambda family: family.bins, narrowing=np.negative, redundant=True
    )
    heights: parameters.Setting = parameters.declare(
        parameters.POSITIVE, width=lambda family: family.bins - 1, redundant=True
    )

    def __post_init__(self) -> None:
        check_count(self.bins, 4, "Spline's number of bins")
        super().__post_init__()

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        return {"widths": np.ones(self.bins), "heights": np.ones(self.bins - 1)}

    def rounded_origin(self, rounded: np.ndarray, y: np.ndarray, known: Known | None) -> Origin:
        origin = self.origin(y, known)
        outline = heaps.fit_outline(rounded[~np.isnan(rounded)], self.bins - 1)
        # A fixed parameter or an offset would move the knots off the heaps.
        if outline is None or self.num_outputs < 2 * self.bins + 1 or "offset" in (known or {}):
            return origin
        scale = parameters.spread(y[~np.isnan(y)])
        widths = np.r_[TAIL_LENGTH, np.diff(outline.knots) / scale, TAIL_LENGTH]
        start = np.r_[
            outline.knots[self.bins // 2 - 1],
            np.log(scale),
            np.log(widths / _make_standard_widths(self.bins)),
            np.log(outline.heights * scale) - _make_standard_log_heights(self.bins),
        ]
        # Heaps stay where they are from row to row, so the knots move by less than a step.
        slow = min(0.2 * outline.step / scale, 1)
        unit = np.r_[slow * scale, slow, 1, np.full(self.bins - 2, slow), np.ones(self.bins)]
        return Origin.free(self.num_outputs)._replace(start=start, unit=unit)

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        rate = jnp.exp(-p.log_scale)
        z = (y - p.loc) * rate
        loss, by_z, by_widths, by_heights = _build_pieces(p).loss(z)
        return p.log_scale + loss, (-by_z * rate, 1 - by_z * z, by_widths, by_heights)

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return _build_pieces(p).log_tails((y - p.loc) / p.scale)

    def log_mass(self, p: Values, low: Array, high: Array) -> Array:
        empty = low >= high
        low, high = jnp.where(empty, 0, low), jnp.where(empty, 1, high)
        return jnp.where(empty, -jnp.inf, -define_gradient(_compute_range_loss)(p, (low, high)))

    def quantile_of(self, p: Values, q: Array) -> Array:
        return p.loc + p.scale * _build_pieces(p).quantile(q)

    def landmarks(self, p: Values) -> Array:
        pieces = _build_pieces(p)
        starts, widths = (jnp.moveaxis(array, -1, 0) for array in (pieces.start, pieces.width))
        left = [starts[0] - depth * widths[0] for depth in reversed(TAIL_LANDMARKS)]
        right = [starts[-1] + depth * widths[-1] for depth in TAIL_LANDMARKS]
        marks = jnp.concatenate([jnp.stack(left), starts[1:], jnp.stack(right)])
        return lax.stop_gradient(p.loc[None] + p.scale[None] * marks)

    def mean_of(self, p: Values) -> Array:
        return p.loc + p.scale * _build_pieces(p).moments()[0]

    def variance_of(self, p: Values) -> Array:
        return p.scale**2 * _build_pieces(p).moments()[1]

    def mode_of(self, p: Values) -> Array:
        return p.loc + p.scale * _build_pieces(p).at(_compute_log_heights(p).argmax(-1) + 1).start

    def entropy_of(self, p: Values) -> Array:
        return p.log_scale + _build_pieces(p).entropy()


def _compute_range_loss(p: Values, ends: tuple[Array, Array]) -> tuple[Array, Gradient]:
    (low, high), rate = ends, jnp.exp(-p.log_scale)
    standard = (scale_distance(rate, gap) for gap in (low - p.loc, high - p.loc, high - low))
    loss, by_z, by_widths, by_heights = _build_pieces(p).range_loss(*standard)
    return loss, (-by_z * rate, by_widths.sum(-1), by_widths, by_heights)


def _build_pieces(p: Values) -> SplinePieces:
    standard = np.log(_make_standard_widths(p.log_widths.shape[-1]))
    return SplinePieces.of(_add_row(p.log_widths, standard), _compute_log_heights(p))


def _compute_log_heights(p: Values) -> Array:
    return _add_row(p.log_heights, _make_standard_log_heights(p.log_widths.shape[-1]))


def _make_standard_widths(bins: int) -> np.ndarray:
    return np.array([TAIL_LENGTH, *np.full(bins - 2, 2 * KNOT_RANGE / (bins - 2)), TAIL_LENGTH])


def _make_standard_log_heights(bins: int) -> np.ndarray:
    return -((_make_standard_widths(bins) @ widths_to_starts(bins))[1:] ** 2) / 2


def _add_row(table: Array, row: np.ndarray) -> Array:
    return table + jnp.expand_dims(jnp.asarray(row, table.dtype), range(table.ndim - 1))
