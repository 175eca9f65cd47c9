"""The last layer, from features to a family's raw outputs."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer
from jaxtyping import Float, PRNGKeyArray

from jaxnll.checks import format_unknown_name, use_float32_matmul
from jaxnll.families.base import Family
from jaxnll.families.combinators.independent import get_position_family
from jaxnll.networks.base import Features


def select_outputs(family: Family, names: Sequence[str] | str) -> np.ndarray:
    """A mask of the raw outputs of the named parameters.

    "scale" means every scale; "speed.scale" means the one in a product's part.
    """
    mask = np.zeros(family.num_outputs, bool)
    for name in [names] if isinstance(names, str) else names:
        *owners, parameter = name.split(".")
        matches = [
            output.parameter == parameter and set(owners) <= set(map(str, output.owner))
            for output in family.outputs
        ]
        if not any(matches):
            valid_names = [output.qualified_name for output in family.outputs]
            raise ValueError(format_unknown_name(f"parameter of {family}:", name, valid_names))
        mask |= matches
    return mask


class Head(nn.Module):
    """The linear layer from features, `(rows, ..., width)`, to `(rows, ..., outputs)`.

    It starts the same for every input: at 0, but with a mixture's components apart.

    For `Independent`, features of shape `(rows, *shape, channels)` get the same layer at every
    position, as a 1×1 convolution would.

    Attributes:
        family: The distribution of the target.
        shared: Parameters that are learned, but the same for all inputs: a bias and no weights.
        bias_init: A Flax initialiser, such as `constant(initialize_outputs(family, y))`.
    """

    family: Family
    shared: Sequence[str] = ()
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, features: Features) -> Float[Array, "rows ... outputs"]:
        family = get_position_family(self.family, features.shape[1:-1])
        arguments = family, self.shared, features.shape[-1], self.bias_init
        kernel = self.param("kernel", lambda key: initialize_head(key, *arguments)[0])
        bias = self.param("bias", lambda key: initialize_head(key, *arguments)[1])
        return apply_head(family, self.shared, kernel, bias, features)


def initialize_head(
    key: PRNGKeyArray,
    family: Family,
    shared: Sequence[str] | str,
    width: int,
    bias_init: Initializer | None,
) -> tuple[Array, Array]:
    """The kernel, which has no column for a shared output, and the bias."""
    kernel = jnp.zeros((width, np.count_nonzero(~select_outputs(family, shared))), jnp.float32)
    if bias_init is not None:
        return kernel, bias_init(key, (family.num_outputs,), jnp.float32)
    return kernel, jnp.array([output.initial_value for output in family.outputs], jnp.float32)


def apply_head(
    family: Family, shared: Sequence[str] | str, kernel: Array, bias: Array, features: Features
) -> Float[Array, "... outputs"]:
    varying = ~select_outputs(family, shared)
    if not varying.all():
        kernel = jnp.zeros((len(kernel), len(varying)), kernel.dtype).at[:, varying].set(kernel)
    with use_float32_matmul():
        raw = features @ kernel
    return raw + jnp.broadcast_to(bias, raw.shape)
