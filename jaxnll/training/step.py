"""One pure step of maximum-likelihood training."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxnll.checks import Keywords, check_count
from jaxnll.families.arrays import as_target
from jaxnll.families.base import Family
from jaxnll.families.known import merge_offset
from jaxnll.families.layout import align_targets
from jaxnll.inference.trainable import (
    drop_state,
    merge_selection,
    select_nnx_state,
    select_parameters,
)
from jaxnll.losses.beta import compute_beta_factors, scale_gradient
from jaxnll.losses.likelihood import compute_row_weights, nll
from jaxnll.training.microbatches import join_microbatches, select_microbatch


def train_step(
    family: Family,
    optimizer: optax.GradientTransformation,
    *,
    apply: Callable[[PyTree, PyTree], PyTree] | None = None,
    has_aux: bool = False,
    beta: float = 0.0,
    penalty: Callable[[PyTree], ArrayLike] | None = None,
    microbatch_count: int = 1,
) -> Callable[..., tuple[PyTree, optax.OptState, PyTree]]:
    """Build `step(params, opt_state, x, y, **rows) -> (params, opt_state, loss)`, ready to `jit`.

    `rows` are `nll`'s `where`, `weights`, `offset` and `known`. The loss is the mean NLL before
    the update. Of an NNX module only the `Param`s train, and the module that is returned has its
    next batch statistics and random keys. Of any other pytree the floating-point arrays train,
    except those under Linen's key "batch_stats".

    Args:
        family: The distribution of the target.
        optimizer: Any Optax optimiser.
        apply: As in `nll`.
        has_aux: `apply` returns `(raw, aux)`, and the step's last result is `(loss, aux)`.
        beta: As in `beta_weighted`.
        penalty: From `params` to a scalar that is added to the objective, but not to the loss that
            the step returns.
        microbatch_count: Run the model on this many parts of the batch in turn, to save memory.
            The step equals one on the whole batch, masks and weights included, if the model treats
            rows separately. `aux` then has a microbatch per first index.

    Returns:
        The step, a pure function.
    """
    check_count(microbatch_count, 1, "microbatch_count")
    transform = optax.with_extra_args_support(optimizer)

    def call_model(model: PyTree, x: PyTree) -> tuple[Array, PyTree]:
        result = model(x) if apply is None else apply(model, x)
        return result if has_aux else (result, None)

    def weigh_rows(raw: Array, y: PyTree, rows: Keywords) -> Array:
        zeros = jnp.zeros_like(align_targets(family, raw, y)[0][..., 0])
        return compute_row_weights(zeros, rows.get("where"), rows.get("weights"))

    def compute_factors(raw: Array, y: PyTree, rows: Keywords) -> Array:
        known = merge_offset(rows.get("known"), rows.get("offset"))
        return compute_beta_factors(family, raw, beta, weigh_rows(raw, y, rows), known)

    def compute_loss(
        trainable: PyTree,
        params: PyTree,
        x: PyTree,
        y: PyTree,
        rows: Keywords,
        factors: PyTree = None,
    ) -> tuple[Array, PyTree]:
        model = merge_selection(params, trainable)
        raw, aux = call_model(model, x)
        if beta:
            raw = scale_gradient(raw, compute_factors(raw, y, rows) if factors is None else factors)
        loss = nll(lambda _: raw, None, y, family, **rows)
        return loss, (weigh_rows(raw, y, rows).sum(), aux, select_nnx_state(model))

    differentiate = jax.value_and_grad(compute_loss, has_aux=True)

    def differentiate_microbatches(
        trainable: PyTree, params: PyTree, x: PyTree, y: PyTree, rows: Keywords
    ) -> tuple[tuple[Array, PyTree], PyTree]:
        """As `differentiate`: the average over the microbatches, by the weight of each."""
        y, rows = as_target(y), as_target(rows)
        select = partial(
            select_microbatch, count=microbatch_count, row_count=len(jax.tree.leaves(y)[0])
        )
        indices, state = jnp.arange(microbatch_count), select_nnx_state(params)

        def predict_raw(state: PyTree, index: Array) -> tuple[PyTree, Array]:
            model = merge_selection(merge_selection(params, state), trainable)
            raw = call_model(model, select(x, index))[0]
            return select_nnx_state(model), raw

        # The factors are normalised over the whole batch, which takes a forward pass of its own.
        batch = {"x": x, "y": y, "rows": rows, "factors": None}
        if beta:
            raw = join_microbatches(lax.scan(predict_raw, state, indices)[1])
            batch["factors"] = compute_factors(raw, y, rows)

        def accumulate(carry: PyTree, index: Array) -> tuple[PyTree, PyTree]:
            sums, state = carry
            (loss, (weight, aux, state)), gradient = differentiate(
                trainable, merge_selection(params, state), **select(batch, index)
            )
            sums = optax.tree.add_scale(sums, weight, gradient)
            return (sums, state), (loss, weight, aux)

        zeros = jax.tree.map(lambda a: jnp.zeros_like(a, jnp.result_type(a, "float32")), trainable)
        (sums, state), (losses, weights, aux) = lax.scan(accumulate, (zeros, state), indices)
        total = jnp.where(weights.sum() == 0, 1, weights.sum())
        gradient = optax.tree.cast_like(optax.tree.scale(1 / total, sums), trainable)
        return ((losses * weights).sum() / total, (total, aux, state)), gradient

    def step(
        params: PyTree, opt_state: optax.OptState, x: PyTree, y: PyTree, **rows: PyTree
    ) -> tuple[PyTree, optax.OptState, PyTree]:
        evaluate = differentiate if microbatch_count == 1 else differentiate_microbatches
        trainable, arguments = select_parameters(params), (params, x, y, rows)

        def compute_penalty(trainable: PyTree) -> ArrayLike:
            return penalty(merge_selection(params, trainable)) if penalty else 0.0

        (loss, (_, aux, state)), gradient = evaluate(trainable, *arguments)
        if penalty:
            gradient = optax.tree.add(gradient, jax.grad(compute_penalty)(trainable))
        updates, next_opt_state = transform.update(
            gradient,
            drop_state(opt_state),
            trainable,
            value=loss + compute_penalty(trainable),
            grad=gradient,
            value_fn=lambda point: evaluate(point, *arguments)[0][0] + compute_penalty(point),
        )
        params = merge_selection(params, optax.apply_updates(trainable, updates))
        opt_state = merge_selection(opt_state, next_opt_state)
        return merge_selection(params, state), opt_state, (loss, aux) if has_aux else loss

    return step
