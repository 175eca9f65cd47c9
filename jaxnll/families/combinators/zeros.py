"""Families with extra probability at exactly 0."""

import dataclasses
from abc import abstractmethod
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxnll.families import expectation, numerical
from jaxnll.families.arrays import (
    Data,
    PerRow,
    Raw,
    join_raw,
)
from jaxnll.families.base import Mix
from jaxnll.families.combinators.far_tails import is_far
from jaxnll.families.combinators.wrapper import Wrapper
from jaxnll.families.crps import compute_crps, integrate_crps
from jaxnll.families.distribution import Distribution
from jaxnll.families.distributions.bernoulli import Bernoulli
from jaxnll.families.estimates import draw_factors
from jaxnll.families.known import Known
from jaxnll.families.law import Offer, Offers
from jaxnll.families.layout import Output
from jaxnll.families.policy import Origin
from jaxnll.families.target import Target
from jaxnll.families.validation import Fault
from jaxnll.special.elementary import (
    complete_tails,
    get_epsilon,
    log1mexp,
    log_add_exp,
    log_sigmoids,
    log_sum_exp,
    multiply_no_nan,
    sigmoids,
)
from jaxnll.special.roots import QuantileBracket
from jaxnll.special.xla_cpu import split_columns

MAX_LOG_FACTOR = 4.0


class Gated(NamedTuple):
    """The logit of a zero, and the base's raw outputs."""

    logit: Array
    raw: Array

    @property
    def like(self) -> Array:
        return jnp.zeros_like(self.logit)


def _allow_zeros(faults: list[Fault], is_nonzero: np.ndarray) -> list[Fault]:
    """The base's rules for the nonzero targets, without its hints about zeros."""
    return [Fault(invalid & is_nonzero, f"0, or {wording}") for invalid, wording, *_ in faults]


class WithZeros(Wrapper[Gated]):
    """A mass at 0, and elsewhere a multiple of the base. `log_factors` says how much of each."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scalar_base("Gamma() or Poisson()")
        support = self.base.support
        if 0 in self.base.target.atoms or (support.discrete and support.index(np.zeros(())) % 1):
            raise ValueError(
                f"{type(self).__name__} needs a continuous base with no atom at 0, or a grid "
                f"through 0, not {self.base}."
            )

    @abstractmethod
    def log_factors(self, p: Gated) -> tuple[PerRow, PerRow]:
        """log P(0), and the log of the factor on the base's other values."""

    @property
    def _may_have_gaps(self) -> bool:
        """Whether the base's mass need not fall away smoothly from one peak."""
        return isinstance(self.base, Wrapper) or self.base.target.kind == "class"

    def _base_zero_loss(self, p: Gated) -> Array:
        return self.base.score(p.raw, p.like) if self.support.discrete else p.like + jnp.inf

    @property
    def target(self) -> Target:
        base_support = self.base.support
        support = dataclasses.replace(
            base_support, low=min(base_support.low, 0), high=max(base_support.high, 0), open=False
        )
        if support.discrete:
            return Target("count", support)
        return Target("number", support, atoms=tuple(sorted((0.0, *self.base.target.atoms))))

    @property
    def offers(self) -> Offers:
        needs: dict[Offer, Offer] = {"sample": "cdf", "variance": "mean"}
        kept = self.base.offers - {"kl", "decide"}
        return frozenset(offer for offer in kept if needs.get(offer, offer) in kept)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (Output("zero_probs", "logit zero_probs"), *self.base.outputs)

    def unpack(self, raw: Raw) -> Gated:
        logit, rest = split_columns(raw, [1, self.base.num_outputs])
        return Gated(logit[..., 0], rest)

    def pack(self, /, **parameters: Data) -> Raw:
        if "zero_probs" not in parameters:
            raise ValueError(f"{self}.of needs `zero_probs`, and the base's parameters.")
        gate = Bernoulli().pack(probs=parameters.pop("zero_probs"))
        return join_raw([gate, self.base.pack(**parameters)])

    def named(self, raw: Raw) -> dict[str, PyTree]:
        p = self.unpack(raw)
        return {"zero_probs": sigmoids(p.logit)[0], **self.base.named(p.raw)}

    def faults(self, y: np.ndarray) -> list[Fault]:
        return _allow_zeros(self.base.faults(y), y != 0)

    def ruled_out(self, start: np.ndarray, end: np.ndarray, known: Known) -> list[Fault]:
        return _allow_zeros(self.base.ruled_out(start, end, known), (start > 0) | (end < 0))

    def origin(self, y: np.ndarray, known: Known | None = None) -> Origin:
        gate = Bernoulli().origin(np.where(np.isnan(y), y, y == 0))
        return Origin.join([gate, self.base.origin(np.where(y == 0, np.nan, y), known)])

    def _attach_known(self, raw: Raw, known: Known) -> Raw:
        return join_raw([raw[..., :1], self.base._attach_known(raw[..., 1:], known)])

    def pool(self, log_weights: Array, raw: Raw, mix: Mix) -> Distribution:
        p = self.unpack(raw)
        gate = Bernoulli().pool(log_weights, p.logit[..., None], mix)
        shares = log_weights + self.log_factors(p)[1]
        shares = jnp.where((shares == -jnp.inf).all(0, keepdims=True), log_weights, shares)
        base = self.base.pool(shares - log_sum_exp(shares, 0)[None], p.raw, mix)
        return Distribution(
            dataclasses.replace(self, base=base.family), join_raw([gate.raw, base.raw])
        )

    def loss(self, p: Gated, y: Array) -> Array:
        log_zero, log_factor = self.log_factors(p)
        return jnp.where(y == 0, -log_zero, self.base.score(p.raw, y, y != 0) - log_factor)

    def log_tails(self, p: Gated, y: Array) -> tuple[Array, Array]:
        below, above = numerical.compute_log_tails(self.base, self.base.unpack(p.raw), y)
        log_tail = self.log_factors(p)[1] + jnp.where(y < 0, below, above)
        return complete_tails(jnp.minimum(log_tail, 0), y >= 0)

    def log_mass(self, p: Gated, low: PerRow, high: PerRow) -> PerRow:
        of_base = partial(self.base.log_mass, self.base.unpack(p.raw))
        (log_zero, log_factor), step = self.log_factors(p), self.support.step
        # On a grid, the base's own mass at 0 is left out.
        others = of_base(jnp.maximum(low, 0) if step else low, high)
        if step and self.support.low < 0:
            others = log_add_exp(others, of_base(low, jnp.minimum(high, -step)))
        others = jnp.where(others == -jnp.inf, others, log_factor + others)
        return log_add_exp(jnp.where((low < 0) & (high >= 0), log_zero, -jnp.inf), others)

    def ends(self, p: Gated) -> tuple[PerRow, PerRow]:
        low, high = self.base.ends(self.base.unpack(p.raw))
        return jnp.minimum(low, p.like), jnp.maximum(high, p.like)

    def landmarks(self, p: Gated) -> Array:
        marks = self.base.landmarks(self.base.unpack(p.raw))
        return jnp.sort(jnp.concatenate([marks, p.like[None]]), 0)

    def draw_scored(self, raw: Raw, key: Array) -> tuple[Array, PerRow]:
        if self.support.discrete or self.base.latent is None:
            return super().draw_scored(raw, key)
        y, loss, _ = self.draw_with_choices(raw, key)
        return numerical.reparameterize_draws(self, self.unpack(raw), y), loss

    def draw_with_choices(self, raw: Raw, key: Array) -> tuple[Array, PerRow, PerRow]:
        if self.support.discrete:
            return super().draw_with_choices(raw, key)
        gate_key, base_key = jax.random.split(key)
        is_zero, gate_loss = Bernoulli().draw_scored(raw[..., :1], gate_key)
        y, loss, choice_loss = (
            jnp.where(is_zero, 0, part) for part in draw_factors(self.base, raw[..., 1:], base_key)
        )
        return y, gate_loss + loss, gate_loss + choice_loss

    def quantile_of(self, p: Gated, q: Array) -> Array:
        if self.support.discrete:
            return super().quantile_of(p, q)
        inner, (zero, other) = self.base.unpack(p.raw), sigmoids(p.logit)
        negative = other * self.base.cdf_of(inner, p.like)
        at_zero = (q >= negative) & (q <= negative + zero)
        level = jnp.where(
            at_zero, 0.5, jnp.where(q < negative, q, q - zero) / jnp.where(at_zero, 1, other)
        )
        return jnp.where(
            at_zero, 0, self.base.quantile_of(inner, jnp.minimum(level, 1 - get_epsilon(q) / 2))
        )

    def quantile_search(self, p: Gated, q: Array) -> QuantileBracket | None:
        if not self.support.discrete:
            return None
        guess = numerical.bracket_quantile(self.base, self.base.unpack(p.raw), q).guess
        return QuantileBracket(guess, *self.ends(p))

    def mean_of(self, p: Gated) -> Array:
        return jnp.exp(self.log_factors(p)[1]) * self.base.mean_of(self.base.unpack(p.raw))

    def variance_of(self, p: Gated) -> Array:
        inner, log_factor = self.base.unpack(p.raw), self.log_factors(p)[1]
        spread = (
            self.base.variance_of(inner) - jnp.expm1(log_factor) * self.base.mean_of(inner) ** 2
        )
        return jnp.exp(log_factor) * jnp.maximum(spread, 0)

    def mode_of(self, p: Gated) -> Array:
        """For a continuous base: 0 where that is likelier than not, else the base's mode."""
        if self.support.discrete and self._may_have_gaps:
            return expectation.find_mode(self, p)
        peak = self.base.mode_of(self.base.unpack(p.raw)).astype(p.logit.dtype)
        if not self.support.discrete:
            return jnp.where(p.logit >= 0, 0, peak)
        step = self.support.step
        beside = jnp.where(self.loss(p, p.like - step) < self.loss(p, p.like + step), -step, step)
        peak = jnp.where(peak == 0, beside, peak)
        return jnp.where(self.loss(p, p.like) <= self.loss(p, peak), 0, peak)

    @property
    def has_crps_formula(self) -> bool:
        return self.base.has_crps_formula

    def crps_of(self, p: Gated, y: Array) -> Array:
        inner, log_factor = self.base.unpack(p.raw), self.log_factors(p)[1]
        factor, rest = jnp.exp(log_factor), -jnp.expm1(log_factor)
        at_y, at_zero = lax.map(partial(compute_crps, self.base, inner), jnp.stack([y, p.like]))
        return rest * jnp.abs(y) + factor * (at_y - rest * at_zero)

    def local_kl_of(self, raw: Raw, step: Raw) -> PerRow | None:
        if self.support.discrete:
            return None
        p, change = self.unpack(raw), self.unpack(step)
        if (by_base := self.base.local_kl_of(p.raw, change.raw)) is None:
            return None
        zero, other = sigmoids(p.logit)
        return other * (zero * change.logit**2 / 2 + by_base)

    def entropy_of(self, p: Gated) -> Array:
        (log_zero, log_factor), zero_loss = self.log_factors(p), self._base_zero_loss(p)
        others = self.base.entropy_of(self.base.unpack(p.raw)) - multiply_no_nan(
            jnp.exp(-zero_loss), zero_loss
        )
        gate = multiply_no_nan(jnp.exp(log_zero), log_zero) + multiply_no_nan(
            -jnp.expm1(log_zero), log_factor
        )
        return jnp.exp(log_factor) * others - gate


class Hurdle(WithZeros):
    """Exactly 0, or else a value of `base` other than 0. Raw outputs: logit of a zero, then base's.

    P(0) = zero_probs, and elsewhere the density is (1 - zero_probs) · base(y) / (1 - base's P(0)).
    `Hurdle(Gamma())` suits rainfall or claims. An offset goes to the base.

    Attributes:
        base: A family for one number per row: continuous, or on a grid through 0.
    """

    def log_factors(self, p: Gated) -> tuple[Array, Array]:
        log_zero, log_other = log_sigmoids(p.logit)
        if not self.support.discrete:
            return log_zero, log_other
        return log_zero, log_other - log_add_exp(*self._compute_log_sides(p))

    def _compute_log_sides(self, p: Gated) -> tuple[PerRow, PerRow]:
        """The log of a discrete base's mass below 0, and of that above 0."""
        if self._may_have_gaps:
            # Its mass may lie far from 0, or on both sides.
            tails = partial(numerical.compute_log_tails, self.base, self.base.unpack(p.raw))
            return tails(self.target.before(p.like))[0], tails(p.like)[1]
        zero_loss = self._base_zero_loss(p)
        # Before -log P(0) underflows, the base's P(1) is taken for all of the rest.
        rare = zero_loss < float(jnp.finfo(zero_loss.dtype).tiny) ** 0.5
        log_rest = log1mexp(-jnp.where(rare, 1, zero_loss))
        return p.like - jnp.inf, jnp.where(rare, -self.base.score(p.raw, p.like + 1), log_rest)

    def loss(self, p: Gated, y: Array) -> Array:
        if not self.support.discrete:
            return super().loss(p, y)
        log_zero, log_other = log_sigmoids(p.logit)
        sides, step = self._compute_log_sides(p), self.support.step
        log_rest = log_add_exp(*sides) if self._may_have_gaps else sides[1]
        # These two terms can be large and cancel, so the gate's is added last.
        loss = self.base.score(p.raw, y, y != 0) + log_rest
        if self._may_have_gaps:
            # Next to 0 they can be equal but for their rounding. Take the share of the tail.
            outer = jnp.where(y < 0, y - step, y)
            tails = numerical.compute_log_tails(self.base, self.base.unpack(p.raw), outer)
            side, beyond = jnp.where(y < 0, *sides), jnp.where(y < 0, *tails)
            is_steep = is_far(log_rest) & (jnp.abs(y) < 1.5 * step) & (beyond < side - 1)
            share = log1mexp(jnp.where(is_steep, beyond - side, -1))
            loss = jnp.where(is_steep, log_rest - side - share, loss)
        return jnp.where(y == 0, -log_zero, loss - log_other)

    def log_tails(self, p: Gated, y: Array) -> tuple[Array, Array]:
        if not self.support.discrete:
            return super().log_tails(p, y)
        sides = self._compute_log_sides(p)
        tails = numerical.compute_log_tails(self.base, self.base.unpack(p.raw), y)
        is_whole_side = jnp.abs(y + self.support.step / 2) < self.support.step
        log_tail = jnp.where(is_whole_side, jnp.where(y < 0, *sides), jnp.where(y < 0, *tails))
        log_tail = log_sigmoids(p.logit)[1] + (log_tail - log_add_exp(*sides))
        return complete_tails(jnp.minimum(log_tail, 0), y >= 0)

    def landmarks(self, p: Gated) -> Array:
        marks = super().landmarks(p)
        if not self.support.discrete:
            return marks
        # Where the base is nearly always 0, its own landmarks miss the rest.
        return jnp.sort(jnp.concatenate([marks, numerical.compute_quantile_landmarks(self, p)]), 0)

    def crps_of(self, p: Gated, y: Array) -> Array:
        by_base = super().crps_of(p, y)
        if not self.support.discrete:
            return by_base
        # That formula cancels where the base's other values are multiplied by much.
        cancels = self.log_factors(p)[1] > MAX_LOG_FACTOR
        return lax.cond(
            cancels.any(),
            lambda: jnp.where(cancels, integrate_crps(self, p, y), by_base),
            lambda: by_base,
        )


class ZeroInflated(WithZeros):
    """An extra 0, or else any value of `base`. Raw outputs: logit of an extra zero, then base's.

    P(y) = zero_probs · 1[y = 0] + (1 - zero_probs) · base(y). It equals `Hurdle` where the base is
    continuous. An offset goes to the base.

    Attributes:
        base: A family for one number per row: continuous, or on a grid through 0.
    """

    def log_factors(self, p: Gated) -> tuple[Array, Array]:
        log_extra, log_other = log_sigmoids(p.logit)
        return log_add_exp(log_extra, log_other - self._base_zero_loss(p)), log_other

    def loss(self, p: Gated, y: Array) -> Array:
        if not self.support.discrete:
            return super().loss(p, y)
        # One pass of the base serves the zeros and the other counts.
        log_extra, log_other = log_sigmoids(p.logit)
        extra = jnp.where(y == 0, log_extra, -jnp.inf)
        return -log_add_exp(extra, log_other - self.base.score(p.raw, y))
