"""The logistic family."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnll.families import parameters
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.special.elementary import log1p_exp, log_sigmoids, sigmoids
from jaxnll.special.xla_cpu import define_gradient

STANDARD_DEVIATION = math.pi / math.sqrt(3)


class Logistic(Parametric):
    """Real targets with exponential tails: log s + z + 2 log(1 + exp(-z)), for z = (y - loc) / s.

    Raw outputs: loc, log scale. Its cdf is σ(z), which makes it a cheap base for `Discretized`.

    Attributes:
        loc: The mean.
        scale: s, above 0. The standard deviation is πs / √3.

    >>> round(float(Logistic().of(loc=0.0, scale=1.0).nll(0.0)), 4)
    1.3863
    """

    loc: parameters.Setting = parameters.location()
    scale: parameters.Setting = parameters.scale()

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        return {"scale": parameters.spread(y) / STANDARD_DEVIATION}

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        rate = jnp.exp(-p.log_scale)
        z = (y - p.loc) * rate
        by_z = jnp.tanh(z / 2)
        return p.log_scale + _standard_loss(z), (-by_z * rate, 1 - by_z * z)

    def cdf_of(self, p: Values, y: Array) -> Array:
        return sigmoids((y - p.loc) / p.scale)[0]

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        return log_sigmoids((y - p.loc) / p.scale)

    def log_mass(self, p: Values, low: Array, high: Array) -> Array:
        return define_gradient(_log_mass_and_gradient)(p, (low, high))

    def quantile_of(self, p: Values, q: Array) -> Array:
        return p.loc + p.scale * (jnp.log(q) - jnp.log1p(-q))

    def mean_of(self, p: Values) -> Array:
        return p.loc

    mode_of = mean_of

    def variance_of(self, p: Values) -> Array:
        return (STANDARD_DEVIATION * p.scale) ** 2

    def crps_of(self, p: Values, y: Array) -> Array:
        return p.scale * (_standard_loss((y - p.loc) / p.scale) - 1)

    def local_kl_of(self, raw: Array, step: Array) -> Array:
        p, change = jax.jvp(self.unpack, (raw,), (step,))
        return (change.loc / p.scale) ** 2 / 6 + (3 + math.pi**2) / 18 * change.log_scale**2

    def entropy_of(self, p: Values) -> Array:
        return 2 + p.log_scale


def _log_mass_and_gradient(p: Values, ends: tuple[Array, Array]) -> tuple[Array, Gradient]:
    """σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which does not cancel."""
    low, high = ends
    rate, empty = jnp.exp(-p.log_scale), low >= high

    def standardised(end: Array, start: Array | float) -> Array:
        # An open end stands so far out that its exponential is 0, and no derivative is NaN.
        is_open = jnp.isinf(end)
        return jnp.where(is_open, 1e4 * jnp.sign(end), (jnp.where(is_open, 0, end) - start) * rate)

    a, b = standardised(low, p.loc), standardised(high, p.loc)
    width = standardised(jnp.where(empty, jnp.inf, high - low), 0)
    odds_a, odds_b = jnp.exp(jnp.where(a > 0, -a, a)), jnp.exp(jnp.where(b > 0, -b, b))
    inside = -jnp.expm1(-width)
    shared = 1 / ((1 + odds_a) * (1 + odds_b))
    log_mass = jnp.where(b > 0, 0, b) - jnp.where(a > 0, a, 0) + jnp.log(inside * shared)
    below = jnp.where(a > 0, 1, odds_a) * (1 + odds_b) * shared
    above = jnp.where(b > 0, odds_b, 1) * (1 + odds_a) * shared
    gradient = (below - above) * rate, a * below - b * above - width * (1 - inside) / inside
    return jnp.where(empty, -jnp.inf, log_mass), [jnp.where(empty, 0, g) for g in gradient]


def _standard_loss(z: Array) -> Array:
    distance = jnp.where(z < 0, -z, z)
    return distance + 2 * log1p_exp(-distance)
