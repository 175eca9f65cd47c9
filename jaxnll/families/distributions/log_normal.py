"""The log-normal family."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erf, ndtr
from jax.typing import ArrayLike

from jaxnll.families import parameters
from jaxnll.families.bijections import Exp
from jaxnll.families.distributions.normal import Normal
from jaxnll.families.law import Latent
from jaxnll.families.layout import get_settings
from jaxnll.families.parametric import Parametric, Values
from jaxnll.families.support import POSITIVE

_LOG_FAMILY = Normal()


class LogNormal(Parametric):
    """Positive targets whose log is normal: ½ log 2πσ² + (log y - loc)² / 2σ² + log y.

    Raw outputs: loc and log variance of log y.

    Attributes:
        loc: The mean of log y.
        scale: σ, the standard deviation of log y.
    """

    loc: parameters.Setting = parameters.declare(
        parameters.REAL,
        start=lambda y: np.log(y).mean(),
        unit=lambda y: parameters.spread(np.log(y)),
        location="log",
    )
    scale: parameters.Setting = parameters.scale(power=2)
    support = POSITIVE

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        return {"scale": parameters.spread(np.log(y))}

    def loss(self, p: Values, y: Array) -> Array:
        log_y = jnp.log(jnp.where(y == 0, 1, y))
        return jnp.where(y == 0, jnp.inf, _LOG_FAMILY.loss(p, log_y) + log_y)

    def draw(self, p: Values, key: Array) -> Array:
        return jnp.exp(_LOG_FAMILY.draw(p, key))

    @property
    def latent(self) -> Latent:
        return Latent(Normal(**get_settings(self)), Exp())

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return _LOG_FAMILY.log_tails(p, jnp.log(y))

    def quantile_of(self, p: Values, q: Array) -> Array:
        return jnp.exp(_LOG_FAMILY.quantile_of(p, q))

    def mean_of(self, p: Values) -> Array:
        return jnp.exp(p.loc + p.scale**2 / 2)

    def mode_of(self, p: Values) -> Array:
        return jnp.exp(p.loc - p.scale**2)

    def variance_of(self, p: Values) -> Array:
        return self.mean_of(p) ** 2 * jnp.expm1(p.scale**2)

    def crps_of(self, p: Values, y: Array) -> Array:
        z = (jnp.log(jnp.where(y == 0, 1, y)) - p.loc) / p.scale
        below = jnp.where(y == 0, 0, ndtr(z - p.scale))
        return y * erf(z * 0.5**0.5) + 2 * self.mean_of(p) * (ndtr(-p.scale * 0.5**0.5) - below)

    def entropy_of(self, p: Values) -> Array:
        return _LOG_FAMILY.entropy_of(p) + p.loc

    def kl_of(self, q: Values, p: Values) -> Array:
        return _LOG_FAMILY.kl_of(q, p)
