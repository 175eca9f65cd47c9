"""An input layer, any network and a `Head`, as pure functions of the members' weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray, PyTree

from jaxnll.checks import use_float32_matmul
from jaxnll.families.base import Family
from jaxnll.networks.base import Network, Params, State
from jaxnll.networks.built_in import BuiltInNetwork
from jaxnll.networks.head import Head, select_outputs
from jaxnll.networks.input_layer import Constants, InputLayer


class Weights(NamedTuple):
    """What an ensemble has learned. `params` and `state` have a member per first index."""

    params: Params
    state: State
    constants: Constants


@jax.tree_util.register_static
@dataclass(frozen=True)
class Architecture:
    """From preprocessed inputs to standardised outputs."""

    network: Network
    family: Family
    shared: tuple[str, ...] = ()
    mixed_precision: bool = False
    input_layer: InputLayer = InputLayer()

    def __post_init__(self) -> None:
        # A misspelt name fails here, and not while tracing.
        select_outputs(self.family, self.shared)

    def __hash__(self) -> int:
        # A Linen module that holds a list has no hash; equality still tells such modules apart.
        return hash((type(self.network), self.family))

    @property
    def head(self) -> Head:
        # A member's outputs are added to the marginal fit, so they start at 0.
        return Head(self.family, self.shared, jax.nn.initializers.zeros, parent=None)

    def expand_inputs(
        self,
        constants: Constants,
        x: PyTree,
        jitter: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> PyTree[Array]:
        with use_float32_matmul():
            return self.input_layer.expand(constants, x, jitter, key)

    def initialize_weights(
        self, key: PRNGKeyArray, member_count: int, constants: Constants, x: PyTree
    ) -> Weights:
        network, inputs = self.network, self.expand_inputs(constants, x)

        def initialize_member(key: PRNGKeyArray) -> tuple[Params, State]:
            # Small updates would be lost on weights of 16 bits.
            params, state = jax.tree.map(_promote_to_float32, network.create_variables(key, inputs))
            with use_float32_matmul():
                features, _ = network.compute_features(params, state, inputs, None)
            head = self.head.init(key, jnp.zeros(features.shape, jnp.float32))["params"]
            if not isinstance(network, BuiltInNetwork):
                # If the features start at 0, a kernel of 0 would get and give no gradient.
                kernel = (
                    jax.random.normal(key, head["kernel"].shape, "f4") / features.shape[-1] ** 0.5
                )
                head = head | {"kernel": jnp.where(features.any(), 0, kernel)}
            return {"network": params, "head": head}, state

        return Weights(*jax.vmap(initialize_member)(jax.random.split(key, member_count)), constants)

    def apply_member(
        self, params: Params, state: State, x: PyTree[Array], key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "rows outputs"], State]:
        """One member's outputs for expanded inputs, and its next state. A key means training."""
        network_params = params["network"]
        if self.mixed_precision:
            network_params, x = jax.tree.map(_cast_to_bfloat16, (network_params, x))
        with use_float32_matmul():
            features, next_state = self.network.compute_features(network_params, state, x, key)
        head = self.head.bind({"params": params["head"]})
        outputs = self.family.flatten(head(features.astype(jnp.float32)))
        if outputs.ndim != 2:
            raise ValueError(
                f"The network gives features of shape {features.shape}. Flatten or pool them to "
                "(rows, width), or use Independent for a target at each position."
            )
        return outputs, jax.tree.map(lambda new, old: new.astype(old.dtype), next_state, state)

    def apply_members(self, weights: Weights, x: PyTree) -> Float[Array, "members rows outputs"]:
        inputs = self.expand_inputs(weights.constants, x)
        return map_members(
            lambda p, s: self.apply_member(p, s, inputs)[0], weights.params, weights.state
        )

    def count_members(self, weights: Weights) -> int:
        return len(jax.tree.leaves(weights.params)[0])

    def count_row_outputs(self, weights: Weights, x: PyTree) -> int:
        return self.family.num_outputs

    def build_member(self, weights: Weights, index: int) -> PyTree:
        """That member's network, without its head."""
        variables = weights.params["network"], weights.state
        return self.network.build_module(*jax.tree.map(lambda a: jnp.asarray(a[index]), variables))

    def compute_penalty(self, params: Params) -> Array:
        return jnp.asarray(self.network.compute_penalty(params["network"]), jnp.float32)

    def select_smoothed(self, params: Params) -> PyTree[bool]:
        head = jax.tree.map(lambda _: False, params["head"])
        return {"network": self.network.select_smoothed(params["network"]), "head": head}


def map_members(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`vmap` over members. A single one runs unbatched, since a batched convolution is slower."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], arguments)))


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _cast_to_bfloat16(array: Array) -> Array:
    return array.astype(jnp.bfloat16) if _is_float(array) else array


def _promote_to_float32(array: Array) -> Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32)) if _is_float(array) else array
