"""Plots of predictions. Each draws on the Matplotlib axes that it is given, and returns them."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.projections.polar import PolarAxes
from matplotlib.ticker import PercentFormatter

from jaxnll.checks import Keywords
from jaxnll.evaluation import scores
from jaxnll.evaluation.explanation import Effect, Explanation
from jaxnll.families.arrays import Data
from jaxnll.families.distribution import Distribution
from jaxnll.inference.chunked import evaluate_method
from jaxnll.inference.survival_scores import estimate_kaplan_meier

BLUE, ORANGE, BLACK = "#2a6fbb", "#d9730d", "#222222"
MAX_CLASS_COUNT = 5
# A predicted density is averaged over this many rows.
DENSITY_ROW_COUNT = 256


def _set_labels(axes: Axes, x: str, y: str) -> Axes:
    # Matplotlib would parse a "$" in a column's name as mathtext.
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _add_legend(axes: Axes) -> None:
    max_length = max(map(len, axes.get_legend_handles_labels()[1]), default=0)
    # About twelve characters fit in an inch, and a line's sample is as wide as seven.
    fitting_count = int(12 * axes.figure.bbox.width / axes.figure.dpi / (max_length + 7))
    columns = min(max(fitting_count, 1), 4)
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, borderaxespad=0.2
    )


def _escape_label(label: object) -> str:
    """A user's text, truncated for a tick or a legend, with mathtext escaped."""
    text = str(label)
    # A legend leaves out a label that starts with an underscore.
    return " " + (text if len(text) <= 28 else f"{text[:27]}…").replace("$", r"\$")


def bands(
    axes: Axes,
    dist: Distribution,
    y: Data = None,
    x: Data = None,
    *,
    xlabel: str = "x",
    ylabel: str = "y",
) -> Axes:
    """Plot the median with the 50% and 90% intervals.

    Args:
        axes: The axes to draw on.
        dist: Predictions of one number each, with batch shape `(rows,)`.
        y: The observed targets, of shape `(rows,)`.
        x: A number or date per row. By default the rows are sorted by their median.
        xlabel: The label of the horizontal axis.
        ylabel: The label of the vertical axis.

    Returns:
        `axes`.
    """
    levels = 0.05, 0.25, 0.5, 0.75, 0.95
    quantiles = np.stack([evaluate_method(Distribution.quantile, dist, level) for level in levels])
    order = np.argsort(quantiles[2] if x is None else np.ravel(x), kind="stable")
    positions = np.arange(len(order)) if x is None else np.ravel(x)[order]
    quantiles = quantiles[:, order]
    axes.plot(positions, quantiles[2], color=BLUE, linewidth=1.3, label="median")
    for low, name, alpha in ((1, "50%", 0.35), (0, "90%", 0.18)):
        axes.fill_between(
            positions,
            quantiles[low],
            quantiles[4 - low],
            color=BLUE,
            alpha=alpha,
            linewidth=0,
            label=name,
        )
    if positions.dtype.kind == "M":
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    if y is not None:
        axes.plot(positions, np.asarray(y)[order], ".", color=BLACK, markersize=3, label="observed")
    _add_legend(axes)
    return _set_labels(
        axes, "rows, in order of the predicted median" if x is None else xlabel, ylabel
    )


def pit_histogram(axes: Axes, dist: Distribution, y: Data) -> Axes:
    """Plot a histogram of `pit`: flat if calibrated, U-shaped if the intervals are too narrow.

    Args:
        axes: The axes to draw on.
        dist: Predictions of one number each.
        y: The targets, with the batch shape of `dist`.

    Returns:
        `axes`.
    """
    values = scores.pit(dist, y)
    axes.hist(
        values, np.linspace(0, 1, 11).tolist(), density=True, color=BLUE, alpha=0.7, rwidth=0.94
    )
    margin = 1.96 * np.sqrt(9 / values.size)
    axes.axhspan(
        max(1 - margin, 0),
        1 + margin,
        color=BLACK,
        alpha=0.15,
        linewidth=0,
        label="calibrated, within chance",
    )
    _add_legend(axes)
    return _set_labels(axes, "predicted cdf at the observed value", "density")


def reliability_diagram(axes: Axes, dist: Distribution, y: Data) -> Axes:
    """Plot the accuracy of the most probable class against its predicted probability.

    Args:
        axes: The axes to draw on.
        dist: Predictions of one class each, with batch shape `(rows,)`.
        y: The true classes, of shape `(rows,)`.

    Returns:
        `axes`.
    """
    confidence, accuracy, fractions = scores.compute_reliability(dist, y)
    axes.plot([0, 1], [0, 1], color=BLACK, linewidth=0.8, label="calibrated")
    axes.scatter(confidence, accuracy, 15 + 250 * fractions, BLUE, alpha=0.8, label="rows, by area")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    _add_legend(axes)
    return _set_labels(axes, "confidence in the likeliest class", "accuracy")


def polar(axes: PolarAxes, dist: Distribution, y: Data) -> Axes:
    """Plot the observed angles minus the predicted mean, and their predicted density.

    Args:
        axes: The polar axes to draw on.
        dist: Predictions of one angle each, with batch shape `(rows,)`.
        y: The observed angles in radians, of shape `(rows,)`.

    Returns:
        `axes`.
    """
    centers, angles = evaluate_method(Distribution.mean, dist), np.linspace(-np.pi, np.pi, 180)
    errors = np.angle(np.exp(1j * (np.asarray(y) - centers)))
    axes.hist(
        errors,
        np.linspace(-np.pi, np.pi, 26).tolist(),
        density=True,
        color=BLUE,
        alpha=0.55,
        label="observed",
    )
    rows = np.tile(np.arange(DENSITY_ROW_COUNT) * len(centers) // DENSITY_ROW_COUNT, len(angles))
    losses = scores.compute_row_nll(dist[rows], angles.repeat(DENSITY_ROW_COUNT) + centers[rows])
    density = np.exp(-losses).reshape(len(angles), -1).mean(1)
    axes.plot(angles, density, color=ORANGE, label="predicted")
    axes.set(theta_zero_location="N", theta_direction=-1, yticklabels=[])
    axes.set_thetagrids(
        range(0, 360, 45), [f"{(angle + 179) % 360 - 179}°" for angle in range(0, 360, 45)]
    )
    axes.set_xlabel("angle from the predicted mean")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1.08), ncols=2, frameon=False)
    return axes


def survival(axes: Axes, dist: Distribution, y: np.ndarray, *, xlabel: str = "time") -> Axes:
    """Plot predicted and Kaplan-Meier survival curves, by tercile of the predicted median.

    Args:
        axes: The axes to draw on.
        dist: Predictions of a `Censored` family, with batch shape `(rows,)`.
        y: Ranges of shape `(rows, 2)`, each exact or right-censored.
        xlabel: The label of the time axis.

    Returns:
        `axes`.
    """
    times, is_event = y[:, 0], np.isfinite(y[:, 1])
    grid = np.linspace(min(times.min(), 0), np.quantile(times, 0.98), 50)
    curves = np.asarray(dist.sf(grid[:, None]))
    terciles = np.array_split(np.argsort(evaluate_method(Distribution.quantile, dist, 0.5)), 3)
    names = ("expected shortest", "middle", "expected longest")
    for rows, name, color in zip(terciles, names, (ORANGE, BLACK, BLUE), strict=True):
        event_times, survival_curve = estimate_kaplan_meier(
            times[rows], is_event[rows], np.ones(len(rows))
        )
        axes.plot(grid, curves[:, rows].mean(1), color=color, label=name)
        steps = np.r_[grid[0], event_times], np.r_[1, survival_curve]
        axes.step(*steps, where="post", color=color, alpha=0.6, linewidth=0.9)
    axes.set(xlim=(grid[0], grid[-1]), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(axes)
    return _set_labels(axes, xlabel, "share that lasts this long")


def learning_curve(axes: Axes, history: list[dict[str, float]]) -> Axes:
    """Plot the training and validation NLL against the step.

    Args:
        axes: The axes to draw on.
        history: A model's `history`.

    Returns:
        `axes`.
    """
    for key, name, color in (
        ("train_nll", "training", BLUE),
        ("validation_nll", "validation", ORANGE),
    ):
        if key in history[0]:
            axes.plot(
                [r["step"] for r in history],
                [r[key] for r in history],
                ".-",
                color=color,
                markersize=3,
                label=name,
            )
    _add_legend(axes)
    return _set_labels(axes, "step", "NLL per row (nats)")


def importance(axes: Axes, explained: Explanation, top: int = 10) -> Axes:
    """Plot the most important columns, with error bars of two standard errors.

    Args:
        axes: The axes to draw on.
        explained: The result of `explain`.
        top: The number of columns to show.

    Returns:
        `axes`.
    """
    names = list(explained.importance)[:top][::-1]
    increases = np.array([explained.importance[name] for name in names])
    errors = np.nan_to_num([2 * explained.standard_errors[name] for name in names])
    # An infinite increase is drawn a little longer than all the others.
    increases = np.nan_to_num(
        increases, posinf=1.2 * increases[np.isfinite(increases)].max(initial=1)
    )
    colors = [ORANGE if name in explained.leaks else BLUE for name in names]
    axes.barh(range(len(names)), increases, xerr=errors, color=colors, alpha=0.8, ecolor=BLACK)
    axes.set_yticks(range(len(names)), map(_escape_label, names))
    return _set_labels(axes, "rise in NLL when the column is shuffled (nats)", "")


def effect(
    axes: Axes,
    found: Effect,
    *,
    xlabel: str = "x",
    ylabel: str = "y",
    classes: Sequence[str] | None = None,
) -> Axes:
    """Plot a column's effect: the mean and its 90% interval, or the probability of each class.

    Args:
        axes: The axes to draw on.
        found: The result of `Explanation.effect`.
        xlabel: The label of the horizontal axis.
        ylabel: The label of the vertical axis.
        classes: The labels of the classes, such as `model.classes`.

    Returns:
        `axes`.
    """
    is_text = found.values.dtype == object
    positions = np.arange(len(found.values)) if is_text else found.values
    style = "o" if is_text else ".-"
    if is_text:
        axes.set_xticks(positions, map(_escape_label, found.values), rotation=30, ha="right")
        axes.set_xlim(-0.5, len(positions) - 0.5)
    if found.probs is not None:
        class_count = found.probs.shape[1]
        class_indices = (
            [1] if class_count == 2 else np.sort(np.argsort(-found.probs.mean(0))[:MAX_CLASS_COUNT])
        )
        for index in class_indices:
            name = classes[index] if classes else f"class {index}"
            axes.plot(positions, found.probs[:, index], style, label=_escape_label(name))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        ylabel = "probability" if ylabel == "y" else f"probability of {ylabel}"
    elif found.mean is not None:
        axes.plot(positions, found.mean, style, color=BLUE, label="mean")
    if found.low is not None and found.high is not None:
        band: Keywords = {"color": BLUE, "alpha": 0.2, "label": "90% interval"}
        if is_text:
            axes.vlines(positions, found.low, found.high, linewidth=9, **band)
        else:
            axes.fill_between(positions, found.low, found.high, linewidth=0, **band)
    if positions.dtype.kind == "M":
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    _add_legend(axes)
    return _set_labels(axes, xlabel, ylabel)
