"""Named targets of different kinds."""

from collections.abc import Callable, Sequence
from keyword import iskeyword

from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import Shape, check_shape, format_unknown_name
from jaxnll.families.arrays import (
    Data,
    HostTargets,
    Mask,
    PerRow,
    Raw,
    Targets,
    as_host,
    join_raw,
    sum_factors,
)
from jaxnll.families.base import Family, Mix, check_is_family
from jaxnll.families.combinators.wrapper import Packed
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known, merge_offset
from jaxnll.families.law import Offers
from jaxnll.families.layout import Output, check_known_names
from jaxnll.families.policy import Origin
from jaxnll.families.support import REAL
from jaxnll.families.target import Target
from jaxnll.families.validation import KnownFault
from jaxnll.special.xla_cpu import split_columns


class Product(Family[Packed]):
    """Named targets, independent given the inputs: `Product(angle=VonMises(), speed=Gamma())`.

    `y` is a dict with those names. `where` and `offset` may be too, and `known` holds a dict for
    each part. Their losses add. Raw outputs are each part's, in the order given.

    Args:
        **parts: The family of each target, by name.
    """

    parts: tuple[tuple[str, Family], ...]

    def __init__(self, /, **parts: Family) -> None:
        if not parts:
            raise ValueError("Product needs at least one part, as in Product(speed=Gamma()).")
        for family in parts.values():
            check_is_family(family)
        object.__setattr__(self, "parts", tuple(parts.items()))

    def __repr__(self) -> str:
        if all(name.isidentifier() and not iskeyword(name) for name, _ in self.parts):
            return f"Product({', '.join(f'{name}={family}' for name, family in self.parts)})"
        return f"Product(**{dict(self.parts)})"

    @property
    def target(self) -> Target:
        parts = {name: family.target for name, family in self.parts}
        return Target("parts", REAL, ordered=False, parts=parts)

    @property
    def offers(self) -> Offers:
        return frozenset.intersection(*(family.offers for _, family in self.parts))

    @property
    def num_outputs(self) -> int:
        return sum(family.num_outputs for _, family in self.parts)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return tuple(o.nest(name) for name, family in self.parts for o in family.outputs)

    @property
    def known_names(self) -> tuple[str, ...]:
        return tuple(f"{part}.{name}" for part, family in self.parts for name in family.known_names)

    def _map_bases(self, change: Callable[[Family], Family]) -> Product:
        return Product(**{name: change(family) for name, family in self.parts})

    def _by_name(self, value: PyTree, what: str, required: bool = False) -> list[PyTree]:
        """A dict's entry for each part, or the same value for all of them."""
        names = [name for name, _ in self.parts]
        if not isinstance(value, dict) and not required:
            return [value] * len(names)
        if not isinstance(value, dict) or set(value) != set(names):
            found = f"has keys {list(value)}" if isinstance(value, dict) else "is not a dict"
            raise ValueError(f"{what} {found}, but {self} needs a dict with the keys {names}.")
        return [value[name] for name in names]

    def _slices(self, raw: Raw | None) -> Sequence[Raw | None]:
        if raw is None:
            return [None] * len(self.parts)
        return split_columns(raw, [family.num_outputs for _, family in self.parts])

    def _each(
        self, call: Callable[..., PyTree], raw: Raw | None, *arguments: PyTree
    ) -> dict[str, PyTree]:
        columns = [self._by_name(argument, "An argument") for argument in arguments]
        rows = zip(self.parts, self._slices(raw), *columns, strict=True)
        return {name: call(family, *rest) for (name, family), *rest in rows}

    def target_batch(self, y: Targets, expected: Shape | None) -> Shape:
        self._by_name(y, "y", required=True)
        batches = {name: family.target_batch(y[name], expected) for name, family in self.parts}
        first, *others = batches.values()
        for other in others:
            check_shape(
                other, first, f"The parts of y have batch shapes {batches}. Make them equal"
            )
        return first

    def _known_by_part(self, known: Known | None) -> dict[str, Known]:
        """Each part's known values. A bare offset is the first part's."""
        names, given = [name for name, _ in self.parts], dict(known or {})
        if not isinstance(given.get("offset", {}), dict):
            offset = given.pop("offset")
            given = merge_offset(given, {names[0]: offset}) or {}
        for name in sorted(set(given) - set(names)):
            raise ValueError(format_unknown_name("part in `offset` or `known`", name, names))
        return {name: given.get(name) or {} for name in names}

    def _attach_known(self, raw: Raw, known: Known) -> Raw:
        parts = self._each(
            lambda f, raw, part_known: f._attach_known(raw, part_known),
            raw,
            self._known_by_part(known),
        )
        return join_raw(list(parts.values()))

    def unpack(self, raw: Raw) -> Packed:
        return Packed(raw)

    def loss(self, p: Packed, y: Targets) -> PerRow:
        return self.score(p.raw, y)

    def score(self, raw: Raw, y: Targets, where: Mask = None) -> PerRow:
        self._by_name(where, "`where`")
        scores = self._each(lambda family, *rest: family.score(*rest), raw, y, where)
        return sum_factors(scores, raw.ndim - 1)

    def map_factors(
        self, function: Callable[..., PyTree], raw: Raw | None, *arguments: PyTree
    ) -> PyTree:
        return self._each(
            lambda family, *rest: family.map_factors(function, *rest), raw, *arguments
        )

    def map_marginals(
        self, function: Callable[..., PyTree], raw: Raw, *arguments: PyTree
    ) -> PyTree:
        return self._each(
            lambda family, *rest: family.map_marginals(function, *rest), raw, *arguments
        )

    def pool(self, log_weights: Array, raw: Raw, mix: Mix) -> Distribution:
        pooled = self._each(lambda family, raw: family.pool(log_weights, raw, mix), raw)
        family = Product(**{name: part.family for name, part in pooled.items()})
        return Distribution(family, join_raw([part.raw for part in pooled.values()]))

    def part(self, raw: Raw, name: str) -> tuple[Family, Raw]:
        parts = self._each(lambda family, raw: (family, raw), raw)
        if name not in parts:
            raise KeyError(format_unknown_name("part", name, parts))
        return parts[name]

    def pack(self, /, **parameters: Data) -> Raw:
        given = self._by_name(parameters, "The argument of `of`")
        return join_raw(
            [family.pack(**named) for (_, family), named in zip(self.parts, given, strict=True)]
        )

    def named(self, raw: Raw) -> dict[str, PyTree]:
        return self._each(lambda family, raw: family.named(raw), raw)

    def validate(
        self,
        y: Data,
        where: Data = None,
        *,
        known: Known | None = None,
        name: str = "y",
        first_row: int = 0,
    ) -> None:
        self.target_batch(as_host(y), None)
        by_part = {}
        if known is not None:
            check_known_names(self, known)
            by_part = self._known_by_part(known)
        for (part, family), mask in zip(self.parts, self._by_name(where, "`where`"), strict=True):
            part_known, label = by_part.get(part), f"{name}[{part!r}]"
            family.validate(y[part], mask, known=part_known, name=label, first_row=first_row)

    def known_faults(self, known: Known) -> list[KnownFault]:
        by_part = self._known_by_part(known)
        return [
            fault._replace(name=f"{part}.{fault.name}")
            for part, family in self.parts
            for fault in family.known_faults(by_part[part])
        ]

    def observed(self, y: HostTargets, rank: int = 1) -> HostTargets:
        return {name: family.observed(y[name], rank) for name, family in self.parts}

    def origin(self, y: HostTargets, known: Known | None = None) -> Origin:
        by_part = self._known_by_part(known)
        return Origin.join([family.origin(y[name], by_part[name]) for name, family in self.parts])
