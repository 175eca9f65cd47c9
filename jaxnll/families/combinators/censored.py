"""Targets that are only known to lie between two ends."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxnll.checks import Shape
from jaxnll.families import numerical
from jaxnll.families.arrays import PerRow, Raw, Targets
from jaxnll.families.base import Family, Mix
from jaxnll.families.combinators.wrapper import Packed, Wrapper
from jaxnll.families.distribution import Distribution, draw_rows
from jaxnll.families.known import Known
from jaxnll.families.law import Offers
from jaxnll.families.layout import Unpacked
from jaxnll.families.policy import Origin
from jaxnll.families.target import Target
from jaxnll.families.validation import Fault
from jaxnll.special.xla_cpu import compute_row_gradients, define_gradient

EVENT_FLAG_HINT = "Times with an event flag become np.c_[time, np.where(event, time, np.inf)]"


class Censored(Wrapper[Packed]):
    """A target of `base` that lies from `y[..., 0]` to `y[..., 1]`: -log P(lower ≤ Y ≤ upper).

    Equal ends are an exact observation, and ±inf is an open end. Raw outputs are the base's, and
    predictions are for the uncensored value; a sample is an exact pair.

    Attributes:
        base: A family for one number per row, with a cdf. Targets have shape `(*batch, 2)`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scalar_base("Weibull()")

    @property
    def target(self) -> Target:
        return dataclasses.replace(self.base.target, kind="range", shape=(2,))

    @property
    def offers(self) -> Offers:
        return self.base.offers - {"kl"}

    @property
    def uncensored(self) -> Family:
        return self.base

    def unpack(self, raw: Raw) -> Packed:
        return Packed(raw)

    def target_batch(self, y: Targets, expected: Shape | None) -> Shape:
        try:
            return super().target_batch(y, expected)
        except ValueError as error:
            raise ValueError(f"{error} {EVENT_FLAG_HINT}.") from None

    def map_marginals(
        self, function: Callable[..., PyTree], raw: Raw, *arguments: PyTree
    ) -> PyTree:
        return self.base.map_marginals(function, raw, *arguments)

    def pool(self, log_weights: Array, raw: Raw, mix: Mix) -> Distribution:
        pooled = self.base.pool(log_weights, raw, mix)
        return Distribution(Censored(pooled.family), pooled.raw)

    def faults(self, y: np.ndarray) -> list[Fault]:
        (low, high), support = np.moveaxis(y, -1, 0), self.support
        exact = low == high
        empty = (low > support.high) | (high < support.low)
        if not self.target.has_atom:
            empty |= (low == support.high) | (high == support.low)
        base_faults = self.base.faults(np.where(exact, low, support.inner))
        pair = f"a pair (lower, upper) with lower ≤ upper; an open end is ±inf. {EVENT_FLAG_HINT}"
        return [
            Fault(~(low <= high), pair),
            *(Fault(invalid & exact, *description) for invalid, *description in base_faults),
            Fault(
                empty & ~exact,
                f"a range that holds some value that is {support.wording}",
                support.hint,
            ),
        ]

    def ruled_out(self, start: np.ndarray, end: np.ndarray, known: Known) -> list[Fault]:
        return self.base.ruled_out(start[..., 0], end[..., 1], known)

    def origin(self, y: np.ndarray, known: Known | None = None) -> Origin:
        # One value per row: the middle of a range, or its only informative end.
        usable = np.where(self.base.scored.refuses(y), np.nan, y)
        middle = np.where(np.isnan(usable), usable[..., ::-1], usable).mean(-1)
        origin = self.base.origin(self.support.floor(middle), known)
        # The true values may lie far above all that was seen.
        is_location = [bool(output.location) for output in self.base.outputs]
        return origin._replace(high=np.where(is_location, np.inf, origin.high))

    def log_spread(self, p: Packed) -> PerRow | None:
        return self.base.log_spread(self.base.unpack(p.raw))

    def guarded_loss(self, p: Packed, y: Array) -> PerRow:
        # An end may lie outside the support. The base guards exact values, and its tails the rest.
        return self.loss(p, y.astype(p.raw.dtype))

    def loss(self, p: Packed, y: Array) -> PerRow:
        def by_case(transform: Callable[..., PyTree], raw: Raw, y: Array) -> PyTree:
            # Most data has no range with two ends, and then one tail per row is enough.
            low, high = y[..., 0], y[..., 1]
            bounded = ((low > self.support.low) & (low < high) & (high < jnp.inf)).any()
            ways = (
                partial(transform, partial(self._loss, log_mass))
                for log_mass in (self.base.log_mass, self._log_tail)
            )
            return lax.cond(bounded, *ways, raw, y)

        loss = define_gradient(
            partial(by_case, compute_row_gradients), partial(by_case, operator.call)
        )
        return loss(p.raw, y)

    def _loss(self, log_mass: Callable[..., PerRow], raw: Raw, y: Array) -> PerRow:
        low, high = jnp.unstack(y, axis=-1)
        exact = low == high
        before = jnp.where(exact | (low <= self.support.low), -jnp.inf, self.target.before(low))
        ranged = -log_mass(self.base.unpack(raw), before, jnp.where(exact, jnp.inf, high))
        loss = jnp.where(exact, self.base.score(raw, low, exact), ranged)
        return jnp.where(low <= high, loss, jnp.where(low > high, jnp.inf, jnp.nan))

    def _log_tail(self, inner: Unpacked, before: PerRow, high: PerRow) -> PerRow:
        upper = high == jnp.inf
        log_cdf, log_sf = numerical.compute_log_tails(
            self.base, inner, jnp.where(upper, before, high)
        )
        return jnp.where(upper, log_sf, log_cdf)

    def draw(self, p: Packed, key: Array) -> Array:
        return jnp.repeat(draw_rows(self.base, p.raw, key)[..., None], 2, -1)

    def draw_scored(self, raw: Raw, key: Array) -> tuple[Array, PerRow]:
        y, log_prob = Distribution(self.base, raw).sample_and_log_prob(key)
        return jnp.repeat(y[..., None], 2, -1), -log_prob

    def mode_of(self, p: Packed) -> PerRow:
        return self.base.mode_of(self.base.unpack(p.raw))

    def local_kl_of(self, raw: Raw, step: Raw) -> PerRow | None:
        return self.base.local_kl_of(raw, step)

    def entropy_of(self, p: Packed) -> PerRow:
        return self.base.entropy_of(self.base.unpack(p.raw))
