"""The compiled part of a fit: the initial state, a chunk of steps, and the held-out outputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray, PyTree

from jaxnll.compilation import jit_with_export_cache
from jaxnll.inference.calibration import HeldOutOutputs
from jaxnll.inference.output_transform import OutputTransform
from jaxnll.networks.architecture import Architecture, Weights, map_members
from jaxnll.networks.base import Params, State
from jaxnll.networks.input_layer import Constants
from jaxnll.training.optimizer import Optimizer, OptimizerHyperparameters, create_optimizer
from jaxnll.training.rows import Rows
from jaxnll.training.sharding import ShardingConfig
from jaxnll.training.step import train_step


class StaticTrainConfig(NamedTuple):
    """What a fit's programs are compiled for. Counts of rows and steps are not part of it."""

    architecture: Architecture
    member_count: int
    optimizer: Optimizer | None
    beta: float
    average: bool
    sharding: ShardingConfig
    bootstrap: bool = False
    loops_on_host: bool = False

    def create_optimizer(self, values: OptimizerHyperparameters) -> optax.GradientTransformation:
        return create_optimizer(self.optimizer, values, self.architecture.select_smoothed)


class TrainConstants(NamedTuple):
    """The values that stay the same throughout training."""

    input_constants: Constants
    transform: OutputTransform
    seed: ArrayLike
    fold_count: ArrayLike


class TrainState(NamedTuple):
    """What changes in training, with a member per first index. `average` is what gets scored."""

    params: Params
    opt_state: optax.OptState
    average: Params
    state: State


class StepChunk(NamedTuple):
    """The steps between two evaluations, on the first `step_count` of the stacked batches."""

    batches: Rows
    first_step: ArrayLike
    step_count: ArrayLike
    hyperparameters: OptimizerHyperparameters


@partial(jit_with_export_cache, static_count=1)
def initialize_train_state(
    config: StaticTrainConfig,
    constants: TrainConstants,
    hyperparameters: OptimizerHyperparameters,
    x: PyTree,
    weights: Weights | None,
) -> TrainState:
    """Members with the given weights, or new ones that predict the marginal fit."""
    weights = weights or config.architecture.initialize_weights(
        jax.random.key(constants.seed), config.member_count, constants.input_constants, x
    )
    opt_state = jax.vmap(config.create_optimizer(hyperparameters).init)(weights.params)
    state = TrainState(weights.params, opt_state, weights.params, weights.state)
    # A weak type would change after one chunk, and compile the next again.
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)
    return config.sharding.constrain(state, by_member=True)


@partial(jit_with_export_cache, static_count=1)
def run_train_steps(
    config: StaticTrainConfig,
    constants: TrainConstants,
    train_state: TrainState,
    chunk: StepChunk,
    member_indices: Array,
) -> tuple[TrainState, Float[Array, " steps"]]:
    """The state of these consecutive members after the chunk, and their mean NLL at each step."""
    if len(member_indices) < config.member_count:
        train_state = jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, member_indices[0], len(member_indices)),
            train_state,
        )
    step_members = _create_step(config, constants, chunk, member_indices)

    def record_step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, loss = step_members(index, carry[0])
        return state, carry[1].at[index].set(loss)

    losses = jnp.zeros(len(chunk.batches.weights), jnp.float32)
    train_state, losses = lax.fori_loop(0, chunk.step_count, record_step, (train_state, losses))
    return train_state, config.sharding.constrain(losses, by_member=False)


@partial(jit_with_export_cache, static_count=1)
def run_train_step(
    config: StaticTrainConfig,
    constants: TrainConstants,
    train_state: TrainState,
    chunk: StepChunk,
    index: Array,
) -> tuple[TrainState, Array]:
    """One step of the chunk for all members, for a loop on the host."""
    step_members = _create_step(
        config, constants, chunk, jnp.arange(config.member_count, dtype="i4")
    )
    train_state, loss = step_members(index, train_state)
    return train_state, config.sharding.constrain(loss, by_member=False)


def _create_step(
    config: StaticTrainConfig, constants: TrainConstants, chunk: StepChunk, member_indices: Array
) -> Callable[[Array, TrainState], tuple[TrainState, Array]]:
    architecture, hyperparameters = config.architecture, chunk.hyperparameters

    def apply(params: Params, inputs: tuple[State, PyTree, PRNGKeyArray]) -> tuple[Array, State]:
        outputs, state = architecture.apply_member(params, *inputs)
        return constants.transform.apply_uncalibrated(outputs), state

    step = train_step(
        architecture.family,
        config.create_optimizer(hyperparameters),
        apply=apply,
        has_aux=True,
        beta=config.beta,
        penalty=lambda p: hyperparameters.penalty_weight * architecture.compute_penalty(p),
    )

    def step_members(index: Array, train_state: TrainState) -> tuple[TrainState, Array]:
        batch, step_index = chunk.batches.take(index), chunk.first_step + index
        key = jax.random.fold_in(jax.random.key(constants.seed), step_index)
        input_key = jax.random.fold_in(key, config.member_count)
        x = architecture.expand_inputs(
            constants.input_constants, batch.x, hyperparameters.jitter, input_key
        )

        def step_member(member_index: Array, old: TrainState) -> tuple[TrainState, Array]:
            weights = jnp.where(batch.fold == member_index % constants.fold_count, 0, batch.weights)
            if config.bootstrap:
                weights *= _draw_bootstrap_weights(constants.seed, member_index, batch.group)
            inputs = old.state, x, jax.random.fold_in(key, member_index)
            targets = batch.targets._replace(weights=weights)._asdict()
            params, opt_state, (loss, state) = step(old.params, old.opt_state, inputs, **targets)
            # The average spans a fixed fraction of the steps so far.
            rate = jnp.float32(1 / (1 + step_index * 0.05))
            average = optax.incremental_update(params, old.average, rate)
            return TrainState(params, opt_state, average if config.average else params, state), loss

        state, losses = map_members(step_member, member_indices, train_state)
        return config.sharding.constrain(state, by_member=True), losses.mean()

    return step_members


def _draw_bootstrap_weights(seed: ArrayLike, member_index: Array, groups: Array) -> Array:
    """One member's weight for each row under the Bayesian bootstrap, the same in every epoch."""
    key = jax.random.fold_in(jax.random.key(jnp.invert(seed)), member_index)
    keys = jax.vmap(partial(jax.random.fold_in, key))(groups)
    return jax.vmap(partial(jax.random.exponential, dtype=jnp.float32))(keys)


@partial(jit_with_export_cache, static_count=2)
def predict_folds(
    config: StaticTrainConfig,
    fold_count: int,
    input_constants: Constants,
    states: list[TrainState],
    x: PyTree,
) -> tuple[TrainState, HeldOutOutputs]:
    """The threads' states as one, and each row's outputs from the members of its fold.

    `x` holds equally many rows of each fold in turn.
    """
    train_state = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *states)

    def predict_fold(params: Params, state: State, x: PyTree) -> Array:
        return config.architecture.apply_members(Weights(params, state, input_constants), x)

    params, state = jax.tree.map(
        lambda leaf: leaf.reshape(len(leaf) // fold_count, fold_count, *leaf.shape[1:]),
        (train_state.average, train_state.state),
    )
    x = jax.tree.map(lambda a: a.reshape(fold_count, len(a) // fold_count, *a.shape[1:]), x)
    outputs = jax.vmap(predict_fold, (1, 1, 0), 1)(params, state, x)
    outputs = outputs.reshape(len(outputs), -1, outputs.shape[-1])
    constrain = config.sharding.constrain
    return constrain(train_state, by_member=True), constrain(outputs, by_member=False)
