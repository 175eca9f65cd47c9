"""The predictions of several members as one, and the two parts of its variance."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from jaxnll.families.base import Family
from jaxnll.families.combinators import mixture
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known
from jaxnll.families.labels import strip_labels


class Uncertainty(NamedTuple):
    """The predictive variance in two parts: noise in the data, and disagreement between members."""

    aleatoric: PyTree[Array]
    epistemic: PyTree[Array]


def bind_members(
    family: Family, raw: Float[Array, "members rows outputs"], known: Known | None
) -> Distribution:
    """The members' predictions, with the same known values for each."""
    return jax.vmap(lambda member_raw: family(member_raw, known=known))(raw)


def mix_ensemble(members: Distribution) -> Distribution:
    """Mix the predictions of an ensemble's members with equal weights.

    Args:
        members: A distribution with batch shape `(members, *batch)`.

    Returns:
        A distribution with batch shape `batch`. For classes it is again a `Bernoulli` or a
        `Categorical`, and a `Product` or an `Independent` is mixed part by part.
    """
    mixed = _mix_members(strip_labels(members))
    mixed.classes = members.classes
    return mixed


@jax.jit
def _mix_members(members: Distribution) -> Distribution:
    member_count = members.shape[0]
    if member_count == 1:
        return members[0]
    log_weights = jnp.full(members.shape, -math.log(member_count), members.raw.dtype)
    return mixture.pool(log_weights, members)


def split_variance(members: Distribution) -> Uncertainty:
    """The members' mean variance, and the variance of their means."""

    def compute_disagreement(family: Family, raw: Array) -> Array:
        dist = Distribution(family, raw)
        if family.target.kind != "angle":
            return dist.mean().var(0)
        deviations = dist.mean() - mix_ensemble(dist).mean()[None]
        return (2 * (1 - dist.variance()) * jnp.sin(deviations / 2) ** 2).mean(0)

    noise = jax.tree.map(lambda variance: variance.mean(0), members.variance())
    return Uncertainty(noise, members.family.map_marginals(compute_disagreement, members.raw))
