"""Monte Carlo estimates of entropy and KL divergence, with unbiased derivatives of every order.

Continuous values carry their own derivative. Discrete choices add the score-function term.
"""

from collections.abc import Callable
from itertools import count

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from jaxnll.families.arrays import PerRow, Raw, Targets, sum_factors
from jaxnll.families.law import Law


def map_factors_with_keys(
    family: Law, function: Callable[..., PyTree], raw: Raw, key: Array | None
) -> Targets:
    """`function(factor, raw, key)` for each factor, with a key of its own."""
    keys = (None if key is None else jax.random.fold_in(key, number) for number in count())
    return family.map_factors(lambda factor, raw: function(factor, raw, next(keys)), raw)


def draw_factors(family: Law, raw: Raw, key: Array) -> tuple[Targets, PerRow, PerRow]:
    """`Law.draw_with_choices` for a family of any number of factors."""
    losses, choice_losses = [], []

    def draw_factor(factor: Law, raw: Raw, key: Array) -> Targets:
        y, loss, choice_loss = _draw_unrounded(factor, raw, key)
        losses.append(loss)
        choice_losses.append(choice_loss)
        return y

    y, rank = map_factors_with_keys(family, draw_factor, raw, key), raw.ndim - 1
    return y, sum_factors(losses, rank), sum_factors(choice_losses, rank)


def _draw_unrounded(family: Law, raw: Raw, key: Array) -> tuple[Targets, PerRow, PerRow]:
    if (latent := family.latent) is None or family.target.has_atom:
        return family.draw_with_choices(raw, key)
    x, loss, choice_loss = _draw_unrounded(latent.family, raw, key)
    loss += sum_factors(latent.bijection.log_jacobian(x), loss.ndim)
    return family.support.inside(latent.bijection.forward(x)), loss, choice_loss


def estimate_entropy(family: Law, raw: Raw, key: Array, sample_count: int) -> PerRow:
    """The mean loss of `sample_count` draws for each row."""
    _, losses, choice_losses = draw_factors(family.uncensored, _repeat(raw, sample_count), key)
    return _average_draws(losses, choice_losses, loss_sign=1)


def estimate_kl(q: Law, q_raw: Raw, p: Law, p_raw: Raw, key: Array, sample_count: int) -> PerRow:
    """The mean log density ratio of the draws that `estimate_entropy` takes from q."""
    q, p = q.uncensored, p.uncensored
    q_raw, p_raw = _repeat(q_raw, sample_count), _repeat(p_raw, sample_count)
    y, _, choice_losses = draw_factors(q, q_raw, key)
    # Both score the same rounded draws, so that the estimate is 0 where they agree.
    return _average_draws(p.score(p_raw, y) - q.score(q_raw, y), choice_losses, loss_sign=-1)


def _repeat(raw: Raw, sample_count: int) -> Raw:
    # With the samples last, a row's draws do not depend on the row count.
    return jnp.broadcast_to(raw[..., None, :], (*raw.shape[:-1], sample_count, raw.shape[-1]))


def _average_draws(
    values: Float[Array, "*batch samples"],
    choice_losses: Float[Array, "*batch samples"],
    loss_sign: int,
) -> PerRow:
    """The mean of `values`, weighted by likelihood ratios that equal 1 but have a derivative.

    Each draw's baseline is the mean of the other draws, so it adds no bias. `values` holds
    `loss_sign` times the draws' own loss, whose derivative by a choice is noise with mean 0.
    Shifting the baseline by that sign cancels the noise.
    """
    is_finite = jnp.isfinite(values) & jnp.isfinite(choice_losses)
    finite_values, choice_losses = (jnp.where(is_finite, a, 0) for a in (values, choice_losses))
    others = finite_values.sum(-1, keepdims=True) - finite_values
    baselines = lax.stop_gradient(others / max(values.shape[-1] - 1, 1)) - loss_sign
    excess_ratios = jnp.expm1(lax.stop_gradient(choice_losses) - choice_losses)
    return (values + excess_ratios * (finite_values - baselines)).mean(-1)
