"""The Tweedie family."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnll.families import numerical, parameters
from jaxnll.families.parametric import Parametric, Values
from jaxnll.families.support import NON_NEGATIVE
from jaxnll.special import sampling
from jaxnll.special.compound import compound_tails, log_series
from jaxnll.special.elementary import HALF_LOG_2PI, exp_remainder, log1mexp, sigmoids
from jaxnll.special.incomplete import gamma_guess
from jaxnll.special.roots import QuantileBracket
from jaxnll.special.xla_cpu import define_gradient

POWER = parameters.Constraint(
    "strictly between 1 and 2 (1 is a scaled Poisson, and 2 is Gamma)",
    "logit_",
    lambda logit: 1 + jax.nn.sigmoid(logit),
    lambda xp, power: xp.log(power - 1) - xp.log(2 - power),
    lambda power: (power > 1) & (power < 2),
)


class Tweedie(Parametric):
    """Amounts that are often exactly 0, such as claims, with variance dispersion · mean^power.

    y is the sum of a Poisson number of gamma terms. With p the power, their mean number is
    λ = mean^(2 - p) / (dispersion · (2 - p)) and each has shape α = (2 - p) / (p - 1), so
    P(y = 0) = exp(-λ), and above 0 the density is Σⱼ Poisson(j; λ) Gamma(y; jα, mean / λα).

    Raw outputs: log mean, log dispersion, logit (power - 1). Pass the log of an exposure as the
    offset. `Tweedie(power=1.5)` fixes the power.

    Attributes:
        mean: The mean, above 0.
        dispersion: The factor on the variance, above 0.
        power: p, strictly between 1 and 2.

    >>> round(float(Tweedie().of(mean=1.0, dispersion=1.0, power=1.5).nll(0.0)), 4)
    2.0
    """

    mean: float | None = parameters.size()
    dispersion: float | None = parameters.positive()
    # Near a power of 1 the density is a comb, whose teeth could close in on rounded targets.
    power: float | None = parameters.declare(POWER, start=lambda y: 1.5, least=-3.0)
    support = NON_NEGATIVE
    atoms = (0.0,)

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        mean = y.mean() or 0.5 / len(y)
        power = self.power if isinstance(self.power, float) else 1.5
        return {"dispersion": (y.var() or mean**2) / mean**power}

    def loss(self, p: Values, y: Array) -> Array:
        log_rate, log_ratio, log_shape = (
            _compute_log_rate(p),
            _compute_log_ratio(p, y),
            -p.logit_power,
        )
        past_one, to_two = sigmoids(p.logit_power)
        log_peak = log_rate + to_two * log_ratio
        # The deviance over twice the dispersion, as two terms that do not cancel.
        misfit = jnp.exp(log_peak) * exp_remainder(-to_two * log_ratio)
        misfit += jnp.exp(log_peak + log_shape) * exp_remainder(past_one * log_ratio)
        series = define_gradient(log_series)((log_peak, log_shape), None)
        log_y = jnp.log(jnp.where(y == 0, 1, y))
        positive = misfit - series + log_y + 2 * HALF_LOG_2PI - log_shape / 2
        return jnp.where(y == 0, jnp.exp(log_rate), positive)

    def draw(self, p: Values, key: Array) -> Array:
        # The number of terms has no derivative, so the cdf must give that of the total.
        return numerical.reparameterize_draws(
            self, p, self._draw_total(jax.lax.stop_gradient(p), key)
        )

    def _draw_total(self, p: Values, key: Array) -> Array:
        count_key, size_key = jax.random.split(key)
        count = sampling.poisson(count_key, _compute_log_rate(p))
        log_count = jnp.log(jnp.maximum(count, 1))
        noise = sampling.log_gamma_ratio(size_key, log_count - p.logit_power)
        total = jnp.exp(p.log_mean + log_count - _compute_log_rate(p) + noise)
        return jnp.where(count == 0, 0, jnp.maximum(total, float(jnp.finfo(total.dtype).tiny)))

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        below, above = compound_tails(
            _compute_log_rate(p), -p.logit_power, _compute_log_ratio(p, y)
        )
        log_zero = -jnp.exp(_compute_log_rate(p))
        return jnp.where(y == 0, log_zero, below), jnp.where(y == 0, log1mexp(log_zero), above)

    def quantile_search(self, p: Values, q: Array) -> QuantileBracket:
        rate = jnp.exp(_compute_log_rate(p))
        is_zero = q <= jnp.exp(-rate)
        level = jnp.where(is_zero, 0.5, (q - jnp.exp(-rate)) / -jnp.expm1(-rate))
        guess = jnp.where(is_zero, 0, _guess_positive_quantile(p, level))
        return QuantileBracket(guess, 0, jnp.where(is_zero, 0, jnp.inf))

    def landmarks(self, p: Values) -> Array:
        marks = numerical.approximate_landmarks(partial(_guess_positive_quantile, p), p.like)
        return jnp.concatenate([p.like[None], marks])

    def mean_of(self, p: Values) -> Array:
        return p.mean

    def variance_of(self, p: Values) -> Array:
        return jnp.exp(p.log_dispersion + p.power * p.log_mean)


def _compute_log_ratio(p: Values, y: Array) -> Array:
    """log(y / mean), with a placeholder of 0 where y is 0."""
    return jnp.where(y == 0, 0, jnp.log(jnp.where(y == 0, 1, y)) - p.log_mean)


def _compute_log_rate(p: Values) -> Array:
    """The log of the mean number of terms."""
    to_two = sigmoids(p.logit_power)[1]
    # An exposure of 0 makes the log mean -inf, whose product would have a gradient of NaN.
    log_mean = jnp.where(p.log_mean == -jnp.inf, -1e30, p.log_mean)
    return to_two * log_mean - p.log_dispersion + jax.nn.softplus(p.logit_power)


def _guess_positive_quantile(p: Values, q: Array) -> Array:
    """Roughly a quantile of the part above 0, from the gamma law with its mean and variance."""
    rate = jnp.exp(_compute_log_rate(p))
    positive = -jnp.expm1(-rate)
    relative_variance = positive * (1 + jnp.exp(p.logit_power)) / rate - jnp.exp(-rate)
    return p.mean / positive * jnp.exp(gamma_guess(-jnp.log(relative_variance), q))
