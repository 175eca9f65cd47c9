"""report.html: a self-contained page about a run, for readers without statistical training."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jinja2
import numpy as np

from jaxnll.checks import Json
from jaxnll.cli.analysis import Analysis
from jaxnll.cli.dataset import Dataset
from jaxnll.cli.figures import (
    ReportFigure,
    Timeline,
    render_diagnostic_figures,
    render_effect_figure,
    render_figure,
)
from jaxnll.cli.fitting import HeldOutPredictions
from jaxnll.cli.metrics import format_number
from jaxnll.cli.terminal import format_unseen_categories
from jaxnll.evaluation import plots
from jaxnll.evaluation.explanation import Explanation
from jaxnll.inference.row_scores import COVERAGE_LEVELS
from jaxnll.models.model import Model

SCORE_DESCRIPTIONS = {
    "crps": ("CRPS", "error of the whole forecast, in the target's units; lower is better"),
    "rmse": ("RMSE", "error of the predicted mean, in the target's units; lower is better"),
    "bias": ("Bias", "how far the predicted mean is too high, on average; should be near 0"),
    "coverage_50": ("50% interval covers", "should be near 50%"),
    "coverage_90": ("90% interval covers", "should be near 90%"),
    "accuracy": ("Accuracy", "share of rows whose likeliest class is right"),
    "auc": ("AUC", "how often it ranks a yes above a no; guessing gives 50%"),
    "concordance": (
        "Concordance",
        "how often it tells which of two lasts longer; guessing gives 50%",
    ),
    "brier": ("Brier score", "squared error of the probabilities; lower is better"),
    "calibration_error": ("Calibration error", "mean gap between confidence and accuracy"),
    "nll": ("NLL", "surprise at the outcomes, in nats per row; lower is better"),
}
MAX_EFFECT_FIGURES = 3
_FRACTION_SCORES = {*COVERAGE_LEVELS, "accuracy", "calibration_error", "auc", "concordance"}


class ReportSection(NamedTuple):
    """The part of the page about one target. Each row of `scores` is a row of its table."""

    name: str
    description: str
    summary: str
    headers: list[str]
    scores: list[list[str]]
    figures: list[ReportFigure]


def _format_score(key: str, value: float | None) -> str:
    if value is None:
        return ""
    if key in _FRACTION_SCORES:
        return f"{value:.1%}"
    if key == "nll":
        return f"{value:.3f}"
    return format_number(value)


def _summarize_scores(
    model_scores: Json, baseline: Json, last_value: Json | None, unit: str
) -> str:
    """The main scores, as a sentence or two."""
    if "accuracy" in model_scores:
        return (
            f"The model picks the right class for {model_scores['accuracy']:.0%} of the rows. "
            f"Always picking the commonest gets {baseline['accuracy']:.0%}."
        )
    if "concordance" in model_scores:
        return (
            f"Of two rows, the model tells which lasts longer {model_scores['concordance']:.0%} "
            "of the time. Guessing gets 50%."
        )
    if not 0 < baseline.get("crps", 0) < np.inf or "crps" not in model_scores:
        return ""
    gain = 1 - model_scores["crps"] / baseline["crps"]
    change = f"{abs(gain):.0%} {'smaller' if gain > 0 else 'larger'}"
    last_value_text = (
        f"Repeating the last value has {format_number(last_value['crps'])}. " if last_value else ""
    )
    return (
        f"The forecasts' error is {change} than when the features are ignored: a CRPS of "
        f"{format_number(model_scores['crps'])}{unit} against "
        f"{format_number(baseline['crps'])}{unit}. {last_value_text}The 90% intervals held "
        f"{model_scores['coverage_90']:.0%} of the outcomes."
    )


def _select_timeline(dataset: Dataset, predictions: HeldOutPredictions) -> Timeline | None:
    """Under a split by time, the series with the most test rows."""
    split = dataset.config.split
    if not split.time or (times := predictions.split_keys) is None:
        return None
    if dataset.table.get_kind(split.time) == "date":
        times = times.astype("datetime64[us]")
    rows, series = np.arange(predictions.rows.row_count), ""
    if split.group and not dataset.is_streamed:
        labels = dataset.read_column(split.group, "label")[predictions.rows.position - 1]
        names, counts = np.unique(labels, return_counts=True)
        rows = np.flatnonzero(labels == names[counts.argmax()])
        series = f" whose {split.group} is {names[counts.argmax()]}"
    if len(np.unique(times[rows])) < len(rows):
        return None
    rows = rows[np.argsort(times[rows])]
    return Timeline(rows, times[rows], split.time, series)


def _build_section(
    dataset: Dataset, name: str, metrics: Json, predictions: HeldOutPredictions
) -> ReportSection:
    targets, spec = dataset.targets, dataset.targets.specs[name]
    model_scores, baseline = (metrics[kind]["targets"][name] for kind in ("test", "baseline"))
    columns = {"model": model_scores, "ignoring the features": baseline}
    if last_value := metrics.get("last_value", {}).get(name):
        columns["repeating the last value"] = last_value
    scores = [
        [label, *(_format_score(key, column.get(key)) for column in columns.values()), meaning]
        for key, (label, meaning) in SCORE_DESCRIPTIONS.items()
        if key in model_scores
    ]
    description = f"The family is {spec.family}, scored on {model_scores['rows']:,} rows."
    if spec.degrees:
        description += " Errors are in degrees, and the density is per radian."
    dist, y = predictions.split_by_target(targets)[name]
    figures = list(render_diagnostic_figures(name, dist, y, _select_timeline(dataset, predictions)))
    summary = _summarize_scores(model_scores, baseline, last_value, "°" if spec.degrees else "")
    return ReportSection(name, description, summary, list(columns), scores, figures)


def _render_explanations(dataset: Dataset, explanation: Explanation) -> Iterator[ReportFigure]:
    yield render_figure(
        partial(plots.importance, explained=explanation),
        "How much worse the forecasts get when a column is shuffled. The thin lines show what "
        "chance could add or take away. Columns that say the same thing share the credit.",
    )
    errors = explanation.standard_errors
    significant = [
        name for name, increase in explanation.importance.items() if increase > 2 * errors[name]
    ]
    for name, spec in dataset.targets.specs.items():
        if spec.parsed and spec.parsed.target.kind != "ranking":
            for column in significant[:MAX_EFFECT_FIGURES]:
                yield render_effect_figure(explanation, column, name, spec)


def render_report(
    dataset: Dataset, model: Model, metrics: Json, analysis: Analysis, notes: list[str]
) -> str:
    predictions, explanation = analysis.predictions, analysis.explanation
    names = dataset.targets.specs
    sections = [_build_section(dataset, n, metrics, predictions) for n in names if predictions]
    explanation_figures = [*_render_explanations(dataset, explanation)] if explanation else []
    choice = ", chosen on validation rows that were held out from the fitted ones"
    learning_curve = render_figure(
        partial(plots.learning_curve, history=model.history),
        f"The error as training went on. The model is the one from step "
        f"{model.summary['best_step']:,}{choice if 'validation_nll' in model.history[0] else ''}.",
        wide=True,
    )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxnll.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["commas"] = "{:,}".format
    return environment.get_template("report.html").render(
        config=dataset.config.to_portable(),
        metrics=metrics,
        sections=sections,
        explanation_figures=explanation_figures,
        learning_curve=learning_curve,
        notes=notes + format_unseen_categories(metrics.get("unseen_categories", {})),
    )
