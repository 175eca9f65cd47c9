"""The linearised Laplace approximation to the posterior of a model's parameters."""

import dataclasses
import math
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PyTree

from jaxnll.checks import check_count, check_number, use_float32_matmul
from jaxnll.families.arrays import Data, Raw, as_target, is_eager
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.chunks import assemble_chunks, gather_rows
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known, merge_offset
from jaxnll.inference.batches import check_loader
from jaxnll.inference.ensembles import bind_members, mix_ensemble
from jaxnll.inference.gauss_newton import GaussNewton, Spectrum, Vectors, choose_row_count
from jaxnll.inference.linearization import Apply, FlatModel
from jaxnll.inference.targets import count_rows
from jaxnll.losses.likelihood import check_is_callable

# The limits on the parameters: for the full matrix, for a low rank, and times that rank.
MAX_FULL_SIZE, MAX_LOW_RANK_SIZE, MAX_BASIS_SIZE = 5_000, 2**24, 2**29
FULL_COMPONENT_COUNT, LOW_RANK_COMPONENT_COUNT = 256, 64
# The range in which a prior precision is chosen.
PRIOR_PRECISION_RANGE = 1e-12, 1e12

type Components = Float[Array, "components rows ... outputs"]


class Covariance(NamedTuple):
    """The standard deviation along each direction, and along all that they do not span."""

    directions: Vectors
    scales: Float[Array, " rank"]
    remainder_scale: Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """What `approximate_posterior` returns: a normal distribution around `params`. It is a pytree.

    Attributes:
        family: The distribution of the target.
        prior_precision: The one that was given or chosen.
        log_evidence: The Laplace approximation to the log marginal likelihood. A flat prior counts
            as a density of 1.
    """

    family: Family
    prior_precision: float
    log_evidence: float
    _model: FlatModel
    _covariance: Covariance

    def __repr__(self) -> str:
        rank, size = self._covariance.directions.shape
        return f"Posterior({self.family}, {size:,} parameters, rank={rank})"

    @property
    def standard_errors(self) -> PyTree:
        """Each parameter's standard deviation, in the structure of `params`; 0 outside `subset`."""
        return self._model.unflatten(
            _compute_standard_errors(self._covariance),
            lambda leaf, errors: jnp.zeros_like(leaf) if errors is None else errors,
        )

    def predict(
        self,
        x: PyTree,
        *,
        offset: Data = None,
        known: Known | None = None,
        component_count: int | None = None,
    ) -> Distribution:
        """The predictive distribution, as an equal mixture over the uncertain raw outputs.

        Args:
            x: Inputs with a row per first index.
            offset: As in `nll`.
            known: As in `nll`.
            component_count: As in `predict_components`.

        Returns:
            A distribution with the batch shape of the raw outputs, as `mix_ensemble` gives it.
        """
        rows = {"offset": offset, "known": known, "component_count": component_count}
        return mix_ensemble(self.predict_components(x, **rows))

    def predict_components(
        self,
        x: PyTree,
        *,
        offset: Data = None,
        known: Known | None = None,
        component_count: int | None = None,
    ) -> Distribution:
        """The family at fixed points of the normal distribution of each row's raw outputs.

        With the full matrix the points have that distribution's mean and, if there are at least
        two for each output, its covariance. With a low rank they are draws from a fixed seed.

        Args:
            x: Inputs with a row per first index.
            offset: As in `nll`.
            known: As in `nll`.
            component_count: The number of points, which come in opposite pairs. The default is 256,
                and 64 with a low rank, where each pair costs a pass through the model.

        Returns:
            A distribution with batch shape `(component_count, *batch)`.
        """
        is_full = self._covariance.remainder_scale is None
        if component_count is None:
            component_count = FULL_COMPONENT_COUNT if is_full else LOW_RANK_COMPONENT_COUNT
        check_count(component_count, 2, "component_count")
        if component_count % 2:
            raise ValueError(f"component_count is {component_count}, expected an even number.")
        compute = partial(
            _compute_components, component_count, self.family, self._model, self._covariance
        )
        row_count = count_rows(x)
        with use_float32_matmul():
            if row_count and is_eager((self, x)):
                x = jax.tree.map(np.asarray, x)
                outputs = jax.eval_shape(self._model.compute_outputs, x)
                size = choose_row_count(x, outputs.size // row_count, is_full * self._model.size)
                raw = assemble_chunks(
                    lambda start: compute(gather_rows(x, (row_count,), start, size)),
                    row_count,
                    size,
                    axis=1,
                )
            else:
                raw = compute(x)
        return bind_members(self.family, raw, as_target(merge_offset(known, offset)))


def approximate_posterior(
    params: PyTree,
    x: PyTree,
    y: Data,
    family: Family,
    *,
    apply: Apply | None = None,
    where: Data = None,
    weights: Data = None,
    offset: Data = None,
    known: Known | None = None,
    prior_precision: float | None = None,
    subset: PyTree = None,
    rank: int | None = None,
    key: Array | None = None,
    samples: int = 100,
) -> Posterior:
    """The linearised Laplace approximation around trained parameters, on the Gauss-Newton matrix.

    The model must treat each row separately. An NNX module is called in evaluation mode, and only
    its `Param`s are uncertain. Call this outside `jit`.

    Args:
        params: As in `nll`.
        x: The training inputs, a pytree of arrays with a row per first index. With `y=None`, a
            source of batches that can be iterated again, or a function that returns one. A batch
            is `(x, y)`, or a dict that may also hold where, weights, offset and known.
        y: The training targets, or None for batches.
        family: The distribution of the target.
        apply: As in `nll`.
        where: As in `nll`.
        weights: As in `nll`. They count as repeated rows.
        offset: As in `nll`.
        known: As in `nll`.
        prior_precision: The inverse variance of a normal prior with mean 0 on each parameter. 0 is
            a flat prior, and None takes the one that maximises `log_evidence`.
        subset: Booleans in the structure of `params`, or of a prefix of it. The leaves that are
            False stay fixed.
        rank: Keep only this many leading eigenvectors of the matrix, from three passes over the
            data. It is required for more than 5,000 parameters.
        key: As in `Distribution.fisher_information`.
        samples: As in `Distribution.fisher_information`.

    Returns:
        The posterior, which predicts and has standard errors.

    Raises:
        ValueError: For too many parameters, or a flat prior that leaves some undetermined.

    >>> import jax.numpy as jnp, jaxnll as jn
    >>> x, line = jnp.ones(4), lambda slope, x: slope * x
    >>> posterior = jn.approximate_posterior(
    ...     2.0, x, 2 * x, jn.Normal(scale=1.0), apply=line, prior_precision=0
    ... )
    >>> round(float(posterior.standard_errors), 4)
    0.5
    """
    check_is_family(family)
    check_is_callable(params, apply)
    check_count(samples, 1, "samples")
    if prior_precision is not None and check_number(prior_precision, "prior_precision") < 0:
        raise ValueError(f"prior_precision is {prior_precision}, expected 0 or more, or None.")
    rows = {"where": where, "weights": weights, "offset": offset, "known": known}
    if y is None:
        if hasattr(x, "shape") or isinstance(x, dict):
            raise TypeError(
                f"y is None, so x must be a source of batches, not a {type(x).__name__}."
            )
        check_loader(x)
        for name in (name for name, value in rows.items() if value is not None):
            raise ValueError(f"{name} is given with y=None. Put it in each batch's dict instead.")
    model = FlatModel.create(params, apply, subset)
    _check_size(model.size, rank, prior_precision)
    batches = x if y is None else [{"x": x, "y": y, **rows}]
    problem = GaussNewton(model, family, batches, key, samples)
    with use_float32_matmul():
        if rank is not None and rank < model.size:
            spectrum, log_likelihood = problem.compute_leading_spectrum(rank)
        else:
            matrix, log_likelihood = problem.compute_matrix()
            if prior_precision == 0:
                covariance, log_volume = _invert_matrix(matrix, model)
                return Posterior(family, 0.0, log_likelihood + log_volume, model, covariance)
            eigenvalues, columns = np.linalg.eigh(matrix)
            spectrum = Spectrum(eigenvalues.clip(0), jnp.asarray(columns.T, model.dtype))

    squared_norm = sum(np.square(leaf, dtype=float).sum() for leaf in model.selected.values())
    if prior_precision is None:
        prior_precision = _choose_prior_precision(spectrum.eigenvalues, squared_norm)
    penalty = (
        prior_precision * squared_norm + np.log1p(spectrum.eigenvalues / prior_precision).sum()
    )
    scales = jnp.asarray((spectrum.eigenvalues + prior_precision) ** -0.5, model.dtype)
    # The directions that were dropped take the least curvature that was kept, which bounds theirs.
    # At the prior's variance, their sum would swamp the prediction even of a training row.
    remainder_scale = scales[0] if len(scales) < model.size else None
    covariance = Covariance(spectrum.eigenvectors, scales, remainder_scale)
    log_evidence = float(log_likelihood - penalty / 2)
    return Posterior(family, float(prior_precision), log_evidence, model, covariance)


def _check_size(size: int, rank: int | None, prior_precision: float | None) -> None:
    if not size:
        raise ValueError("subset selects no floating-point parameter of params. Set one to True.")
    if size > MAX_LOW_RANK_SIZE:
        raise ValueError(
            f"The posterior covers {size:,} parameters, and the limit is {MAX_LOW_RANK_SIZE:,}. "
            "Select fewer with `subset`, such as the last layer."
        )
    if rank is not None:
        check_count(rank, 1, "rank")
    if (rank is None or rank >= size) and size > MAX_FULL_SIZE:
        raise ValueError(
            f"The posterior covers {size:,} parameters, and the limit for the full matrix is "
            f"{MAX_FULL_SIZE:,}. Select the last layer with `subset`, or pass rank=32."
        )
    if rank is None or rank >= size:
        return
    if rank > (max_rank := min(MAX_BASIS_SIZE // size, MAX_FULL_SIZE)):
        raise ValueError(
            f"rank is {rank:,}, and for {size:,} parameters the limit is {max_rank:,}."
        )
    if prior_precision == 0:
        raise ValueError(
            f"prior_precision=0 needs the full matrix, but rank is {rank} of {size:,} parameters. "
            "Leave out one of the two."
        )


def _invert_matrix(matrix: np.ndarray, model: FlatModel) -> tuple[Covariance, float]:
    """The covariance under a flat prior, and the log of the normal density's normaliser."""
    # With a unit diagonal, the units of the parameters cost no digits.
    units = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1))
    eigenvalues, columns = np.linalg.eigh(matrix / np.outer(units, units))
    if eigenvalues[0] < 2 * np.finfo(model.dtype).eps + 1e-14 * eigenvalues[-1]:
        paths = np.repeat(list(model.selected), [np.size(a) for a in model.selected.values()])
        loadings = np.abs(columns[:, 0])
        suspects = ", ".join(f"params{p}" for p in np.unique(paths[loadings > loadings.max() / 3]))
        raise ValueError(
            f"With prior_precision=0 the data do not determine {suspects} in {model.dtype}. That "
            "holds for collinear inputs, redundant logits and most networks. Pass "
            "prior_precision=None, or fix parameters with `subset`."
        )
    arrays = (jnp.asarray(array, model.dtype) for array in (columns.T / units, eigenvalues**-0.5))
    return Covariance(*arrays), float(np.log(2 * math.pi / (eigenvalues * units**2)).sum() / 2)


def _choose_prior_precision(eigenvalues: np.ndarray, squared_norm: float) -> float:
    """The maximum of the evidence, where precision · |params|² is the effective parameter count."""
    low, high = PRIOR_PRECISION_RANGE
    while high > low * (1 + 1e-9):
        middle = math.sqrt(low * high)
        is_too_weak = middle * squared_norm < (eigenvalues / (eigenvalues + middle)).sum()
        low, high = (middle, high) if is_too_weak else (low, middle)
    return low


@jax.jit
def _compute_standard_errors(covariance: Covariance) -> Array:
    directions, scales, remainder_scale = covariance
    variances = ((scales[:, None] * directions) ** 2).sum(0)
    if remainder_scale is not None:
        variances += remainder_scale**2 * jnp.maximum(1 - (directions**2).sum(0), 0)
    return jnp.sqrt(variances)


@partial(jax.jit, static_argnums=0)
def _compute_components(
    component_count: int, family: Family, model: FlatModel, covariance: Covariance, x: PyTree
) -> Components:
    outputs, push_forward = model.linearize(x)
    raw, (directions, scales, remainder_scale) = family.flatten(outputs), covariance

    def draw_change(base_scale: Array, key: Array) -> Raw:
        noise = jax.random.normal(key, directions.shape[1:], directions.dtype)
        step = base_scale * noise + ((scales - base_scale) * (directions @ noise)) @ directions
        return push_forward(step).reshape(raw.shape)

    if remainder_scale is None:
        loadings = model.compute_jacobian(x, raw.shape) @ (directions * scales[:, None]).T
        root = _compute_root(loadings)
        points = _create_points(component_count // 2, root.shape[-1]).astype(root.dtype)
        changes = jnp.einsum("...ij,cj->c...i", root, points)
    else:
        keys = jax.random.split(jax.random.key(1), component_count // 2)
        changes = lax.map(partial(draw_change, remainder_scale), keys, batch_size=4)
    return raw[None] + jnp.concatenate([changes, -changes])


def _compute_root(loadings: Float[Array, "... outputs parameters"]) -> Array:
    """A square matrix R with R Rᵀ = loadings loadingsᵀ, whose first row has one entry."""
    covariance = loadings @ loadings.mT
    variances = jnp.diagonal(covariance, 0, -2, -1)
    scales = jnp.sqrt(jnp.where(variances == 0, 1, variances))
    correlation = covariance / scales[..., None] / scales[..., None, :]
    # Outputs can be perfectly correlated, and rounding would then stop the factorisation.
    width = variances.shape[-1]
    diagonal = 1 + 8 * width * jnp.finfo(scales.dtype).eps
    is_diagonal = jnp.broadcast_to(jnp.eye(width, dtype=bool), correlation.shape)
    root = jnp.linalg.cholesky(jnp.where(is_diagonal, diagonal, correlation))
    return jnp.where(variances == 0, 0, scales)[..., None] * root


def _create_points(pair_count: int, width: int) -> np.ndarray:
    """One of each pair of opposite points that stand for a standard normal vector.

    Each coordinate takes evenly spaced quantiles in a shuffled order, as in a Latin hypercube.
    """
    levels = 0.5 + (np.arange(pair_count) + 0.5) / (2 * pair_count)
    quantiles = np.array([NormalDist().inv_cdf(level) for level in levels])
    generator = np.random.default_rng(0)
    points = generator.permuted(np.tile(quantiles[:, None], width), axis=0)
    points *= generator.choice([-1, 1], points.shape)
    if width > pair_count:
        return points / np.sqrt(np.mean(quantiles**2))
    return np.linalg.qr(points)[0] * math.sqrt(pair_count)
