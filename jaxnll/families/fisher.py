"""The Fisher information by the raw outputs, as the Hessian of a local KL divergence.

To second order, KL(raw ‖ raw + step) is stepᵀ F step / 2. In that form the factors of a family
add, and a product with F needs no matrix.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxnll.checks import compute_row_mask
from jaxnll.families.arrays import Mask, PerRow, Raw, Targets, sum_factors
from jaxnll.families.estimates import draw_factors
from jaxnll.families.expectation import enumerate_nodes
from jaxnll.families.law import ESTIMATE_HINT, Law
from jaxnll.families.layout import raise_unsupported
from jaxnll.families.target import Target
from jaxnll.special.quadrature import sum_terms
from jaxnll.special.xla_cpu import compute_row_gradients

# About how many quadrature nodes a row holds in memory.
NODE_COUNT = 128

type Information = Float[Array, "*batch outputs outputs"]


@partial(jax.jit, static_argnums=(0, 1))
def compute_information(
    family: Law, sample_count: int, raw: Raw, key: Array | None = None
) -> Information:
    """The Fisher information of each row, without the columns of `raw` that hold known values."""
    multiply = linearize_gradient(
        lambda step: compute_local_kl(family, raw, step, key, sample_count).sum(), raw
    )
    predicted = np.flatnonzero(_select_predicted(family))
    steps = jnp.eye(raw.shape[-1], dtype=raw.dtype)[predicted]
    columns = jax.vmap(lambda step: multiply(jnp.broadcast_to(step, raw.shape)), out_axes=-1)(steps)
    matrix = columns[..., predicted, :]
    return jnp.where(jnp.isnan(raw).any(-1)[..., None, None], jnp.nan, matrix / 2 + matrix.mT / 2)


def linearize_gradient(function: Callable[[Raw], Array], raw: Raw) -> Callable[[Raw], Raw]:
    """The product with the Hessian of a function of a step in `raw`, at a step of 0."""
    return jax.linearize(jax.grad(function), jnp.zeros_like(raw))[1]


def compute_local_kl(
    family: Law,
    raw: Raw,
    step: Raw,
    key: Array | None,
    sample_count: int,
    y: Targets = None,
    where: Mask = None,
) -> PerRow:
    """KL(raw ‖ raw + step) for each row, to second order in `step`.

    Args:
        family: It reads its known values from `raw`.
        raw: Raw outputs, `(*batch, outputs)`.
        step: The change in `raw`, which is 0 for known values.
        key: Allows an estimate for a factor that has neither a formula nor a quadrature rule.
        sample_count: The number of draws in an estimate.
        y: If it is given, a factor that can be observed in part takes the outer product of its
            score at `y`. The Fisher information of a complete observation would be too large.
        where: The mask of `y`. A factor that it drops adds 0.
    """
    keys = (None if key is None else jax.random.fold_in(key, index) for index in count())

    def compute_term(factor: Law, raw: Raw, step: Raw, y: Targets, where: Mask) -> PerRow:
        if where is not None:
            # A row that is dropped may hold NaN, which must reach no derivative.
            step = jnp.where(compute_row_mask(where, raw.shape[:-1])[..., None], step, 0)
        is_masked_in_part = isinstance(where, dict) or np.ndim(where) >= raw.ndim
        if y is not None and (is_masked_in_part or _can_be_incomplete(factor.target)):
            score = _compute_scores(factor, raw, y, where)[1]
            return (score * step).sum(-1) ** 2 / 2
        if (formula := factor.local_kl_of(raw, step)) is not None:
            return formula
        information = _integrate_information(factor.uncensored, sample_count, raw, next(keys))
        return jnp.einsum("...i,...ij,...j", step, information, step, precision="highest") / 2

    steps = family.map_factors(lambda _, step: step, step)
    return sum_factors(family.map_factors(compute_term, raw, steps, y, where), raw.ndim - 1)


def _can_be_incomplete(target: Target) -> bool:
    parts = target.parts.values()
    return target.kind in ("range", "ranking") or any(map(_can_be_incomplete, parts))


def _select_predicted(family: Law) -> np.ndarray:
    return np.array([not output.is_known for output in family.outputs], bool)


def _compute_scores(family: Law, raw: Raw, y: Targets, where: Mask = None) -> tuple[PerRow, Raw]:
    """The loss, and its gradient by the raw outputs that are predicted."""
    loss, gradient = compute_row_gradients(family.score, raw, y, where)
    return loss, jnp.where(jnp.broadcast_to(_select_predicted(family), raw.shape), gradient, 0)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _integrate_information(
    family: Law, sample_count: int, raw: Raw, key: Array | None
) -> Information:
    """The mean outer product of the score, over quadrature nodes or else over draws."""
    # A bijection leaves the score unchanged, and the latent scale keeps more digits.
    base = family
    while (latent := base.latent) is not None:
        base = latent.family

    def weigh_node(y: PerRow, weight: PerRow) -> tuple[PerRow, Raw]:
        loss, score = _compute_scores(base, raw, y)
        return jnp.where(weight > 0, weight * jnp.exp(-loss), 0), score

    def weigh_draw(key: Array) -> tuple[PerRow, Raw]:
        loss, score = _compute_scores(base, raw, draw_factors(base, raw, key)[0])
        return jnp.ones_like(loss), score

    if (nodes := enumerate_nodes(base, base.unpack(raw))) is not None:
        return _average_products(weigh_node, raw, *nodes)
    if key is None:
        raise_unsupported(family, "exact Fisher information", ESTIMATE_HINT)
    return _average_products(weigh_draw, raw, jax.random.split(key, sample_count))


@_integrate_information.defjvp
def _reject_derivative(family: Law, *_: object) -> NoReturn:
    # The score jumps at a kink or a knot. Fixed nodes would miss how those points move.
    raise_unsupported(
        family,
        "derivative of its Fisher information, which is computed numerically",
        "Apply jax.lax.stop_gradient to the raw outputs first",
    )


def _average_products(
    weigh: Callable[..., tuple[PerRow, Raw]], raw: Raw, *tables: Array
) -> Information:
    def compute_product(*row: Array) -> Array:
        weight, score = weigh(*row)
        # The leading 1 sums the weights too. Dividing by them cancels the rule's own error.
        vector = jnp.concatenate([jnp.ones_like(weight)[..., None], score], -1)
        vector = jnp.where(weight[..., None] == 0, 0, jnp.sqrt(weight)[..., None] * vector)
        return vector[..., :, None] * vector[..., None, :]

    width = raw.shape[-1] + 1
    zeros = lax.broadcast_in_dim(
        jnp.zeros_like(raw.sum(-1)), (*raw.shape[:-1], width, width), range(raw.ndim - 1)
    )
    sums = sum_terms(compute_product, zeros, *tables)
    return sums[..., 1:, 1:] / sums[..., :1, :1]
