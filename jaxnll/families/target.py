"""What a family says of its target."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnll.checks import Shape
from jaxnll.families.support import Support

TargetKind = Literal["number", "count", "class", "angle", "ranking", "range", "parts"]


@dataclasses.dataclass(frozen=True)
class Target:
    """One row's target.

    Attributes:
        kind: What each value is. A "count" is any number on a grid, a "range" is a pair of ends,
            and "parts" is a dict of targets.
        support: The values that it can take.
        shape: The shape of its array.
        atoms: The values that have a probability of their own in an otherwise continuous law.
        ordered: Whether a larger value means more.
        parts: The target of each named part.
    """

    kind: TargetKind
    support: Support
    shape: Shape = ()
    atoms: tuple[float, ...] = ()
    ordered: bool = True
    parts: dict[str, Target] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def is_scalar(self) -> bool:
        """Whether it is a single value."""
        return self.shape == () and not self.parts

    @property
    def has_atom(self) -> bool:
        """Whether any single value has a probability above 0."""
        return self.support.discrete or bool(self.atoms)

    def before(self, y: ArrayLike) -> Array:
        """A point at which the cdf is P(Y < y)."""
        support, y = self.support, jnp.asarray(y)
        if support.discrete:
            return support.value(jnp.ceil(support.index(y)) - 1)
        for atom in self.atoms:
            y = jnp.where(y == atom, atom - max(2e-7 * abs(atom), 1e-30), y)
        return jnp.where(y <= support.low, -math.inf, y)
