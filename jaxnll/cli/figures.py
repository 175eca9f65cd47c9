"""The report's figures, each with a caption that says how to read it."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxnll.data.target_columns import TargetColumns
from jaxnll.evaluation import plots
from jaxnll.evaluation.explanation import Explanation
from jaxnll.evaluation.scores import flatten_outputs
from jaxnll.families.distribution import Distribution

MAX_BAND_ROWS, MAX_PLOTTED_ROWS = 240, 5_000


class ReportFigure(NamedTuple):
    """A rendered figure. `svg` is base64-encoded, and a `wide` figure spans the page."""

    svg: str
    caption: str
    wide: bool


def render_figure(
    draw: Callable[[Axes], object], caption: str, wide: bool = False, polar: bool = False
) -> ReportFigure:
    # The browser renders the text, so any script displays, whichever fonts Matplotlib has.
    style: Any = {"svg.fonttype": "none", "font.size": 9.5, "svg.hashsalt": "jaxnll"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((9, 3) if wide else (4.4, 3.2), layout="constrained")
        draw(figure.add_subplot(polar=polar))
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return ReportFigure(base64.b64encode(svg.getvalue()).decode(), caption, wide)


class Timeline(NamedTuple):
    """One series among the test rows: row indices, times, the axis label and a caption suffix."""

    rows: np.ndarray
    times: np.ndarray
    axis: str
    series: str


def render_diagnostic_figures(
    name: str, dist: Distribution, y: np.ndarray, timeline: Timeline | None
) -> Iterator[ReportFigure]:
    """The figures that compare predictions with outcomes, chosen by the kind of target."""
    stride = slice(None, None, max(len(y) // MAX_PLOTTED_ROWS, 1))
    sample_dist, sample_y, target = dist[stride], y[stride], dist.family.target
    if np.isnan(sample_y).all():
        return
    if target.kind == "range":
        yield from (
            _render_survival_figures(name, sample_dist, sample_y) if target.shape == (2,) else ()
        )
        return
    if (scalars := flatten_outputs(sample_dist, sample_y)) is None:
        return
    scalar_dist, observed = scalars.dist, scalars.y
    if target.kind == "class":
        yield render_figure(
            partial(plots.reliability_diagram, dist=scalar_dist, y=observed),
            "Rows are grouped by how sure the model was. Points on the line mean that its "
            "probabilities can be taken at face value; below the line, it is too sure.",
        )
        return
    if "cdf" not in scalar_dist.family.offers:
        return
    if target.kind == "angle":
        yield render_figure(
            partial(plots.polar, dist=scalar_dist, y=observed),
            "How far observed angles fell from the forecast, and how far the model expected.",
            polar=True,
        )
    elif timeline and y.ndim == 1:
        last_indices, times = timeline.rows[-MAX_BAND_ROWS:], timeline.times[-MAX_BAND_ROWS:]
        yield render_figure(
            lambda axes: plots.bands(
                axes,
                dist[last_indices],
                y[last_indices],
                times,
                xlabel=timeline.axis,
                ylabel=name,
            ),
            f"Forecasts for the last {len(last_indices)} test rows{timeline.series}. About "
            "9 in 10 of the dots should lie in the light band, and half in the dark one.",
            wide=True,
        )
    else:
        indices = np.random.default_rng(0).permutation(len(observed))[:MAX_BAND_ROWS]
        yield render_figure(
            partial(plots.bands, dist=scalar_dist[indices], y=observed[indices], ylabel=name),
            f"Forecasts for {len(indices)} test rows, from the lowest to the highest. About 9 in "
            "10 of the dots should lie in the light band, and half in the dark one.",
            wide=True,
        )
    yield render_figure(
        partial(plots.pit_histogram, dist=scalar_dist, y=observed),
        "Where each outcome fell within its forecast, from the low end to the high end. Level "
        "bars mean honest intervals. A U shape means too narrow, and a hump too wide.",
    )


def render_effect_figure(
    explanation: Explanation, column: str, name: str, spec: TargetColumns
) -> ReportFigure:
    """The prediction of the target `name` as a function of `column`."""
    effect = explanation.effect(column, name)
    if spec.degrees:
        angles = {key: np.degrees(getattr(effect, key)) for key in ("mean", "low", "high")}
        turns = np.median(angles["mean"]) // 360
        effect = effect._replace(**{key: values - 360 * turns for key, values in angles.items()})
    subject = "The probabilities" if effect.mean is None else "The mean and the 90% interval"
    is_vector = len(spec.columns) > 1 and spec.parsed and spec.parsed.target.kind != "range"
    label = spec.columns[0] if is_vector else name

    def draw(axes: Axes) -> None:
        plots.effect(axes, effect, xlabel=column, ylabel=label, classes=spec.classes)
        if effect.values.dtype.kind == "f":
            axes.locator_params("x", nbins=6)

    return render_figure(
        draw,
        f"{subject} of {label} as {column} changes, with the other columns as they are.",
    )


def _render_survival_figures(
    name: str, dist: Distribution, y: np.ndarray
) -> Iterator[ReportFigure]:
    """Kaplan-Meier curves need each row to be either exact or open above."""
    observed = np.flatnonzero(~np.isnan(y).any(-1))
    low, high = y[observed].T
    if ((low == high) | ((high == np.inf) & np.isfinite(low))).all() and len(observed) >= 30:
        yield render_figure(
            partial(plots.survival, dist=dist[observed], y=y[observed], xlabel=name),
            "The test rows in three groups, by what the model expected. For each, the smooth curve "
            "is the forecast share that lasts so long, and the steps are what happened. They "
            "should lie close together.",
            wide=True,
        )
