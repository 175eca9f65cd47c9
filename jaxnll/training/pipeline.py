"""From a source to the arrays that the loop takes: a sample, held-out rows and stacked batches."""

import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.families.base import Family
from jaxnll.inference.chunked import round_up_size
from jaxnll.inference.targets import WeightedTargets
from jaxnll.training.folds import ValidationFolds
from jaxnll.training.recipe import ResolvedTrainingConfig
from jaxnll.training.rows import Rows, cast_to_float32, concatenate_rows
from jaxnll.training.sharding import ShardingConfig
from jaxnll.training.sources import Source

# The limits on the values in a stack of batches, and in the raw outputs of the marginal fit.
MAX_STACK_VALUES, MAX_MARGINAL_VALUES = 2**21, 2**15
# A stack is padded to this many steps at least, so that most fits share their shapes.
MIN_STACK_STEPS = 256


@dataclass(frozen=True)
class BatchPipeline:
    """A source whose hosts have been gathered, and the map from its inputs to a network's.

    Attributes:
        training_source: The rows of `source`, whose inputs may have a form for training only.
    """

    family: Family
    source: Source
    training_source: Source
    preprocess: Callable[[PyTree], PyTree]

    def preprocess_rows(self, rows: Rows) -> Rows:
        """In 32 bits, and with the mask of the targets that are not missing."""
        weights = rows.weights / self.source.sample.weights.mean()
        y, weights, known = cast_to_float32((rows.y, weights, rows.known))
        return Rows(self.preprocess(rows.x), y, weights, known, self.family.observed(y))

    def sample_targets(self) -> WeightedTargets:
        """Enough rows for the fit that ignores the inputs."""
        sample = self.training_source.sample
        max_size = round_up_size(MAX_MARGINAL_VALUES // self.family.num_outputs // 2 + 1, 64)
        size = min(round_up_size(max(sample.row_count, self.source.padded_sizes.sample)), max_size)
        return self.preprocess_rows(sample.take(slice(size))).pad(size).targets

    def stack_folds(self, folds: list[Rows]) -> Rows:
        """Each fold's rows in turn, preprocessed, and padded to one rounded length."""
        sizes = [self.source.padded_sizes.held_out, *(rows.row_count for rows in folds)]
        rows = concatenate_rows([rows.pad(round_up_size(max(sizes))) for rows in folds])
        return self.preprocess_rows(rows)._replace(position=rows.position.astype(np.int32))

    def iterate_stacks(
        self,
        folds: ValidationFolds,
        config: ResolvedTrainingConfig,
        sharding: ShardingConfig,
        seed: int,
    ) -> Iterator[tuple[Rows, int]]:
        """Stacks of batches, `(steps, rows, ...)`, without end; each with its number of steps.

        Rows of weight 0 make a batch divide among the devices, and zeros fill the unused steps.
        """
        host_count, source = jax.process_count(), self.training_source
        size = math.ceil(config.batch_size / host_count)
        shard_count = sharding.batch_shard_count // host_count
        padded_size = math.ceil(size / shard_count) * shard_count
        max_steps = max(MAX_STACK_VALUES // (config.batch_size * source.row_width), 1)
        padded_steps = min(round_up_size(config.evaluation_interval, MIN_STACK_STEPS), max_steps)
        step_count = min(config.evaluation_interval, padded_steps)

        def stack_batches(values: np.ndarray) -> np.ndarray:
            batches = values.reshape(step_count, size, *values.shape[1:])
            stack = np.zeros((padded_steps, padded_size, *values.shape[1:]), values.dtype)
            index = slice(None) if padded_size == size else np.arange(padded_size) % size
            stack[:step_count] = batches[:, index]
            return stack

        for rows in source.iterate_shuffled(step_count * size, (seed, jax.process_index())):
            batches = self.preprocess_rows(rows._replace(weights=rows.weights * source.host_weight))
            group, fold = rows.group.astype(np.uint32), folds.assign_folds(rows.group)
            stack = jax.tree.map(stack_batches, batches._replace(group=group, fold=fold))
            stack.weights[:, size:] = 0
            yield stack, step_count


def prefetch_items[Item](items: Iterator[Item]) -> Generator[Item]:
    """An infinite iterator's items, each prepared in a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as executor:
        pending = executor.submit(items.__next__)
        while True:
            item, pending = pending.result(), executor.submit(items.__next__)
            yield item
