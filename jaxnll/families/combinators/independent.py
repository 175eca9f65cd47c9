"""Several targets of one kind per row."""

import dataclasses
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import Shape, broadcast_mask, broadcast_rows, check_count, check_shape
from jaxnll.families.arrays import (
    Data,
    HostTargets,
    Mask,
    PerRow,
    Raw,
    Targets,
    as_host,
    as_target,
    sum_factors,
)
from jaxnll.families.base import Family, Mix
from jaxnll.families.combinators.wrapper import Packed, Wrapper
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known, take_known
from jaxnll.families.law import Latent, Offers
from jaxnll.families.layout import Output
from jaxnll.families.policy import Origin
from jaxnll.families.target import Target
from jaxnll.special.batching import score_in_blocks
from jaxnll.special.xla_cpu import prevent_fusion


class Independent(Wrapper[Packed]):
    """An array of targets per row, independent given the inputs; their losses add.

    Raw outputs are flat, one output after another, or have shape `(*batch, *shape, n)`.
    `Independent(Categorical(K), (H, W))` is a class per pixel.

    Attributes:
        base: The family of each target.
        shape: An int or a shape. Targets have shape `(*batch, *shape, *base.event_shape)`.
    """

    shape: Any  # An int or a shape; always a tuple once built.

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = tuple(self.shape) if isinstance(self.shape, tuple | list) else (self.shape,)
        for length in shape or (shape,):
            check_count(length, 1, "Each axis of Independent's shape")
        object.__setattr__(self, "shape", tuple(map(int, shape)))

    @property
    def target(self) -> Target:
        def repeated(target: Target) -> Target:
            parts = {name: repeated(part) for name, part in target.parts.items()}
            return dataclasses.replace(target, shape=self.shape + target.shape, parts=parts)

        return repeated(self.base.target)

    @property
    def offers(self) -> Offers:
        return self.base.offers

    @property
    def latent(self) -> Latent | None:
        return self._wrap_latent()

    @property
    def num_outputs(self) -> int:
        return math.prod(self.shape) * self.base.num_outputs

    @property
    def outputs(self) -> tuple[Output, ...]:
        base = self.base.outputs
        return tuple(output.nest(index) for index in np.ndindex(self.shape) for output in base)

    def _nested(self, raw: Raw) -> Raw:
        return raw.reshape(*raw.shape[:-1], *self.shape, self.base.num_outputs)

    def _flat(self, raw: Raw) -> Array:
        return raw.reshape(
            *raw.shape[: -1 - len(self.shape)], math.prod(raw.shape[-1 - len(self.shape) :])
        )

    def flatten(self, raw: Raw, y: Targets = None) -> Array:
        width = self.base.num_outputs
        layouts = [(self.num_outputs,), (*self.shape, width), *([self.shape] if width == 1 else [])]
        options = [
            raw.reshape(*raw.shape[: -len(layout)], self.num_outputs)
            for layout in layouts
            if raw.shape[-len(layout) :] == layout
        ]
        fitting = [o for o in options if self._fits(o.shape[:-1], y)]
        return (fitting or options or [super().flatten(raw, y)])[0]

    def target_batch(self, y: Targets, expected: Shape | None) -> Shape:
        inner = self.base.target_batch(y, None if expected is None else expected + self.shape)
        check_shape(
            inner[-len(self.shape) :],
            self.shape,
            f"A target of {self} has shape {self.event_shape}, but y has shape "
            f"{jax.tree.map(jnp.shape, y)}. Reshape y, or change the family's shape",
        )
        return inner[: -len(self.shape)]

    def _attach_known(self, raw: Raw, known: Known) -> Raw:
        return self._flat(self.base._attach_known(self._nested(raw), known))

    def unpack(self, raw: Raw) -> Packed:
        return Packed(raw)

    def loss(self, p: Packed, y: Targets) -> PerRow:
        return self.score(p.raw, y)

    def score(self, raw: Raw, y: Targets, where: Mask = None) -> PerRow:
        nested = self._nested(raw)
        outer = nested.shape[:-1]
        masks = jax.tree.map(
            lambda m: broadcast_mask(m, outer + m.shape[len(outer) :]), as_target(where)
        )
        return sum_factors(
            prevent_fusion(score_in_blocks(self.base.score, nested, y, masks)), raw.ndim - 1
        )

    def _score_batch(self, raw: Raw, y: Targets, where: Mask) -> PerRow:
        # Its `score` already takes the batch in blocks, across rows and outputs.
        return self.score(raw, y, where)

    def map_factors(
        self, function: Callable[..., PyTree], raw: Raw | None, *arguments: PyTree
    ) -> PyTree:
        return self.base.map_factors(
            function, None if raw is None else self._nested(raw), *arguments
        )

    def map_marginals(
        self, function: Callable[..., PyTree], raw: Raw, *arguments: PyTree
    ) -> PyTree:
        return self.base.map_marginals(function, self._nested(raw), *arguments)

    def pool(self, log_weights: Array, raw: Raw, mix: Mix) -> Distribution:
        nested = self._nested(raw)
        log_weights = broadcast_rows(log_weights, nested.shape[:-1], "log_weights")
        pooled = self.base.pool(log_weights, nested, mix)
        return Distribution(Independent(pooled.family, self.shape), self._flat(pooled.raw))

    def part(self, raw: Raw, name: str) -> tuple[Family, Raw]:
        family, part_raw = self.base.part(self._nested(raw), name)
        return Independent(family, self.shape), self._flat(part_raw)

    def pack(self, /, **parameters: Data) -> Raw:
        raw = self.base.pack(**parameters)
        shape = jnp.broadcast_shapes(raw.shape[:-1], self.shape)
        return self._flat(jnp.broadcast_to(raw, (*shape, raw.shape[-1])))

    def named(self, raw: Raw) -> dict[str, PyTree]:
        return self.base.named(self._nested(raw))

    def validate(self, y: Data, where: Data = None, **naming: Any) -> None:
        self.target_batch(as_host(y), None)
        self.base.validate(y, where, **naming)

    def observed(self, y: HostTargets, rank: int = 1) -> HostTargets:
        return self.base.observed(y, rank + len(self.shape))

    def origin(self, y: HostTargets, known: Known | None = None) -> Origin:
        def at(*index: np.ndarray | int) -> Origin:
            return self.base.origin(jax.tree.map(itemgetter(index), y), take_known(known, *index))

        rows = len(jax.tree.leaves(y)[0])
        if self.support.high < math.inf and self.support.integer:
            # Classes have no units, and one pixel alone may never show a rare class.
            everywhere = np.indices((rows, *self.shape)).reshape(1 + len(self.shape), -1)
            return Origin.join([at(*everywhere)] * math.prod(self.shape))
        return Origin.join([at(np.arange(rows), *index) for index in np.ndindex(self.shape)])


def get_position_family(family: Family, positions: Shape) -> Family:
    """The family whose raw outputs a head gives, if a row's features have these positions."""
    if isinstance(family, Independent) and positions[-len(family.shape) :] == family.shape:
        return family.base
    return family
