"""Fitting an ensemble to any pytree of inputs: split, initialise, train and calibrate."""

import dataclasses
import math
from os import PathLike
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import PyTree

from jaxnll.checks import Json
from jaxnll.inference.calibration import HeldOutOutputs, calibrate_transform
from jaxnll.inference.initialization import fit_marginal_outputs, fit_sampled_marginal
from jaxnll.inference.output_transform import OutputScaler, OutputTransform
from jaxnll.inference.targets import collect_targets
from jaxnll.inference.variance_correction import fit_variance_correction
from jaxnll.networks.architecture import Architecture, Weights
from jaxnll.networks.built_in import BuiltInNetwork
from jaxnll.networks.ensemble import Ensemble
from jaxnll.networks.input_layer import Constants
from jaxnll.training import loop
from jaxnll.training.checkpoints import CheckpointStore, History
from jaxnll.training.folds import ValidationFolds
from jaxnll.training.mean_correction import correct_mean_bias
from jaxnll.training.optimizer import Optimizer, choose_hyperparameters
from jaxnll.training.pipeline import BatchPipeline
from jaxnll.training.recipe import ResolvedTrainingConfig
from jaxnll.training.rows import Rows
from jaxnll.training.sharding import ShardingConfig, all_gather_arrays
from jaxnll.training.trainer import Callback, Trainer


class FitOptions(NamedTuple):
    """The arguments of `fit` that steer training. `validation` is a fraction, or checked rows."""

    optimizer: Optimizer | None = None
    validation: Rows | float | None = None
    start: Ensemble | None = None
    refit: bool = False
    seed: int = 0
    sharding: ShardingConfig = ShardingConfig()
    callback: Callback | None = None
    checkpoint_directory: str | PathLike[str] | None = None
    checkpoint_interval: float = 30.0
    resume: bool = False
    # Whether the family is an `Independent` whose positions all start from one marginal fit.
    tie_positions: bool = False


class HeldOutRows(NamedTuple):
    """The validation rows, without their inputs, and the outputs of their folds' members."""

    outputs: HeldOutOutputs
    rows: Rows


class FitResult(NamedTuple):
    ensemble: Ensemble
    history: History
    best_step: int
    interrupted: bool
    held_out: HeldOutRows | None


def fit_ensemble(
    architecture: Architecture,
    input_constants: Constants,
    pipeline: BatchPipeline,
    config: ResolvedTrainingConfig,
    options: FitOptions,
) -> FitResult:
    """Train the members, and fit their output transform to the rows that they held out."""
    if isinstance(options.validation, Rows):
        folds, fold_rows = ValidationFolds(), [options.validation]
    else:
        folds = ValidationFolds.from_source(pipeline.source, options.validation, config.members)
        fold_rows = folds.select_held_out(pipeline.training_source, pipeline.family.num_outputs)
    rows = pipeline.stack_folds(fold_rows) if fold_rows else None

    trainer = _create_trainer(architecture, input_constants, pipeline, config, options, folds, rows)
    state, store = trainer.create_loop_state(), None
    if options.checkpoint_directory is not None:
        identity = _describe_fit(trainer, pipeline, options, folds, rows)
        store = CheckpointStore(options.checkpoint_directory, identity, options.checkpoint_interval)
        state = state.restore(store, options.resume)
    stacks = pipeline.iterate_stacks(folds, config, options.sharding, options.seed)
    state = trainer.train(state, stacks, store, options.callback)

    with state.checkpoint_on_failure(store):
        transform, best, held_out = trainer.constants.transform, state.best, None
        if trainer.held_out is not None and best.outputs is not None:
            held_out = HeldOutRows(best.outputs, trainer.held_out.replace_inputs(None))
            transform = _fit_transform(transform, held_out, config, folds.fold_count)
        interrupted = state.interrupted
        if options.refit and folds.fold_count == 1 and folds.holds_out_rows and not interrupted:
            trainer = dataclasses.replace(trainer, held_out=None, last_step=state.best_step)
            stacks = pipeline.iterate_stacks(
                ValidationFolds(), config, options.sharding, options.seed
            )
            refitted = trainer.train(trainer.create_loop_state(), stacks)
            best, interrupted = (
                best if refitted.interrupted else refitted.best,
                refitted.interrupted,
            )

        weights = Weights(best.params, best.state, input_constants)
        ensemble, held_out = jax.device_get((Ensemble(architecture, weights, transform), held_out))
        if config.correct_mean:
            scored = held_out and (held_out.outputs, held_out.rows.targets)
            ensemble = correct_mean_bias(ensemble, pipeline, scored)
        return FitResult(ensemble, state.history, state.best_step, interrupted, held_out)


def _create_trainer(
    architecture: Architecture,
    input_constants: Constants,
    pipeline: BatchPipeline,
    config: ResolvedTrainingConfig,
    options: FitOptions,
    folds: ValidationFolds,
    held_out: Rows | None,
) -> Trainer:
    """Fit what comes before training, or take it from `start`, and put it on the devices."""
    start, replicate = options.start, options.sharding.replicate
    transform, score = _initialize_transform(pipeline, config.bounded, options)
    seed, fold_count = np.uint32(options.seed % 2**32), folds.fold_count
    constants = loop.TrainConstants(input_constants, transform, seed, np.int32(fold_count))
    x = pipeline.preprocess(pipeline.training_source.sample.take(slice(1)).x)
    constants, x, weights, held_out = replicate((constants, x, start and start.weights, held_out))

    static = loop.StaticTrainConfig(
        architecture,
        config.members,
        options.optimizer,
        config.beta,
        config.average,
        options.sharding,
    )
    state = loop.initialize_train_state(
        static, constants, choose_hyperparameters(config), x, weights
    )
    # Members that start equal and share their training rows would stay equal.
    if config.members > fold_count:
        leaves = jax.device_get(jax.tree.leaves(state.params))
        static = static._replace(bootstrap=all((leaf == leaf[:1]).all() for leaf in leaves))
    # XLA's CPU back end rewrites a convolution's gradient to a fast form only outside loops.
    if jax.default_backend() == "cpu" and not isinstance(architecture.network, BuiltInNetwork):
        weights = Weights(state.params, state.state, constants.input_constants)
        jaxpr = jax.make_jaxpr(architecture.apply_members)(weights, x).jaxpr
        static = static._replace(loops_on_host=_has_convolution(jaxpr))
    return Trainer(static, config, constants, state, held_out, fold_count, score, config.steps)


def _has_convolution(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive is jax.lax.conv_general_dilated_p
        or any(map(_has_convolution, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _initialize_transform(
    pipeline: BatchPipeline, bounded: bool, options: FitOptions
) -> tuple[OutputTransform, Array]:
    """The transform at the first step, and the NLL of the fit that ignores the inputs."""
    family: Any = pipeline.family
    sample, marginal = pipeline.source.sample, None
    if options.start:
        scaler, marginal = options.start.transform[:2]
    elif options.tie_positions:
        batch = sample.row_count, *family.shape
        targets = collect_targets(family.base, sample.y, batch, None, sample.weights, sample.known)
        base_scaler, outputs = fit_sampled_marginal(family.base, targets, bounded)
        *arrays, marginal = (
            np.tile(array, math.prod(family.shape)) for array in (*base_scaler[1:], outputs)
        )
        scaler = OutputScaler(family, *arrays)
    else:
        scaler = OutputScaler.from_targets(family, sample.y, sample.known, bounded)
    fitted, score = fit_marginal_outputs(
        *options.sharding.replicate((scaler, pipeline.sample_targets()))
    )
    return OutputTransform.create_uncalibrated(
        scaler, fitted if marginal is None else marginal
    ), score


def _fit_transform(
    transform: OutputTransform,
    held_out: HeldOutRows,
    config: ResolvedTrainingConfig,
    fold_count: int,
) -> OutputTransform:
    arguments = held_out.outputs, held_out.rows.targets
    if config.calibrate:
        transform = calibrate_transform(transform, *arguments)[0]
    # The disagreement shows only where several members share each of several folds.
    if config.correct_variance and 1 < fold_count < config.members:
        transform = fit_variance_correction(transform, *arguments)
    return transform


def _describe_fit(
    trainer: Trainer,
    pipeline: BatchPipeline,
    options: FitOptions,
    folds: ValidationFolds,
    held_out: Rows | None,
) -> Json:
    """What must be the same for a checkpoint to be this fit's."""

    def sum_finite(tree: PyTree) -> float:
        finite = (np.where(np.isfinite(leaf), leaf, 0) for leaf in jax.tree.leaves(tree))
        return float(sum(leaf.sum(dtype=float) for leaf in finite))

    checksums, state = (
        all_gather_arrays(np.uint64(pipeline.source.compute_checksum())),
        trainer.initial_state,
    )
    return trainer.config.to_record() | {
        "the data's checksum": [f"{int(checksum):x}" for checksum in checksums],
        "family": repr(pipeline.family),
        "network": str(jax.tree.map(np.shape, state.params)),
        "optimizer": str(
            jax.tree.structure(state.opt_state) if options.optimizer else "the default"
        ),
        "validation": [*dataclasses.astuple(folds), sum_finite(held_out)],
        "start": options.start and sum_finite(options.start.weights),
        "seed": options.seed,
    }
