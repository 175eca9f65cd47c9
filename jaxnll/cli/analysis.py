"""The analysis of a fitted model on held-out rows."""

from typing import NamedTuple

import numpy as np

from jaxnll.checks import Json
from jaxnll.cli.dataset import Dataset
from jaxnll.cli.fitting import HeldOutPredictions, count_unexpected_values, cross_validate_dataset
from jaxnll.cli.metrics import (
    compute_last_value_scores,
    compute_test_scores,
    list_leak_remarks,
    list_remarks,
    summarize_importance,
)
from jaxnll.cli.reading import to_fit_arguments
from jaxnll.cli.targets import RunTargets
from jaxnll.data.splits import assign_time_blocks
from jaxnll.evaluation.conformity import conformity_scores
from jaxnll.evaluation.explanation import Explanation, explain
from jaxnll.models.model import Model
from jaxnll.training.rows import Rows
from jaxnll.warnings import UnseenCategoryWarning

MAX_CONFORMITY_SCORES = 10_000


class Analysis(NamedTuple):
    """The results on held-out rows. With no such rows, `metrics` holds only the families.

    Attributes:
        conformity: The scores that calibrate conformal intervals, for each target that has them.
    """

    metrics: Json
    predictions: HeldOutPredictions | None
    explanation: Explanation | None
    conformity: dict[str, list[float]]


def analyze_model(dataset: Dataset, model: Model) -> Analysis:
    """Score and explain `model`, which was fitted without the test rows, or fit the folds."""
    targets, split = dataset.targets, dataset.config.split
    families = {"families": {name: spec.family for name, spec in targets.specs.items()}}
    if not (split.test or split.folds) or (split.folds and model.summary["interrupted"]):
        return Analysis(families, None, None, {})
    if split.folds:
        predictions, result = cross_validate_dataset(dataset)
        model, test_rows = result.models[-1], dataset.sample.rows.take(result.folds[-1].test)
        fold_nlls = {"folds": [scores["nll"] for scores in result.fold_scores]}
        metrics = compute_test_scores(targets, predictions) | families | fold_nlls
    else:
        test_rows = dataset.test.rows
        predictions = HeldOutPredictions.from_model(model, *dataset.test)
        metrics = compute_test_scores(targets, predictions) | families
        metrics["unseen_categories"] = count_unexpected_values(model, test_rows.x).get(
            UnseenCategoryWarning, {}
        )
    if last_value_scores := compute_last_value_scores(dataset):
        metrics["last_value"] = last_value_scores
    # Coverage errors are correlated within a period or a group.
    groups = assign_time_blocks(predictions.split_keys) if split.time else predictions.split_keys
    remarks = list_remarks(metrics, targets, predictions, groups)
    explanation = None if dataset.has_arrays else _explain_rows(model, test_rows)
    if explanation:
        metrics["importance"] = summarize_importance(explanation)
        remarks += list_leak_remarks(explanation)
    return Analysis(
        metrics | {"remarks": remarks},
        predictions,
        explanation,
        _sample_conformity_scores(targets, predictions),
    )


def _explain_rows(model: Model, rows: Rows) -> Explanation | None:
    return explain(model, **to_fit_arguments(rows)) if rows.is_scored.sum() >= 2 else None


def _sample_conformity_scores(
    targets: RunTargets, predictions: HeldOutPredictions
) -> dict[str, list[float]]:
    scores_by_target = {}
    for name, (dist, y) in predictions.split_by_target(targets).items():
        target = dist.family.target
        if target.is_scalar and target.kind != "class" and "cdf" in dist.family.offers:
            scores = conformity_scores(dist, np.where(predictions.rows.weights > 0, y, np.nan))
            sample = np.random.default_rng(0).permutation(scores)[:MAX_CONFORMITY_SCORES]
            scores_by_target[name] = np.sort(sample).tolist()
    return scores_by_target
