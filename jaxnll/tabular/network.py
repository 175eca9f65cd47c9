"""The default network, and the choice of any network's input layer."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import Json
from jaxnll.families.base import Family
from jaxnll.models.standardizer import Standardizer
from jaxnll.networks.architecture import Architecture
from jaxnll.networks.base import Features, Network, Params, ProblemSize
from jaxnll.networks.built_in import BuiltInNetwork, check_weight_count
from jaxnll.networks.input_layer import InputLayer
from jaxnll.tabular.dense import DenseInputLayer
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.features import BASIS_SIZE, CURVE_COUNT, TabularFeatures, TabularInputLayer

# With more numbers than this, none gets curves.
MAX_EMBEDDED_NUMBERS = 128
# A gate learns this many times faster than a weight, and an open one costs this many nats.
GATE_RATE_FACTOR, GATE_PENALTY = 5.0, 2.0


class TabularNetwork(BuiltInNetwork, nn.Module):
    """A multilayer perceptron with what lets boosted trees do well on tables, for `fit`.

    Each number gets learned curves over its ranks, made of ramps and sinusoids. Categories and
    crosses of columns get cross-fitted target statistics. Each input passes a gate, which closes
    unless the input reduces the loss.

    Attributes:
        hidden: The width of each SiLU layer. By default it grows with the rows.
    """

    hidden: Sequence[int] | None = None

    @nn.nowrap
    def resolve_widths(self, size: ProblemSize) -> Self:
        default = 64 if size.row_count < 100_000 else 96, 64, 64
        hidden = tuple(map(int, () if self.hidden is None else self.hidden)) or default
        check_weight_count([size.input_count, *hidden, size.output_count], size.member_count)
        return self.clone(hidden=hidden)

    @nn.nowrap
    def select_smoothed(self, params: Params) -> PyTree[bool]:
        return {name: name == "curves" for name in params}

    @nn.nowrap
    def compute_penalty(self, params: Params) -> Array:
        return GATE_PENALTY * jnp.abs(1 + GATE_RATE_FACTOR * params["gates"]).sum()

    @nn.nowrap
    def to_record(self) -> Json:
        return {"name": "TabularNetwork", "settings": {"hidden": self.hidden}}

    @nn.compact
    def __call__(self, x: TabularFeatures) -> Features:
        (_, number_count, row_count), other_count = x.numbers.shape, len(x.others)
        curve_count = CURVE_COUNT if number_count <= MAX_EMBEDDED_NUMBERS else 0
        hidden, embedding_size = list(self.hidden or ()), curve_count * number_count
        shapes = [(hidden[0], 2 * number_count + other_count), (hidden[0], embedding_size)]
        shapes += [(width, fan_in) for fan_in, width in pairwise(hidden)]
        # Most of the other inputs are indicators, which are 0 in most rows.
        fan_ins = [number_count + other_count / 4, embedding_size, *hidden[:-1]]
        draws = self.draw_uniform(shapes)

        def initialize_kernel(index: int) -> Array:
            return math.sqrt(3 / max(fan_ins[index], 1)) * draws[index]

        direct_kernel, embedding_kernel, *kernels = (
            self.variable("params", f"kernel_{i}", initialize_kernel, i).value
            for i in range(len(shapes))
        )
        gate_params = self.declare_constant("gates", (number_count + other_count,))
        gates = 1 + GATE_RATE_FACTOR * gate_params[None]
        number_gates = gates[:, :number_count]
        inputs = jnp.concatenate([x.numbers.reshape(2 * number_count, row_count), x.others])
        layer = (direct_kernel * jnp.concatenate([number_gates, gates], 1)) @ inputs
        if embedding_size:
            curves = self.declare_constant("curves", (number_count, curve_count, BASIS_SIZE))
            embedding = (curves @ x.basis).reshape(embedding_size, row_count)
            layer += (embedding_kernel * jnp.repeat(number_gates, curve_count, 1)) @ embedding
        for i, width in enumerate(hidden):
            bias = self.declare_constant(f"bias_{i}", (width, 1))
            layer = nn.silu((kernels[i - 1] @ layer if i else layer) + bias)
        return layer.T


def select_input_layer(network: Network, encoder: Encoder | Standardizer) -> InputLayer:
    if not isinstance(encoder, Encoder):
        return InputLayer()
    return TabularInputLayer() if isinstance(network, TabularNetwork) else DenseInputLayer()


def create_architecture(
    network: Network,
    encoder: Any,
    family: Family,
    member_count: int,
    shared: Sequence[str] | str,
    mixed_precision: bool,
) -> Architecture:
    """`network` behind its input layer and, if it is built in, with widths that suit the data."""
    input_layer = select_input_layer(network, encoder)
    if isinstance(network, BuiltInNetwork):
        sizes = input_layer.count_inputs(encoder), family.num_outputs, member_count
        network = network.resolve_widths(ProblemSize(encoder.statistics.row_count, *sizes))
    shared = (shared,) if isinstance(shared, str) else tuple(shared)
    return Architecture(network, family, shared, mixed_precision, input_layer)
