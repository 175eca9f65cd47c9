"""Layers for Flax NNX."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jaxtyping import Float

from jaxnll.checks import Shape
from jaxnll.families.base import Family
from jaxnll.families.combinators.independent import get_position_family
from jaxnll.networks.base import Features
from jaxnll.networks.head import apply_head, initialize_head


class Head(nnx.Module):
    """`jaxnll.Head` for NNX: from features, `(..., in_features)`, to `(..., outputs)`.

    Args:
        in_features: The width of the features.
        family: The distribution of the target.
        shared: Parameters that are learned, but the same for all inputs.
        positions: For `Independent`, the axes of the features that get the same layer at every
            position, such as `(height, width)`.
        bias_init: As in `jaxnll.Head`. With `positions`, it is for the outputs of one position.
        rngs: Gives the key of `bias_init`.
    """

    def __init__(
        self,
        in_features: int,
        family: Family,
        *,
        shared: Sequence[str] | str = (),
        positions: Shape = (),
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.family = nnx.static(get_position_family(family, tuple(positions)))
        self.shared = (shared,) if isinstance(shared, str) else tuple(shared)
        kernel, bias = initialize_head(rngs.params(), self.family, shared, in_features, bias_init)
        self.kernel, self.bias = nnx.Param(kernel), nnx.Param(bias)

    def __call__(self, features: Features) -> Float[Array, "... outputs"]:
        kernel, bias = self.kernel[...], self.bias[...]
        return apply_head(self.family, self.shared, kernel, bias, jnp.asarray(features))
