"""A multilayer perceptron with optional sinusoidal inputs."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxnll.checks import Json, use_float32_matmul
from jaxnll.families.base import Family
from jaxnll.networks.base import Features, Params, ProblemSize
from jaxnll.networks.built_in import BuiltInNetwork, check_weight_count
from jaxnll.special.elementary import sin_cos


class MLP(BuiltInNetwork, nn.Module):
    """A multilayer perceptron from standardised inputs, `(rows, ...)`, to `(rows, width)`.

    Attributes:
        hidden: The width of each SiLU layer. With none, the model is linear.
        frequencies: How many sinusoids of each input join it in the first layer. They let the
            network follow steps and fine detail in one input, as trees do. By default there are
            up to 12, fewer as the inputs grow in number, and none past 48 inputs.
    """

    hidden: Sequence[int] = (64, 64, 64)
    frequencies: int | None = None

    @nn.nowrap
    def count_frequencies(self, input_count: int) -> int:
        if self.frequencies is not None:
            return self.frequencies
        return min(12, 192 // input_count) if 0 < input_count <= 48 else 0

    @nn.nowrap
    def resolve_widths(self, size: ProblemSize) -> Self:
        frequencies = self.count_frequencies(size.input_count)
        widths = [size.input_count * (1 + frequencies), *self.hidden, size.output_count]
        check_weight_count(widths, size.member_count)
        return self.clone(hidden=tuple(self.hidden), frequencies=frequencies)

    @nn.nowrap
    def choose_jitter(self, family: Family, row_count: int, input_count: int) -> float:
        kinds = jax.tree.leaves(family.map_factors(lambda factor, _: factor.target.kind, None))
        # Noise of this size acts as a ridge penalty of one row for each input.
        return min(math.sqrt(input_count / row_count), 0.4) if set(kinds) == {"class"} else 0.0

    @nn.nowrap
    def select_smoothed(self, params: Params) -> PyTree[bool]:
        return {name: name == "wave_kernel" for name in params}

    @nn.nowrap
    def to_record(self) -> Json:
        return {"name": "MLP", "settings": {"hidden": self.hidden, "frequencies": self.frequencies}}

    @nn.compact
    def __call__(self, x: Float[Array, "rows ..."]) -> Features:
        x = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        with use_float32_matmul():
            return self._apply_layers(x) if self.hidden else x

    @nn.nowrap
    def _apply_layers(self, x: Float[Array, "rows inputs"]) -> Features:
        # An outlying input would otherwise saturate every unit.
        x = x * jax.lax.rsqrt(1 + (x / 6) ** 2)
        input_count, frequency_count = x.shape[1], self.count_frequencies(x.shape[1])
        shapes = [(width, fan_in) for fan_in, width in pairwise([input_count, *self.hidden])]
        wave_count = input_count * frequency_count
        draws = iter(self.draw_uniform([*shapes, (wave_count, 1), (wave_count, 1)]))

        def declare_uniform(collection: str, name: str, bound: float) -> Array:
            return self.variable(collection, name, lambda: bound * next(draws)).value

        # With rows along the last axis, the weights' gradients need no transposed operand.
        kernels = [
            declare_uniform("params", f"kernel_{i}", math.sqrt(3 / max(fan_in, 1)))
            for i, (_, fan_in) in enumerate(shapes)
        ]
        hidden = kernels[0] @ x.T
        if wave_count:
            nominal = np.geomspace(1, 30, frequency_count, dtype="f4").repeat(input_count)[:, None]
            frequencies = 2 * nominal * jnp.exp(declare_uniform("waves", "jitter", 0.3))
            phases = declare_uniform("waves", "phases", math.pi)
            sines = sin_cos(jnp.tile(x.T, (frequency_count, 1)) * frequencies + phases)[0]
            # The waves start at 0, and their gate grows only where they reduce the loss.
            gate = self.declare_constant("wave_gate", (1, wave_count), 0.1) * nominal.T**-0.3
            kernel = self.declare_constant("wave_kernel", (self.hidden[0], wave_count)) * gate
            hidden += kernel.astype(x.dtype) @ sines.astype(x.dtype)
        for i, width in enumerate(self.hidden):
            bias = self.declare_constant(f"bias_{i}", (width, 1))
            hidden = nn.silu((kernels[i] @ hidden if i else hidden) + bias)
        return hidden.T
