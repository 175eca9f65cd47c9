"""What the package's own networks share."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray, PyTree

from jaxnll.checks import Shape
from jaxnll.networks.adapters import LinenNetwork
from jaxnll.networks.base import MAX_WEIGHT_COUNT, Features, Network, Params, State


class BuiltInNetwork(Network):
    """A Linen module of this package, which a model file can name."""

    accepts_tokens = False

    def create_variables(self: Any, key: PRNGKeyArray, x: PyTree[Array]) -> tuple[Params, State]:
        return LinenNetwork(self).create_variables(key, x)

    def compute_features(
        self: Any, params: Params, state: State, x: PyTree[Array], key: PRNGKeyArray | None
    ) -> tuple[Features, State]:
        return LinenNetwork(self).compute_features(params, state, x, key)

    def build_module(self: Any, params: Params, state: State) -> Any:
        return LinenNetwork(self).build_module(params, state)

    def draw_uniform(self: Any, shapes: Sequence[Shape]) -> list[Array]:
        """Initial values from -1 to 1. One draw compiles faster than one for each layer."""
        if not self.is_initializing():
            return []
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        draws = jax.random.uniform(self.make_rng("params"), (ends[-1],), jnp.float32, -1, 1)
        return [a.reshape(s) for a, s in zip(jnp.split(draws, ends[:-1]), shapes, strict=True)]

    def declare_constant(self: Any, name: str, shape: Shape, value: float = 0.0) -> Array:
        """A parameter whose entries all start at `value`."""
        return self.variable("params", name, jnp.full, shape, value, jnp.float32).value


def check_weight_count(widths: Sequence[int], member_count: int) -> None:
    weight_count = member_count * sum(a * b for a, b in pairwise(widths))
    if weight_count > MAX_WEIGHT_COUNT:
        raise ValueError(
            f"The ensemble would have {weight_count:,} weights, and the limit is "
            f"{MAX_WEIGHT_COUNT:,}. Use fewer members, narrower layers or fewer inputs."
        )
