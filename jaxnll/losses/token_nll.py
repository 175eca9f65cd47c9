"""The row function of `projected_nll`.

It equals `Categorical.nll` on capped logits. It is written apart so that the classes can be split
inside `shard_map`, and so that the gradient overwrites the logits with no other array beside them.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jaxnll.families.support import up_to
from jaxnll.special.sharding import AxisNames
from jaxnll.special.xla_cpu import make_column_index, take_columns


@dataclasses.dataclass(frozen=True)
class TokenLossConfig:
    """The static arguments of `projected_nll`."""

    smoothing: float
    soft_cap: float | None
    class_axis_name: AxisNames

    @property
    def axis_names(self) -> tuple[str, ...]:
        return tuple(jax.tree.leaves(self.class_axis_name))

    def sum_classes(self, values: Array) -> Array:
        return lax.psum(values.sum(-1, keepdims=True), self.axis_names)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_token_nll(config: TokenLossConfig, logits: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's NLL and log normaliser, from logits of shape `(rows, classes)`."""
    return _compute_values_and_gradients(config, logits, labels)[0]


@compute_token_nll.defjvp
def _differentiate_token_nll(config: TokenLossConfig, primals: PyTree, tangents: PyTree) -> PyTree:
    values, gradients = _compute_values_and_gradients(config, *primals)
    return values, tuple(config.sum_classes(each * tangents[0])[:, 0] for each in gradients)


def _compute_values_and_gradients(config: TokenLossConfig, logits: Array, labels: Array) -> PyTree:
    soft_cap, smoothing, axis_names = config.soft_cap, config.smoothing, config.axis_names
    if soft_cap is not None:
        logits = jnp.where(logits == -jnp.inf, logits, soft_cap * jnp.tanh(logits / soft_cap))
    # As in `softmax_parts`, +inf counts as the largest float, and a row of -inf has no mass.
    largest = float(jnp.finfo(logits.dtype).max)
    max_logit = lax.pmax(lax.stop_gradient(logits).max(-1, keepdims=True), axis_names)
    max_logit = jnp.clip(max_logit, -largest, largest)
    total = config.sum_classes(jnp.exp(jnp.minimum(logits, largest) - max_logit))
    log_total = jnp.log(jnp.where(total == 0, 1, total))
    # The same values as in the sum. XLA would store one shared expression, and recomputes two.
    shifted = jnp.where(logits == jnp.inf, 0, -max_logit + logits)
    probs = jnp.exp(shifted - log_total)

    local_count, labels = logits.shape[-1], labels[:, None]
    class_count = local_count * lax.axis_size(axis_names)
    index = labels.astype(jnp.int32) - (
        local_count * lax.axis_index(axis_names) if axis_names else 0
    )
    clipped_index = jnp.clip(index, 0, local_count - 1)
    label_logit = jnp.where(index == clipped_index, take_columns(shifted, clipped_index), 0)
    nll = log_total - config.sum_classes(label_logit)
    gradient = jnp.where(make_column_index(shifted) == index, jnp.expm1(-nll), probs)
    if smoothing:
        is_allowed = shifted != -jnp.inf
        allowed_count = jnp.maximum(config.sum_classes(is_allowed.astype(nll.dtype)), 1)
        # Dividing first keeps the sum finite.
        mean_logit = config.sum_classes(jnp.where(is_allowed, shifted / class_count, 0))
        mean_logit *= class_count / allowed_count
        uniform = jnp.where(is_allowed, 1 / allowed_count, 0)
        nll = (1 - smoothing) * nll + smoothing * (log_total - mean_logit)
        gradient = (1 - smoothing) * gradient + smoothing * (probs - uniform)

    support = up_to(class_count - 1)
    is_invalid = support.excludes(labels.astype(nll.dtype), False)
    nll = jnp.where(is_invalid, jnp.inf, jnp.where(jnp.isnan(labels), jnp.nan, nll))
    gradients = [gradient * (~is_invalid).astype(nll.dtype), probs]
    if soft_cap is not None:
        tanh = jnp.maximum(logits / soft_cap, -1)
        gradients = [each * (1 - tanh) * (1 + tanh) for each in gradients]
    return (nll[:, 0], (max_logit + log_total)[:, 0]), gradients
