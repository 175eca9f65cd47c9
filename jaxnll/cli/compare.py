"""`jaxnll compare`: fit several families to the same rows, and rank them."""

import numpy as np

from jaxnll.checks import Json
from jaxnll.cli.components import build_callback, check_components
from jaxnll.cli.config import Config
from jaxnll.cli.dataset import Dataset
from jaxnll.cli.fitting import (
    HeldOutPredictions,
    attach_config,
    cross_validate_dataset,
    fit_dataset,
)
from jaxnll.cli.interrupts import propagate_interrupts
from jaxnll.cli.reading import open_data
from jaxnll.cli.recovery import save_models_on_failure
from jaxnll.cli.terminal import TableRows, log_message
from jaxnll.evaluation.scores import compute_row_nll, summarize_losses
from jaxnll.families.base import Family
from jaxnll.models.model import Model
from jaxnll.tabular.family_selection import describe_measure, list_candidate_families


def check_has_test_rows(config: Config) -> None:
    if not (config.split.test or config.split.folds):
        raise ValueError(
            "split.test is 0, so there are no test rows to compare on. Raise it, or pass --folds."
        )


def compare_families(config: Config, families: list[str]) -> TableRows:
    """Rank families by NLL on the same held-out rows. Differences are paired by row."""
    if len(config.targets) > 1:
        raise ValueError(f"compare takes one target, but the config has {list(config.targets)}.")
    check_has_test_rows(config)
    (name,) = config.targets
    key = f"targets.{name}.family"
    for overrides in [{key: family} for family in families] or [{}]:
        check_components(config.apply_overrides(overrides))
    with (
        save_models_on_failure() as models,
        open_data(config.data) as table,
    ):
        first = Dataset(table, config.apply_overrides({key: families[0]}) if families else config)
        for note in first.list_notes():
            log_message(note)
        spec = first.targets.specs[name]
        family_names = families or list_candidate_families(spec, first.read_target_values(name))
        datasets = [
            Dataset(table, first.config.apply_overrides({key: family})) for family in family_names
        ]
        _check_same_measure([dataset.targets.build_family() for dataset in datasets])
        # Reading the rows checks every family against the target before any is fitted.
        for dataset in datasets:
            _ = dataset.sample
        losses = {}
        for dataset in datasets:
            log_message(f"Fitting {dataset.targets.build_family()}")
            predictions = _predict_held_out(dataset, models)
            losses[repr(dataset.targets.build_family())] = compute_row_nll(
                predictions.dist, predictions.rows.y
            )
        return _rank_families(losses, predictions.rows.weights)


def _rank_families(losses: dict[str, np.ndarray], weights: np.ndarray) -> TableRows:
    scores = {family: summarize_losses(values, weights) for family, values in losses.items()}
    ranked = sorted(scores, key=lambda family: scores[family]["nll"])

    def build_row(family: str) -> Json:
        difference = summarize_losses(losses[family] - losses[ranked[0]], weights)
        return {
            "family": family,
            "nll": scores[family]["nll"],
            "nll_se": scores[family]["nll_se"],
            "difference": difference["nll"],
            "difference_se": difference["nll_se"],
        }

    return [build_row(family) for family in ranked]


def _predict_held_out(dataset: Dataset, models: list[Model]) -> HeldOutPredictions:
    """Fit, predict the held-out rows, and append each trained model to `models`."""
    callback = build_callback(dataset.config, None)
    # An interrupted fit must not be ranked.
    with propagate_interrupts():
        if dataset.config.split.folds:
            predictions, result = cross_validate_dataset(dataset, callback=callback)
            models += [attach_config(dataset, model) for model in result.models]
            return predictions
        model = fit_dataset(dataset, callback=callback)
        models.append(attach_config(dataset, model))
        return HeldOutPredictions.from_model(model, *dataset.test)


def _check_same_measure(families: list[Family]) -> None:
    first = families[0]
    for other in families:
        if describe_measure(other) != describe_measure(first):
            raise ValueError(
                f"{first} gives {describe_measure(first)} and {other} {describe_measure(other)}, "
                "so their NLLs do not compare. Compare each kind separately, or fit both and "
                "compare their CRPS."
            )
