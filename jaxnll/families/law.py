"""The mathematics of a family: its hooks, and the guards that every loss passes through.

A hook takes `p`, which is what `unpack` returns. Its other arguments have the batch shape and the
type of `p.like`, and so has its result. It must work under `jit` and `vmap`, and be differentiable.
"""

from abc import abstractmethod
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxnll.checks import append_axes, broadcast_mask
from jaxnll.families.arrays import Mask, PerRow, Raw, Targets, sum_factors
from jaxnll.families.bijections import Bijection
from jaxnll.families.known import Known
from jaxnll.families.layout import Layout, Unpacked, bind_known, raise_unsupported
from jaxnll.special.batching import score_in_blocks
from jaxnll.special.roots import QuantileBracket
from jaxnll.special.xla_cpu import detach_rows, max_along_axis, prevent_fusion

# "cdf" brings the log tails, the hazard, quantiles and the CRPS.
Offer = Literal["sample", "mean", "variance", "mode", "cdf", "entropy", "kl", "decide"]
Offers = frozenset[Offer]
_OWN_HOOK = "A family of your own needs a `{}` method for that"
ESTIMATE_HINT = "Ask for an estimate with key= and samples="


class Latent(NamedTuple):
    """A target as the bijection of another family's, which has the same raw outputs."""

    family: Law
    bijection: Bijection


class Law[P: Unpacked](Layout[P]):
    """The part of a `Family` that computes."""

    @property
    @abstractmethod
    def offers(self) -> Offers:
        """The predictions that it makes. `check_family` holds it to each of them."""

    # The loss.

    @abstractmethod
    def loss(self, p: P, y: Targets) -> PerRow:
        """The negative log-likelihood, with every constant, of targets that `scored` allows."""

    def guarded_loss(self, p: P, y: Targets) -> PerRow:
        """The loss of any target: +inf, with gradient 0, outside the support."""
        whole = not jnp.issubdtype(y.dtype, jnp.floating)
        y = y.astype(p.like.dtype)
        outside = self.scored.excludes(y, whole)
        loss = self.loss(p, jnp.where(outside, self.support.inner, y))
        return jnp.where(
            max_along_axis(outside)[..., 0] if y.ndim > loss.ndim else outside, jnp.inf, loss
        )

    def subtract_losses(self, p: P, y: PerRow, anchor: PerRow) -> PerRow:
        """The loss of `y` minus that of `anchor`. A count can avoid the cancellation in a tail."""
        return self.guarded_loss(p, y) - self.guarded_loss(p, anchor)

    def score(self, raw: Raw, y: Targets, where: Mask = None) -> PerRow:
        """`guarded_loss` from raw outputs. What `where` drops adds 0 to value and gradient."""
        if where is None:
            return self.guarded_loss(self.unpack(raw), y)
        mask = broadcast_mask(where, raw.shape[:-1])
        y = y if jnp.issubdtype(y.dtype, jnp.signedinteger) else y.astype(raw.dtype)
        y = jnp.where(append_axes(mask, y.ndim), y, jnp.asarray(self.support.inner).astype(y.dtype))
        return jnp.where(mask, self.score(detach_rows(raw, mask), y), 0)

    def _score_batch(self, raw: Raw, y: Targets, where: Mask) -> PerRow:
        """`score` of a whole batch, however large."""
        return score_in_blocks(self.score, raw, y, where)

    # The cdf of a single value, and what follows from it.

    def log_tails(self, p: P, y: PerRow) -> tuple[PerRow, PerRow]:
        """log P(Y ≤ y) and log P(Y > y), for y in the support and below its top."""
        raise_unsupported(
            self, "cdf", "A family needs a scalar target and a `log_tails` method for that"
        )

    def ends(self, p: P) -> tuple[PerRow | float, PerRow | float]:
        """The quantiles at 0 and 1. Where they differ by row, `loss` and `log_tails` guard them."""
        if self.support.circular:
            return self.mean_of(p) - jnp.pi, self.mean_of(p) + jnp.pi
        return self.support.low, self.support.high

    @abstractmethod
    def cdf_of(self, p: P, y: PerRow) -> PerRow:
        """P(Y ≤ y), for any y."""

    @abstractmethod
    def log_mass(self, p: P, low: PerRow, high: PerRow) -> PerRow:
        """log P(low < Y ≤ high), for any ends; -inf, with gradient 0, where that is empty."""

    @abstractmethod
    def quantile_of(self, p: P, q: PerRow) -> PerRow:
        """The least y with cdf(y) ≥ q, for q strictly between 0 and 1."""

    def quantile_search(self, p: P, q: PerRow) -> QuantileBracket | None:
        """A cheap guess at that quantile and bounds on it, for the solver to start from."""
        return None

    @abstractmethod
    def landmarks(self, p: P) -> Float[Array, " marks *batch"]:
        """Increasing points that span nearly all the mass, between which the density is smooth."""

    def list_breakpoints(self, p: P) -> Float[Array, " marks *batch"]:
        """`landmarks` with none left out for speed, for an integrand that jumps at a kink."""
        return self.landmarks(p)

    @abstractmethod
    def crps_of(self, p: P, y: PerRow) -> PerRow:
        """∫ (cdf(x) - 1[x ≥ y])² dx, for finite y between the `ends`."""

    def mean_distance(self, p: P, other: P) -> PerRow | None:
        """E|X - Y| for independent draws from two members, where a formula exists."""
        return None

    # Draws.

    @abstractmethod
    def draw(self, p: P, key: Array) -> Targets:
        """One target per row. A continuous one carries the gradient of its parameters."""

    @property
    def latent(self) -> Latent | None:
        """A scale on which draws keep their digits, where targets round onto an end."""
        return None

    def draw_scored(self, raw: Raw, key: Array) -> tuple[Targets, PerRow]:
        """A draw, and the loss that it had before it was rounded."""
        if (latent := self.latent) is None:
            y = self.draw(self.unpack(raw), key)
            return y, self.score(raw, y)
        x, loss = latent.family.draw_scored(raw, key)
        log_jacobian = sum_factors(latent.bijection.log_jacobian(x), loss.ndim)
        return self.support.inside(latent.bijection.forward(x)), loss + log_jacobian

    def draw_with_choices(self, raw: Raw, key: Array) -> tuple[Targets, PerRow, PerRow]:
        """`draw_scored`, and the loss of the choices whose derivative the draw does not carry.

        An estimate differentiates that loss for its score-function term. It is 0 for a
        reparameterised draw, and the whole loss for a draw that is held constant.
        """
        if self.target.has_atom:
            return draw_detached(self, raw, key)
        y, loss = self.draw_scored(raw, key)
        return y, loss, jnp.zeros_like(loss)

    # Summaries.

    def mean_of(self, p: P) -> PerRow:
        """The mean, which may be infinite, or NaN if undefined; for angles, the mean direction."""
        raise_unsupported(self, "formula for its mean", _OWN_HOOK.format("mean_of"))

    def variance_of(self, p: P) -> PerRow:
        """The variance; for angles, 1 minus the mean resultant length."""
        raise_unsupported(self, "formula for its variance", _OWN_HOOK.format("variance_of"))

    def mode_of(self, p: P) -> Targets:
        """The target with the least loss."""
        raise_unsupported(self, "formula for its mode", _OWN_HOOK.format("mode_of"))

    def entropy_of(self, p: P) -> PerRow:
        """The mean loss of its own draws."""
        raise_unsupported(self, "closed-form entropy", ESTIMATE_HINT)

    def kl_of(self, q: P, p: P) -> PerRow:
        """KL(q ‖ p) between two members with the same support."""
        raise_unsupported(self, "closed-form KL divergence", ESTIMATE_HINT)

    def local_kl_of(self, raw: Raw, step: Raw) -> PerRow | None:
        """KL(raw ‖ raw + step) to second order in `step`, where a formula exists.

        Its Hessian by `step` is the Fisher information.
        """
        return None

    def log_probs(self, p: P) -> Float[Array, "*batch classes"]:
        """The log probability of each class."""
        raise_unsupported(self, "classes to decide between", "Use `mean`, `median` or `mode`")


@jax.jit
def compute_losses(family: Law, raw: Raw, y: Targets, where: Mask, known: Known | None) -> PerRow:
    """`family.score` of aligned arguments, as the back end runs it fastest."""
    return prevent_fusion(family.bound._score_batch(bind_known(family, raw, known), y, where))


def draw_detached(family: Law, raw: Raw, key: Array) -> tuple[Targets, PerRow, PerRow]:
    """`family.draw_with_choices`, where the whole draw counts as a choice."""
    y = family.draw(family.unpack(jax.lax.stop_gradient(raw)), key)
    loss = family.score(raw, y)
    return y, loss, loss
