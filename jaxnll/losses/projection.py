"""Losses on a wide last layer, which hold the logits of one chunk of rows at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxnll.checks import append_axes, check_count, check_number, check_shape
from jaxnll.families.arrays import Data
from jaxnll.losses import chunk_loop, chunking
from jaxnll.losses.likelihood import Reduction, check_reduction, compute_row_weights
from jaxnll.losses.token_nll import TokenLossConfig, compute_token_nll
from jaxnll.special.sharding import (
    AxisNames,
    count_auto_shards,
    count_shards,
    get_spec,
    get_varying_axes,
    mark_varying,
    reshard_array,
    use_argument_mesh,
)
from jaxnll.special.xla_cpu import detach_rows, dispatch_on_platform


@use_argument_mesh
def compute_projected_loss(
    compute_row_losses: Callable[..., PyTree],
    features: Data,
    kernel: Data,
    *row_arrays: PyTree,
    bias: Data = None,
    where: Data = None,
    weights: Data = None,
    reduction: Reduction = "mean",
    has_aux: bool = False,
    transpose_kernel: bool = False,
    max_logit_bytes: int | None = None,
    block_rows: int | None = None,
    width_axis_name: AxisNames = None,
) -> PyTree:
    """Any per-row loss of the logits `features @ kernel + bias`, computed in chunks of rows.

    Value and derivatives are those of the same function on the full logits. A chunk's gradients
    are taken while its logits are in memory, so a training step has three matrix products.

    Args:
        compute_row_losses: Called as `compute_row_losses(logits, *row_arrays)` on one chunk, with
            logits of shape `(rows, classes)` in float32, or float64 for float64 inputs. It returns
            losses of shape `(rows,)`, each of which depends on its own row alone. Arrays that it
            closes over are differentiated too.
        features: Shape `(*batch, width)`. Products of float32 stay float32 on any device, unless
            `jax.default_matmul_precision` is set.
        kernel: Shape `(width, classes)`, as in a Flax dense layer.
        *row_arrays: Arrays of shape `(*batch, ...)`, or dicts or tuples of them, such as labels.
        bias: Shape `(classes,)`.
        where: A mask per row. A dropped row adds 0, whatever its features and arrays hold.
        weights: A weight per row. Weight 0 drops a row as the mask does.
        reduction: As in `nll`. The gradient of "none" takes a fourth matrix product.
        has_aux: Whether `compute_row_losses` returns `(losses, aux)`, where `aux` is a pytree of
            arrays of shape `(rows, ...)`.
        transpose_kernel: Whether `kernel` has shape `(classes, width)`, as a tied embedding does.
        max_logit_bytes: The memory budget for one chunk's logits on each device. By default the
            chunk size suits the platform that the program is compiled for.
        block_rows: The most rows in a chunk, over all devices.
        width_axis_name: Inside `shard_map`, the mesh axis that splits the width of both `features`
            and `kernel`.

    Returns:
        The loss: a scalar, or of shape `batch` for the reduction "none". With `has_aux`, the pair
        `(loss, aux)`, whose arrays have shape `(*batch, ...)`, are 0 in dropped rows, and carry no
        gradient.

    >>> import jax.numpy as jnp, jaxnll as jn
    >>> def compute_row_losses(logits, labels):
    ...     dist = jn.Categorical(4)(logits)
    ...     return dist.nll(labels), dist.mode()
    >>> loss, predictions = jn.compute_projected_loss(
    ...     compute_row_losses, jnp.eye(2), jnp.eye(2, 4), jnp.array([0, 1]), has_aux=True
    ... )
    >>> round(float(loss), 4), predictions.tolist()
    (0.7437, [0, 1])
    """
    if not callable(compute_row_losses):
        raise TypeError(
            "compute_row_losses must be a function of (logits, *row_arrays), not "
            f"{type(compute_row_losses).__name__}. For the plain NLL, call projected_nll."
        )
    check_reduction(reduction)
    subscripts = "cw" if transpose_kernel else "wc"
    features, kernel = _prepare_product(features, kernel, subscripts)
    _check_axis_name(width_axis_name, "width_axis_name", kernel)
    batch_shape, dtype = features.shape[:-1], chunk_loop.widen_dtype(kernel)
    row_leaves, row_structure = _flatten_row_arrays(row_arrays, features)

    is_masked = where is not None or weights is not None
    weights = compute_row_weights(jnp.zeros(batch_shape, dtype), where, weights)
    weights = reshard_array(weights, *get_spec(features)[:-1])
    if reduction == "mean":
        weights = weights / jnp.where(weights.sum() == 0, 1, weights.sum())
    if is_masked:
        features, *row_leaves = (
            _fill_dropped_rows(a, weights != 0) for a in (features, *row_leaves)
        )
    if bias is not None:
        logit_axes = get_varying_axes(features, kernel) - set(jax.tree.leaves(width_axis_name))
        bias = mark_varying(_prepare_bias(bias, kernel, subscripts), logit_axes)

    def evaluate_rows(logits: Array, weights: Array, *leaves: Array) -> tuple[Array, PyTree]:
        if width_axis_name is not None:
            logits = lax.psum(logits, width_axis_name)
        if bias is not None:
            logits = logits + bias[None]
        kept = weights != 0
        logits = detach_rows(logits, kept) if is_masked else logits
        result = compute_row_losses(logits, *jax.tree.unflatten(row_structure, leaves))
        losses, aux = _unpack_result(result, has_aux, len(logits))
        aux = jax.tree.map(
            lambda a: jnp.where(append_axes(kept, a.ndim), a, jnp.zeros_like(a)), aux
        )
        return weights * jnp.where(kept, losses.astype(dtype), 0), lax.stop_gradient(aux)

    def plan_loop(policy: chunking.ChunkPolicy) -> tuple[chunking.ChunkLayout, DTypeLike]:
        limit = _limit_chunk_rows(policy, features, kernel, subscripts, max_logit_bytes, block_rows)
        layout = chunking.choose_layout(features, limit)
        is_short = layout.chunk_count <= policy.max_bfloat16_chunk_count
        return layout, kernel.dtype if is_short and kernel.dtype == jnp.bfloat16 else dtype

    def run_loop(layout: chunking.ChunkLayout, gradient_dtype: DTypeLike) -> tuple[Array, PyTree]:
        chunks = [layout.split_rows(weights, pad_with_zeros=True)]
        chunks += map(layout.split_rows, row_leaves)
        operands = chunk_loop.Operands(kernel, [], layout.split_rows(features), chunks)
        evaluate, closure = _convert_closure(evaluate_rows, subscripts, operands)
        function = chunk_loop.ChunkFunction(evaluate, subscripts, gradient_dtype)
        operands = operands._replace(closure=closure)
        if reduction == "none":
            return jax.tree.map(layout.merge_rows, chunk_loop.map_chunks(function, operands))
        total, aux = chunk_loop.sum_chunks(function, operands)
        return total, jax.tree.map(layout.merge_rows, aux)

    cpu_plan, other_plan = plan_loop(chunking.CPU_POLICY), plan_loop(chunking.ACCELERATOR_POLICY)
    if cpu_plan == other_plan:
        loss, aux = run_loop(*cpu_plan)
    else:
        loss, aux = dispatch_on_platform(
            partial(run_loop, *cpu_plan), partial(run_loop, *other_plan)
        )
    return (loss, aux) if has_aux else loss


def _prepare_product(features: Data, kernel: Data, subscripts: str) -> tuple[Array, Array]:
    """`features` and `kernel`, checked, in one floating type and with compatible shardings."""
    features, kernel = jnp.asarray(features), jnp.asarray(kernel)
    if kernel.ndim != 2 or features.shape[-1:] != (kernel.shape[subscripts.index("w")],):
        raise ValueError(
            f"features has shape {features.shape} and kernel has shape {kernel.shape}, expected "
            "(*batch, width) and (width, classes), or (classes, width) with transpose_kernel=True."
        )
    dtype = jnp.result_type(features.dtype, kernel.dtype, float)
    # A mesh axis cannot split the rows and the kernel of one product. As in fully sharded data
    # parallelism, the kernel is then gathered along that axis, once.
    batch_spec = get_spec(features)[:-1]
    row_axes = set(jax.tree.leaves(batch_spec))
    kernel_spec = [
        names
        if row_axes.isdisjoint(jax.tree.leaves(names))
        else tuple(name for name in jax.tree.leaves(names) if name not in row_axes) or None
        for names in get_spec(kernel)
    ]
    features = reshard_array(
        features.astype(dtype), *batch_spec, kernel_spec[subscripts.index("w")]
    )
    return features, reshard_array(kernel.astype(dtype), *kernel_spec)


def _prepare_bias(bias: Data, kernel: Array, subscripts: str) -> Array:
    bias, class_axis = jnp.asarray(bias), subscripts.index("c")
    expected = (kernel.shape[class_axis],)
    check_shape(bias.shape, expected, f"bias has shape {bias.shape}, expected {expected}")
    bias = bias.astype(chunk_loop.widen_dtype(kernel))
    return reshard_array(bias, get_spec(kernel)[class_axis])


def _check_axis_name(axis_name: AxisNames, parameter_name: str, kernel: Array) -> None:
    if not get_varying_axes(kernel).issuperset(jax.tree.leaves(axis_name)):
        raise ValueError(
            f"{parameter_name} is {axis_name!r}, but kernel is not split along that axis by a "
            "shard_map with check_vma=True. Under automatic or explicit axes, leave it out."
        )


def _flatten_row_arrays(row_arrays: PyTree, features: Array) -> tuple[list[Array], PyTree]:
    leaves, structure = jax.tree.flatten(row_arrays, lambda node: isinstance(node, list))
    leaves, batch_shape = [jnp.asarray(leaf) for leaf in leaves], features.shape[:-1]
    for index, leaf in enumerate(leaves):
        if leaf.shape[: len(batch_shape)] != batch_shape:
            raise ValueError(
                f"Row array {index} has shape {leaf.shape}, expected one that starts with "
                f"{batch_shape}, the batch shape of features. Pass the bias as bias=, and let "
                "compute_row_losses close over other arrays that all rows share."
            )
    batch_spec = get_spec(features)[:-1]
    return [
        reshard_array(leaf, *batch_spec, *get_spec(leaf)[len(batch_spec) :]) for leaf in leaves
    ], structure


def _fill_dropped_rows(array: Array, kept: Array) -> Array:
    """`array` with the first kept row in each dropped one, so that the loss sees valid inputs."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array
    index = jnp.zeros_like(kept, int) + jnp.arange(kept.size).reshape(kept.shape)
    is_first = index == jnp.where(kept, index, kept.size).min(initial=kept.size)
    # Indexing would gather a sharded batch, and a masked sum does not.
    first_row = jnp.where(append_axes(is_first, array.ndim), array, jnp.zeros_like(array))
    first_row = first_row.sum(range(kept.ndim), keepdims=True).astype(array.dtype)
    return jnp.where(append_axes(kept, array.ndim), array, lax.stop_gradient(first_row))


def _unpack_result(result: PyTree, has_aux: bool, row_count: int) -> tuple[Array, PyTree]:
    if has_aux != isinstance(result, tuple) or (has_aux and len(result) != 2):
        raise TypeError(
            f"compute_row_losses returned {jax.tree.structure(result)} with has_aux={has_aux}. "
            "Return one array of losses, or the pair (losses, aux) with has_aux=True."
        )
    losses, aux = jax.tree.map(jnp.asarray, result if has_aux else (result, None))
    if losses.shape != (row_count,):
        raise ValueError(
            f"compute_row_losses returned losses of shape {losses.shape}, expected "
            f"{(row_count,)}: one loss per row of the chunk, not their sum or mean."
        )
    for leaf in jax.tree.leaves(aux):
        if leaf.shape[:1] != (row_count,):
            raise ValueError(
                f"compute_row_losses returned an aux array of shape {leaf.shape}, expected one "
                f"that starts with {row_count}, the chunk's row count. Reduce it after the call."
            )
    return losses, aux


def _limit_chunk_rows(
    policy: chunking.ChunkPolicy,
    features: Array,
    kernel: Array,
    subscripts: str,
    max_logit_bytes: int | None,
    block_rows: int | None,
) -> int:
    """The most rows in a chunk, over all devices."""
    class_axis, limits = subscripts.index("c"), []
    class_count = kernel.shape[class_axis]
    row_shard_count = count_shards(features, get_spec(features)[:-1])
    if block_rows is not None:
        check_count(block_rows, 1, "block_rows")
        limits.append(block_rows)
    if max_logit_bytes is not None:
        row_bytes = class_count * jnp.dtype(chunk_loop.widen_dtype(kernel)).itemsize
        row_bytes //= count_shards(kernel, get_spec(kernel)[class_axis])
        check_count(max_logit_bytes, row_bytes, "max_logit_bytes", "That is one row of logits.")
        # An automatic axis may replicate the logits, so it adds nothing to the budget.
        limits.append(max_logit_bytes // row_bytes * row_shard_count)
    device_count = row_shard_count * count_auto_shards(features)
    default = max(policy.logit_count // class_count, policy.min_device_row_count * device_count)
    return min(limits, default=default)


def _convert_closure(
    evaluate_rows: Callable[..., PyTree], subscripts: str, operands: chunk_loop.Operands
) -> tuple[Callable[..., PyTree], Sequence[Array]]:
    """`ChunkFunction.evaluate`, and the arrays that `evaluate_rows` closes over.

    A derivative rule needs them as arguments, and `jax.closure_convert` leaves out integer ones.
    """
    for _ in range(operands.features.ndim - 3):
        evaluate_rows = jax.vmap(evaluate_rows)

    def select_chunk(kernel: Array, *stacks: Array) -> list[Array]:
        features, *row_arrays = (stack[0] for stack in stacks)
        return [chunk_loop.project_features(subscripts, features, kernel), *row_arrays]

    chunk = jax.eval_shape(select_chunk, operands.kernel, operands.features, *operands.row_arrays)
    traced, result = jax.make_jaxpr(evaluate_rows, return_shape=True)(*chunk)

    def evaluate(logits: Array, closure: Sequence[Array], row_arrays: Sequence[Array]) -> PyTree:
        leaves = jax.core.eval_jaxpr(traced.jaxpr, closure, logits, *row_arrays)
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    return evaluate, [jnp.asarray(constant) for constant in traced.consts]


def projected_nll(
    features: Data,
    kernel: Data,
    labels: Data,
    bias: Data = None,
    *,
    where: Data = None,
    weights: Data = None,
    smoothing: float = 0.0,
    z_loss: float | Array = 0.0,
    soft_cap: float | None = None,
    reduction: Reduction = "mean",
    transpose_kernel: bool = False,
    max_logit_bytes: int | None = None,
    block_rows: int | None = None,
    width_axis_name: AxisNames = None,
    class_axis_name: AxisNames = None,
) -> Array:
    """The categorical NLL of `features @ kernel + bias`, computed in chunks of rows.

    Value and gradients are those of `nll` on the full logits, for a fraction of the memory. The
    arguments that are not listed here are those of `compute_projected_loss`.

    Args:
        features: Shape `(*batch, width)`. With bfloat16, the logits are still float32.
        kernel: Shape `(width, classes)`, or `(classes, width)` with `transpose_kernel`.
        labels: Class indices, of shape `batch`.
        bias: Shape `(classes,)`; -inf rules a class out, also under `soft_cap`.
        smoothing: As in `Categorical`.
        z_loss: Adds this multiple of the squared log normaliser, (log Σ exp(logits))², to each row.
        soft_cap: Replaces the logits by `soft_cap * tanh(logits / soft_cap)` before all else.
        class_axis_name: Inside `shard_map`, the mesh axis that splits the classes of `kernel` and
            `bias`. The labels index the whole vocabulary.

    Returns:
        The loss: a scalar, or of shape `batch` for the reduction "none".

    >>> import jax.numpy as jnp, jaxnll as jn
    >>> round(float(jn.projected_nll(jnp.eye(2), jnp.eye(2, 4), jnp.array([0, 1]))), 4)
    0.7437
    """
    features, kernel, labels = map(jnp.asarray, (features, kernel, labels))
    expected = features.shape[:-1]
    message = f"labels has shape {labels.shape}, expected {expected}: one per row of features"
    check_shape(labels.shape, expected, message)
    _check_axis_name(class_axis_name, "class_axis_name", kernel)
    if not isinstance(z_loss, jax.core.Tracer) and check_number(z_loss, "z_loss") < 0:
        raise ValueError(f"z_loss must be 0 or more, not {z_loss}.")
    if soft_cap is not None and check_number(soft_cap, "soft_cap") <= 0:
        raise ValueError(f"soft_cap must be positive, not {soft_cap}. Pass None for no cap.")
    if not 0 <= smoothing < 1:
        raise ValueError(f"smoothing must be at least 0 and below 1, not {smoothing}.")
    has_z_loss = isinstance(z_loss, jax.core.Tracer) or z_loss != 0
    config = TokenLossConfig(smoothing, soft_cap and float(soft_cap), class_axis_name)

    def compute_row_losses(logits: Array, labels: Array) -> Array:
        losses, log_normalizer = compute_token_nll(config, logits, labels)
        return losses + z_loss * log_normalizer**2 if has_z_loss else losses

    return compute_projected_loss(
        compute_row_losses,
        features,
        kernel,
        labels,
        bias=bias,
        where=where,
        weights=weights,
        reduction=reduction,
        transpose_kernel=transpose_kernel,
        max_logit_bytes=max_logit_bytes,
        block_rows=block_rows,
        width_axis_name=width_axis_name,
    )
