"""What families over a few numbered classes share."""

from abc import abstractmethod

import jax.numpy as jnp
from jax import Array, lax

from jaxnll.families.parametric import Parametric, Values
from jaxnll.special import sampling
from jaxnll.special.divergences import compute_discrete_kl, compute_log_ratios
from jaxnll.special.elementary import complete_tails, get_epsilon, log_sum_exp, multiply_no_nan
from jaxnll.special.xla_cpu import sum_along_axis


class Finite(Parametric):
    """A family over the classes 0 to K - 1. Every prediction follows from `log_probs`."""

    kind = "class"

    def _table(self, p: Values) -> tuple[Array, Array]:
        log_probs = self.log_probs(p)
        return log_probs, lax.broadcasted_iota(log_probs.dtype, log_probs.shape, log_probs.ndim - 1)

    def draw(self, p: Values, key: Array) -> Array:
        return self.quantile_of(p, sampling.uniform(key, p.like)).astype(jnp.int32)

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        log_probs, classes = self._table(p)
        within = classes <= y[..., None]
        below, above = (
            log_sum_exp(jnp.where(side, log_probs, -jnp.inf)) for side in (within, ~within)
        )
        return complete_tails(
            jnp.where(jnp.isnan(y), y, jnp.where(above < below, above, below)), above < below
        )

    def quantile_of(self, p: Values, q: Array) -> Array:
        totals = jnp.exp(self.log_probs(p)).cumsum(-1)
        level = q * totals[..., -1] * (1 - 2 * get_epsilon(q))
        return jnp.where(
            jnp.isnan(level),
            level,
            sum_along_axis((totals < level[..., None]).astype(q.dtype))[..., 0],
        )

    def mean_of(self, p: Values) -> Array:
        log_probs, classes = self._table(p)
        return (jnp.exp(log_probs) * classes).sum(-1)

    def variance_of(self, p: Values) -> Array:
        log_probs, classes = self._table(p)
        return (jnp.exp(log_probs) * (classes - self.mean_of(p)[..., None]) ** 2).sum(-1)

    def mode_of(self, p: Values) -> Array:
        return self.log_probs(p).argmax(-1).astype(jnp.int32)

    def crps_of(self, p: Values, y: Array) -> Array:
        log_probs, classes = self._table(p)
        cdf, before = jnp.exp(log_probs).cumsum(-1), jnp.clip(y[..., None] - classes, 0, 1)
        return (before * cdf**2 + (1 - before) * (1 - cdf) ** 2)[..., :-1].sum(-1)

    def entropy_of(self, p: Values) -> Array:
        log_probs = self.log_probs(p)
        return -multiply_no_nan(jnp.exp(log_probs), log_probs).sum(-1)

    @abstractmethod
    def subtract_logits(self, q: Values, p: Values) -> Array:
        """p's `log_probs` minus q's, up to a constant per row, accurate where the two are close."""

    def kl_of(self, q: Values, p: Values) -> Array:
        log_q, log_p = self.log_probs(q), self.log_probs(p)
        differences = self.subtract_logits(*lax.stop_gradient((q, p)))
        return compute_discrete_kl(log_q, log_p, compute_log_ratios(log_q, log_p, differences))

    def _pool_log_probs(self, log_weights: Array, raw: Array) -> Array:
        return log_sum_exp(log_weights[..., None] + self.log_probs(self.unpack(raw)), axis=0)
