"""The Dirichlet family."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxnll.checks import Shape, check_count
from jaxnll.families import numerical, parameters
from jaxnll.families.arrays import Raw
from jaxnll.families.distributions.beta import Beta
from jaxnll.families.law import Offers
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import SHARES
from jaxnll.families.validation import Fault
from jaxnll.special import sampling
from jaxnll.special.batching import map_flattened
from jaxnll.special.divergences import compute_dirichlet_kl, compute_log_ratios
from jaxnll.special.elementary import HALF_LOG_2PI, deviance, log_softmax
from jaxnll.special.normalisers import stirling
from jaxnll.special.xla_cpu import make_column_index, max_along_axis, sum_along_axis

# Shares that were rounded when they were recorded may miss a sum of 1 by this much.
SUM_TOLERANCE = 1e-3


class Dirichlet(Parametric):
    """K shares that sum to 1: Σ log Γ(aₖ) - log Γ(Σ aₖ) - Σ (aₖ - 1) log yₖ.

    Raw outputs: K log concentrations, log aₖ. Predictions for each share are those of its beta law.

    Attributes:
        dimension: K. Targets have shape `(*batch, K)`.
        concentration: The positive aₖ, `(K,)`.

    >>> flat = Dirichlet(3).of(concentration=jnp.ones(3))
    >>> round(float(flat.nll(jnp.array([0.2, 0.3, 0.5]))), 4)
    -0.6931
    """

    dimension: int
    concentration: parameters.Setting = parameters.declare(
        parameters.POSITIVE,
        width=lambda family: family.dimension,
        narrowing=lambda log_factor: 2 * log_factor,
    )
    support = SHARES

    def __post_init__(self) -> None:
        check_count(self.dimension, 2, "Dirichlet's number of shares")
        super().__post_init__()

    @property
    def event_shape(self) -> Shape:
        return (self.dimension,)

    @property
    def offers(self) -> Offers:
        return Beta().offers

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        mean = y.mean(0)
        total = (mean * (1 - mean)).sum() / (parameters.spread(y) ** 2).sum()
        return {"concentration": mean * total}

    def faults(self, y: np.ndarray) -> list[Fault]:
        invalid = np.abs(y.sum(-1) - 1) > SUM_TOLERANCE
        return [
            Fault(invalid, "shares that sum to 1", "divide each row by its sum"),
            *super().faults(y),
        ]

    def guarded_loss(self, p: Values, y: Array) -> Array:
        astray = jnp.abs(sum_along_axis(y)[..., 0] - 1) > SUM_TOLERANCE
        loss = super().guarded_loss(p, y)
        return jnp.where(astray & ~jnp.isnan(loss), jnp.inf, loss)

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        return _compute_loss_and_gradient(p, jnp.log(jnp.where(y == 0, 1, y)), y == 0)

    def draw(self, p: Values, key: Array) -> Array:
        return SHARES.inside(jnp.exp(_draw_logs(p, key)))

    def draw_scored(self, raw: Raw, key: Array) -> tuple[Array, Array]:
        p = self.unpack(raw)
        log_y = _draw_logs(p, key)
        loss = _compute_loss_and_gradient(p, log_y, jnp.zeros_like(log_y, bool))[0]
        return SHARES.inside(jnp.exp(log_y)), loss

    def map_marginals(
        self, function: Callable[..., PyTree], raw: Array, *arguments: PyTree
    ) -> PyTree:
        return function(Beta(), self._marginal_raw(raw), *arguments)

    def _marginal_raw(self, raw: Array) -> Array:
        log_total, log_means, means = _compute_total_and_means(self.unpack(raw))
        # One minus the largest mean would cancel, so the others are added up.
        largest = make_column_index(means) == means.argmax(-1, keepdims=True)
        others = jnp.where(largest, sum_along_axis(jnp.where(largest, 0, means)), 1 - means)
        return jnp.stack([log_means - jnp.log(others), log_total + jnp.zeros_like(means)], -1)

    def mode_of(self, p: Values) -> Array:
        # A concentration of 1 or less puts the peak on the face where its share is 0.
        excess = jnp.maximum(jnp.expm1(p.log_concentration), 0)
        total = sum_along_axis(excess)
        tops = p.log_concentration == p.log_concentration.max(-1, keepdims=True)
        flat = (p.log_concentration == 0).all(-1, keepdims=True)
        corner = make_column_index(tops) == tops.argmax(-1, keepdims=True)
        edge = jnp.where(flat, 1 / self.dimension, corner)
        return jnp.where(total > 0, excess / jnp.where(total > 0, total, 1), edge)

    def entropy_of(self, p: Values) -> Array:
        # The loss at the mean, corrected by E log y - log E y.
        log_total, _, means = _compute_total_and_means(p)
        each, whole = (
            (stirling(log)[1] - 0.5) * jnp.exp(-log) for log in (p.log_concentration, log_total)
        )
        return self.loss(p, means) - (jnp.expm1(p.log_concentration) * (each - whole)).sum(-1)

    def kl_of(self, q: Values, p: Values) -> Array:
        (log_total, log_q, means), log_p = (
            _compute_total_and_means(q),
            _compute_total_and_means(p)[1],
        )
        differences = p.log_concentration - q.log_concentration
        log_ratios = compute_log_ratios(log_q, log_p, differences)
        # Each share gives the same ratio of the totals, and the largest gives it most accurately.
        log_total_ratio = (lax.stop_gradient(means) * (differences - log_ratios)).sum(-1)
        return compute_dirichlet_kl(log_total[..., 0], log_total_ratio, log_q, log_p, log_ratios)


def _compute_loss_and_gradient(p: Values, log_y: Array, zero: Array) -> tuple[Array, Gradient]:
    # Stirling's formula takes the large terms out of each log Γ, and they cancel on paper.
    log_total, log_means, means = _compute_total_and_means(p)
    whole, by_total = map_flattened(stirling, log_total)
    each, gradient = map_flattened(
        _compute_share_terms, p.log_concentration, log_means, means, by_total, log_y, zero
    )
    loss = sum_along_axis(each) - whole + log_total / 2 - HALF_LOG_2PI
    return loss[..., 0], (gradient,)


def _compute_share_terms(
    log_shapes: Array, log_means: Array, means: Array, by_total: Array, log_y: Array, zero: Array
) -> tuple[Array, Array]:
    """Each share's term of the loss, and the derivative by its log concentration."""
    shapes, log_ratios = jnp.exp(log_shapes), log_y - log_means
    excess = jnp.exp(log_ratios) - 1
    misfit = deviance(shapes, excess, shapes * excess, log_ratios)
    remainder, by_own = stirling(log_shapes)
    each = misfit + remainder - log_shapes / 2 + HALF_LOG_2PI + log_y
    gradient = by_own - 0.5 - means * (by_total - 0.5) - shapes * log_ratios
    return numerical.apply_limit_at_zero(~zero, log_shapes, log_means, each), jnp.where(
        zero, 0, gradient
    )


def _draw_logs(p: Values, key: Array) -> Array:
    return log_softmax(p.log_concentration + sampling.log_gamma_ratio(key, p.log_concentration))


def _compute_total_and_means(p: Values) -> tuple[Array, Array, Array]:
    """The log of the total concentration, and the mean shares with their logs."""
    top = lax.stop_gradient(max_along_axis(p.log_concentration))
    weights = jnp.exp(p.log_concentration - top)
    # The leading 1 is kept out of the sum, so that a mean near 1 keeps the digits of its log.
    leads = (p.log_concentration == top).astype(top.dtype)
    others = sum_along_axis(weights - leads) + (sum_along_axis(leads) - 1)
    log_sum = jnp.log1p(others)
    return top + log_sum, p.log_concentration - top - log_sum, weights / (1 + others)
