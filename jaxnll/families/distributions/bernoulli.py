"""The Bernoulli family."""

import jax.numpy as jnp
from jax import Array

from jaxnll.families import parameters
from jaxnll.families.base import Mix
from jaxnll.families.distribution import Distribution
from jaxnll.families.distributions.finite import Finite
from jaxnll.families.parametric import Gradient, Values
from jaxnll.families.support import Support, up_to
from jaxnll.special.elementary import log_sigmoids, multiply_no_nan, sigmoids

_PROBABILITY = Support(
    "0, 1 or a probability between them", 0, 1, hint="for more classes use Categorical"
)


class Bernoulli(Finite):
    """Yes or no, by binary cross-entropy: -y log p - (1 - y) log(1 - p).

    Raw output: logit p. A target may be a probability.

    Attributes:
        probs: The probability of 1.
    """

    probs: parameters.Setting = parameters.probability()
    support = up_to(1)

    @property
    def scored(self) -> Support:
        return _PROBABILITY

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        (log_yes, log_no), (yes, no) = log_sigmoids(p.logit_probs), sigmoids(p.logit_probs)
        return -multiply_no_nan(y, log_yes) - multiply_no_nan(1 - y, log_no), (
            (1 - y) * yes - y * no,
        )

    def log_probs(self, p: Values) -> Array:
        return jnp.stack(log_sigmoids(p.logit_probs)[::-1], -1)

    def subtract_logits(self, q: Values, p: Values) -> Array:
        return jnp.stack([q.like, p.logit_probs - q.logit_probs], -1)

    def pool(self, log_weights: Array, raw: Array, mix: Mix) -> Distribution:
        return Distribution(Bernoulli(), jnp.diff(self._pool_log_probs(log_weights, raw)))
