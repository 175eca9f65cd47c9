"""The Student-t family."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri, polygamma

from jaxnll.families import numerical, parameters
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.support import POSITIVE
from jaxnll.special import sampling
from jaxnll.special.elementary import (
    HALF_LOG_2PI,
    LOG_2,
    complete_tails,
    get_epsilon,
    log1mexp,
    sigmoids,
    sin_cos,
)
from jaxnll.special.incomplete import beta_tail_ratio
from jaxnll.special.normalisers import clip_log_shape, log_gamma_half_ratio
from jaxnll.special.quadrature import select_by_precision
from jaxnll.special.roots import QuantileBracket, solve_quantile
from jaxnll.special.xla_cpu import define_gradient


class StudentT(Parametric):
    """Real targets with heavy tails. Raw outputs: loc, log scale, log df.

    With z = (y - loc) / scale, the loss is
    (df + 1)/2 · log(1 + z² / df) + log(scale · √df · B(df/2, ½)).
    The mean is NaN for df ≤ 1, and the variance is infinite for df ≤ 2.

    Attributes:
        loc: The median.
        scale: The scale, above 0.
        df: The degrees of freedom, above 0.
    """

    loc: parameters.Setting = parameters.location()
    scale: parameters.Setting = parameters.scale()
    df: parameters.Setting = parameters.declare(
        parameters.POSITIVE, start=lambda y: 8.0, least=math.log(2.05)
    )

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        log_df = clip_log_shape(p.log_df)
        df, rate = jnp.exp(log_df), jnp.exp(-p.log_scale - log_df / 2)
        t = (y - p.loc) * rate
        # From here t⁴ overflows, which second derivatives hold.
        far = jnp.abs(t) > 10.0 ** select_by_precision(t, 9, 70)
        square = jnp.where(far, jnp.abs(t), t * t)
        decay = jnp.where(far, 1, 0.5) * jnp.log1p(square)
        pull = (df + 1) * (jnp.where(far, jnp.sign(t), t) / (1 + square))
        norm, norm_derivative = log_gamma_half_ratio(log_df - LOG_2)
        loss = HALF_LOG_2PI + p.log_scale + norm + (df + 1) * decay
        return loss, (-pull * rate, 1 - pull * t, norm_derivative + df * decay - pull * t / 2)

    def draw(self, p: Values, key: Array) -> Array:
        # Bailey's (1994) polar form needs no rejection.
        radial, angular = sampling.uniform_pair(key, p.loc)
        radius = jnp.sqrt(p.df * jnp.expm1(-2 * jnp.log(radial) / p.df))
        return p.loc + p.scale * radius * sin_cos(math.pi * (angular - 0.5))[0]

    def log_tails(self, p: Values, y: Array) -> tuple[Array, Array]:
        z = (y - p.loc) / p.scale
        return complete_tails(_compute_log_tail(p.log_df, jnp.where(z > 0, z, -z)), z > 0)

    def quantile_search(self, p: Values, q: Array) -> QuantileBracket:
        return QuantileBracket(p.loc + p.scale * _hill_guess(p.df, q), -jnp.inf, jnp.inf)

    def quantile_of(self, p: Values, q: Array) -> Array:
        level = jnp.where(q > 0.5, 1 - q, q)
        search = QuantileBracket(_hill_guess(p.df, level), -jnp.inf, 0)
        below = solve_quantile(
            _compute_lower_tails_and_loss,
            p.log_df,
            level,
            search,
            lambda x, dx: -POSITIVE.move(-x, -dx),
        )
        return p.loc + p.scale * jnp.where(q > 0.5, -below, below)

    def landmarks(self, p: Values) -> Array:
        df = jnp.clip(p.df, 0.5, 1e6)
        return numerical.approximate_landmarks(
            lambda q: p.loc + p.scale * _hill_guess(df, q), p.like
        )

    def mean_of(self, p: Values) -> Array:
        return jnp.where(p.log_df > 0, p.loc, jnp.nan)

    def mode_of(self, p: Values) -> Array:
        return p.loc

    def variance_of(self, p: Values) -> Array:
        finite = p.df > 2
        variance = p.scale**2 / (1 - 2 / jnp.where(finite, p.df, 3))
        return jnp.where(finite, variance, jnp.where(p.log_df > 0, jnp.inf, jnp.nan))

    def crps_of(self, p: Values, y: Array) -> Array:
        distance = jnp.abs(y - p.loc) / p.scale
        # The formula has a removable pole at df = 1; bridge it from both sides.
        gap = get_epsilon(y) ** (1 / 3)
        df = jnp.where(p.df > 0.5, p.df, 2)
        near = jnp.abs(df - 1) < gap
        low, high = (
            _compute_crps_density_terms(jnp.where(near, 1 + side, df), distance)
            for side in (-gap, gap)
        )
        bulk = low + (high - low) * jnp.where(near, (df - 1 + gap) / (2 * gap), 0)
        score = distance * (1 - 2 * jnp.exp(_compute_log_tail(p.log_df, distance))) + bulk
        return jnp.where(p.df <= 0.5, jnp.inf, p.scale * score)

    def entropy_of(self, p: Values) -> Array:
        norm, norm_derivative = log_gamma_half_ratio(p.log_df - LOG_2)
        return HALF_LOG_2PI + p.log_scale + norm + (1 + 1 / p.df) * (0.5 - norm_derivative)

    def local_kl_of(self, raw: Array, step: Array) -> Array:
        p, change = jax.jvp(self.unpack, (raw,), (step,))
        inverse_df = jnp.exp(-p.log_df)
        by_loc = (1 + inverse_df) * (change.loc / p.scale) ** 2 / 2
        by_both = -2 * inverse_df / (1 + inverse_df) * change.log_scale * change.log_df
        by_df = _compute_df_information(inverse_df) * change.log_df**2 / 2
        return (by_loc + change.log_scale**2 + by_both) / (1 + 3 * inverse_df) + by_df


def _compute_df_information(inverse_df: Array) -> Array:
    """The Fisher information of log df. For a large df its terms cancel, so it takes a series."""
    is_large = inverse_df < 1 / select_by_precision(inverse_df, 8, 40)
    u, df = jnp.where(is_large, inverse_df, 0), 1 / jnp.where(is_large, 1, inverse_df)
    series = u**3 * jnp.polyval(jnp.array([-2073, 155, -17, 3, -1], u.dtype), u * u)
    direct = df**2 * (polygamma(1, df / 2) - polygamma(1, (df + 1) / 2)) / 2 - 1 - 1 / df
    rational = inverse_df**2 * (7 + 3 * inverse_df) / ((1 + inverse_df) * (1 + 3 * inverse_df))
    return (rational + jnp.where(is_large, series, direct)) / 2


def _hill_guess(df: Array, q: Array) -> Array:
    """A standard quantile, by inverting Hill's (1970) normalising transform."""
    z, a = ndtri(q), jnp.maximum(df - 0.5, df / 2)
    x = z * (1 - (z * z + 3) / (48 * a * a + 9 * z * z / (1 + 1 / a) + 15))
    return jnp.sign(z) * jnp.sqrt(df * jnp.expm1(x * x / a))


def _standard_loss(log_df: Array, z: Array) -> Array:
    zero = jnp.zeros_like(z)
    return StudentT().loss(Values(StudentT, (zero, zero, log_df)), z)


def _compute_log_tail(log_df: Array, distance: Array) -> Array:
    """log P(T > distance)."""

    def with_slopes(inputs: tuple[Array, Array], _: None) -> tuple[Array, Gradient]:
        # Reverse mode would store every node of the integral, for this one derivative.
        at_distance = partial(_compute_tail_and_hazard, distance=inputs[1])
        value, by_df, hazard = jax.jvp(
            at_distance, inputs[:1], (jnp.ones_like(inputs[0]),), has_aux=True
        )
        return value, tuple(jnp.where(value == -jnp.inf, 0, slope) for slope in (by_df, -hazard))

    return define_gradient(with_slopes, lambda inputs, _: _compute_tail_and_hazard(*inputs)[0])(
        (log_df, distance), None
    )


@jax.jit
def _compute_tail_and_hazard(log_df: Array, distance: Array) -> tuple[Array, Array]:
    """log P(T > distance) and the hazard there, from the beta law of df / (df + T²)."""
    log_df = jnp.where(log_df > 40, 40, log_df)
    central = distance * jnp.sqrt(1 + jnp.exp(-log_df)) < get_epsilon(distance) ** (1 / 3)
    loss, inside = _standard_loss(log_df, jnp.where(central, 0, distance)), distance < 1
    log_distance = jnp.log(jnp.where(central | (loss == jnp.inf), 1, distance))
    ratio = beta_tail_ratio(jnp.exp(log_df) / 2, 0.5, sigmoids(log_df - 2 * log_distance), inside)
    # The density of that variable's logit is the distance times the density of T.
    log_tail = jnp.where(central, LOG_2, ratio + log_distance) - loss
    within = jnp.where(central, distance, 1) * jnp.exp(jnp.where(inside, log_tail, -1))
    log_both = jnp.where(inside, jnp.log1p(-within), log_tail)
    hazard = jnp.exp(-jnp.where(inside, loss + log_both - LOG_2, ratio + log_distance - LOG_2))
    return log_both - LOG_2, hazard


def _compute_lower_tails_and_loss(log_df: Array, z: Array) -> tuple[Array, Array, Array]:
    log_cdf = _compute_log_tail(log_df, -z)
    return log_cdf, log1mexp(log_cdf), _standard_loss(log_df, z)


def _compute_crps_density_terms(df: Array, distance: Array) -> Array:
    """The terms of the standard score that do not hold the cdf."""
    norm, pair_norm = (
        log_gamma_half_ratio(jnp.log(df / 2))[0],
        log_gamma_half_ratio(jnp.log(df - 0.5))[0],
    )
    log_pair = pair_norm - norm + jnp.log(df / (2 * df - 1)) / 2
    log_point = (1 - df) / 2 * jnp.log1p(distance**2 / df)
    return (
        2 * df / (df - 1) * jnp.exp(-HALF_LOG_2PI - norm) * (jnp.exp(log_point) - jnp.exp(log_pair))
    )
