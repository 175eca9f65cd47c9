"""Entropy, cross-entropy and KL divergence between distributions."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxnll.checks import check_count, format_unknown_name
from jaxnll.families.arrays import apply_without_compiling, sum_factors
from jaxnll.families.base import Family
from jaxnll.families.chunks import map_in_chunks, prepend_axes
from jaxnll.families.distribution import Distribution
from jaxnll.families.estimates import estimate_entropy, estimate_kl
from jaxnll.families.law import ESTIMATE_HINT
from jaxnll.families.layout import raise_unsupported
from jaxnll.families.parametric import Parametric

Unit = Literal["nats", "bits"]
_NATS_PER_UNIT = {"nats": 1.0, "bits": math.log(2)}


def entropy(
    q: Distribution, *, key: Array | None = None, samples: int = 1000, unit: Unit = "nats"
) -> Array:
    """H(q), for each row.

    Args:
        q: The predictions.
        key: Where there is no formula, a JAX random key allows an estimate, whose derivatives are
            unbiased. Without one, that raises a `NotImplementedError`.
        samples: The number of draws for each row in an estimate.
        unit: "nats" or "bits".

    Returns:
        An array with the batch shape of `q`.
    """
    nats_per_unit = _get_nats_per_unit(unit)
    return apply_without_compiling(
        lambda nats: nats / nats_per_unit, q.entropy(key=key, samples=samples)
    )


def cross_entropy(
    q: Distribution,
    p: Distribution,
    *,
    key: Array | None = None,
    samples: int = 1000,
    unit: Unit = "nats",
) -> Array:
    """H(q, p): the mean NLL under `p` of targets drawn from `q`.

    Args:
        q: The distribution of the targets.
        p: The distribution that scores them. Its batch shape broadcasts against that of `q`.
        key: Where there is no formula, a JAX random key allows an estimate, whose derivatives are
            unbiased. Without one, that raises a `NotImplementedError`.
        samples: The number of draws for each row in an estimate.
        unit: "nats" or "bits".

    Returns:
        An array with the broadcast batch shape.
    """
    return _measure(_compute_cross_entropy, q, p, key, samples, unit)


def kl(
    q: Distribution,
    p: Distribution,
    *,
    key: Array | None = None,
    samples: int = 1000,
    unit: Unit = "nats",
) -> Array:
    """KL(q ‖ p) = H(q, p) - H(q).

    Args:
        q: The distribution of the targets.
        p: The distribution that scores them. Its batch shape broadcasts against that of `q`.
        key: Where there is no formula, a JAX random key allows an estimate, whose derivatives are
            unbiased. Without one, that raises a `NotImplementedError`.
        samples: The number of draws for each row in an estimate.
        unit: "nats" or "bits".

    Returns:
        An array with the broadcast batch shape.

    >>> import jaxnll as jn
    >>> q, p = (jn.Categorical(3).of(probs=probs) for probs in ([0.5, 0.3, 0.2], [0.6, 0.3, 0.1]))
    >>> round(float(jn.kl(q, p)), 4)
    0.0475
    """
    return _measure(_compute_kl, q, p, key, samples, unit)


def _is_exact(q: Distribution, p: Distribution) -> bool:
    """Whether one formula covers both. A wrapper's would need the same settings all the way in."""
    alike = type(q.family) is type(p.family) and q.family.support == p.family.support
    return alike and isinstance(q.family, Parametric) and "kl" in q.family.offers


def _strip_bijections(q: Distribution, p: Distribution) -> tuple[Distribution, Distribution]:
    """The pair before the bijections that they share, which change no divergence."""
    q_latent, p_latent = q.family.latent, p.family.latent
    if (
        _is_exact(q, p)
        or q_latent is None
        or p_latent is None
        or q_latent.bijection != p_latent.bijection
    ):
        return q, p
    return _strip_bijections(
        Distribution(q_latent.family, q.raw), Distribution(p_latent.family, p.raw)
    )


def _compute_kl(q: Distribution, p: Distribution, key: Array | None, samples: int) -> Array:
    q, p = _strip_bijections(q, p)
    if _is_exact(q, p):
        return q.family.kl_of(q.family.unpack(q.raw), p.family.unpack(p.raw))
    if key is None:
        family: Family = q.family
        raise_unsupported(family, f"closed-form KL divergence to {p.family}", ESTIMATE_HINT)
    return estimate_kl(q.family, q.raw, p.family, p.raw, key, samples)


def _compute_cross_entropy(
    q: Distribution, p: Distribution, key: Array | None, samples: int
) -> Array:
    divergence = _compute_kl(q, p, key, samples)
    if key is None or _is_exact(*_strip_bijections(q, p)):
        return q.entropy(key=key, samples=samples) + divergence
    # Both terms come from the same draws, so that q's own losses cancel.
    return divergence + estimate_entropy(q.family, q.raw, key, samples)


def _get_nats_per_unit(unit: str) -> float:
    if unit not in _NATS_PER_UNIT:
        raise ValueError(format_unknown_name("unit", unit, _NATS_PER_UNIT))
    return _NATS_PER_UNIT[unit]


def _measure(
    quantity: Callable[..., Array],
    q: Distribution,
    p: Distribution,
    key: Array | None,
    samples: int,
    unit: str,
) -> Array:
    check_count(samples, 1, "samples")
    shape = jnp.broadcast_shapes(q.shape, p.shape)
    return map_in_chunks(
        _measure_rows,
        shape,
        *(prepend_axes(dist, len(shape) - len(dist.shape)) for dist in (q, p)),
        settings=(quantity, samples, unit),
        key=key,
        sample_count=1 if key is None else samples,
    )


@partial(jax.jit, static_argnums=range(3))
def _measure_rows(
    quantity: Callable[..., Array],
    samples: int,
    unit: str,
    q: Distribution,
    p: Distribution,
    key: Array | None = None,
) -> Array:
    shape, numbers = q.shape, count()
    dtype = max(q.raw.dtype, p.raw.dtype, key=lambda dtype: dtype.itemsize)
    q, p = (Distribution(d.family, d.raw.astype(dtype)) for d in (q, p))
    if _describe_targets(q) != _describe_targets(p):
        raise ValueError(
            f"{q.family} and {p.family} describe different targets, or one is a density and the "
            "other a probability mass. Compare distributions of the same kind of target."
        )

    def term(q: Distribution, p: Distribution) -> Array:
        return quantity(
            q, p, None if key is None else jax.random.fold_in(key, next(numbers)), samples
        )

    q_factors, p_factors = (d.family.map_factors(Distribution, d.raw) for d in (q, p))
    if _get_factor_shapes(q_factors) != _get_factor_shapes(p_factors):
        q_factors, p_factors = q, p
    terms = jax.tree.map(
        term, q_factors, p_factors, is_leaf=lambda node: isinstance(node, Distribution)
    )
    return sum_factors(terms, len(shape)) / _get_nats_per_unit(unit)


def _get_factor_shapes(factors: PyTree) -> PyTree:
    return jax.tree.map(
        lambda d: d.shape, factors, is_leaf=lambda node: isinstance(node, Distribution)
    )


def _describe_targets(dist: Distribution) -> PyTree:
    def kind(family: Family, raw: Array) -> PyTree:
        target = family.target
        return (
            raw.shape[:-1] + target.shape,
            target.atoms,
            target.support.step,
            target.kind == "angle",
        )

    return dist.family.map_marginals(kind, dist.raw)
