"""A fit's optimiser, and the hyperparameters that follow the validation scores."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxnll.networks.base import Params
from jaxnll.training.recipe import ResolvedTrainingConfig

# The limits on the decay of a network's curves, relative to the peak learning rate.
MIN_SMOOTHING, MAX_SMOOTHING = 0.03, 8.0
# In nats, from one evaluation to the next.
MIN_CLEAR_GAIN = 0.01

# An optimiser, or a function such as `optax.adam` that gets the schedule as `learning_rate`.
type Optimizer = optax.GradientTransformation | Callable[..., optax.GradientTransformation]


class OptimizerHyperparameters(NamedTuple):
    """The numbers that the compiled loop takes as values, so that other values compile nothing."""

    total_steps: ArrayLike
    learning_rate: ArrayLike
    weight_decay: ArrayLike
    curve_decay: ArrayLike
    penalty_weight: ArrayLike
    jitter: ArrayLike | None

    def compute_learning_rate(self, step: Array) -> Array:
        """A linear warm-up over a twentieth of the steps, then a cosine decay."""
        warmup_steps = jnp.asarray(self.total_steps) // 20
        warmup = optax.linear_schedule(1 / 20, 1, 1)(step / jnp.maximum(warmup_steps, 1))
        progress = (step - warmup_steps) / (self.total_steps + 1 - warmup_steps)
        decay = optax.cosine_decay_schedule(1, 1, 1 / 50)(progress)
        return jnp.where(step < warmup_steps, warmup, decay) * self.learning_rate


def choose_hyperparameters(
    config: ResolvedTrainingConfig, noise_ratio: float = 1.0, scores: Sequence[float] = ()
) -> OptimizerHyperparameters:
    """From the width of the predictions over the target's own, and the validation scores so far."""
    weight_decay = config.weight_decay
    if weight_decay is None:
        weight_decay = min(25 * noise_ratio / math.sqrt(config.observation_count), 0.4)
    return OptimizerHyperparameters(
        np.int32(config.steps),
        np.float32(config.learning_rate),
        np.float32(weight_decay),
        np.float32(config.smooth_curves * _choose_smoothing(scores) * config.learning_rate),
        np.float32(config.penalize_gates / config.observation_count),
        np.float32(config.jitter) if config.jitter else None,
    )


def _choose_smoothing(scores: Sequence[float]) -> float:
    """It triples when validation gets worse, and halves while validation clearly gains."""
    smoothing = 0.1
    for before, after in pairwise(scores):
        factor = 3 if after > before else 0.5 if after < before - MIN_CLEAR_GAIN else 1
        smoothing = min(max(smoothing * factor, MIN_SMOOTHING), MAX_SMOOTHING)
    return smoothing


def create_optimizer(
    base: Optimizer | None,
    hyperparameters: OptimizerHyperparameters,
    select_smoothed: Callable[[Params], PyTree[bool]],
) -> optax.GradientTransformation:
    """`base`, by default AdamW with clipping, and then the decay of the network's curves.

    That decay is decoupled, as AdamW's is: in the objective, Adam would normalise it away.
    """
    if callable(base):
        base = base(learning_rate=hyperparameters.compute_learning_rate)
    base = base or optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(
            hyperparameters.compute_learning_rate,
            b2=0.99,
            weight_decay=hyperparameters.weight_decay,
            mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
        ),
    )
    curve_decay = optax.add_decayed_weights(
        -jnp.asarray(hyperparameters.curve_decay), select_smoothed
    )
    return optax.chain(base, curve_decay)
