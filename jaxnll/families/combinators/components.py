"""The components of a mixture, and the loss of a choice among them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxnll.families.arrays import Mask, PerRow, Targets
from jaxnll.families.law import Law
from jaxnll.special.elementary import softmax_parts
from jaxnll.special.xla_cpu import sum_along_axis


class Components(NamedTuple):
    """A mixture's log weights and its components' raw outputs, a component per first index."""

    log_weights: Float[Array, " components *batch"]
    raw: Float[Array, "components *batch outputs"]

    @property
    def like(self) -> PerRow:
        return jnp.zeros_like(self.log_weights[0])

    def repeat(self, y: Targets) -> Targets:
        """`y`, once for each component."""
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(self.raw), *leaf.shape)), y)

    def pick(self, rows: Array) -> Components:
        """Those of some positions in the flattened batch."""
        count, width = len(self.raw), self.raw.shape[-1]
        flat = self.log_weights.reshape(count, -1), self.raw.reshape(count, self.like.size, width)
        return Components(*(array[:, rows] for array in flat))

    def average(self, values: Array) -> PerRow:
        """The weighted mean of a value of each component."""
        terms = jnp.exp(self.log_weights) * jnp.where(self.log_weights == -jnp.inf, 0, values)
        return sum_along_axis(jnp.moveaxis(terms, 0, -1))[..., 0]

    def loss(self, base: Law, y: Targets) -> PerRow:
        """The mixture's loss, where the components are members of `base`."""
        return compute_mixture_loss(base, *self, y, None)


def compute_mixture_loss(base: Law, logits: Array, raw: Array, y: Targets, where: Mask) -> PerRow:
    """The same from any logits, and under a mask."""
    return mix_losses(logits, base.score(raw, *Components(logits, raw).repeat((y, where))), 0)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def mix_losses(logits: Array, losses: Array, axis: int) -> PerRow:
    """-log Σ softmax(logits) exp(-losses), along an axis."""
    return _compute_responsibilities(logits, losses, axis)[0]


@mix_losses.defjvp
def _mix_losses_rule(
    axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    loss, weights, responsibilities = _compute_responsibilities(*primals, axis)
    return loss, ((weights - responsibilities) * tangents[0] + responsibilities * tangents[1]).sum(
        axis
    )


def _compute_responsibilities(
    logits: Array, losses: Array, axis: int
) -> tuple[PerRow, Array, Array]:
    """The loss, and each component's probability before and after the target is seen."""
    top, log_total, weights = softmax_parts(logits, axis)
    joint = jnp.where(logits == jnp.inf, 0, logits - top) - losses
    joint = jnp.where(logits == -jnp.inf, logits, joint)
    best, log_evidence, responsibilities = softmax_parts(joint, axis)
    # `best` stands at the largest float when it is infinite.
    best = jnp.where(jnp.abs(best) == jnp.finfo(best.dtype).max, best * jnp.inf, best)
    return (log_total - log_evidence - best).squeeze(axis), weights, responsibilities
