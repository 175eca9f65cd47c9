"""Mixtures of any family."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxnll.checks import Shape, check_count, compute_row_mask
from jaxnll.families import numerical
from jaxnll.families.arrays import (
    Data,
    HostTargets,
    Mask,
    PerRow,
    Raw,
    Targets,
    join_raw,
)
from jaxnll.families.base import Family, Mix
from jaxnll.families.combinators import peaks
from jaxnll.families.combinators.components import Components, compute_mixture_loss, mix_losses
from jaxnll.families.combinators.wrapper import Wrapper
from jaxnll.families.crps import compute_crps
from jaxnll.families.distribution import Distribution, draw_rows
from jaxnll.families.distributions.categorical import Categorical
from jaxnll.families.estimates import draw_factors
from jaxnll.families.known import Known, take_known
from jaxnll.families.law import Latent, Offer, Offers
from jaxnll.families.layout import Output
from jaxnll.families.policy import Origin, fit_marginal
from jaxnll.families.target import Target
from jaxnll.families.validation import Fault
from jaxnll.special.batching import score_merged_batch
from jaxnll.special.elementary import (
    LOG_2,
    complete_tails,
    log_softmax,
    log_sum_exp,
    multiply_no_nan,
    wrap_angle,
)
from jaxnll.special.quadrature import sum_terms
from jaxnll.special.roots import QuantileBracket
from jaxnll.special.xla_cpu import detach_rows, split_columns, take_columns


def pool(log_weights: Array, members: Distribution) -> Distribution:
    """The mixture of the predictions along the first axis, factor by factor.

    `log_weights` has their batch shape. Classes stay a `Bernoulli` or a `Categorical`.
    """
    return members.family.pool(log_weights, members.raw, _build_mixture)


def _build_mixture(base: Family, log_weights: Array, raw: Raw) -> Distribution:
    return Distribution(Mixture(base, len(raw)), _join_components(log_weights, raw))


def _join_components(logits: Array, raw: Raw) -> Raw:
    """A mixture's raw outputs, from those of the components along the first axis."""
    flat = jnp.moveaxis(raw, 0, -2).reshape(*raw.shape[1:-1], len(raw) * raw.shape[-1])
    return join_raw([jnp.moveaxis(logits, 0, -1), flat])


def _merge_bounds(low: Array | float, high: Array | float) -> tuple[Array | float, Array | float]:
    """Bounds for all components."""

    def extreme(reduce: Callable[..., Array], bound: Array | float) -> Array | float:
        # A bound is often constant, and XLA would take seconds to fold its reduction.
        return reduce(lax.optimization_barrier(bound), 0) if jnp.ndim(bound) else bound

    return extreme(jnp.min, low), extreme(jnp.max, high)


@jax.jit
def _fit_components(
    base: Family, starts: Array, unit: Array, y: Targets, where: Mask, known: Known | None
) -> Array:
    """Each component's raw outputs, fitted to its own row of targets."""

    def loss(outputs: Array) -> Array:
        raw = (starts + unit[None] * outputs)[:, None]
        raw = jnp.broadcast_to(raw, (*jax.tree.leaves(y)[0].shape[:2], raw.shape[-1]))
        # The pull to the start keeps a component from collapsing onto a slice of equal targets.
        return base.nll(raw, y, where, known=known).mean(1).sum() + 0.02 * (outputs**2).sum()

    return starts + unit[None] * jnp.nan_to_num(fit_marginal(loss, jnp.zeros_like(starts))[0])


class Mixture(Wrapper[Components]):
    """A choice among K members of `base`, for several modes: -log Σₖ weightₖ · densityₖ(y).

    Raw outputs: K logits, then each component's raw outputs. A logit of -inf switches its
    component off. An offset goes to every component.

    Attributes:
        base: The family of each component, whose target is the mixture's.
        num_components: K, at least 2.
    """

    num_components: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(
            self.num_components,
            2,
            "Mixture's number of components",
            "For one, use the base family.",
        )

    @property
    def target(self) -> Target:
        return self.base.target

    @property
    def offers(self) -> Offers:
        lost: set[Offer] = {"entropy", "kl"}
        return self.base.offers - (lost if "mean" in self.base.offers else lost | {"variance"})

    @property
    def num_outputs(self) -> int:
        return self.num_components * (1 + self.base.num_outputs)

    @property
    def outputs(self) -> tuple[Output, ...]:
        count, base = self.num_components, self.base.outputs
        logits = [Output("weights", f"logit weights[{k}]", redundant=k == 0) for k in range(count)]
        # Components that start equal get equal gradients, and never separate.
        shifts = np.random.default_rng(0).normal(0, 0.5, (count, len(base)))
        shifts += np.outer(np.linspace(-1, 1, count), [not output.width_power for output in base])
        components = [
            output.nest(k)._replace(initial_value=output.initial_value + shift)
            for k, row in enumerate(shifts.tolist())
            for output, shift in zip(base, row, strict=True)
        ]
        return (*logits, *components)

    def _split_last(self, raw: Raw) -> tuple[Array, Array]:
        """The logits and the components' raw outputs, with the components after the batch."""
        count, width = self.num_components, self.base.num_outputs
        logits, rest = split_columns(raw, [count, count * width])
        return logits, rest.reshape(*logits.shape, width)

    def _split(self, raw: Raw) -> tuple[Array, Array]:
        """The same, with the components first."""
        logits, components = self._split_last(raw)
        return jnp.moveaxis(logits, -1, 0), jnp.moveaxis(components, -2, 0)

    def unpack(self, raw: Raw) -> Components:
        logits, components = self._split_last(raw)
        return Components(jnp.moveaxis(log_softmax(logits), -1, 0), jnp.moveaxis(components, -2, 0))

    def pack(self, /, **parameters: Data) -> Raw:
        if set(parameters) != {"weights", "components"}:
            raise ValueError(
                "Mixture.of needs `weights`, and `components`: a dict of the base's parameters, or "
                "a Distribution, whose last batch axis runs over the components."
            )
        logits = Categorical(self.num_components).pack(probs=parameters["weights"])
        given = parameters["components"]
        if isinstance(given, Distribution) and given.family != self.base.unsmoothed:
            raise ValueError(f"`components` is a {given.family}, but the base is {self.base}.")
        raw = given.raw if isinstance(given, Distribution) else self.base.pack(**given)
        raw = jnp.broadcast_to(
            raw, (*jnp.broadcast_shapes(raw.shape[:-1], logits.shape), raw.shape[-1])
        )
        return _join_components(jnp.moveaxis(logits, -1, 0), jnp.moveaxis(raw, -2, 0))

    def named(self, raw: Raw) -> dict[str, PyTree]:
        p = self.unpack(raw)
        weights = jnp.moveaxis(jnp.exp(p.log_weights), 0, -1)
        return {"weights": weights, "components": self.base.named(jnp.moveaxis(p.raw, 0, -2))}

    def target_batch(self, y: Targets, expected: Shape | None) -> Shape:
        return self.base.target_batch(y, expected)

    def validate(self, y: Data, where: Data = None, **naming: Any) -> None:
        self.base.validate(y, where, **naming)

    def faults(self, y: np.ndarray) -> list[Fault]:
        return self.base.faults(y)

    def observed(self, y: HostTargets, rank: int = 1) -> HostTargets:
        return self.base.observed(y, rank)

    def origin(self, y: HostTargets, known: Known | None = None) -> Origin:
        # Each component starts on its own slice of the sorted targets, plus a few of the rest.
        first, count = jax.tree.leaves(y)[0], self.num_components
        key = first.reshape(len(first), -1)[:, 0]
        key = np.mod(key, 2 * np.pi) if self.support.circular else key
        order = np.argsort(key)[: max(np.count_nonzero(~np.isnan(key)), 1)]
        overall, shared_rows = self.base.origin(y, known), order[:: 8 * count]
        slices = [np.concatenate([rows, shared_rows]) for rows in np.array_split(order, count)]

        def start(rows: np.ndarray) -> np.ndarray:
            selected_y = jax.tree.map(itemgetter(rows), y)
            return self.base.origin(selected_y, take_known(known, rows)).start

        starts = np.array([start(rows) for rows in slices])
        if len(np.unique(starts, axis=0)) < count:
            # Components that start alike get the same gradients, and would never part.
            starts += overall.unit * np.random.default_rng(0).normal(0, 0.2, starts.shape)
            sample_rows = np.array([rows[np.arange(256) * len(rows) // 256] for rows in slices])
            selected_y = jax.tree.map(itemgetter(sample_rows), y)
            rows = selected_y, self.base.observed(selected_y, 2), take_known(known, sample_rows)
            starts = np.asarray(_fit_components(self.base, starts, overall.unit, *rows), float)
        is_log = np.array([output.location == "log" for output in self.base.outputs])
        if is_log.any() and self.target.kind == "number" and self.target.is_scalar and not known:
            # Little else holds a component where its weight is small, and on a log scale it could
            # drift far enough to decide the mean of an odd row.
            twice_largest = np.maximum(start(order[:1]), start(order[-1:])) + LOG_2
            overall = overall._replace(high=np.where(is_log, twice_largest, overall.high))
        return Origin.join([Origin.free(count), *(overall._replace(start=s) for s in starts)])

    def log_spread(self, p: Components) -> PerRow | None:
        each = self.base.log_spread(self.base.unpack(p.raw))
        if each is None or self.target.kind not in ("number", "count") or not self.target.is_scalar:
            return None
        return log_sum_exp(lax.stop_gradient(p.log_weights) + 2 * each, 0) / 2

    def _attach_known(self, raw: Raw, known: Known) -> Raw:
        logits, components = self._split(raw)
        return _join_components(
            logits, jax.vmap(self.base._attach_known, (0, None))(components, known)
        )

    def score(self, raw: Raw, y: Targets, where: Mask = None) -> PerRow:
        rows = None if where is None else compute_row_mask(where, raw.shape[:-1])
        raw = raw if rows is None else detach_rows(raw, rows)
        if self.base.target.is_scalar and y.ndim < raw.ndim:
            logits, components = self._split_last(raw)
            repeated = jax.tree.map(
                lambda a: jnp.broadcast_to(a[..., None], logits.shape), (y, rows)
            )
            loss = mix_losses(
                logits, score_merged_batch(self.base.score, components, *repeated), -1
            )
        else:
            loss = compute_mixture_loss(self.base, *self._split(raw), y, where)
        return loss if rows is None else jnp.where(rows, loss, 0)

    def loss(self, p: Components, y: Targets) -> Array:
        return p.loss(self.base, y)

    def guarded_loss(self, p: Components, y: Targets) -> PerRow:
        # Each component guards itself.
        return self.loss(p, y)

    def log_mass(self, p: Components, low: PerRow, high: PerRow) -> PerRow:
        # Between two peaks the mixture's cdf is flat, and only the components' tails have digits.
        masses = self.base.log_mass(self.base.unpack(p.raw), p.repeat(low), p.repeat(high))
        return -mix_losses(p.log_weights, -masses, 0)

    def map_marginals(
        self, function: Callable[..., PyTree], raw: Raw, *arguments: PyTree
    ) -> PyTree:
        p = self.unpack(raw)

        def pooled(family: Family, raw: Array, *arguments: PyTree) -> PyTree:
            log_weights = jnp.expand_dims(p.log_weights, range(p.log_weights.ndim, raw.ndim - 1))
            mixed = family.pool(jnp.broadcast_to(log_weights, raw.shape[:-1]), raw, _build_mixture)
            return function(mixed.family, mixed.raw, *arguments)

        return self.base.map_marginals(pooled, p.raw, *arguments)

    def pool(self, log_weights: Array, raw: Raw, mix: Mix) -> Distribution:
        p = self.unpack(raw)
        joint = p.log_weights + log_weights[None]
        return mix(self.base, *(jnp.concatenate(list(array)) for array in (joint, p.raw)))

    def part(self, raw: Raw, name: str) -> tuple[Family, Raw]:
        logits, components = self._split(raw)
        family, part_raw = self.base.part(components, name)
        return Mixture(family, self.num_components), _join_components(logits, part_raw)

    def _choose_component(self, p: Components, key: Array) -> tuple[Raw, PerRow]:
        """The raw outputs of a random component for each row, and its log weight."""
        log_weights = jnp.moveaxis(p.log_weights, 0, -1)
        choice = draw_rows(Categorical(self.num_components), log_weights, key)[..., None]
        index = jnp.broadcast_to(choice[..., None], (*p.raw.shape[1:], 1))
        return take_columns(jnp.moveaxis(p.raw, 0, -1), index)[..., 0], take_columns(
            log_weights, choice
        )[..., 0]

    def draw(self, p: Components, key: Array) -> Targets:
        key, choice_key = jax.random.split(key)
        chosen = self._choose_component(p, choice_key)[0]
        if self.target.kind != "number" or not self.target.is_scalar:
            return draw_rows(self.base, chosen, key)
        # Through the cdf, the draw carries a gradient for the weights as well.
        draws = draw_rows(self.base, lax.stop_gradient(chosen), key)
        return numerical.reparameterize_draws(self, p, draws)

    def draw_with_choices(self, raw: Raw, key: Array) -> tuple[Targets, PerRow, PerRow]:
        # Through the cdf, a weight's derivative would rest on the rare draws between two peaks.
        key, choice_key = jax.random.split(key)
        chosen, log_weight = self._choose_component(self.unpack(raw), choice_key)
        y, _, choice_loss = draw_factors(self.base, chosen, key)
        return y, self.score(raw, y), choice_loss - log_weight

    @property
    def latent(self) -> Latent | None:
        return self._wrap_latent()

    def ends(self, p: Components) -> tuple[PerRow | float, PerRow | float]:
        if self.support.circular:
            return super().ends(p)
        return _merge_bounds(*self.base.ends(self.base.unpack(p.raw)))

    def cdf_of(self, p: Components, y: Array) -> Array:
        if self.support.circular:
            return super().cdf_of(p, y)
        return jnp.minimum(p.average(self.base.cdf_of(self.base.unpack(p.raw), p.repeat(y))), 1)

    def log_tails(self, p: Components, y: Array) -> tuple[Array, Array]:
        inner = self.base.unpack(p.raw)
        if self.support.circular:
            centre = self.mean_of(p)
            ends = centre - math.pi, centre + wrap_angle(y - centre)
            start, end = (
                numerical.compute_unwrapped_cdf(self.base, inner, p.repeat(angle)) for angle in ends
            )
            below = jnp.clip(p.average(end - start), 0, 1)
            return jnp.log(below), jnp.log1p(-below)
        tails = numerical.compute_log_tails(self.base, inner, p.repeat(y))
        below, above = (log_sum_exp(p.log_weights + tail, 0) for tail in tails)
        return complete_tails(jnp.where(above < below, above, below), above < below)

    def quantile_of(self, p: Components, q: Array) -> Array:
        return numerical.compute_quantile(self, p, q, Components.pick)

    def quantile_search(self, p: Components, q: Array) -> QuantileBracket:
        if self.support.circular:
            return QuantileBracket(self.mean_of(p), *self.ends(p))
        each = numerical.bracket_quantile(
            self.base, self.base.unpack(lax.stop_gradient(p.raw)), p.repeat(q)
        )
        return QuantileBracket(p.average(each.guess), *_merge_bounds(each.low, each.high))

    def list_breakpoints(self, p: Components) -> Array:
        marks = self.base.list_breakpoints(self.base.unpack(p.raw))
        return jnp.sort(lax.collapse(marks, 0, 2), 0)

    def landmarks(self, p: Components) -> Array:
        # Where components overlap, most landmarks are redundant. Step so that a piece holds one
        # mark of any component at most; the last mark then repeats.
        marks = lax.stop_gradient(self.base.landmarks(self.base.unpack(p.raw)))
        first, last = marks[0].min(0), marks[-1].max(0)
        max_count = len(marks) * len(p.raw) // 2 + 2

        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, edge, edges = state
            second_next = jnp.where(marks[:-1] > edge[None, None], marks[1:], last[None, None])
            return count + 1, second_next.min((0, 1)), edges.at[count].set(edge)

        start = jnp.int32(0), first, jnp.broadcast_to(last, (max_count, *last.shape))
        return lax.while_loop(
            lambda state: (state[0] < max_count) & (state[1] < last).any(), step, start
        )[2]

    @property
    def has_crps_formula(self) -> bool:
        return type(self.base).mean_distance is not Family.mean_distance

    def crps_of(self, p: Components, y: Array) -> Array:
        inner = self.base.unpack(p.raw)
        if (self_distance := self.base.mean_distance(inner, inner)) is None:
            return super().crps_of(p, y)

        def distance_from(log_weight: Array, raw: Array) -> Array:
            distances: Any = self.base.mean_distance(inner, self.base.unpack(p.repeat(raw)))
            return multiply_no_nan(jnp.exp(log_weight), p.average(distances))

        to_target = p.average(compute_crps(self.base, inner, p.repeat(y)) + self_distance / 2)
        return to_target - sum_terms(distance_from, y, *p) / 2

    def mean_of(self, p: Components) -> Array:
        inner = self.base.unpack(p.raw)
        means = self.base.mean_of(inner)
        if not self.support.circular:
            return p.average(means)
        lengths = 1 - self.base.variance_of(inner)
        return jnp.arctan2(p.average(lengths * jnp.sin(means)), p.average(lengths * jnp.cos(means)))

    def variance_of(self, p: Components) -> Array:
        inner = self.base.unpack(p.raw)
        within, gaps = (
            self.base.variance_of(inner),
            self.base.mean_of(inner) - self.mean_of(p)[None],
        )
        between = 2 * (1 - within) * jnp.sin(gaps / 2) ** 2 if self.support.circular else gaps**2
        return p.average(within + between)

    def mode_of(self, p: Components) -> Targets:
        base = self.base.uncensored
        if base.target.is_scalar:
            pooled = base.pool(*p, _build_mixture)
            if pooled.family != Mixture(base, self.num_components):
                return pooled.mode()
        return peaks.find_highest_mode(base, lax.stop_gradient(p))
