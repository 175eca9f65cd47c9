"""The multivariate normal family."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxnll.checks import Shape, broadcast_mask, check_count, use_float32_matmul
from jaxnll.families import parameters
from jaxnll.families.arrays import Data
from jaxnll.families.distributions.normal import Normal
from jaxnll.families.known import Known
from jaxnll.families.law import Offers
from jaxnll.families.parametric import Gradient, Parametric, Values
from jaxnll.families.policy import Origin
from jaxnll.special import sampling
from jaxnll.special.elementary import HALF_LOG_2PI, exp_remainder
from jaxnll.special.xla_cpu import MAX_UNROLLED_LENGTH, sum_along_axis, sum_source_columns


def _index_triangle(size: int) -> np.ndarray:
    """Where each entry of a strictly lower triangle lies in row-major order; -1 elsewhere."""
    lower = np.tri(size, k=-1, dtype=bool)
    return np.where(lower, lower.cumsum().reshape(size, size) - 1, -1)


def _fill_triangle(weights: Array, size: int) -> Array:
    return sum_source_columns(weights, _index_triangle(size).reshape(-1, 1)).reshape(
        *weights.shape[:-1], size, size
    )


def _split_factors(factors: Array) -> tuple[Array, Array]:
    """The log scales and the weights."""
    size = math.isqrt(2 * factors.shape[-1])
    return factors[..., :size], factors[..., size:]


def _compute_cholesky(factors: Array) -> Array:
    log_scales, weights = _split_factors(factors)
    scales = jnp.exp(log_scales)[..., None] * _make_identity(log_scales)
    lower = -_fill_triangle(weights, log_scales.shape[-1])
    return lax.linalg.triangular_solve(
        lower, scales, left_side=True, lower=True, unit_diagonal=True
    )


def _make_identity(vectors: Array) -> Array:
    size = vectors.shape[-1]
    return jnp.broadcast_to(jnp.eye(size, dtype=vectors.dtype), (*vectors.shape, size))


def _compute_covariance(factors: Array) -> Array:
    cholesky = _compute_cholesky(factors)
    return jnp.matmul(cholesky, cholesky.mT, precision="highest")


def _factorize_covariance(xp: ModuleType, covariance: Data) -> Data:
    cholesky = xp.linalg.cholesky(covariance)
    scales = xp.diagonal(cholesky, axis1=-2, axis2=-1)
    rows, columns = np.tril_indices(scales.shape[-1], -1)
    weights = -xp.linalg.inv(cholesky / scales[..., None, :])[..., rows, columns]
    return xp.concatenate([xp.log(scales), weights], -1)


def _is_covariance(matrix: np.ndarray) -> np.ndarray:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or not np.isfinite(matrix).all():
        return np.zeros(matrix.shape[:-2], bool)
    symmetric = np.isclose(matrix, matrix.mT, rtol=1e-3, atol=1e-6 * np.abs(matrix).max())
    return symmetric.all((-1, -2)) & (np.linalg.eigvalsh(matrix) > 0).all(-1)


def _compute_factor_units(y: np.ndarray) -> np.ndarray:
    spread, (rows, columns) = parameters.spread(y), np.tril_indices(y.shape[-1], -1)
    return np.concatenate([np.ones_like(spread), spread[rows] / spread[columns]])


COVARIANCE = parameters.Constraint(
    "a symmetric positive definite matrix",
    "factors_of_",
    _compute_covariance,
    _factorize_covariance,
    _is_covariance,
)


class MultivariateNormal(Parametric):
    """D correlated reals. Raw outputs: D locs, D log scales s, D(D - 1)/2 weights t.

    With d = y - loc, the whitened residual is z_i = (d_i - Σ_{j<i} t_ij d_j) exp(-s_i), t in
    row-major order, and the loss is Σ_i (½ log 2π + s_i + z_i² / 2). Under a mask per output, a row
    scores the marginal of what was observed.

    Attributes:
        dimension: D. Targets have shape `(*batch, D)`.
        loc: The mean, `(D,)`.
        covariance: A positive definite matrix, `(D, D)`.
    """

    dimension: int
    loc: parameters.VectorSetting = parameters.declare(
        parameters.REAL,
        width=lambda family: family.dimension,
        start=lambda y: y.mean(0),
        unit=parameters.spread,
        location="linear",
    )
    covariance: parameters.VectorSetting = parameters.declare(
        COVARIANCE,
        width=lambda family: family.dimension * (family.dimension + 1) // 2,
        start=lambda y: np.diag(parameters.spread(y) ** 2),
        unit=_compute_factor_units,
        narrowing=lambda logs: np.pad(-logs, (0, math.comb(len(logs), 2))),
    )

    def __post_init__(self) -> None:
        check_count(self.dimension, 1, "MultivariateNormal's dimension")
        super().__post_init__()

    @property
    def event_shape(self) -> Shape:
        return (self.dimension,)

    @property
    def offers(self) -> Offers:
        return Normal().offers

    def observed(self, y: np.ndarray, rank: int = 1) -> np.ndarray:
        seen = ~np.isnan(y)
        return seen if (seen.any(-1) != seen.all(-1)).any() else seen.all(-1)

    def origin(self, y: np.ndarray, known: Known | None = None) -> Origin:
        means = np.nansum(y, 0) / np.maximum((~np.isnan(y)).sum(0), 1)
        return super().origin(np.where(np.isnan(y), means, y), known)

    def score(self, raw: Array, y: Array, where: Array | None = None) -> Array:
        if where is None or jnp.ndim(where) < raw.ndim:
            return super().score(raw, y, where)
        seen = broadcast_mask(where, y.shape)
        p = self.unpack(jnp.where(seen.any(-1, keepdims=True), raw, 0))
        return _compute_marginal_loss(p, y.astype(raw.dtype), seen)

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        (log_scales, weights), residual = _split_factors(p.factors_of_covariance), y - p.loc
        positions, rates = _index_triangle(self.dimension), jnp.exp(-log_scales)
        rows, columns = (index[:, None] for index in np.tril_indices(self.dimension, -1))
        earlier = sum_source_columns(residual, columns)
        if self.dimension <= MAX_UNROLLED_LENGTH:
            z = (residual - sum_source_columns(weights * earlier, positions)) * rates
            pull = sum_source_columns(z * rates, rows)
            by_loc = sum_source_columns(weights * pull, positions.T) - z * rates
        else:
            # XLA would compute each sum again for every entry that gathers it; a product it stores.
            times = partial(jnp.einsum, precision="highest")
            lower = _fill_triangle(weights, self.dimension)
            z = (residual - times("...ij,...j->...i", lower, residual)) * rates
            pull = sum_source_columns(z * rates, rows)
            by_loc = times("...ij,...i->...j", lower, z * rates) - z * rates
        by_factors = jnp.concatenate([1 - z * z, -pull * earlier], -1)
        return sum_along_axis(HALF_LOG_2PI + log_scales + z * z / 2)[..., 0], (by_loc, by_factors)

    def draw(self, p: Values, key: Array) -> Array:
        noise = sampling.normal(key, p.loc)
        return p.loc + (_compute_cholesky(p.factors_of_covariance) * noise[..., None, :]).sum(-1)

    def map_marginals(
        self, function: Callable[..., PyTree], raw: Array, *arguments: PyTree
    ) -> PyTree:
        return function(Normal(), self._marginal_raw(raw), *arguments)

    def _marginal_raw(self, raw: Array) -> Array:
        p = self.unpack(raw)
        variances = (_compute_cholesky(p.factors_of_covariance) ** 2).sum(-1)
        return jnp.stack([p.loc, jnp.log(variances)], -1)

    def mode_of(self, p: Values) -> Array:
        return p.loc

    def entropy_of(self, p: Values) -> Array:
        return (HALF_LOG_2PI + 0.5 + _split_factors(p.factors_of_covariance)[0]).sum(-1)

    def kl_of(self, q: Values, p: Values) -> Array:
        log_scales, weights = _split_factors(p.factors_of_covariance)
        q_log_scales, q_weights = _split_factors(q.factors_of_covariance)
        rates = jnp.exp(-log_scales)[..., None]
        whiten = (_make_identity(log_scales) - _fill_triangle(weights, self.dimension)) * rates
        # q's own weights would make this product diagonal, so only the difference matters.
        changes = _fill_triangle(q_weights - weights, self.dimension) * rates
        cross = jnp.matmul(changes, _compute_cholesky(q.factors_of_covariance), precision="highest")
        z = (whiten * (q.loc - p.loc)[..., None, :]).sum(-1)
        terms = exp_remainder(2 * (q_log_scales - log_scales)) + z * z + (cross**2).sum(-1)
        return terms.sum(-1) / 2

    def log_spread(self, p: Values) -> Array | None:
        return (
            _split_factors(p.factors_of_covariance)[0].mean(-1) if self.covariance is None else None
        )


@jax.custom_jvp
def _qr_triangle(matrix: Array) -> Array:
    return jnp.linalg.qr(matrix)[1]


@_qr_triangle.defjvp
def _qr_triangle_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule multiplies at the default precision, which is bfloat16 on a TPU.
    with use_float32_matmul():
        return jax.jvp(lambda matrix: jnp.linalg.qr(matrix)[1], primals, tangents)


def _compute_marginal_loss(p: Values, y: Array, seen: Array) -> Array:
    """The loss of the observed outputs. QR of their Cholesky rows avoids squaring the condition."""
    log_scales, weights = _split_factors(p.factors_of_covariance)
    # Outputs after the last observed one bear on nothing, whatever their raw outputs hold.
    needed = lax.cummax(seen.astype(jnp.int32), seen.ndim - 1, reverse=True) > 0
    by_row = needed[..., np.tril_indices(seen.shape[-1], -1)[0]]
    factors = jnp.concatenate([jnp.where(needed, log_scales, 0), jnp.where(by_row, weights, 0)], -1)
    rows = jnp.where(seen[..., None], _compute_cholesky(factors), 0)
    padding = jnp.where(seen[..., None], 0, _make_identity(y))
    upper = _qr_triangle(jnp.concatenate([rows, padding], -1).mT)
    infinite = seen & jnp.isinf(y)
    residual = jnp.where(seen & ~infinite, y - p.loc, 0)[..., None]
    z = lax.linalg.triangular_solve(upper, residual, left_side=True, transpose_a=True)[..., 0]
    terms = HALF_LOG_2PI + jnp.log(jnp.abs(jnp.diagonal(upper, axis1=-2, axis2=-1))) + z * z / 2
    return jnp.where(infinite, jnp.inf, jnp.where(seen, terms, 0)).sum(-1)
