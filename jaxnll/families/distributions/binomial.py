"""The binomial family."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnll.checks import append_axes, check_count
from jaxnll.families import numerical, parameters
from jaxnll.families.distributions.bernoulli import Bernoulli
from jaxnll.families.known import KNOWN, Known, ParameterSource
from jaxnll.families.layout import check_known_names
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.policy import Origin
from jaxnll.families.support import COUNT, Support, up_to
from jaxnll.families.validation import Fault
from jaxnll.special.elementary import (
    HALF_LOG_2PI,
    deviance,
    log_sigmoids,
    multiply_no_nan,
    sigmoids,
)
from jaxnll.special.incomplete import beta_tails
from jaxnll.special.normalisers import stirling_from_one
from jaxnll.special.roots import QuantileBracket
from jaxnll.special.sharding import get_spec, make_out_sharding

# Up to here the textbook formula loses no digit that matters, and is faster.
MAX_DIRECT_TRIALS = 32
TRIALS = parameters.REAL._replace(
    wording="a whole number, 0 or more", allows=lambda n: ~COUNT.refuses(n)
)


class Binomial(Parametric):
    """Successes out of n trials: -log C(n, y) - y log p - (n - y) log(1 - p). Raw output: logit p.

    `Binomial(KNOWN)` takes each row's number of trials from `known={"trials": n}`.

    Attributes:
        trials: The number of trials n, or `KNOWN`.
        probs: Each trial's probability of success.
    """

    trials: int | ParameterSource = parameters.given(TRIALS)
    probs: parameters.Setting = parameters.probability()

    def __post_init__(self) -> None:
        if not isinstance(self.trials, ParameterSource):
            hint = "If it differs by row, use Binomial(jaxnll.KNOWN)."
            check_count(self.trials, 1, "Binomial's number of trials", hint)
        super().__post_init__()

    @property
    def support(self) -> Support:
        return COUNT if isinstance(self.trials, ParameterSource) else up_to(self.trials)

    def ends(self, p: Values) -> tuple[float, Array]:
        return 0, p.trials

    def ruled_out(self, start: np.ndarray, end: np.ndarray, known: Known) -> list[Fault]:
        if self.trials is not KNOWN:
            return []
        return [
            Fault(
                start > append_axes(known["trials"], start.ndim),
                "at most the row's number of trials",
            )
        ]

    def origin(self, y: np.ndarray, known: Known | None = None) -> Origin:
        if self.trials is not KNOWN:
            return super().origin(y, known)
        check_known_names(self, known)
        trials = np.where(np.isnan(y), 0, (known or {})["trials"])
        # The share of all trials that succeeded, as a probability in each row.
        fraction = np.nansum(y) / max(trials.sum(), 1)
        single_trial = Bernoulli(probs=self.probs)
        return single_trial.origin(np.where(np.isnan(y), y, fraction), known)

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        return {"probs": (y.sum() + 0.5) / (self.support.high * len(y) + 1)}

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        too_many = y > p.trials
        loss, residual = self._compute_loss_and_residual(p, jnp.where(too_many, 0, y))
        return jnp.where(too_many, jnp.inf, loss), (p.like, jnp.where(too_many, 0, residual))

    def _compute_loss_and_residual(self, p: Values, y: Array) -> tuple[Array, Array]:
        n = p.trials
        edge = (y == 0) | (y == n)
        probs, log_probs = sigmoids(p.logit_probs), log_sigmoids(p.logit_probs)
        residual = jnp.where(p.logit_probs < 0, n * probs[0] - y, n - y - n * probs[1])
        if (max_trials := self.support.high) <= MAX_DIRECT_TRIALS:
            coefficients = [math.comb(int(max_trials), k) for k in range(int(max_trials) + 1)]
            log_coefficients = jnp.asarray(list(map(math.log, coefficients)), y.dtype)
            loss = -multiply_no_nan(y, log_probs[0]) - multiply_no_nan(n - y, log_probs[1])
            return loss - log_coefficients.at[y.astype(jnp.int32)].get(
                mode="clip", out_sharding=make_out_sharding(*get_spec(y))
            ), residual
        successes, failures = jnp.where(edge, 1, y), jnp.where(edge, 1, n - y)
        log_successes, log_failures = jnp.log(successes), jnp.log(failures)
        log_n = jnp.log(jnp.maximum(n, 1))
        total_deviance = deviance(
            successes, residual / successes, residual, log_n + log_probs[0] - log_successes
        )
        total_deviance += deviance(
            failures, -residual / failures, -residual, log_n + log_probs[1] - log_failures
        )
        of_successes, of_failures, of_n = (
            stirling_from_one(1 / count)[0] for count in (successes, failures, jnp.maximum(n, 1))
        )
        norm = of_successes + of_failures - of_n
        loss = total_deviance + norm + (log_successes + log_failures - log_n) / 2 + HALF_LOG_2PI
        return jnp.where(
            edge, -multiply_no_nan(n, jnp.where(y == 0, *log_probs[::-1])), loss
        ), residual

    def subtract_losses(self, p: Values, y: Array, anchor: Array) -> Array:
        logit = jnp.log1p(anchor) - jnp.log1p(jnp.maximum(p.trials - anchor, 0))
        centred = Values(Binomial, [p.trials, logit])
        return numerical.subtract_tilted_losses(self, centred, p.logit_probs - logit, y, anchor)

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        certain = y >= p.trials
        left = jnp.where(certain, 1, p.trials - y)
        log_sf, log_cdf = beta_tails(jnp.log((y + 1) / left), jnp.log1p(y + left), p.logit_probs)
        return jnp.where(certain, 0, log_cdf), jnp.where(certain, -jnp.inf, log_sf)

    def quantile_search(self, p: Values, q: Array) -> QuantileBracket:
        return numerical.bracket_count_quantile(
            self, p, q, (1 - 2 * p.probs) / jnp.sqrt(self.variance_of(p))
        )

    def mean_of(self, p: Values) -> Array:
        return p.trials * p.probs

    def variance_of(self, p: Values) -> Array:
        success, failure = sigmoids(p.logit_probs)
        return p.trials * success * failure

    def mode_of(self, p: Values) -> Array:
        return jnp.minimum(jnp.floor((p.trials + 1) * p.probs), p.trials)

    def entropy_of(self, p: Values) -> Array:
        return numerical.compute_count_entropy(
            self, Values(Binomial, [p.trials, -jnp.abs(p.logit_probs)])
        )

    def kl_of(self, q: Values, p: Values) -> Array:
        # Between different numbers of trials there is no formula.
        return jnp.where(q.trials == p.trials, q.trials * Bernoulli().kl_of(q, p), jnp.nan)
