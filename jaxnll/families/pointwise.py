"""The cdf, tails, quantiles and decisions of one marginal, at a point for each row."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxnll.checks import check_shape
from jaxnll.families import numerical
from jaxnll.families.arrays import (
    Data,
)
from jaxnll.families.law import Law
from jaxnll.families.layout import Unpacked


def compute_cdf[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    return family.cdf_of(p, y)


def compute_log_cdf[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    return numerical.compute_log_tails(family, p, y)[0]


def compute_log_sf[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    return numerical.compute_log_tails(family, p, y)[1]


def compute_sf[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    return jnp.exp(compute_log_sf(family, p, y))


def compute_hazard[P: Unpacked](family: Law[P], p: P, y: Array) -> Array:
    before = family.target.before(y)
    log_left, fall = jax.jvp(partial(compute_log_sf, family, p), (before,), (-jnp.ones_like(y),))
    ratio = jnp.exp(-family.guarded_loss(p, y) - log_left)
    # Far out, the two logs are large and cancel. The rate at which the tail falls does not.
    far = (log_left < -10) & (log_left > -jnp.inf) & (before == y)
    return ratio if family.support.discrete else jnp.where(far, fall, ratio)


def compute_quantile[P: Unpacked](family: Law[P], p: P, q: Array) -> Array:
    inside, (low, high) = (q > 0) & (q < 1), family.ends(p)
    edge = jnp.where(q == 0, low, jnp.where(q == 1, high, jnp.nan)).astype(q.dtype)
    return jnp.where(inside, family.quantile_of(p, jnp.where(inside, q, 0.5)), edge)


def decide_class(family: Law, raw: Array, threshold: Data, costs: Data) -> Array:
    log_probs = family.log_probs(family.unpack(raw))
    classes = log_probs.shape[-1]
    if threshold is not None:
        if classes != 2:
            raise ValueError(
                f"A threshold needs 2 classes, but {family} has {classes}. Use `costs`."
            )
        logit = jax.scipy.special.logit(jnp.asarray(threshold, raw.dtype))
        return (log_probs[..., 1] - log_probs[..., 0] > logit).astype(jnp.int32)
    if costs is None:
        return log_probs.argmax(-1)
    costs = jnp.asarray(costs, raw.dtype)
    message = f"`costs` has shape {costs.shape}, but {family} needs {classes, classes}"
    check_shape(costs.shape, (classes, classes), f"{message}, indexed [true][chosen]")
    return jnp.matmul(jnp.exp(log_probs), costs, precision="highest").argmin(-1)
