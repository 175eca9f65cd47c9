"""Families with declared parameters: width, links, fixing and starting values are derived."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from types import ModuleType
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxnll.checks import Keywords, Shape, broadcast_rows, check_shape, format_unknown_name
from jaxnll.families.arrays import Data, PerRow, Raw, is_concrete, join_raw
from jaxnll.families.base import Family
from jaxnll.families.known import BOUND, KNOWN, Known, ParameterSource
from jaxnll.families.law import Offer, Offers
from jaxnll.families.layout import Output, check_known_names
from jaxnll.families.parameters import POSITIVE, Parameter, log_resolution
from jaxnll.families.policy import Origin
from jaxnll.families.support import REAL, Support
from jaxnll.families.target import Target, TargetKind
from jaxnll.families.validation import KnownFault
from jaxnll.special.xla_cpu import (
    define_gradient,
    make_column_index,
    split_columns,
    unstack_columns,
)

# The derivative of the loss by each parameter's coordinate, in declared order.
Gradient = Sequence[Array]
# A parameter without its constraint: an array, or a tuple of columns.
Coordinate = Array | tuple[Array, ...]
_HOOKS: dict[Offer, tuple[str, ...]] = {
    "sample": ("draw", "quantile_of", "log_tails"),
    "mean": ("mean_of",),
    "variance": ("variance_of",),
    "mode": ("mode_of",),
    "cdf": ("log_tails",),
    "entropy": ("entropy_of",),
    "kl": ("kl_of",),
    "decide": ("log_probs",),
}


def get_declared_parameters(cls: type) -> dict[str, Parameter]:
    fields = dataclasses.fields(cls)
    return {f.name: f.metadata["parameter"] for f in fields if "parameter" in f.metadata}


@jax.tree_util.register_pytree_node_class
class Values:
    """A family's parameters as attributes: `p.scale`, and its coordinate `p.log_scale`."""

    def __init__(self, cls: type, coordinates: Iterable[Coordinate]) -> None:
        self.cls, self.coordinates = cls, tuple(coordinates)

    def tree_flatten(self) -> tuple[tuple[Coordinate, ...], type]:
        return self.coordinates, self.cls

    @classmethod
    def tree_unflatten(cls, family: type, coordinates: Iterable[Coordinate]) -> Values:
        return cls(family, coordinates)

    @property
    def like(self) -> Array:
        """Zeros of the batch's shape and type."""
        first, parameter = (
            jax.tree.leaves(self)[0],
            next(iter(get_declared_parameters(self.cls).values())),
        )
        # Unlike an index, a sum accepts a last axis that is sharded.
        return jnp.zeros_like(first.sum(-1) if parameter.is_vector else first)

    def __getattr__(self, attribute: str) -> Array:
        if not attribute.startswith("_"):
            for (name, parameter), coordinate in zip(
                get_declared_parameters(self.cls).items(), self.coordinates, strict=True
            ):
                if attribute == name:
                    return parameter.constraint.value(coordinate)
                if attribute == parameter.constraint.prefix + name:
                    return coordinate  # type: ignore[return-value]
        raise AttributeError(
            format_unknown_name("parameter", attribute, get_declared_parameters(self.cls))
        )


def inverse_softplus(xp: ModuleType, value: Data) -> Data:
    return value + xp.log(-xp.expm1(-value))


class Parametric(Family[Values]):
    """A family whose parameters are fields made by `jaxnll.parameters`.

    Define `loss(p, y)`, or `loss_and_slopes(p, y)` to take the tuned path. Unless the target is
    one real number, also set `support`, `event_shape` or `atoms`, as plain class attributes.

    In a constructor, a parameter is None to have it predicted, a value to fix it, or `KNOWN` to
    take it from each row's `known`. `of` takes the ones that are not fixed, with batch axes first.

    Attributes:
        link: How raw outputs become positive parameters: "exp", or "softplus" plus `epsilon`.
        epsilon: The least value under the softplus link.
    """

    link: Literal["exp", "softplus"] = dataclasses.field(default="exp", kw_only=True)
    epsilon: float = dataclasses.field(default=1e-6, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.link not in ("exp", "softplus"):
            raise ValueError(format_unknown_name("link", self.link, ("exp", "softplus")))
        if not self.epsilon >= 0:
            raise ValueError(f"epsilon must be 0 or more, not {self.epsilon}.")
        for name in self._declared:
            value = getattr(self, name)
            if (
                value is None
                or isinstance(value, ParameterSource)
                or not self._declared[name].predicted
            ):
                continue
            hint = "Leave it out to have the model predict it."
            self._declared[name].constraint.check(value, f"{type(self).__name__}'s {name}", hint)
            if self._encode(np, name, np.asarray(value, float)).ndim != 1:
                raise ValueError(
                    f"A fixed {name} is one value for all rows, not {value!r}. For values that "
                    f"differ by row, set {name}=jaxnll.KNOWN and pass them in `known`."
                )
            object.__setattr__(self, name, _make_hashable(np.asarray(value, float).tolist()))

    @property
    def support(self) -> Support:
        """The values that can be drawn."""
        return REAL

    @property
    def event_shape(self) -> Shape:
        """The shape of one row's target."""
        return ()

    @property
    def atoms(self) -> tuple[float, ...]:
        """The values that have a probability of their own, where the rest is continuous."""
        return ()

    @property
    def kind(self) -> TargetKind:
        """What each value of the target is."""
        if self.support.circular:
            return "angle"
        return "count" if self.support.discrete else "number"

    @property
    def ordered(self) -> bool:
        """Whether a larger target means more."""
        return self.kind in ("number", "count")

    @cached_property
    def target(self) -> Target:
        return Target(self.kind, self.support, self.event_shape, self.atoms, self.ordered)

    @property
    def offers(self) -> Offers:
        """What the hooks that it defines give."""
        return frozenset(
            offer
            for offer, hooks in _HOOKS.items()
            if any(getattr(type(self), hook) is not getattr(Family, hook) for hook in hooks)
        )

    @cached_property
    def _declared(self) -> dict[str, Parameter]:
        return get_declared_parameters(type(self))

    def _width(self, name: str) -> int:
        width = self._declared[name].width
        return width(self) if callable(width) else width

    def _is_soft(self, name: str) -> bool:
        positive = self._declared[name].constraint is POSITIVE
        return self.link == "softplus" and positive and name in self._free

    @cached_property
    def _free(self) -> dict[str, Parameter]:
        return {n: p for n, p in self._declared.items() if getattr(self, n) is None}

    @cached_property
    def _in_raw(self) -> dict[str, Parameter]:
        """The parameters that have raw outputs: the predicted ones, and then the bound ones."""
        return self._free | {n: p for n, p in self._declared.items() if getattr(self, n) is BOUND}

    @cached_property
    def num_outputs(self) -> int:
        return sum(map(self._width, self._in_raw))

    @property
    def outputs(self) -> tuple[Output, ...]:
        return tuple(
            Output(name, label, self._is_soft(name), parameter.redundant and index == 0)._replace(
                is_known=name not in self._free, **self._roles(name)
            )
            for name, parameter in self._in_raw.items()
            for index, label in enumerate(self.labels(name))
        )

    def _roles(self, name: str) -> Keywords:
        parameter = self._declared[name]
        roles = {"location": parameter.location, "width_power": parameter.width_power}
        return {} if self._is_soft(name) else roles

    def labels(self, name: str) -> list[str]:
        """What each of a parameter's raw outputs is."""
        parameter = self._declared[name]
        prefix = "softplus⁻¹ " if self._is_soft(name) else parameter.constraint.prefix
        label = prefix.replace("_", " ") + ("variance" if parameter.power == 2 else name)
        return (
            [f"{label}[{i}]" for i in range(self._width(name))] if parameter.width != 1 else [label]
        )

    def _encode(self, xp: ModuleType, name: str, value: Data) -> Data:
        """A parameter's coordinates, along a last axis."""
        parameter = self._declared[name]
        with np.errstate(divide="ignore"):
            coordinates = parameter.constraint.free(xp, value)
        if parameter.width == 1:
            return coordinates[..., None]
        message = f"{name} has shape {value.shape}, which does not fit {type(self).__name__}"
        check_shape(coordinates.shape[-1:], (self._width(name),), f"{message} of this size")
        return coordinates

    def _to_raw(self, xp: ModuleType, name: str, value: Data) -> Data:
        raw = self._encode(xp, name, value) * self._declared[name].power
        return inverse_softplus(xp, xp.exp(raw) - self.epsilon) if self._is_soft(name) else raw

    def pack(self, **parameters: Data) -> Raw:
        if set(parameters) != set(self._in_raw):
            raise ValueError(
                f"{self}.of needs exactly: {', '.join(self._in_raw) or 'nothing'}. "
                f"It was given: {', '.join(parameters) or 'nothing'}."
            )
        for name, value in parameters.items():
            if is_concrete(value):
                self._declared[name].constraint.check(value, f"{type(self).__name__}'s {name}")
        arrays = {name: jnp.asarray(parameters[name]) for name in self._in_raw}
        floats = [a.dtype for a in arrays.values() if jnp.issubdtype(a.dtype, jnp.floating)]
        dtype = max([*floats, jnp.dtype("float32")], key=lambda t: t.itemsize) if floats else float
        parts = [self._to_raw(jnp, name, array.astype(dtype)) for name, array in arrays.items()]
        return join_raw(parts) if parts else jnp.zeros(0)

    def _attach_known(self, raw: Raw, known: Known) -> Raw:
        for name in (name for name, value in known.items() if isinstance(value, dict)):
            raise ValueError(f"{self} has no part {name!r}. Only a Product takes a dict per part.")
        parts = [raw if known.get("offset") is None else _add_offset(raw, known["offset"])]
        for name in (name for name in self._declared if getattr(self, name) is KNOWN):
            values = self.bound._to_raw(jnp, name, known[name].astype(raw.dtype))
            parts.append(broadcast_rows(values, raw.shape[:-1], name, values.shape[-1:]))
        return join_raw(parts)

    def known_faults(self, known: Known) -> list[KnownFault]:
        rules = {name: self._declared[name].constraint for name in self.known_names}
        return [
            KnownFault(name, known[name], ~np.asarray(rule.allows(known[name])), rule.wording)
            for name, rule in rules.items()
        ]

    def unpack(self, raw: Raw) -> Values:
        check_known_names(self, None)
        widths = [self._width(name) for name in self._in_raw]
        blocks: Sequence[Array | list[Array]]
        if any(parameter.is_vector for parameter in self._declared.values()) or not widths:
            blocks = split_columns(raw, widths)
        else:
            each = iter(unstack_columns(raw))
            blocks = [[next(each) for _ in range(width)] for width in widths]
        by_name: dict[str, Array | list[Array]] = dict(zip(self._in_raw, blocks, strict=False))
        return Values(
            type(self), [self._coordinate(n, by_name.get(n), raw) for n in self._declared]
        )

    def _coordinate(self, name: str, block: Array | list[Array] | None, raw: Raw) -> Coordinate:
        """A parameter's coordinate, from its raw outputs or else from its fixed value."""
        parameter = self._declared[name]
        if block is None:
            fixed = jnp.asarray(self._encode(np, name, np.asarray(getattr(self, name))), raw.dtype)
            block = jnp.broadcast_to(fixed, (*raw.shape[:-1], self._width(name)))
        if not parameter.is_vector and not isinstance(block, list):
            block = list(jnp.unstack(block, axis=-1))
        if isinstance(block, list) and len(block) > 1:
            return tuple(block)
        value = block[0] if isinstance(block, list) else block
        if self._is_soft(name):
            value = _log_softplus(value, self.epsilon)
        return value / parameter.power if parameter.power != 1 and name in self._in_raw else value

    def named(self, raw: Raw) -> dict[str, PyTree]:
        p, values = self.unpack(raw), {}
        for name, parameter in self._declared.items():
            if name in self._in_raw:
                values[name] = getattr(p, name)
            elif parameter.predicted:
                fixed = jnp.asarray(getattr(self, name), raw.dtype)
                values[name] = jnp.broadcast_to(fixed, getattr(p, name).shape)
        return values

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        """Starting values that replace the declared ones."""
        return {}

    def origin(self, y: np.ndarray, known: Known | None = None) -> Origin:
        y = y[~np.isnan(y).any(tuple(range(1, y.ndim)))]
        if not len(y):
            return Origin.free(self.num_outputs)
        guesses, parts = self.guess(y), []
        headroom = np.zeros(()) if self.target.has_atom else log_resolution(y)
        for name, parameter in self._free.items():
            start = np.asarray(guesses[name] if name in guesses else parameter.start(y), float)
            raw = self._encode(np, name, start) * parameter.power
            max_change = parameter.narrowing(headroom) + np.zeros_like(raw)
            low = np.where(max_change < 0, raw + max_change * parameter.power, parameter.least)
            high = np.where(max_change > 0, raw + max_change, np.inf)
            parts.append(Origin(raw, parameter.unit(y) + np.zeros_like(raw), low, high))
        start, unit, low, high = Origin.join(parts)
        offset = np.nan_to_num(np.atleast_1d((known or {}).get("offset", 0.0)), neginf=0).mean(0)
        typical = offset if offset.ndim else np.where(np.arange(len(start)) == 0, offset, 0)
        return Origin(start - typical, unit, low - typical, high - typical)

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[PerRow, Gradient]:
        """The loss, and its derivative by each parameter's coordinate, in declared order."""
        raise NotImplementedError(f"{type(self).__name__} must define `loss` or `loss_and_slopes`.")

    def loss(self, p: Values, y: Array) -> PerRow:
        return define_gradient(self.loss_and_slopes)(p, y)

    def local_kl_of(self, raw: Raw, step: Raw) -> PerRow | None:
        has_formula = "kl" in self.offers
        return self.kl_of(self.unpack(raw), self.unpack(raw + step)) if has_formula else None

    def log_spread(self, p: Values) -> Array | None:
        names = [name for name, parameter in self._free.items() if parameter.is_spread]
        return getattr(p, f"log_{names[0]}") if names else None


def _add_offset(raw: Raw, offset: Array) -> Raw:
    """`raw` with `offset` added to the first raw output or, if it has raw's shape, to each."""
    if raw.shape[-1] > 1 and offset.shape == raw.shape:
        return raw + offset.astype(raw.dtype)
    offset = broadcast_rows(offset, raw.shape[:-1], "offset").astype(raw.dtype)
    return raw + jnp.where(make_column_index(raw) == 0, offset[..., None], 0)


def _log_softplus(raw: Array, epsilon: float) -> Array:
    if epsilon:
        return jnp.log(jax.nn.softplus(raw) + epsilon)
    # With no epsilon softplus underflows, where its log is simply the raw output.
    return jnp.where(raw < -40, raw, jnp.log(jax.nn.softplus(jnp.where(raw < -40, 0, raw))))


def _make_hashable(value: Data) -> Data:
    return tuple(map(_make_hashable, value)) if isinstance(value, list) else value
