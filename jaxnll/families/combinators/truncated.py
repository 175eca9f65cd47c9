"""Targets that are seen only when they lie within limits."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxnll.families import numerical
from jaxnll.families.arrays import PerRow, Raw
from jaxnll.families.combinators.far_tails import (
    compute_conditional_log_mass,
    compute_conditional_loss,
    refine_far_rows,
)
from jaxnll.families.combinators.limits import Limited
from jaxnll.families.combinators.wrapper import Wrapper
from jaxnll.families.known import Known
from jaxnll.families.law import draw_detached
from jaxnll.families.layout import Unpacked
from jaxnll.families.parameters import Setting
from jaxnll.families.support import format_limits, make_grid
from jaxnll.families.target import Target
from jaxnll.families.validation import Fault
from jaxnll.special.elementary import complete_tails, get_epsilon
from jaxnll.special.roots import QuantileBracket


class TruncatedParameters(NamedTuple):
    """The base's `p`, the least and greatest values that are kept, and the log of their mass.

    The base's cdf at `before` is the mass that is cut off below. `raw` is the base's.
    """

    inner: Unpacked
    before: PerRow
    low: PerRow
    high: PerRow
    log_kept: PerRow
    raw: Raw

    @property
    def like(self) -> PerRow:
        return jnp.zeros_like(self.low)


class Truncated(Limited[TruncatedParameters]):
    """A target of `base` that is seen only from `low` to `high`, both included.

    The loss is the base's, plus log P(low ≤ Y ≤ high). Raw outputs are the base's. A limit may be
    `KNOWN`: late entry in a survival study is `Censored(Truncated(base, low=KNOWN))`.

    Attributes:
        base: A family for one number per row, with a cdf.
        low: The lower limit: a number, `KNOWN`, or None for no limit.
        high: The upper limit, likewise.

    >>> import jaxnll as jn
    >>> round(float(jn.Truncated(jn.Normal(), low=30).of(loc=0.0, scale=1.0).mean()), 3)
    30.033
    """

    low: Setting = None
    high: Setting = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_limits()

    @cached_property
    def target(self) -> Target:
        base_support, (low, high) = self.base.support, self.fixed_limits
        wording = f"{base_support.wording},{format_limits(low, high)}".rstrip(",")
        low, high = max(low, base_support.low), min(high, base_support.high)
        if base_support.discrete:
            return Target("count", make_grid(base_support.step, base_support.anchor, low, high))
        is_open = base_support.open and any(
            np.isfinite(end) and end in (low, high) for end in (base_support.low, base_support.high)
        )
        support = dataclasses.replace(
            base_support, wording=wording, low=low, high=high, open=is_open, hint=""
        )
        return Target(
            "number", support, atoms=tuple(a for a in self.base.target.atoms if low <= a <= high)
        )

    def faults(self, y: np.ndarray) -> list[Fault]:
        return [*self.base.faults(y), Fault(self.support.excludes(y), self.support.wording)]

    def ruled_out(self, start: np.ndarray, end: np.ndarray, known: Known) -> list[Fault]:
        return [self._find_limit_faults(start, end, known), *self.base.ruled_out(start, end, known)]

    def unpack(self, raw: Raw) -> TruncatedParameters:
        raw, low, high = self.split(raw)
        inner, support = self.base.unpack(raw), self.base.support
        before = self.base.target.before(low)
        if self.high is None:
            log_kept = numerical.compute_log_tails(self.base, inner, before)[1]
        elif self.low is None:
            log_kept = numerical.compute_log_tails(self.base, inner, high)[0]
        else:
            log_kept = self.base.log_mass(inner, before, high)
        if support.discrete:
            low, high = before + support.step, support.floor(high)
        first, last = self.base.ends(inner)
        return TruncatedParameters(
            inner, before, _clip(low, first, np.inf), _clip(high, -np.inf, last), log_kept, raw
        )

    def ends(self, p: TruncatedParameters) -> tuple[PerRow, PerRow]:
        return p.low, p.high

    def loss(self, p: TruncatedParameters, y: PerRow) -> PerRow:
        slack = self.support.step / 2
        outside = (y < p.low - slack) | (y > p.high + slack)
        direct = self.base.guarded_loss(p.inner, y) + p.log_kept
        y = _clip(y, p.low, p.high)
        return jnp.where(outside, jnp.inf, self._refine(compute_conditional_loss, p, direct, y))

    def _refine(
        self,
        function: Callable[..., PyTree],
        p: TruncatedParameters,
        direct: PerRow,
        *points: PerRow,
    ) -> PerRow:
        points = p.before, p.high, *points
        return refine_far_rows(function, self.base, p.raw, p.log_kept, points, direct)

    def log_mass(self, p: TruncatedParameters, low: PerRow, high: PerRow) -> PerRow:
        low, high = (_clip(end, p.before, p.high) for end in (low, high))
        direct = self.base.log_mass(p.inner, low, high) - p.log_kept
        return self._refine(compute_conditional_log_mass, p, direct, low, high)

    def log_tails(self, p: TruncatedParameters, y: PerRow) -> tuple[PerRow, PerRow]:
        y = _clip(y, p.before, p.high)
        # Towards a side that has no limit, the base's own tail serves.
        below, above = numerical.compute_log_tails(self.base, p.inner, y)
        if self.low is not None:
            below = self.base.log_mass(p.inner, p.before, y)
        if self.high is not None:
            above = self.base.log_mass(p.inner, y, p.high)
        below, above = jax.vmap(partial(self._refine, compute_conditional_log_mass, p))(
            jnp.stack([below - p.log_kept, above - p.log_kept]),
            jnp.stack([p.before, y]),
            jnp.stack([y, p.high]),
        )
        return complete_tails(jnp.where(above < below, above, below), above < below)

    def draw_with_choices(self, raw: Raw, key: Array) -> tuple[PerRow, PerRow, PerRow]:
        # A wrapper may hold a mixture, whose quantiles all but jump between its peaks.
        if isinstance(self.base, Wrapper):
            return draw_detached(self, raw, key)
        return super().draw_with_choices(raw, key)

    def quantile_search(self, p: TruncatedParameters, q: PerRow) -> QuantileBracket:
        p, eps = lax.stop_gradient(p), get_epsilon(q)
        cut_below = numerical.compute_log_tails(self.base, p.inner, p.before)[0]
        cut_above = numerical.compute_log_tails(self.base, p.inner, p.high)[1]
        level = jnp.exp(cut_below) + q * jnp.exp(p.log_kept)
        guess = numerical.bracket_quantile(
            self.base, p.inner, jnp.clip(level, 1e-30, 1 - eps)
        ).guess

        # Next to a limit, the base's level has too few digits. Go by the density at that limit.
        def from_limit(limit: PerRow, log_left: PerRow) -> PerRow:
            distance = -log_left * jnp.exp(self.base.guarded_loss(p.inner, limit) + p.log_kept)
            return jnp.maximum(distance * (self.support.step or 1), 2 * eps * jnp.abs(limit))

        near_low = jnp.log(q) + p.log_kept < cut_below - 7
        near_high = jnp.log1p(-q) + p.log_kept < cut_above - 7
        guess = jnp.where(near_high, p.high - from_limit(p.high, jnp.log(q)), guess)
        near_low &= ~near_high | (q < 0.5)
        guess = jnp.where(near_low, p.low + from_limit(p.low, jnp.log1p(-q)), guess)
        return QuantileBracket(guess, p.low, p.high)

    def landmarks(self, p: TruncatedParameters) -> Array:
        quantiles = super().landmarks(p)
        of_base = jnp.clip(self.base.landmarks(p.inner), quantiles[:1], quantiles[-1:])
        return jnp.sort(jnp.concatenate([quantiles, lax.stop_gradient(of_base)]), 0)


def _clip(value: PerRow, low: PerRow | float, high: PerRow | float) -> PerRow:
    """`jnp.clip`, without its half gradient at a limit."""
    return jnp.where(value < low, low, jnp.where(value > high, high, value))
