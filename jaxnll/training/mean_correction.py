"""Matching the predicted total of an amount or a count to the observed total.

Maximum likelihood does not ensure that, and a heavy tail can leave the total well off.
"""

from functools import partial

import numpy as np

from jaxnll.families.distribution import Distribution
from jaxnll.inference.calibration import HeldOutOutputs, measure_nll_change
from jaxnll.inference.chunked import evaluate_method
from jaxnll.inference.targets import WeightedTargets
from jaxnll.networks.ensemble import Ensemble
from jaxnll.training.pipeline import BatchPipeline

# A log ratio below the first is left. One above the second comes from an outlier, and is no bias.
MIN_LOG_RATIO, MAX_LOG_RATIO = 0.005, 0.45
MAX_SHIFT = 0.25
# A shift may take sharp peaks off their values, so the held-out NLL may rise by this at most.
MAX_COST = 0.03
# The rows whose means are taken, where that is a formula and where it is a sum over a grid.
MAX_ROWS, MAX_GRID_ROWS = 2**19, 2**14


def correct_mean_bias(
    ensemble: Ensemble,
    pipeline: BatchPipeline,
    held_out: tuple[HeldOutOutputs, WeightedTargets] | None,
) -> Ensemble:
    """`ensemble` with the mean of each part of the target moved to that of the training rows."""
    family = pipeline.family
    for part, target in (family.target.parts or {"": family.target}).items():
        is_amount = target.is_scalar and target.kind in ("number", "count")
        if not (is_amount and target.support.low == 0 and "mean" in family.offers):
            continue
        is_own = np.array([not part or output.owner[:1] == (part,) for output in family.outputs])
        log_means = is_own * [output.location == "log" for output in family.outputs]
        log_widths = is_own * [output.width_power for output in family.outputs]
        measure = partial(_measure_log_ratio, pipeline, part)
        if log_means.any():
            direction, amount = log_means, measure(ensemble, MAX_ROWS)
        elif log_widths.any() and target.kind == "count":
            # Above a floor of 0, a wider distribution has a greater mean. A secant says how much.
            direction, ratio = log_widths, measure(ensemble, MAX_GRID_ROWS)
            if abs(ratio) < MIN_LOG_RATIO:
                continue
            slope = 1 - measure(_shift_outputs(ensemble, direction, ratio), MAX_GRID_ROWS) / ratio
            amount = ratio / slope if slope > 0.2 else 0.0
        else:
            continue
        shifted = _shift_outputs(ensemble, direction, amount)
        transforms = ensemble.transform, shifted.transform
        if amount and (held_out is None or measure_nll_change(*transforms, *held_out) < MAX_COST):
            ensemble = shifted
    return ensemble


def _shift_outputs(ensemble: Ensemble, direction: np.ndarray, amount: float) -> Ensemble:
    shift = (direction * np.clip(amount, -MAX_SHIFT, MAX_SHIFT)).astype(np.float32)
    correction = ensemble.transform.mean_correction + shift
    return ensemble._replace(transform=ensemble.transform._replace(mean_correction=correction))


def _measure_log_ratio(
    pipeline: BatchPipeline, part: str, ensemble: Ensemble, max_rows: int
) -> float:
    """The log of the observed mean over the predicted one, less the tolerance."""
    rows = pipeline.source.common_rows
    y = rows.y[part] if part else rows.y
    observed = np.flatnonzero(~np.isnan(y))
    if not len(observed):
        return 0.0
    # Evenly spaced in the order of the targets, a sample has nearly the mean of all rows.
    stride = len(observed) // max_rows + 1
    sample = rows.take(observed[y[observed].argsort(stable=True)][stride // 2 :: stride])
    dist = ensemble.apply_in_chunks(Ensemble.predict, pipeline.preprocess(sample.x), sample.known)
    means = evaluate_method(Distribution.mean, dist[part] if part else dist)
    observed_mean = np.average(y[observed], weights=rows.weights[observed])
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratio = np.log(observed_mean / np.average(means, weights=sample.weights))
    if not abs(log_ratio) < MAX_LOG_RATIO:
        return 0.0
    return float(log_ratio - np.clip(log_ratio, -MIN_LOG_RATIO, MIN_LOG_RATIO))
