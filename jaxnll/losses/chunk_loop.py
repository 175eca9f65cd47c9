"""The loops over chunks behind `compute_projected_loss`, and their derivative rules."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxnll.checks import use_float32_matmul
from jaxnll.special.sharding import get_spec, get_varying_axes, make_out_sharding, mark_varying

# A chunk's largest float16 logit gradient is scaled to 2 to this power. Entries 2²² times smaller
# are then still normal numbers, and second derivatives have room above it.
FLOAT16_GRADIENT_EXPONENT = 8


class Operands(NamedTuple):
    """Every array that the loop reads. `features` and `row_arrays` have a first axis of chunks."""

    kernel: Array
    closure: Sequence[Array]
    features: Array
    row_arrays: Sequence[Array]


@dataclasses.dataclass(frozen=True)
class ChunkFunction:
    """The static part of the loop.

    Attributes:
        evaluate: Maps a chunk's logits, the closure and its row arrays to `(losses, aux)`.
        kernel_subscripts: The kernel's axes in `einsum` notation, "wc" or "cw".
        gradient_dtype: The type in which the loop holds the gradients by kernel and features.
    """

    evaluate: Callable[[Array, Sequence[Array], Sequence[Array]], tuple[Array, PyTree]]
    kernel_subscripts: str
    gradient_dtype: DTypeLike


def widen_dtype(array: Array) -> DTypeLike:
    """The type of logits and accumulators: float32, or `array`'s own if that is wider."""
    return jnp.float64 if array.dtype == jnp.float64 else jnp.float32


def _multiply(subscripts: str, left: Array, right: Array, dtype: DTypeLike, spec: tuple) -> Array:
    with use_float32_matmul():
        return jnp.einsum(
            subscripts,
            left,
            right,
            preferred_element_type=dtype,
            out_sharding=make_out_sharding(*spec),
        )


def project_features(
    kernel_subscripts: str, features: Array, kernel: Array, dtype: DTypeLike | None = None
) -> Array:
    """A chunk's logits, by default in float32 or wider."""
    spec = *get_spec(features)[:-1], get_spec(kernel)[kernel_subscripts.index("c")]
    subscripts = f"...w,{kernel_subscripts}->...c"
    return _multiply(subscripts, features, kernel, dtype or widen_dtype(kernel), spec)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _project_in_mixed_precision(
    kernel_subscripts: str, features: Array, kernel: Array, wide_kernel: Array
) -> Array:
    """`project_features`, whose backward products keep the inputs' type.

    The kernel's gradient flows to `wide_kernel`, its float32 copy, so a loop sums it in float32.
    """
    return project_features(kernel_subscripts, features, kernel)


@partial(_project_in_mixed_precision.defjvp, symbolic_zeros=True)
def _differentiate_projection(kernel_subscripts: str, primals: PyTree, tangents: PyTree) -> PyTree:
    (features, kernel, _), (features_tangent, _, kernel_tangent) = primals, tangents
    logits = _project_in_mixed_precision(kernel_subscripts, *primals)
    terms = [
        project_features(kernel_subscripts, left, right.astype(kernel.dtype), kernel.dtype)
        for left, right in [(features_tangent, kernel), (features, kernel_tangent)]
        if not isinstance(left, SymbolicZero) and not isinstance(right, SymbolicZero)
    ]
    return logits, reduce(jnp.add, (term.astype(logits.dtype) for term in terms))


def map_chunks(function: ChunkFunction, operands: Operands) -> tuple[Array, PyTree]:
    """Each chunk's losses and aux. Reverse mode projects each chunk a second time."""
    kernel, wide_kernel = operands.kernel, operands.kernel.astype(widen_dtype(operands.kernel))

    # A loop needs no barrier against CSE, and one would make XLA store `wide_kernel`.
    @partial(jax.checkpoint, prevent_cse=False)
    def evaluate_chunk(chunk: tuple[Array, Sequence[Array]]) -> tuple[Array, PyTree]:
        features, row_arrays = chunk
        subscripts = function.kernel_subscripts
        logits = _project_in_mixed_precision(subscripts, features, kernel, wide_kernel)
        return function.evaluate(logits, operands.closure, row_arrays)

    return lax.map(evaluate_chunk, (operands.features, operands.row_arrays))


def _sum_losses(function: ChunkFunction, operands: Operands) -> tuple[Array, PyTree]:
    losses, aux = map_chunks(function, operands)
    return losses.sum(), aux


sum_chunks = jax.custom_jvp(_sum_losses, nondiff_argnums=(0,))


@partial(sum_chunks.defjvp, symbolic_zeros=True)
def _differentiate_sum(function: ChunkFunction, primals: PyTree, tangents: PyTree) -> PyTree:
    """The tangent as an inner product with gradients that were taken in the forward loop."""
    (operands,), (operand_tangents,) = primals, tangents
    operand_tangents = jax.tree.map(
        lambda tangent: None if isinstance(tangent, SymbolicZero) else tangent, operand_tangents
    )
    perturbed = jax.tree.map(lambda a, t: None if t is None else a, operands, operand_tangents)
    loss_axes = get_varying_axes(jax.eval_shape(partial(_sum_losses, function), operands)[0])
    inner_inputs = jax.tree.leaves((perturbed.closure, perturbed.row_arrays))
    input_axes = get_varying_axes(operands.features, operands.kernel)
    if not all(loss_axes <= axes for axes in [input_axes, *map(get_varying_axes, inner_inputs)]):
        # Under `shard_map`, the gradient by a replicated value is already summed over devices, so
        # it does not give the tangent of one device's loss.
        return jax.jvp(
            lambda perturbed: _sum_losses(function, _replace_leaves(operands, perturbed)),
            (perturbed,),
            (operand_tangents,),
        )
    total, aux, gradients = _accumulate_gradients(function, operands, perturbed)

    def compute_inner_product(gradient: Array, tangent: Array) -> Array:
        term = (gradient.astype(total.dtype) * tangent.astype(total.dtype)).sum()
        return lax.psum(term, tuple(sorted(get_varying_axes(term) - loss_axes)))

    terms = jax.tree.leaves(jax.tree.map(compute_inner_product, gradients, operand_tangents))
    aux_tangent = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), aux)
    return (total, aux), (reduce(jnp.add, terms), aux_tangent)


def _replace_leaves[Tree](tree: Tree, replacements: Tree) -> Tree:
    """`tree` with the leaves of `replacements` that are not None."""
    return jax.tree.map(lambda old, new: old if new is None else new, tree, replacements)


def _accumulate_gradients(
    function: ChunkFunction, operands: Operands, perturbed: Operands
) -> tuple[Array, PyTree, Operands]:
    """The total loss, the aux, and the gradient by each operand that is not None in `perturbed`."""
    kernel, subscripts, dtype = operands.kernel, function.kernel_subscripts, function.gradient_dtype
    row_subscripts = "ABCDEFGHIJKLMNOP"[: operands.features.ndim - 2]

    def process_chunk(sums: PyTree, chunk: PyTree) -> PyTree:
        features, transposed_features, row_arrays, perturbed_rows = chunk

        def compute_total(logits: Array, replacements: PyTree) -> tuple[Array, PyTree]:
            inputs = _replace_leaves((operands.closure, row_arrays), replacements)
            losses, aux = function.evaluate(logits, *inputs)
            return losses.sum(), aux

        logits = project_features(subscripts, features, kernel)
        (total, aux), (logit_gradient, (closure_gradients, row_gradients)) = jax.value_and_grad(
            compute_total, (0, 1), has_aux=True
        )(logits, (perturbed.closure, perturbed_rows))
        logit_gradient, scale = _round_gradient(logit_gradient, kernel.dtype)
        kernel_gradient = feature_gradient = None
        if perturbed.kernel is not None:
            pattern = f"w{row_subscripts},{row_subscripts}c->{subscripts}"
            kernel_gradient = scale * _multiply(
                pattern, transposed_features, logit_gradient, dtype, get_spec(kernel)
            )
        if perturbed.features is not None:
            pattern = f"...c,{subscripts}->...w"
            feature_gradient = scale * _multiply(
                pattern, logit_gradient, kernel, dtype, get_spec(features)
            )
        sums = jax.tree.map(
            lambda old, new: old + new.astype(old.dtype), sums, (kernel_gradient, closure_gradients)
        )
        return sums, (total, aux, feature_gradient, row_gradients)

    varying_kernel = mark_varying(kernel, get_varying_axes(operands.features))
    zeros = (
        None if perturbed.kernel is None else jnp.zeros_like(varying_kernel, dtype),
        jax.tree.map(lambda array: jnp.zeros_like(array, widen_dtype(array)), perturbed.closure),
    )
    # Transposed ahead of the loop, the features multiply twice as fast on a CPU.
    transposed_features = jnp.moveaxis(operands.features, -1, 1)
    chunks = operands.features, transposed_features, operands.row_arrays, perturbed.row_arrays
    sums, (totals, aux, *chunk_gradients) = lax.scan(process_chunk, zeros, chunks)
    return totals.sum(), aux, Operands(*sums, *chunk_gradients)


def _round_gradient(gradient: Array, dtype: DTypeLike) -> tuple[Array, Array | float]:
    """`gradient / scale` in `dtype`, and that scale.

    The caller's loss scale is applied only after the loop, too late to prevent float16 underflow.
    """
    if dtype != jnp.float16:
        return gradient.astype(dtype), 1.0
    _, exponent = jnp.frexp(lax.stop_gradient(jnp.abs(gradient).max()))
    scale = jnp.ldexp(jnp.float32(1), jnp.maximum(exponent, -100) - FLOAT16_GRADIENT_EXPONENT)
    return (gradient / scale).astype(dtype), scale
