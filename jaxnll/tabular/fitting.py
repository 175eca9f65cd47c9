"""`fit` for a table or an array. Every choice is made by rule unless it is given."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from jax.sharding import Mesh

from jaxnll.checks import Shape, check_count
from jaxnll.data.columns import check_same_index, is_table
from jaxnll.data.targets import Classes, as_classes, learn_classes
from jaxnll.families.arrays import Data
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.combinators.independent import Independent
from jaxnll.families.known import Known, list_known_paths, merge_offset
from jaxnll.inference.batches import Batch, check_loader, iterate_epoch, unpack_batch
from jaxnll.models.model import Model
from jaxnll.networks.adapters import as_network
from jaxnll.networks.built_in import BuiltInNetwork
from jaxnll.networks.function import FunctionNetwork
from jaxnll.tabular.cross_fitting import add_target_statistics
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.family_selection import choose_default_family
from jaxnll.tabular.network import TabularNetwork, create_architecture, select_input_layer
from jaxnll.tabular.reader import TableSource, read_rows, stream_batches
from jaxnll.training.checkpoints import check_local_path
from jaxnll.training.fitting import FitOptions, fit_ensemble
from jaxnll.training.optimizer import Optimizer
from jaxnll.training.pipeline import BatchPipeline
from jaxnll.training.recipe import Recipe
from jaxnll.training.rows import Rows, find_positions, list_offsets, merge_required_offset
from jaxnll.training.sharding import ShardingConfig, clear_context_mesh
from jaxnll.training.trainer import Callback


@clear_context_mesh()
def fit(
    x: Data,
    y: Data = None,
    family: Family | None = None,
    *,
    network: object = None,
    shared: Sequence[str] | str = (),
    optimizer: Optimizer | None = None,
    weights: Data = None,
    offset: Data = None,
    known: Known | None = None,
    classes: Classes = None,
    validation: float | Batch | None = None,
    groups: Data = None,
    start: Model | None = None,
    refit: bool = False,
    seed: int = 0,
    mesh: Mesh | None = None,
    callback: Callback | None = None,
    checkpoints: str | PathLike[str] | None = None,
    checkpoint_every: float = 30.0,
    resume: bool = False,
    **settings: Any,
) -> Model:
    """Fit an ensemble of networks by maximum likelihood. The same seed gives the same model.

    Ctrl-C returns the best model so far, with a warning.

    Args:
        x: A pandas or Polars frame, a dict of columns, or an array or any pytree of arrays with a
            row per first index. With no `y`, a finite source of `(x, y)` batches that can be read
            again, such as a generator function.
        y: The targets, in their own units, or labels for classes. NaN marks a missing one. For
            a network of your own there may be one per token or pixel.
        family: The distribution of the target. By default it is a flexible one that is held to the
            values which `y` takes, and `model.summary["choice"]` says which and why.
        network: A Linen, NNX or Equinox module from standardised inputs to features, or a function
            from a random key to one. Integer inputs other than uint8 reach it as they are. The
            default is a `TabularNetwork`.
        shared: Parameters that are learned, but the same for all inputs.
        optimizer: Any Optax optimiser, in place of AdamW on a cosine schedule; or a function such
            as `optax.adam`, which gets that schedule as `learning_rate`.
        weights: A weight per row.
        offset: As in `nll`. `predict` then needs one too.
        known: As in `nll`, with a value per row. `predict` then needs them too.
        classes: The labels of `y` in order, if they are not to be sorted.
        validation: The fraction of the rows that each member holds out, 0 for none, or rows of
            your own, in the form of a batch: `(x, y)`, or a dict. The default is an eighth.
        groups: A label per row; rows that share one are held out together.
        start: A model to continue training. It brings its family, network, members and encoding.
        refit: If all members hold out the same rows, as a single one does, train again on all
            rows up to the best step, and keep the calibration.
        seed: Fixes the starting weights, the folds and the order of the rows.
        mesh: Devices to train on. An axis named "members" splits the ensemble, any other the batch.
        callback: Called after each evaluation with its entry of `model.history`.
        checkpoints: A directory in which to keep the fit's state.
        checkpoint_every: The seconds between checkpoints.
        resume: Continue from the checkpoint, if there is one.
        **settings: Those of `Recipe`, such as `members=1`, `steps=500` or `quick=True`.

    Returns:
        The members' best weights, calibrated on the rows that they held out.

    Raises:
        ValueError: If the data cannot be fitted; nothing has been compiled by then.
        FloatingPointError: If the loss stops being finite.
    """
    classes = as_classes(classes)
    if start is not None:
        _check_start(start, family, network, shared, classes, settings.get("members"))
        family, classes, settings["members"] = start.family, start.classes, start.members
        network, shared = start.network, start.ensemble.architecture.shared
    known, reason = merge_offset(known, offset), None
    if family is None:
        if y is None:
            raise TypeError("fit needs targets, fit(x, y), or batches and their family=.")
        classes = learn_classes(y, None, classes)
        family, reason = choose_default_family(y, classes, weights, known)
    check_is_family(family)
    check_count(seed, 0, "seed")
    check_local_path(checkpoints)
    if not family.num_outputs:
        raise ValueError(f"Every parameter of {family} is fixed, so there is nothing to fit.")
    recipe, sharding = Recipe.from_settings(**settings), ShardingConfig.from_mesh(mesh)
    network = TabularNetwork() if network is None else as_network(network)
    encoder: Any = start.encoder if start else None
    infers_positions = not (start or isinstance(network, BuiltInNetwork))
    if positions := _find_positions(family, x, y) if infers_positions else ():
        family = Independent(family, positions)

    table = _read_source(family, x, y, weights, known, classes, groups, seed, encoder)
    training_source = source = table.source.gather_hosts()
    row_count, sample = source.statistics.row_count, source.sample
    merge_required_offset(bool(start and start.has_offset), sample.known, None)
    encoder = encoder or table.reader.encoder.fit_scaling(
        sample.x, source.statistics.inputs, network.accepts_tokens
    )
    input_layer, jitter = select_input_layer(network, encoder), 0.0
    if isinstance(network, BuiltInNetwork):
        input_count = input_layer.count_inputs(encoder)
        jitter = network.choose_jitter(family, encoder.statistics.row_count, input_count)
    if isinstance(network, TabularNetwork):
        training_source, encoder = add_target_statistics(family, source, encoder)
    if start:
        constants = start.ensemble.weights.constants
    else:
        constants = input_layer.fit_constants(
            encoder, encoder.standardize(training_source.sample.x)
        )

    config = recipe.resolve(
        row_count, jitter, source.observation_count, sharding.member_device_count
    )
    sharding.check_member_count(config.members)
    architecture = create_architecture(
        network, encoder, family, config.members, shared, config.mixed_precision
    )
    options = FitOptions(
        optimizer=optimizer,
        validation=_read_validation(validation, table),
        start=start.ensemble if start else None,
        refit=refit,
        seed=seed,
        sharding=sharding,
        callback=callback,
        checkpoint_directory=checkpoints,
        checkpoint_interval=checkpoint_every,
        resume=resume,
        tie_positions=bool(positions),
    )
    pipeline = BatchPipeline(family, source, training_source, encoder.standardize)
    result = fit_ensemble(architecture, constants, pipeline, config, options)

    has_offset = bool(list_offsets(sample.known))
    summary = {
        "rows": row_count,
        "missing_targets": source.statistics.missing_target_count,
        "best_step": result.best_step,
        "interrupted": result.interrupted,
        "offset": has_offset,
        "positions": start.summary.get("positions", []) if start else list(positions),
        "seed": seed,
        "choice": reason and f"Chose {family}: {reason}.",
        "recipe": config.to_record(),
    }
    return Model(
        encoder,
        result.ensemble,
        has_offset,
        table.reader.classes,
        result.history,
        summary,
        held_out_rows=result.held_out,
    )


def _check_start(
    start: Model,
    family: Family | None,
    network: object,
    shared: Sequence[str] | str,
    classes: Classes,
    members: int | None,
) -> None:
    if not isinstance(start, Model):
        raise TypeError(f"start must be a Model, such as jaxnll.load(path) gives, not {start!r}.")
    if isinstance(start.network, FunctionNetwork):
        raise TypeError("start is a model from a function. Continue it with `train_step`.")
    base = start.family.base if start.summary.get("positions") else None  # type: ignore[attr-defined]
    differs = {
        "family": family not in (None, start.family, base),
        "members": members not in (None, start.members),
        "classes": classes not in (None, start.classes),
        "network": network is not None,
        "shared": bool(shared),
    }
    if names := [name for name, is_different in differs.items() if is_different]:
        raise ValueError(f"{start} continues with its own {' and '.join(names)}. Leave that out.")


def _find_positions(family: Family, x: Data, y: Data) -> Shape:
    """The axes of `y` between a row and one target of `family`, such as tokens or pixels."""
    if y is None:
        if isinstance(x, TableSource) or is_table(x) or hasattr(x, "shape"):
            return ()
        check_loader(x)
        y = next(iterate_epoch(x), {"y": ()})["y"]
    return find_positions(family, y)


def _read_source(
    family: Family,
    x: Data,
    y: Data,
    weights: Data,
    known: Known | None,
    classes: Classes,
    groups: Data,
    seed: int,
    encoder: Encoder | None,
) -> TableSource:
    if isinstance(x, TableSource):
        return x
    if y is not None:
        check_same_index(x=x, y=y, groups=groups)
        reader, rows = read_rows(
            family, x, y, weights=weights, known=known, classes=classes, encoder=encoder
        )
        if isinstance(encoder, Encoder):
            encoder.check_categories(rows.x)
        return reader.create_source(rows, groups, seed)
    if is_table(x) or hasattr(x, "shape"):
        raise TypeError("fit needs targets: fit(x, y, family).")
    if not (weights is None and known is None and groups is None):
        raise ValueError(
            "With a source of batches, put weights, offset and known in each batch. Groups need "
            "rows in memory."
        )
    return stream_batches(family, x, seed, encoder, classes)


def _read_validation(validation: Any, table: TableSource) -> Rows | float | None:
    if not isinstance(validation, tuple | list | Mapping):
        return validation
    rows = table.reader.read_batch(**unpack_batch(validation)).drop_unscored()
    if not rows.row_count or set(list_known_paths(rows.known)) != set(
        list_known_paths(table.source.sample.known)
    ):
        raise ValueError(
            "validation must be (x, y) with some rows or, if there is an offset or known values, "
            "a dict of x, y, offset and known."
        )
    return rows
