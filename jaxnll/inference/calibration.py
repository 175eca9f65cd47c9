"""Fitting a slope and a shift for each parameter to held-out rows."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxnll.compilation import jit_with_export_cache
from jaxnll.families.arrays import Data, as_host, as_raw
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.known import Known, merge_offset
from jaxnll.families.layout import align_targets
from jaxnll.inference.output_transform import Calibration, OutputTransform
from jaxnll.inference.targets import WeightedTargets, collect_targets
from jaxnll.special.elementary import log_sum_exp

# Fisher scoring stops after so many steps, or once it predicts a gain of so few nats.
MAX_SCORING_STEPS, MIN_GAIN = 12, 1e-4

# For each row, the outputs of the members that did not train on it.
type HeldOutOutputs = Float[Array, "members rows outputs"]


def fit_calibration(
    family: Family,
    raw: Data,
    y: Data,
    *,
    where: Data = None,
    weights: Data = None,
    offset: Data = None,
    known: Known | None = None,
) -> Calibration:
    """Fit a slope and a shift for each named parameter to held-out rows. Call it outside `jit`.

    For classes that is temperature scaling, and for a scale it corrects the intervals' width.

    Args:
        family: The distribution of the target.
        raw: A model's raw outputs for rows that it did not train on, `(*batch, outputs)`. With
            members along a further first axis, their mixture is calibrated.
        y: The targets of those rows. NaN marks a missing one.
        where: As in `nll`.
        weights: As in `nll`.
        offset: As in `nll`.
        known: As in `nll`.

    Returns:
        A pytree whose `apply(raw)` gives the calibrated raw outputs, also under `jit`.
    """
    check_is_family(family)
    y, raw = as_host(y), as_raw(raw)
    batch = family.target_batch(y, None)
    members = raw if family.flatten(raw, y).ndim == len(batch) + 2 else raw[None]
    outputs = np.asarray(jax.vmap(lambda raw: align_targets(family, raw, y)[0])(members))
    outputs = outputs.reshape(len(outputs), -1, family.num_outputs)
    targets = collect_targets(family, y, batch, where, weights, merge_offset(known, offset))
    index = np.flatnonzero(targets.weights)
    outputs, targets = outputs[:, index], jax.tree.map(lambda array: array[index], targets)

    # Logits are scaled about 0, as by a temperature, and other outputs about their mean.
    logits = {output.qualified_name for output in family.outputs if output.redundant}
    is_logit = [output.qualified_name in logits for output in family.outputs]
    center = np.where(is_logit, 0, np.nan_to_num(outputs, neginf=0).mean((0, 1)))
    unit = family.origin(targets.y, targets.known).unit
    start = Calibration.create_identity(family)._replace(center=center, unit=unit.astype("f4"))
    calibration, _ = optimize_calibration(start, outputs, targets, 8 * MAX_SCORING_STEPS)
    return jax.device_get(start._replace(calibration=calibration))


def _compute_row_losses(
    transform: OutputTransform | Calibration, outputs: HeldOutOutputs, targets: WeightedTargets
) -> Array:
    """Each row's NLL under the equal mixture of the members."""

    def compute_member_losses(raw: Array) -> Array:
        return transform.family.unsmoothed.nll(raw, targets.y, targets.where, known=targets.known)

    losses = jax.vmap(compute_member_losses)(transform.apply(outputs))
    return jnp.where(targets.weights > 0, math.log(len(losses)) - log_sum_exp(-losses, 0), 0)


@jit_with_export_cache
def compute_held_out_nll(
    transform: OutputTransform, outputs: HeldOutOutputs, targets: WeightedTargets
) -> Array:
    """The mean NLL under `transform` as it is."""
    return (targets.fractions * _compute_row_losses(transform, outputs, targets)).sum()


def measure_nll_change(
    before: OutputTransform,
    after: OutputTransform,
    outputs: HeldOutOutputs,
    targets: WeightedTargets,
) -> float:
    """How much the mean NLL rises from one transform to another."""
    # The search's first step scores its start, and is compiled already.
    old, new = (optimize_calibration(each, outputs, targets, 1)[1] for each in (before, after))
    return float(new) - float(old)


def calibrate_transform(
    transform: OutputTransform, outputs: HeldOutOutputs, targets: WeightedTargets
) -> tuple[OutputTransform, Array]:
    """`transform` with the best calibration, and the mean NLL under it."""
    calibration, mean_nll = optimize_calibration(transform, outputs, targets, MAX_SCORING_STEPS)
    return transform._replace(calibration=np.asarray(calibration)), mean_nll


class _CalibrationState(NamedTuple):
    step_count: Array
    predicted_gain: Array
    calibration: Array
    last_update: Array
    step_size: Array
    best_calibration: Array
    best_nll: Array


@jit_with_export_cache
def optimize_calibration(
    transform: OutputTransform | Calibration,
    outputs: HeldOutOutputs,
    targets: WeightedTargets,
    max_steps: int,
) -> tuple[Array, Array]:
    """The best log slope and shift, `(2, parameters)`, and the mean NLL with them."""
    fractions = targets.fractions
    fraction, prior_precision = fractions[:, None, None], (fractions**2).sum()

    def sum_losses(calibration: Array) -> tuple[Array, Array]:
        losses = _compute_row_losses(transform._replace(calibration=calibration), outputs, targets)
        return losses.sum(), (fractions * losses).sum()

    def take_step(state: _CalibrationState) -> _CalibrationState:
        # Fisher scoring, from the gradient for each row's own copy of the calibration. A fixed
        # rate would be far too coarse for the location of a sharp prediction.
        calibration = state.calibration
        copies = jnp.broadcast_to(calibration, (len(fractions), *calibration.shape))
        row_gradients, mean_nll = jax.grad(sum_losses, has_aux=True)(copies)
        row_gradients = jnp.nan_to_num(row_gradients, posinf=0, neginf=0)
        gradient = (fraction * row_gradients).sum(0) + prior_precision * calibration
        update = jnp.nan_to_num(gradient / ((fraction * row_gradients**2).sum(0) + prior_precision))
        # Far from the optimum the updates are too short, so they grow while they keep their sign.
        step_size = jnp.where(update * state.last_update > 0, 2 * state.step_size, 0.5)
        is_worse = mean_nll >= state.best_nll
        return _CalibrationState(
            state.step_count + 1,
            (gradient * update).sum() / 2,
            calibration - jnp.clip(step_size * update, -0.4, 0.4),
            update,
            step_size,
            jnp.where(is_worse, state.best_calibration, calibration),
            jnp.where(is_worse, state.best_nll, mean_nll),
        )

    def should_continue(state: _CalibrationState) -> Array:
        return (state.step_count < max_steps) & ~(state.predicted_gain < MIN_GAIN)

    start = jnp.asarray(transform.calibration)
    zeros, infinity = jnp.zeros_like(start), jnp.float32(jnp.inf)
    state = _CalibrationState(jnp.int32(0), infinity, start, zeros, zeros, start, infinity)
    state = lax.while_loop(should_continue, take_step, state)
    return state.best_calibration, state.best_nll
