"""How a family's raw outputs, targets and known values are laid out in arrays."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple, NoReturn, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxnll.checks import Keywords, Shape, check_shape, format_unknown_name
from jaxnll.families.arrays import Data, Raw, Targets, as_raw, as_target, promote_precision
from jaxnll.families.known import BOUND, KNOWN, Known, list_known_paths
from jaxnll.families.support import Support
from jaxnll.families.target import Target


class Unpacked(Protocol):
    """What a family's `unpack` returns, and its mathematics takes: a pytree of parameters."""

    @property
    def like(self) -> jax.Array:
        """Zeros of the batch's shape and type."""


Location = Literal["", "linear", "log"]


class Output(NamedTuple):
    """One raw output: the parameter that it feeds, and how."""

    parameter: str
    label: str
    softplus: bool = False
    # Whether the loss is unchanged when this output is held at 0 and the others make up for it.
    redundant: bool = False
    # Whether it and the next output are a direction, whose length means nothing.
    starts_direction: bool = False
    # "linear" if it shifts the target, and "log" if it is the log of a factor on the target.
    location: Location = ""
    # If it is the log of a power of the noise's width, that power.
    width_power: int = 0
    # If it shifts a target that is then cut off or piled up at limits, those limits.
    limits: tuple[float, float] = (-math.inf, math.inf)
    # What an untrained `Head` gives.
    initial_value: float = 0.0
    # Whether it is a column that `bind` added for a known value.
    is_known: bool = False
    # From the outside in: the name of each part, the index of each component, and each position.
    owner: tuple[str | int | Shape, ...] = ()

    @property
    def qualified_name(self) -> str:
        """The parameter after its parts and components, as in "speed.0.scale"."""
        return ".".join([*(str(o) for o in self.owner if not isinstance(o, tuple)), self.parameter])

    def nest(self, owner: str | int | Shape) -> Output:
        """This output as one of a part, a component or a position."""
        prefix = list(owner) if isinstance(owner, tuple) else owner
        return self._replace(owner=(owner, *self.owner), label=f"{prefix}.{self.label}")


class Layout[P: Unpacked](ABC):
    """The part of a `Family` that rearranges arrays and computes nothing."""

    @property
    @abstractmethod
    def target(self) -> Target:
        """What one row's target is."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[Output, ...]:
        """What each raw output is, in order."""

    @abstractmethod
    def unpack(self, raw: Raw) -> P:
        """The `p` that the mathematics takes, with the batch shape of `raw`."""

    @abstractmethod
    def pack(self, **parameters: Data) -> Raw:
        """The raw outputs for named parameters, which broadcast against each other."""

    @abstractmethod
    def named(self, raw: Raw) -> dict[str, PyTree]:
        """The named parameters in the target's units: the inverse of `pack`."""

    @abstractmethod
    def _attach_known(self, raw: Raw, known: Known) -> Raw:
        """`bind_known`, for arrays whose names have been checked."""

    @property
    def support(self) -> Support:
        """The values that can be drawn."""
        return self.target.support

    @property
    def scored(self) -> Support:
        """The values that the loss accepts, which may be more than can be drawn."""
        return self.support

    @property
    def event_shape(self) -> Shape:
        """The shape of one row's target."""
        return self.target.shape

    @property
    def num_outputs(self) -> int:
        """The width of the last axis of the raw outputs."""
        return len(self.outputs)

    # Families inside this one.

    def _map_bases(self, change: Callable[[Any], Any]) -> Self:
        """This family, around `change(base)` in place of each family that it wraps."""
        return self

    def map_factors(
        self, function: Callable[..., PyTree], raw: Raw | None, *arguments: PyTree
    ) -> PyTree:
        """`function(family, raw, *arguments)` for each independent factor. `raw` may be None."""
        return function(self, raw, *arguments)

    def map_marginals(
        self, function: Callable[..., PyTree], raw: Raw, *arguments: PyTree
    ) -> PyTree:
        """As `map_factors`, but for the law of each output alone, independent or not."""
        return function(self, raw, *arguments)

    def part(self, raw: Raw, name: str) -> tuple[Any, Raw]:
        """The family and the raw outputs of one of `target.parts`."""
        raise_unsupported(self, f"part named {name!r}", "Only a Product has named parts")

    @property
    def uncensored(self) -> Any:
        """The family of the values that are predicted, with the same raw outputs."""
        return self._map_bases(lambda base: base.uncensored)

    # Known values.

    @property
    def known_names(self) -> tuple[str, ...]:
        """The parameters that are `KNOWN`, as "part.name" inside a `Product`."""
        return tuple(name for name, value in get_settings(self).items() if value is KNOWN)

    @cached_property
    def bound(self) -> Self:
        """The same family, reading its known values from the raw outputs of `bind_known`."""
        if not self.known_names:
            return self
        bound_settings = {
            name: BOUND for name, value in get_settings(self).items() if value is KNOWN
        }
        family = self._map_bases(lambda base: base.bound)
        return dataclasses.replace(family, **bound_settings) if bound_settings else family  # type: ignore[type-var]

    # Shapes.

    def flatten(self, raw: jax.Array, y: Targets = None) -> Raw:
        """`raw` as `(*batch, num_outputs)`, from any layout that is allowed. `y` settles a tie."""
        width = self.num_outputs
        if width == 1 and (raw.shape[-1:] != (1,) or self._fits(raw.shape, y)):
            return raw[..., None]
        check_shape(
            raw.shape[-1:],
            (width,),
            f"{self} needs {width} raw outputs per row, but they have shape {raw.shape}. End the "
            f"model with jaxnll.Head(family), or a layer of family.num_outputs = {width} units",
        )
        return raw

    def _fits(self, batch: Shape, y: Targets) -> bool:
        return y is not None and self.target_batch(y, batch) == batch

    def target_batch(self, y: Targets, expected: Shape | None) -> Shape:
        """The batch shape of `y`. `expected` settles it where a target has two forms."""
        if isinstance(y, dict):
            raise ValueError(
                f"y is a dict, but {self} scores an array. Use Product for named parts."
            )
        event = self.event_shape
        rank = max(y.ndim - len(event), 0)
        message = f"A target of {self} has shape {event}, but y has shape {y.shape}. Reshape y"
        check_shape(y.shape[rank:], event, f"{message} so that its last axes are {event}")
        return y.shape[:rank]


def get_settings(family: Layout) -> Keywords:
    """The arguments of the family's constructor, by name."""
    return {field.name: getattr(family, field.name) for field in dataclasses.fields(family)}  # type: ignore[arg-type]


def raise_unsupported(family: Layout, quantity: str, hint: str) -> NoReturn:
    """Raise a `NotImplementedError` for a quantity that `family` cannot compute."""
    raise NotImplementedError(f"{family} has no {quantity}. {hint}.")


def check_known_names(family: Layout, known: Known | None) -> None:
    """Raise a `ValueError` unless `known` has all that is `KNOWN`, and otherwise only offsets."""
    given = {path for path in list_known_paths(known) if path.split(".")[-1] != "offset"}
    for name in sorted(given - set(family.known_names)):
        message = format_unknown_name("name in `known`", name, (*family.known_names, "offset"))
        raise ValueError(
            f"{message} {family} takes the parameters that were set to jaxnll.KNOWN; a Product "
            "takes a dict per part."
        )
    for name in sorted(set(family.known_names) - given):
        example = "values"
        for key in reversed(name.split(".")):
            example = f"{{{key!r}: {example}}}"
        raise ValueError(f"{family} needs each row's {name}. Pass known={example}.")


def bind_known(family: Layout, raw: Raw, known: Known | None) -> Raw:
    """The raw outputs of `family.bound`: `raw` plus any offset, and a column per known value."""
    check_known_names(family, known)
    if not known:
        return raw
    known = as_target(known)
    return family._attach_known(promote_precision(raw, known) if family.known_names else raw, known)


def align_targets(family: Layout, raw: Data, y: Data) -> tuple[Raw, Targets]:
    """Checked raw outputs and targets, as arrays with one batch shape."""
    given = as_raw(raw)
    y = as_target(y)
    raw = family.flatten(given, y)
    found, batch = family.target_batch(y, raw.shape[:-1]), raw.shape[:-1]
    check_shape(
        found,
        batch,
        f"y has shape {jax.tree.map(jnp.shape, y)} and the raw outputs have shape {given.shape}"
        f", so their batch shapes are {found} and {batch}. {family} needs one target per row "
        "and never broadcasts: drop the extra axis with y.squeeze(-1), or use Independent for "
        "several targets per row",
    )
    return promote_precision(raw, y), y
