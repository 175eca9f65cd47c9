"""The maximum of a linear model's likelihood, and the covariance of its coefficients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxnll.families.base import Family
from jaxnll.inference.output_transform import OutputScaler
from jaxnll.losses.likelihood import nll
from jaxnll.networks.head import select_outputs
from jaxnll.training.rows import Rows

MAX_ITERATIONS, MAX_COEFFICIENT_COUNT = 2_000, 2_000

# The point, the solver's state, and whether it is still moving.
type SearchState = tuple[Array, optax.OptState, Array]


class CoefficientLayout(NamedTuple):
    """Where the free parameters go in the matrix of coefficients, `(terms, outputs)`."""

    start: np.ndarray
    unit: np.ndarray
    terms: np.ndarray
    outputs: np.ndarray
    # Row i says which of the free parameters the i-th (term, output) pair takes.
    selection: np.ndarray

    def build_matrix(self, point: Array) -> Array:
        changes = (self.selection @ point) * self.unit[self.outputs]
        return jnp.asarray(self.start).at[self.terms, self.outputs].add(changes)


class LinearSolution(NamedTuple):
    """`coefficients` is `(terms, outputs)`. `covariance` is of those in use, output by output."""

    coefficients: np.ndarray
    covariance: np.ndarray
    log_likelihood: float
    parameter_count: int


def solve_linear_model(
    family: Family,
    rows: Rows[np.ndarray],
    used: np.ndarray,
    tied: Sequence[str],
    names: list[str],
    is_robust: bool,
) -> LinearSolution:
    """Maximise the likelihood by L-BFGS in float64.

    Args:
        family: The distribution of the target.
        rows: Their inputs are the design matrix, whose first term is the intercept. Their
            `group`, if they have one, numbers the clusters from 0.
        used: Which terms each raw output has, `(terms, outputs)`.
        tied: Parameters whose coefficients are the same in every component or output.
        names: The name of each term.
        is_robust: Whether the covariance is the sandwich estimator.
    """
    if used.sum() > MAX_COEFFICIENT_COUNT:
        raise ValueError(
            f"That is {used.sum():,} coefficients, and the limit is {MAX_COEFFICIENT_COUNT:,}. Use "
            "`columns`, `shared` or `fit`."
        )
    varies = np.ptp(rows.x, axis=0) > 0
    center, scale = np.where(varies, rows.x.mean(0), 0), np.where(varies, rows.x.std(0), 1)
    clusters, rows = rows.group, rows._replace(x=(rows.x - center) / scale, group=None)
    _check_rank(rows.x, used, names)
    with use_float64():
        layout = _create_layout(family, rows, used, tied)
        point, loss, gradient, hessian = jax.device_get(_minimize_loss(family, layout, rows))
        tolerance, total_weight = 1e-9, rows.weights.sum()
        # At a kink, as Laplace has, there is no curvature, and the gradient never quite vanishes.
        has_kink = (np.diag(hessian) == 0).any()
        if has_kink and is_robust:
            raise ValueError(
                f'covariance="robust" and `groups` need the Hessian of the loss, and that of '
                f"{family} is 0. Use a smooth family such as StudentT, or bootstrap the rows."
            )
        if has_kink or is_robust:
            scores = np.asarray(_compute_scores(family, layout, rows, point))
        if has_kink:
            hessian = _sum_score_products(scores, rows.weights) / total_weight
            tolerance = len(point) / rows.row_count
        matrix = np.asarray(layout.build_matrix(point))
    labels = [
        f"{family.outputs[layout.outputs[i]].label}: {names[layout.terms[i]]}"
        for i in layout.selection.argmax(0)
    ]
    covariance = _invert_hessian(loss, gradient, hessian, labels, tolerance) / total_weight
    parameter_count = len(point) - len(_list_directions(family))
    if is_robust:
        if clusters is None:
            products = _sum_score_products(scores, rows.weights)
        else:
            coefficient_count = parameter_count - _count_dispersions(family, layout, used)
            products = _sum_cluster_products(scores, rows.weights, clusters, coefficient_count)
        covariance = covariance @ products @ covariance

    # From standardised inputs back to the user's.
    unscale = np.diag(1 / scale)
    unscale[0, 1:] = -(center / scale)[1:]
    outputs, terms = np.nonzero(used.T)
    by_pair = unscale[np.ix_(terms, layout.terms)] * (outputs[:, None] == layout.outputs)
    jacobian = (by_pair * layout.unit[layout.outputs]) @ layout.selection
    covariance = jacobian @ covariance @ jacobian.T
    return LinearSolution(
        unscale @ matrix, covariance, -float(loss * total_weight), parameter_count
    )


def _sum_score_products(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return scores.T @ (scores * weights[:, None])


def _sum_cluster_products(
    scores: np.ndarray, weights: np.ndarray, clusters: np.ndarray, coefficient_count: int
) -> np.ndarray:
    """The outer products of the clusters' scores, with the usual small-sample factor."""
    cluster_count, total_weight = clusters.max() + 1, weights.sum()
    if total_weight <= coefficient_count:
        raise ValueError(
            f"`groups` needs more rows than the {coefficient_count} coefficients, and the weights "
            f"sum to {total_weight:.6g}. A weight counts as repeated rows, so scale `weights` up."
        )
    sums = np.zeros((cluster_count, scores.shape[1]))
    np.add.at(sums, clusters, scores * weights[:, None])
    factor = (total_weight - 1) / (total_weight - coefficient_count)
    return factor * cluster_count / (cluster_count - 1) * (sums.T @ sums)


def _count_dispersions(family: Family, layout: CoefficientLayout, used: np.ndarray) -> int:
    """The constant scales of a continuous target, which least squares and GLMs do not count."""
    is_width = np.array([output.width_power != 0 for output in family.outputs])
    is_dispersion = is_width & ~used[1:].any(0) & (not family.support.discrete)
    return int(layout.selection[is_dispersion[layout.outputs]].any(0).sum())


@contextmanager
def use_float64() -> Iterator[None]:
    """Compute in float64 on one device, and then restore JAX's settings."""
    with jax.enable_x64(), jax.set_mesh(None), jax.default_device(_get_float64_device()):
        yield


def _get_float64_device() -> jax.Device:
    """The CPU or, where JAX has no CPU back end, a GPU. A TPU has no float64."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        if jax.default_backend() == "tpu":
            raise RuntimeError(
                "fit_linear needs float64, which a TPU lacks, and JAX has no CPU back end. Set "
                "JAX_PLATFORMS=tpu,cpu."
            ) from None
        return jax.local_devices()[0]


def _check_rank(x: np.ndarray, used: np.ndarray, names: list[str]) -> None:
    gram = x.T @ x / len(x)
    for mask in np.unique(used, axis=1).T:
        values, vectors = np.linalg.eigh(gram[np.ix_(mask, mask)])
        if values[0] < 1e-12:
            collinear = np.array(names)[mask][np.abs(vectors[:, 0]) > 1e-4].tolist()
            raise ValueError(
                f"The columns {collinear} are collinear, so their coefficients are not determined. "
                "Drop one."
            )


def _create_layout(
    family: Family, rows: Rows, used: np.ndarray, tied: Sequence[str]
) -> CoefficientLayout:
    outputs, scaler = (
        family.outputs,
        OutputScaler.from_targets(family, rows.y, rows.known, False, float),
    )
    start, is_free = np.zeros(used.shape), used.copy()
    start[0] = np.asarray(scaler.apply(jnp.zeros(len(outputs))))
    unit = np.where([output.softplus for output in outputs], np.logaddexp(0, start[0]), scaler.unit)
    for index in np.flatnonzero([output.redundant for output in outputs]):
        # The next output can replace a redundant one in whichever of its terms it has too.
        is_free[:, index] &= ~used[:, index + 1] if index + 1 < len(outputs) else True
        name, end = outputs[index].qualified_name, index + 1
        while (
            end < len(outputs)
            and outputs[end].qualified_name == name
            and not outputs[end].redundant
        ):
            end += 1
        start[0, index:end] -= start[0, index]
    leaders = np.arange(len(outputs))
    for name in tied:
        group = select_outputs(family, name)
        leaders[group] = group.argmax()
    terms, free_outputs = np.nonzero(is_free)
    index = np.unique(leaders[free_outputs] * len(used) + terms, return_inverse=True)[1]
    selection = np.eye(index.max() + 1)[index]
    return CoefficientLayout(start[:, leaders], unit[leaders], terms, free_outputs, selection)


def _list_directions(family: Family) -> list[int]:
    return [index for index, output in enumerate(family.outputs) if output.starts_direction]


@jax.jit
def _compute_scores(family: Family, layout: CoefficientLayout, rows: Rows, point: Array) -> Array:
    """The gradient of each row's loss by the free parameters."""
    compute_score = jax.grad(
        lambda raw: family.nll(raw, rows.y, rows.where, known=rows.known).sum()
    )
    by_output = compute_score(rows.x @ layout.build_matrix(point)) * layout.unit[None]
    return (by_output[:, layout.outputs] * rows.x[:, layout.terms]) @ layout.selection


@jax.jit
def _minimize_loss(family: Family, layout: CoefficientLayout, rows: Rows) -> tuple[Array, ...]:
    """The last point, and there the mean loss, its gradient and its Hessian."""

    def compute_loss(point: Array) -> Array:
        matrix = layout.build_matrix(point)
        # Holding each direction's coefficients to unit length leaves the likelihood as it is.
        lengths = [(matrix[:, i : i + 2] ** 2).sum() for i in _list_directions(family)]
        mean = nll(lambda x: x @ matrix, rows.x, family=family, **rows.targets._asdict())
        return mean + sum((length - 1) ** 2 for length in lengths)

    solver = optax.lbfgs(memory_size=20)
    value_and_grad = optax.value_and_grad_from_state(compute_loss)

    def take_step(carry: SearchState) -> SearchState:
        point, state, _ = carry
        value, gradient = value_and_grad(point, state=state)
        updates, state = solver.update(
            gradient, state, point, value=value, grad=gradient, value_fn=compute_loss
        )
        is_moving = (jnp.abs(gradient).max() > 1e-10) & (optax.tree.get(state, "value") < value)
        has_budget = optax.tree.get(state, "count") < MAX_ITERATIONS
        return jnp.where(is_moving, point + updates, point), state, is_moving & has_budget

    zeros = jnp.zeros(layout.selection.shape[1])
    start = zeros, solver.init(zeros), jnp.bool(True)
    point = lax.while_loop(lambda carry: carry[2], take_step, start)[0]
    (value, gradient), curvature = jax.linearize(jax.value_and_grad(compute_loss), point)
    return point, value, gradient, lax.map(lambda axis: curvature(axis)[1], jnp.eye(len(point)))


def _invert_hessian(
    loss: float, gradient: np.ndarray, hessian: np.ndarray, labels: list[str], tolerance: float
) -> np.ndarray:
    """The inverse Hessian, or a `ValueError` if the point is no true optimum."""
    if np.isfinite(loss) and np.isfinite(hessian).all():
        values, vectors = np.linalg.eigh(hessian)
        if values[0] > 0:
            inverse = (vectors / values) @ vectors.T
            # Towards an optimum at infinity, Newton's step stays long however flat the loss is.
            newton = inverse @ gradient
            if gradient @ newton < tolerance and np.abs(newton).max() < 30 * tolerance**0.5:
                return inverse
        loadings = np.abs(vectors[:, 0 if np.abs(gradient).max() < 1e-3 else -1])
    else:
        loadings = np.ones(len(labels))
    suspects = [labels[i] for i in np.argsort(-loadings)[:3] if loadings[i] > 0.3 * loadings.max()]
    raise ValueError(
        f"The likelihood has no single finite maximum; look at {suspects}. Usually the classes are "
        "separable, a scale or a mixture component collapses onto a few rows, or a shape such as "
        "df grows without end. Drop the column, share or fix the parameter, or use `fit`."
    )
