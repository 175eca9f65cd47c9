"""The contents of metrics.json: scores, baseline scores and remarks."""

import json
import math

import numpy as np

from jaxnll.checks import Json
from jaxnll.cli.dataset import Dataset
from jaxnll.cli.fitting import HeldOutPredictions
from jaxnll.cli.targets import RunTargets
from jaxnll.evaluation.explanation import Explanation
from jaxnll.evaluation.last_value import find_series, last_values
from jaxnll.evaluation.remarks import coverage_remark
from jaxnll.evaluation.scores import evaluate
from jaxnll.families.distribution import Distribution
from jaxnll.training.rows import Rows


def to_json(value: object, indent: int | None = 2) -> str:
    """Serialise as strict JSON, with each non-finite number as a string."""
    serializable = json.loads(json.dumps(value), parse_constant=str)
    return json.dumps(serializable, indent=indent, ensure_ascii=False)


def compute_test_scores(targets: RunTargets, predictions: HeldOutPredictions) -> Json:
    return {
        "test": _score_targets(targets, predictions.dist, predictions.rows),
        "baseline": _score_targets(targets, predictions.baseline, predictions.rows),
    }


def _score_targets(targets: RunTargets, dist: Distribution, rows: Rows) -> Json:
    """The joint NLL, and under "targets" each target's scores in its units."""
    scores = evaluate(dist, rows.y, weights=rows.weights)
    parts = targets.split(scores.get("parts", scores))
    for name, part in parts.items():
        if targets.specs[name].degrees:
            in_radians = part.keys() & {"rmse", "crps", "bias"}
            parts[name] = part | {key: math.degrees(part[key]) for key in in_radians}
    return {key: scores[key] for key in ("rows", "nll", "nll_se")} | {"targets": parts}


def compute_last_value_scores(dataset: Dataset) -> Json:
    """Under a split by time, the errors of repeating each series' last value, by target."""
    split, targets = dataset.config.split, dataset.targets
    if dataset.times is None or dataset.is_streamed or (dataset.has_arrays and not split.group):
        return {}
    (rows, times), folds, scores = dataset.sample, dataset.create_folds(), {}
    series = (
        dataset.read_column(split.group, "label") if split.group else find_series(rows.x, times)
    )
    test_indices = np.concatenate([fold.test for fold in folds])
    for name, y in targets.split(rows.y).items():
        spec = targets.specs[name]
        if y.ndim > 1 or spec.classes or spec.degrees or spec.known:
            continue
        # With an exposure, it is the rate that repeats.
        exposure = (
            dataset.read_column(spec.exposure, "number") if spec.exposure else np.ones(len(y))
        )
        rates = np.concatenate([last_values(y / exposure, times, series, fold) for fold in folds])
        errors = y[test_indices] - rates * exposure[test_indices]
        weights = rows.weights[test_indices] * ~np.isnan(errors)
        if weights.any():
            errors = np.nan_to_num(errors)
            scores[name] = {
                "rmse": float(np.sqrt(np.average(errors**2, weights=weights))),
                "crps": float(np.average(np.abs(errors), weights=weights)),
            }
    return scores


def summarize_importance(explanation: Explanation) -> Json:
    return {
        name: {"nll": increase, "nll_se": explanation.standard_errors[name]}
        for name, increase in explanation.importance.items()
    }


def list_leak_remarks(explanation: Explanation) -> list[str]:
    return [
        f"The column {name!r} alone nearly gives the answer. If it will not be known when a "
        "prediction is needed, leave it out with --ignore."
        for name in explanation.leaks
    ]


def list_remarks(
    metrics: Json,
    targets: RunTargets,
    predictions: HeldOutPredictions,
    groups: np.ndarray | None = None,
) -> list[str]:
    """Messages about weak scores and miscalibration. Errors within `groups` may be correlated."""
    remarks = []
    for name, (dist, y) in predictions.split_by_target(targets).items():
        scores = metrics["test"]["targets"][name]
        if scores["rows"] and not scores["nll"] < metrics["baseline"]["targets"][name]["nll"]:
            remarks.append(f"For {name!r}, the model is no better than ignoring the features.")
        last_value = metrics.get("last_value", {}).get(name)
        if last_value and last_value["rmse"] < scores.get("rmse", 0):
            remarks.append(
                f"For {name!r}, repeating each series' last value has a smaller error than the "
                f"model: an RMSE of {format_number(last_value['rmse'])} against "
                f"{format_number(scores['rmse'])}. Add the series' earlier values as features, or "
                "predict the change."
            )
        if remark := coverage_remark(dist, y, weights=predictions.rows.weights, groups=groups):
            remarks.append(f"For {name!r}: {remark}")
    return remarks


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
