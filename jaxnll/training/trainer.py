"""The host's side of the loop: when to evaluate, save and stop."""

import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnll.inference.calibration import calibrate_transform, compute_held_out_nll
from jaxnll.networks.base import Params, State
from jaxnll.training import loop
from jaxnll.training.checkpoints import CheckpointStore, History
from jaxnll.training.loop import StaticTrainConfig, StepChunk, TrainConstants, TrainState
from jaxnll.training.optimizer import choose_hyperparameters
from jaxnll.training.pipeline import prefetch_items
from jaxnll.training.progress import show_progress
from jaxnll.training.recipe import ResolvedTrainingConfig
from jaxnll.training.rows import Rows
from jaxnll.training.sharding import all_gather_arrays
from jaxnll.training.signals import defer_termination, exit_on_termination, is_termination_pending
from jaxnll.warnings import TrainingDivergedWarning, TrainingInterruptedWarning, issue_warning

DIVERGENCE_HINT = (
    "Try a lower learning rate, clipped gradients, or a family with heavier tails such as "
    "StudentT; and look for extreme values in the data."
)

type Callback = Callable[[dict[str, float]], None]
type RunChunk = Callable[[TrainState, StepChunk], list[tuple[TrainState, ArrayLike]]]


class BestWeights(NamedTuple):
    """The weights of the best evaluation, and their outputs for the held-out rows."""

    params: Params
    state: State
    outputs: Array | None


class LoopState(NamedTuple):
    """Everything that a checkpoint holds. `score` is the NLL of the latest evaluation."""

    train_state: TrainState
    best: BestWeights
    score: Array
    history: History
    interrupted: bool = False

    @property
    def step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    @property
    def best_step(self) -> int:
        if not self.history or "validation_nll" not in self.history[0]:
            return self.step
        return int(min(self.history, key=lambda record: record["validation_nll"])["step"])

    def restore(self, store: CheckpointStore, resume: bool) -> LoopState:
        """The state of the latest checkpoint, or this one if there is none."""
        if (saved := store.restore((self.train_state, self.best, self.score), resume)) is None:
            return self
        (train_state, best, score), history = saved
        return LoopState(train_state, best, score, history)

    def save(self, store: CheckpointStore) -> None:
        store.save(self.step, (self.train_state, self.best, self.score), self.history)

    def save_before_exit(self, store: CheckpointStore) -> None:
        self.save(store)
        message = (
            f"Saved a checkpoint of step {self.step} in {store.directory}. Resume to continue."
        )
        print(message, file=sys.stderr)

    def poll_checkpoint(self, store: CheckpointStore) -> None:
        """Save if a checkpoint is due on any host. If any received SIGTERM, all save and exit."""
        flags = np.array([store.is_due(), is_termination_pending()])
        is_due, is_terminated = np.any(all_gather_arrays(flags), 0)
        if is_terminated:
            self.save_before_exit(store)
            exit_on_termination()
        if is_due:
            self.save(store)

    @contextmanager
    def checkpoint_on_failure(self, store: CheckpointStore | None) -> Iterator[None]:
        """Save this state if the block raises, so that resuming does not repeat the training."""
        try:
            yield
        except BaseException:
            # A save needs all hosts, and the others may not have failed.
            if store and jax.process_count() == 1:
                self.save_before_exit(store)
            raise


@dataclass(frozen=True)
class Trainer:
    """Everything that training needs but the batches.

    Attributes:
        held_out: Equally many rows of each of `fold_count` folds in turn, on the devices.
        marginal_score: The NLL of the fit that ignores the inputs.
        last_step: Where to stop, at the latest.
    """

    static_config: StaticTrainConfig
    config: ResolvedTrainingConfig
    constants: TrainConstants
    initial_state: TrainState
    held_out: Rows | None
    fold_count: int
    marginal_score: Array
    last_step: int

    def create_loop_state(self) -> LoopState:
        outputs, family = None, self.static_config.architecture.family
        if self.held_out is not None:
            shape = self.config.members // self.fold_count, self.held_out.row_count
            zeros = np.zeros((*shape, family.num_outputs), np.float32)
            outputs = self.static_config.sharding.replicate(zeros)
        best = BestWeights(self.initial_state.average, self.initial_state.state, outputs)  # type: ignore[arg-type]
        return LoopState(self.initial_state, best, self.marginal_score, [])

    def train(
        self,
        state: LoopState,
        stacks: Iterator[tuple[Rows, int]],
        store: CheckpointStore | None = None,
        callback: Callback | None = None,
    ) -> LoopState:
        """Run until the fit is finished. `stacks` starts from the first step, even on resuming."""
        thread_count = self.static_config.sharding.count_threads(self.config.members)
        try:
            with (
                defer_termination() if store else nullcontext(),
                show_progress(self.last_step) as report_progress,
                closing(prefetch_items(islice(stacks, len(state.history), None))) as upcoming,
                ThreadPoolExecutor(thread_count) as executor,
            ):
                run_chunk = self._create_chunk_runner(executor, thread_count)
                while not self._is_finished(state):
                    state = self._train_and_evaluate(state, run_chunk, *next(upcoming))
                    report_progress(state.step, float(state.score))
                    if store:
                        state.poll_checkpoint(store)
                    if callback:
                        callback(dict(state.history[-1]))
        except KeyboardInterrupt:
            if not state.history or jax.process_count() > 1:
                raise
            state = state._replace(interrupted=True)
            if store:
                state.save(store)
            issue_warning(TrainingInterruptedWarning(state.best_step))
        except FloatingPointError as error:
            scores = [record.get("validation_nll", record["train_nll"]) for record in state.history]
            if not min(scores, default=np.inf) < float(self.marginal_score):
                raise
            issue_warning(TrainingDivergedWarning(state.best_step, error))
        if all(record.get("validation_nll") == np.inf for record in state.history):
            raise FloatingPointError(
                f"The validation loss was inf up to step {state.step}. {DIVERGENCE_HINT}"
            )
        return state

    def _is_finished(self, state: LoopState) -> bool:
        max_idle_steps = self.config.patience * self.config.evaluation_interval
        return 0 < max_idle_steps <= state.step - state.best_step or state.step >= self.last_step

    def _create_chunk_runner(self, executor: Executor, thread_count: int) -> RunChunk:
        """`run_train_steps` for all members, with equally many of them in each thread."""
        indices = np.arange(self.config.members, dtype=np.int32).reshape(thread_count, -1)
        compiled = None

        def run_chunk(
            train_state: TrainState, chunk: StepChunk
        ) -> list[tuple[TrainState, ArrayLike]]:
            nonlocal compiled
            config, arguments = self.static_config, (self.constants, train_state, chunk)
            if config.loops_on_host:
                losses = []
                for index in np.arange(np.asarray(chunk.step_count).item(), dtype=np.int32):
                    train_state, loss = loop.run_train_step(
                        config, self.constants, train_state, chunk, index
                    )
                    losses.append(loss)
                return [(train_state, np.array(jax.device_get(losses)))]
            if thread_count == 1:
                return [loop.run_train_steps(config, *arguments, indices[0])]
            # Compiled here, since the caller's JAX settings do not reach other threads.
            compiled = (
                compiled or loop.run_train_steps.lower(config, *arguments, indices[0]).compile()
            )
            return list(
                executor.map(lambda i: jax.block_until_ready(compiled(*arguments, i)), indices)
            )

        return run_chunk

    def _train_and_evaluate(
        self, state: LoopState, run_chunk: RunChunk, batches: Rows, step_count: int
    ) -> LoopState:
        """Take a chunk of steps, evaluate, and keep the weights if they are the best so far."""
        step_count = min(step_count, self.last_step - state.step)
        target_count = sum(math.prod(leaf.shape[2:]) for leaf in jax.tree.leaves(batches.y))
        gain = min(float(state.score) - float(self.marginal_score), 0)
        scores = [record.get("validation_nll", 0) / target_count for record in state.history]
        chunk = StepChunk(
            self.static_config.sharding.shard_rows(batches, axis=1),
            np.int32(state.step),
            np.int32(step_count),
            choose_hyperparameters(self.config, math.exp(gain / target_count), scores),
        )
        thread_states, losses = zip(*run_chunk(state.train_state, chunk), strict=True)
        train_state, outputs, score = self._evaluate(list(thread_states), batches)

        is_validated, mean_losses = self.held_out is not None, np.mean(losses, 0)[:step_count]
        record = _create_history_record(state.step, mean_losses, float(score), is_validated)
        state = LoopState(train_state, state.best, score, [*state.history, record])
        if state.best_step < state.step:
            return state
        best = BestWeights(
            train_state.average, train_state.state, outputs if is_validated else None
        )
        return state._replace(best=best)

    def _evaluate(self, states: list[TrainState], batches: Rows) -> tuple[TrainState, Array, Array]:
        # With no validation rows, a batch still shows whether the weights are usable.
        rows = self.held_out or self.static_config.sharding.shard_rows(batches.take(0))
        train_state, outputs = loop.predict_folds(
            self.static_config, self.fold_count, self.constants.input_constants, states, rows.x
        )
        arguments = self.constants.transform, outputs, rows.targets
        # The calibrated score lets training continue while the mean improves, though the raw
        # scales have begun to fit the training noise.
        if self.config.calibrate and self.held_out is not None:
            return train_state, outputs, calibrate_transform(*arguments)[1]
        return train_state, outputs, compute_held_out_nll(*arguments)


def _create_history_record(
    first_step: int, losses: np.ndarray, score: float, is_validated: bool
) -> dict[str, float]:
    # One held-out row can overflow a light tail for a while; such a model is just never the best.
    values = np.array([*losses, 0 if is_validated and score == np.inf else score], float)
    if not np.isfinite(values).all():
        index = int(np.argmin(np.isfinite(values)))
        if not first_step + index:
            raise FloatingPointError(
                f"The loss is {values[0]} before any training. Look for extreme targets; a family "
                "of your own may need a `support` that refuses them, or a `guess` to start from."
            )
        phase = "training" if index < len(losses) or not is_validated else "validation"
        raise FloatingPointError(
            f"The {phase} loss became {values[index]} at step "
            f"{first_step + min(index + 1, len(losses))}. {DIVERGENCE_HINT}"
        )
    record = {"step": first_step + len(losses), "train_nll": float(losses.mean())}
    return record | {"validation_nll": score} if is_validated else record
