"""Targets that are rounded to a grid."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnll.checks import check_number
from jaxnll.families import numerical
from jaxnll.families.arrays import Mask, PerRow, Raw
from jaxnll.families.base import Family
from jaxnll.families.combinators.limits import Limited
from jaxnll.families.combinators.mixture import Mixture
from jaxnll.families.known import KNOWN, Known
from jaxnll.families.layout import Unpacked
from jaxnll.families.parameters import Setting
from jaxnll.families.policy import Origin
from jaxnll.families.support import make_grid
from jaxnll.families.target import Target
from jaxnll.families.validation import Fault, KnownFault
from jaxnll.special.elementary import get_epsilon
from jaxnll.special.roots import QuantileBracket

# Within this many steps of 0, a bin's edges are exact enough to give its width.
MAX_EXACT_STEPS = 512


class Bins(NamedTuple):
    """The base's `p`, and the indices on the grid of the first bin and the last."""

    inner: Unpacked
    first: PerRow
    last: PerRow

    @property
    def like(self) -> PerRow:
        return jnp.zeros_like(self.first)


class Discretized(Limited[Bins]):
    """A target of `base`, rounded to a multiple of `step`: -log P(y - step/2 < X ≤ y + step/2).

    The multiples count from `low`, or else from `high` or from 0. The bins at `low` and `high`
    take the tails beyond them. A limit may be `KNOWN`, and must then lie on the grid. Raw outputs
    are the base's. 8-bit pixels are `Discretized(Mixture(Logistic(), 10), low=0, high=255)`.

    Attributes:
        base: A family for one number per row, with a cdf.
        step: The distance between neighbouring values, above 0.
        low: The lowest value: a number, `KNOWN`, or None for no limit.
        high: The highest value, likewise.

    >>> import jaxnll as jn
    >>> round(float(jn.Discretized(jn.Logistic(), low=0).of(loc=0.5, scale=1.0).nll(0)), 4)
    0.6931
    """

    step: float = 1
    low: Setting = None
    high: Setting = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "step", check_number(self.step, "Discretized's step"))
        if self.step <= 0:
            raise ValueError(f"Discretized's step must be above 0, not {self.step}.")
        self._check_limits()
        high = self.fixed_limits[1]
        if high < math.inf and self.support.index(np.array(high, float)) % 1:
            raise ValueError(
                f"Discretized's high, {high}, must lie a whole number of steps of {self.step} "
                f"above its low, {self.low}."
            )

    @cached_property
    def target(self) -> Target:
        base_support, (low, high) = self.base.support, self.fixed_limits
        anchor = next(filter(math.isfinite, (low, high, 0)))
        first, last = np.ceil(
            (np.array([base_support.low, base_support.high]) - anchor) / self.step - 0.5
        )
        if not self.base.target.has_atom:
            # A bin that ends where a continuous base begins holds nothing.
            first = np.floor((base_support.low - anchor) / self.step + 0.5)
        low, high = max(low, anchor + first * self.step), min(high, anchor + last * self.step)
        return Target("count", make_grid(self.step, anchor, low, high))

    def known_faults(self, known: Known) -> list[KnownFault]:
        line = make_grid(self.step, self.support.anchor, -math.inf, math.inf)
        return super().known_faults(known) + [
            KnownFault(name, limit, np.isfinite(limit) & line.excludes(limit), line.wording)
            for name, limit in zip(("low", "high"), self._get_host_limits(known), strict=True)
            if getattr(self, name) is KNOWN
        ]

    def ruled_out(self, start: np.ndarray, end: np.ndarray, known: Known) -> list[Fault]:
        (low, high), half = self._get_host_limits(known, start.ndim), self.step / 2
        lower = np.where(start < low + half, -np.inf, start - half)
        upper = np.where(end > high - half, np.inf, end + half)
        return [
            self._find_limit_faults(start, end, known),
            *self.base.ruled_out(lower, upper, known),
        ]

    def origin(self, y: np.ndarray, known: Known | None = None) -> Origin:
        # Spread over their bins, the targets look like the base's own, and have no ties.
        base_support, half = self.base.support, self.step / 2
        lower, upper = (
            np.maximum(y - half, base_support.low),
            np.minimum(y + half, base_support.high),
        )
        spread = lower + (upper - lower) * np.random.default_rng(0).uniform(0.01, 0.99, y.shape)
        for atom in self.base.target.atoms:
            spread = np.where(np.abs(y - atom) < half, atom, spread)
        return self.base.rounded_origin(y, base_support.floor(spread), known)

    def unpack(self, raw: Raw) -> Bins:
        raw, *limits = self.split(raw)
        support = self.support
        first, last = (
            jnp.round(support.index(jnp.clip(limit, support.low, support.high))) for limit in limits
        )
        return Bins(self.base.unpack(raw), first, last)

    def ends(self, p: Bins) -> tuple[PerRow, PerRow]:
        return self.support.value(p.first), self.support.value(p.last)

    def _edge(self, p: Bins, index: PerRow) -> PerRow:
        """The base's value at the top of a bin."""
        edge = self.support.value(index + 0.5)
        edge = jnp.where(index < p.first, -jnp.inf, jnp.where(index >= p.last, jnp.inf, edge))
        return jnp.where(jnp.isnan(p.first) | jnp.isnan(p.last), jnp.nan, edge)

    def _edge_above(self, p: Bins, y: PerRow) -> PerRow:
        return self._edge(p, jnp.floor(self.support.index(y)))

    def _round(self, p: Bins, x: Array) -> Array:
        """The target for values of the base, which may have further leading axes."""
        index = jnp.ceil((lax.stop_gradient(x) - self.support.anchor) / self.step - 0.5)
        first, last = (jnp.broadcast_to(end, x.shape) for end in (p.first, p.last))
        return self.support.value(jnp.clip(index, first, last))

    def score(self, raw: Raw, y: PerRow, where: Mask = None) -> PerRow:
        if not isinstance(self.base, Mixture) or self.num_outputs > self.base.num_outputs:
            return super().score(raw, y, where)
        # To round a mixture is to mix its rounded components, for which it has the faster loss.
        return self.base._map_bases(lambda base: replace(self, base=base)).score(raw, y, where)

    def loss(self, p: Bins, y: PerRow) -> PerRow:
        support, index = self.support, jnp.round(self.support.index(y))
        low, high = self._edge(p, index - 1), self._edge(p, index)
        if max(-support.low, support.high) <= MAX_EXACT_STEPS * self.step:
            return -self.base.log_mass(p.inner, low, high)
        if math.log2(self.step) % 1 or support.anchor % self.step:
            return -numerical.compute_log_mass_of_width(
                self.base, p.inner, low, high, p.like + self.step
            )
        # These edges are exact, until floats lie a step apart. There, take the mean density.
        is_rounded = jnp.isfinite(high - low) & (high - low != self.step)
        low = jnp.where(is_rounded, high - get_epsilon(high) * jnp.abs(high), low)
        bins = jnp.where(is_rounded, (high - low) / self.step, 1)
        return jnp.log(bins) - self.base.log_mass(p.inner, low, high)

    def log_mass(self, p: Bins, low: PerRow, high: PerRow) -> PerRow:
        return self.base.log_mass(p.inner, self._edge_above(p, low), self._edge_above(p, high))

    def log_tails(self, p: Bins, y: PerRow) -> tuple[PerRow, PerRow]:
        return numerical.compute_log_tails(self.base, p.inner, self._edge_above(p, y))

    def cdf_of(self, p: Bins, y: PerRow) -> PerRow:
        return self.base.cdf_of(p.inner, self._edge_above(p, y))

    def quantile_search(self, p: Bins, q: PerRow) -> QuantileBracket:
        guess = numerical.bracket_quantile(self.base, lax.stop_gradient(p.inner), q).guess
        return QuantileBracket(self._round(p, guess), *self.ends(p))

    def draw(self, p: Bins, key: Array) -> PerRow:
        return self._round(p, self.base.draw(lax.stop_gradient(p.inner), key).astype(p.like.dtype))

    def landmarks(self, p: Bins) -> Array:
        marks = self._round(p, self.base.landmarks(p.inner))
        # The last bin holds a whole tail, so it is a piece of its own.
        before_last = jnp.clip(self.support.value(p.last - 1), marks[0], marks[-1])
        return jnp.sort(jnp.concatenate([marks, before_last[None]]), 0)


def strip_rounding(family: Family) -> Family:
    """The family with the same raw outputs whose noise `family.log_spread` measures."""
    if isinstance(family, Discretized) and family.num_outputs == family.base.num_outputs:
        return family.base
    return family
