"""The Gauss-Newton matrix Σ Jᵀ F J of a model's summed loss: in full, or its leading eigenvectors.

J is the Jacobian of a row's raw outputs by the parameters, and F their Fisher information.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PyTree

from jaxnll.checks import append_axes, broadcast_rows
from jaxnll.families.arrays import Data, Raw, as_target
from jaxnll.families.base import Family
from jaxnll.families.fisher import compute_local_kl, linearize_gradient
from jaxnll.families.known import Known, merge_offset
from jaxnll.families.layout import align_targets, bind_known
from jaxnll.inference.batches import Batches, iterate_epoch
from jaxnll.inference.chunked import MAX_CHUNK_VALUES, choose_chunk_size
from jaxnll.inference.linearization import FlatModel
from jaxnll.inference.targets import count_rows
from jaxnll.losses.likelihood import compute_row_weights, nll

# The limits on the entries of a Jacobian: for a chunk of rows, and for a single row.
MAX_CHUNK_JACOBIAN_SIZE, MAX_ROW_JACOBIAN_SIZE = 2**23, 2**28
# Passes over the data in the subspace iteration.
PASS_COUNT = 3

type Vectors = Float[Array, "rank parameters"]


class Chunk(NamedTuple):
    """Rows of data, as `nll` takes them. `is_padding` marks the repeats that fill a chunk."""

    x: PyTree
    y: Data
    where: Data
    weights: Data
    known: Known | None
    is_padding: Data = False
    key: Array | None = None


class Spectrum(NamedTuple):
    """Eigenvalues in float64 and in increasing order, with an eigenvector in each row."""

    eigenvalues: np.ndarray
    eigenvectors: Vectors


class GaussNewton(NamedTuple):
    """A model with its data. `key` and `sample_count` are as in `fisher_information`."""

    model: FlatModel
    family: Family
    batches: Batches
    key: Array | None
    sample_count: int

    def compute_matrix(self) -> tuple[np.ndarray, float]:
        """The matrix, summed in float64, and the log-likelihood."""
        size = self.model.size
        matrix, log_likelihood = np.zeros((size, size)), 0.0
        for chunk in self._iterate_chunks(jacobian_width=size):
            loss, *factors = _compute_factors(self.sample_count, self.family, self.model, chunk)
            jacobian, weighted = (np.asarray(factor, float) for factor in factors)
            log_likelihood -= _check_loss(loss)
            matrix += jacobian.T @ weighted
        _check_curvature(matrix)
        return (matrix + matrix.T) / 2, log_likelihood

    def compute_leading_spectrum(self, rank: int) -> tuple[Spectrum, float]:
        """The `rank` leading eigenpairs by subspace iteration, and the log-likelihood."""
        products = jax.random.normal(jax.random.key(0), (rank, self.model.size), self.model.dtype)
        for _ in range(PASS_COUNT):
            basis = _orthonormalize(products)
            products, log_likelihood = jnp.zeros_like(basis), 0.0
            for chunk in self._iterate_chunks(jacobian_width=0):
                loss, products = _add_products(
                    self.sample_count, self.family, self.model, chunk, basis, products
                )
                log_likelihood -= _check_loss(loss)
        projected = np.asarray(jnp.inner(basis, products), float)
        del products
        _check_curvature(projected)
        eigenvalues, rotation = np.linalg.eigh((projected + projected.T) / 2)
        eigenvectors = jnp.asarray(rotation.T, basis.dtype) @ basis
        return Spectrum(eigenvalues.clip(0), eigenvectors), log_likelihood

    def _iterate_chunks(self, jacobian_width: int) -> Iterator[Chunk]:
        indices = count()
        for batch in iterate_epoch(self.batches, extra_keys=("where",)):
            known = merge_offset(batch.get("known"), batch.get("offset"))
            targets = map(as_target, (batch["y"], batch.get("where"), batch.get("weights"), known))
            rows = jax.tree.map(np.asarray, Chunk(batch["x"], *targets))
            row_count = count_rows(rows.x)
            if rows.weights is not None and not (rows.weights >= 0).all():
                raise ValueError(f"weights has the value {rows.weights.min()}, expected 0 or more.")
            # This checks the shapes of the whole batch, so that an error names the user's own.
            raw = _score_rows.eval_shape(self.family, self.model, rows)[0]
            size = choose_row_count(rows.x, math.prod(raw.shape[1:]), jacobian_width)
            for start in range(0, row_count, size):
                index, chunk_index = np.arange(start, start + size), next(indices)
                yield _take_rows(rows, index % row_count, row_count)._replace(
                    is_padding=index >= row_count,
                    key=None if self.key is None else jax.random.fold_in(self.key, chunk_index),
                )
        if not next(indices):
            raise ValueError(
                "The data has no rows. Pass arrays, or a source of batches, with some."
            )


def choose_row_count(x: PyTree, output_count: int, jacobian_width: int) -> int:
    """How many rows of `x` to differentiate at once, if each has `output_count` raw outputs."""
    if (jacobian_size := output_count * jacobian_width) > MAX_ROW_JACOBIAN_SIZE:
        raise ValueError(
            f"One row has {output_count:,} raw outputs, so its Jacobian by {jacobian_width:,} "
            f"parameters is over the limit of {MAX_ROW_JACOBIAN_SIZE:,} entries. Pass rank=32."
        )
    input_count = sum(math.prod(np.shape(leaf)[1:]) for leaf in jax.tree.leaves(x))
    scaled_size = jacobian_size * MAX_CHUNK_VALUES // MAX_CHUNK_JACOBIAN_SIZE
    return choose_chunk_size(count_rows(x), max(input_count, output_count, scaled_size))


def _take_rows(rows: Chunk, index: np.ndarray, row_count: int) -> Chunk:
    """The rows at `index`. An array that serves all rows stays as it is."""
    return jax.tree.map(lambda a: a[index] if a.shape[:1] == (row_count,) else a, rows)


def _check_loss(loss: Array) -> float:
    if not math.isfinite(loss):
        raise ValueError(
            f"The loss at params is {loss}. Check y with family.validate(y), mask missing targets "
            "with `where`, and check x and params for NaN."
        )
    return float(loss)


def _check_curvature(matrix: np.ndarray) -> None:
    if not np.isfinite(matrix).all():
        raise ValueError(
            "The Gauss-Newton matrix is not finite at params. Check x for NaN, also in masked "
            "rows, and the raw outputs for a scale that has collapsed."
        )


@jax.jit
def _score_rows(family: Family, model: FlatModel, chunk: Chunk) -> tuple[Raw, Array, Array]:
    """The raw outputs, each row's weight, and the weighted sum of the losses."""
    raw, y = align_targets(family, model.compute_outputs(chunk.x), chunk.y)
    weights = compute_row_weights(raw.sum(-1), chunk.where, chunk.weights)
    weights = jnp.where(broadcast_rows(chunk.is_padding, weights.shape, "rows"), 0, weights)
    rows = {"where": chunk.where, "weights": weights, "known": chunk.known}
    return raw, weights, nll(lambda _: raw, None, y, family.unsmoothed, reduction="sum", **rows)


def _linearize_information(
    sample_count: int, family: Family, chunk: Chunk, raw: Raw, weights: Array
) -> Callable[[Raw], Raw]:
    """The product of each row's weighted information with a step in its raw outputs."""

    def sum_divergences(step: Raw) -> Array:
        step = jnp.where(weights[..., None] == 0, 0, step)
        bound, step = jax.jvp(partial(bind_known, family, known=chunk.known), (raw,), (step,))
        divergences = compute_local_kl(
            family.bound.unsmoothed, bound, step, chunk.key, sample_count, chunk.y, chunk.where
        )
        return (weights * divergences).sum()

    return linearize_gradient(sum_divergences, raw)


@partial(jax.jit, static_argnums=0)
def _compute_factors(
    sample_count: int, family: Family, model: FlatModel, chunk: Chunk
) -> tuple[Array, Array, Array]:
    """The loss, and J and F J with a row for each raw output in the chunk."""
    raw, weights, loss = _score_rows(family, model, chunk)
    jacobian = model.compute_jacobian(chunk.x, raw.shape).astype(raw.dtype)
    jacobian = jnp.where(append_axes(weights, jacobian.ndim) == 0, 0, jacobian)
    multiply = _linearize_information(sample_count, family, chunk, raw, weights)
    weighted = jax.vmap(multiply, -1, -1)(jacobian)
    return loss, jacobian.reshape(-1, model.size), weighted.reshape(-1, model.size)


@partial(jax.jit, static_argnums=0, donate_argnames="products")
def _add_products(
    sample_count: int,
    family: Family,
    model: FlatModel,
    chunk: Chunk,
    basis: Vectors,
    products: Vectors,
) -> tuple[Array, Vectors]:
    """The loss, and `products` plus the chunk's matrix times each vector of `basis`."""
    raw, weights, loss = _score_rows(family, model, chunk)
    multiply = _linearize_information(sample_count, family, chunk, raw, weights)
    outputs, push_forward = model.linearize(chunk.x)
    pull_back = jax.linear_transpose(push_forward, basis[0])

    def add_product(index: Array, products: Vectors) -> Vectors:
        step = push_forward(basis[index]).reshape(raw.shape).astype(raw.dtype)
        cotangent = multiply(step).reshape(outputs.shape).astype(outputs.dtype)
        return products.at[index].add(pull_back(cotangent)[0])

    return loss, lax.fori_loop(0, len(basis), add_product, products)


@partial(jax.jit, donate_argnums=0)
def _orthonormalize(vectors: Vectors) -> Vectors:
    return jnp.linalg.qr(vectors.T)[0].T
