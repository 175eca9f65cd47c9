"""The categorical family."""

import dataclasses
from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnll.checks import Shape, check_count
from jaxnll.families import parameters
from jaxnll.families.arrays import Data, Mask, Targets
from jaxnll.families.base import Mix
from jaxnll.families.distribution import Distribution
from jaxnll.families.distributions.finite import Finite
from jaxnll.families.parametric import Gradient, Values
from jaxnll.families.support import Support, up_to
from jaxnll.families.validation import Fault
from jaxnll.special.batching import map_flattened
from jaxnll.special.elementary import log_softmax, multiply_no_nan, softmax_parts
from jaxnll.special.xla_cpu import (
    MAX_UNROLLED_LENGTH,
    make_column_index,
    sum_along_axis,
    take_columns,
)

# Probabilities that went through bfloat16 can miss 1 by nearly this much.
SUM_TOLERANCE = 0.01
SIMPLEX = parameters.Constraint(
    "probabilities that sum to 1",
    "logit_",
    lambda logits: jnp.exp(log_softmax(logits)),
    lambda xp, probs: xp.log(probs),
    lambda probs: ~_is_off_simplex(probs),
)


def _is_off_simplex(y: Data) -> Data:
    return (y < 0).any(-1) | (abs(y.sum(-1) - 1) > SUM_TOLERANCE)


class Categorical(Finite):
    """One of K classes, by softmax cross-entropy: log Σₖ exp(logits[k]) - logits[y].

    Raw outputs: K logits; -inf rules a class out. A target is a label from 0 to K - 1, or K
    probabilities along a last axis.

    Attributes:
        num_classes: K, at least 2.
        smoothing: The fraction of each target that the training loss spreads evenly over the
            classes that are not ruled out. A `Distribution` ignores it.
        probs: The probability of each class, `(K,)`.
    """

    num_classes: int
    smoothing: float = 0.0
    probs: parameters.VectorSetting = parameters.declare(
        SIMPLEX, width=lambda family: family.num_classes, redundant=True
    )

    def __post_init__(self) -> None:
        check_count(self.num_classes, 2, "Categorical's number of classes")
        if not 0 <= self.smoothing < 1:
            raise ValueError(f"smoothing must be at least 0 and below 1, not {self.smoothing}.")
        super().__post_init__()

    @property
    def support(self) -> Support:
        return up_to(self.num_classes - 1)

    @property
    def unsmoothed(self) -> Self:
        return dataclasses.replace(self, smoothing=0.0)

    def target_batch(self, y: Targets, expected: Shape | None) -> Shape:
        if y.shape[-1:] != (self.num_classes,) or y.shape == expected:
            return y.shape
        if jnp.issubdtype(y.dtype, jnp.floating):
            return y.shape[:-1] if expected is not None or self._holds_probabilities(y) else y.shape
        return y.shape[:-1] if expected and y.shape[:-1] == expected else y.shape

    def _holds_probabilities(self, y: np.ndarray) -> bool:
        """With no raw outputs to compare shapes with, fractions tell probabilities from labels."""
        return y.shape[-1] == self.num_classes and bool(((y > 0) & (y < 1)).any())

    def faults(self, y: np.ndarray) -> list[Fault]:
        if self._holds_probabilities(y):
            return [Fault(_is_off_simplex(y) | np.isnan(y).any(-1), SIMPLEX.wording)]
        return super().faults(y)

    def guess(self, y: np.ndarray) -> dict[str, ArrayLike]:
        counts = y.sum(0) if y.ndim > 1 else np.bincount(y.astype(int), minlength=self.num_classes)
        return {"probs": (counts + 0.5) / (counts + 0.5).sum()}

    def _score_batch(self, raw: Array, y: Targets, where: Mask) -> Array:
        # With many classes the loops run along each row, so blocks of rows would only add copies.
        if self.num_classes > MAX_UNROLLED_LENGTH:
            return self.score(raw, y, where)
        return super()._score_batch(raw, y, where)

    def guarded_loss(self, p: Values, y: Array) -> Array:
        if y.ndim < p.logit_probs.ndim:
            return super().guarded_loss(p, y)
        y = y.astype(p.like.dtype)
        return jnp.where(_is_off_simplex(y), jnp.inf, self.loss(p, y))

    def loss_and_slopes(self, p: Values, y: Array) -> tuple[Array, Gradient]:
        logits = p.logit_probs
        # Unrolled classes already have their exponentials vectorised across the rows.
        exp = (
            jnp.exp if self.num_classes <= MAX_UNROLLED_LENGTH else partial(map_flattened, jnp.exp)
        )
        top, log_total, probs = softmax_parts(logits, exp=exp)

        def compute_negative_log_probs(logits: Array) -> Array:
            return log_total - (jnp.where(logits == jnp.inf, top, logits) - top)

        if y.ndim == logits.ndim:
            loss, gradient = (
                sum_along_axis(multiply_no_nan(y, compute_negative_log_probs(logits))),
                sum_along_axis(y) * probs - y,
            )
        else:
            label = y.astype(jnp.int32)[..., None]
            loss = jnp.where(
                jnp.isnan(y)[..., None],
                jnp.nan,
                compute_negative_log_probs(take_columns(logits, label)),
            )
            chosen = make_column_index(logits) == label
            # Among many classes, reading the loss here lets XLA free the logits sooner.
            label_gradient = (
                probs - 1 if self.num_classes <= MAX_UNROLLED_LENGTH else jnp.expm1(-loss)
            )
            gradient = jnp.where(chosen, label_gradient, probs)
        if self.smoothing:
            allowed = (logits != -jnp.inf).astype(y.dtype)
            even = allowed / jnp.maximum(sum_along_axis(allowed), 1)
            loss = (1 - self.smoothing) * loss + self.smoothing * sum_along_axis(
                multiply_no_nan(even, compute_negative_log_probs(logits))
            )
            gradient = (1 - self.smoothing) * gradient + self.smoothing * (probs - even)
        return loss[..., 0], (gradient,)

    def log_probs(self, p: Values) -> Array:
        return log_softmax(p.logit_probs)

    def subtract_logits(self, q: Values, p: Values) -> Array:
        return p.logit_probs - q.logit_probs

    def pool(self, log_weights: Array, raw: Array, mix: Mix) -> Distribution:
        return Distribution(Categorical(self.num_classes), self._pool_log_probs(log_weights, raw))
