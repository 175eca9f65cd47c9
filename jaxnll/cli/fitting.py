"""Fitting a dataset, and predicting its held-out rows."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnll.checks import Keywords
from jaxnll.cli.components import build_network, build_optimizer
from jaxnll.cli.config import Config
from jaxnll.cli.dataset import Dataset
from jaxnll.cli.reading import to_fit_arguments
from jaxnll.cli.targets import RunTargets
from jaxnll.evaluation.cross_validation import CrossValidation, cross_validate
from jaxnll.families.arrays import Data
from jaxnll.families.base import Family
from jaxnll.families.distribution import Distribution
from jaxnll.models.model import Model
from jaxnll.tabular.encoder import Encoder, UnexpectedValueCounts
from jaxnll.tabular.family_selection import choose_target_family
from jaxnll.tabular.fitting import fit
from jaxnll.training.rows import Rows


class HeldOutPredictions(NamedTuple):
    """Rows, with the predictions and baselines of models that were fitted without them.

    Attributes:
        split_keys: As in `KeyedRows`; None for the rows of another table.
    """

    rows: Rows
    split_keys: np.ndarray | None
    dist: Distribution
    baseline: Distribution

    @staticmethod
    def from_model(
        model: Model, rows: Rows, split_keys: np.ndarray | None = None
    ) -> HeldOutPredictions:
        # The rows hold class indices, not labels.
        model = dataclasses.replace(model, classes=None)
        dist = model.predict(rows.x, known=rows.known)
        baseline = model.baseline(known=rows.known).broadcast_to(dist.shape)
        return HeldOutPredictions(rows, split_keys, dist, baseline)

    def split_by_target(self, targets: RunTargets) -> dict[str, tuple[Distribution, np.ndarray]]:
        """Each target's predictions and values."""
        dists, values = targets.split_prediction(self.dist), targets.split(self.rows.y)
        return {name: (dists[name], values[name]) for name in targets.specs}


def count_unexpected_values(model: Model, x: Data) -> UnexpectedValueCounts:
    """The counts behind the warnings of `model.predict(x)`."""
    if not isinstance(model.encoder, Encoder):
        return {}
    return model.encoder.count_unexpected_values(
        model.encoder.encode_unscaled(model.encoder.convert_inputs(x))
    )


def _choose_families(dataset: Dataset) -> tuple[Family, str]:
    """The joint family of all targets, and a sentence for each family that was chosen."""
    specs, reasons = dict(dataset.targets.specs), []
    for name, spec in specs.items():
        if spec.family is None:
            # The values include the test rows, so that the family's support covers them.
            family, reason = choose_target_family(spec, dataset.read_target_values(name))
            specs[name] = spec.with_family(repr(family))
            reasons.append(f"Chose {specs[name].family} for {name!r}: {reason}.")
    return RunTargets(specs).build_family(), " ".join(reasons)


def _build_fit_options(config: Config) -> Keywords:
    training = config.training
    return config.recipe | {
        "network": build_network(config),
        "optimizer": build_optimizer(config),
        "shared": config.network.shared,
        "validation": training.validation,
        "seed": training.seed,
        "mesh": Mesh(np.array(jax.devices()), (training.devices,)) if training.devices else None,
    }


def fit_dataset(dataset: Dataset, include_test_rows: bool = False, **options: Any) -> Model:
    """Fit the training rows, and optionally the test rows. `options` go to `fit`."""
    family, choice = _choose_families(dataset)
    fit_options = _build_fit_options(dataset.config) | options
    split = dataset.config.split
    refit = include_test_rows or bool(split.folds) or not split.test
    model = fit(
        **dataset.build_fit_arguments(family, include_test_rows),
        family=family,
        refit=refit,
        **fit_options,
    )
    model.summary["choice"] = choice or None
    return model


def resolve_dataset(dataset: Dataset, model: Model) -> Dataset:
    """The dataset with the family and settings that `model` was fitted with in its config."""
    config = dataset.config
    chosen = {
        f"training.{name}": model.summary["recipe"].get(name)
        for name, value in config.recipe.items()
        if value is None
    }
    specs = dataset.targets.with_family(model.family).specs
    families = {f"targets.{name}.family": spec.family for name, spec in specs.items()}
    settings = {} if config.network.factory else model.network.to_record()["settings"]
    network = {f"network.{key}": value for key, value in settings.items()}
    return Dataset(dataset.table, config.apply_overrides(chosen | families | network))


def attach_config(dataset: Dataset, model: Model, **extras: object) -> Model:
    """The model with the config, classes and column formats for later tables, and any `extras`."""
    targets, formats = dataset.targets, dataset.get_column_formats()
    classes = targets.join({name: s.classes for name, s in targets.specs.items() if s.classes})
    records = {name: dataclasses.asdict(column_format) for name, column_format in formats.items()}
    extras = {"config": dataset.config.to_portable().to_dict(), "column_formats": records, **extras}
    encoder = model.encoder if dataset.has_arrays else model.encoder.replace_formats(formats)
    return dataclasses.replace(model, encoder=encoder, extras=extras, classes=classes or None)


def cross_validate_dataset(
    dataset: Dataset, **options: Any
) -> tuple[HeldOutPredictions, CrossValidation]:
    """The out-of-fold predictions, for a dataset whose families are chosen."""
    result = cross_validate(
        **to_fit_arguments(dataset.sample.rows),
        family=dataset.targets.build_family(),
        folds=dataset.create_folds(),
        time=dataset.times,
        groups=dataset.groups,
        **_build_fit_options(dataset.config) | options,
    )
    assert result.baseline is not None
    tested = dataset.sample.take(result.rows)
    return HeldOutPredictions(*tested, result.distribution, result.baseline), result
