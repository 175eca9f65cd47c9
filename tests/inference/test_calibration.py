"""Calibration and the variance correction, each without any training."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxnll as jn
from jaxnll.inference.calibration import calibrate_transform, compute_held_out_nll
from jaxnll.inference.output_transform import OutputScaler, OutputTransform
from jaxnll.inference.targets import WeightedTargets
from jaxnll.inference.variance_correction import (
    DISAGREEMENT_FACTOR,
    MAX_REMOVED_FRACTION,
    compute_variance_correction,
)

ROWS = 4000
SCALER = OutputScaler(
    jn.Normal(), *(np.full(2, value, np.float32) for value in (0, 1, -np.inf, np.inf))
)
IDENTITY = OutputTransform.create_uncalibrated(SCALER, np.zeros(2, np.float32))


def create_held_out(means, log_variance, y, weights=None):
    outputs = np.stack(np.broadcast_arrays(means, log_variance), -1)
    return outputs, WeightedTargets(y, np.ones(ROWS) if weights is None else weights)


def test_calibration_finds_the_true_slope_and_noise_and_ignores_padding(generator):
    signal = generator.normal(size=ROWS)
    real = np.arange(ROWS) < 3000
    y = np.where(real, 0.2 + 1.5 * signal + 0.5 * generator.normal(size=ROWS), 1e6)
    held = create_held_out(np.stack([signal, signal]), 0.0, y, 1.0 * real)
    transform, actual_nll = calibrate_transform(IDENTITY, *held)
    calibration = transform.calibration
    line = stats.linregress(signal[real], y[real])
    noise = np.var(y[real] - line.slope * signal[real])
    assert_allclose(np.exp(calibration[0, 0]), line.slope, rtol=0.02)
    assert_allclose(calibration[1], [line.intercept, np.log(noise)], atol=0.04)
    assert_allclose(actual_nll, stats.norm(scale=noise**0.5).entropy(), atol=2e-3)
    before = -stats.norm.logpdf(y[real], signal[real]).mean()
    assert_allclose(compute_held_out_nll(IDENTITY, *held), before, rtol=1e-5)


@pytest.mark.parametrize("gap", [0.0, 0.1, 3.0])
def test_the_correction_removes_the_disagreement_from_the_noise_up_to_a_limit(gap):
    held = create_held_out(np.array([[gap], [-gap]]) + np.zeros(ROWS), np.log(4), np.zeros(ROWS))
    taken = min(DISAGREEMENT_FACTOR * np.var([gap, -gap], ddof=1) / 4, MAX_REMOVED_FRACTION)
    change, cost = compute_variance_correction(IDENTITY, *held)
    assert_allclose(change, [0, np.log1p(-taken)], atol=1e-4)
    standard, narrowed = (jn.Normal().of(loc=0.0, scale=s) for s in (1.0, (1 - taken) ** 0.5))
    assert_allclose(cost, jn.kl(standard, narrowed), atol=1e-4)


@pytest.mark.parametrize("member_count", [0, 2])
def test_a_users_raw_outputs_are_calibrated_in_their_own_units(member_count, generator):
    family, signal = jn.Normal(), 500 * generator.normal(size=(100, 40))
    y = 9000 + 1.5 * signal + 200 * generator.normal(size=signal.shape)
    where = np.arange(40)[None] < generator.integers(10, 40, (100, 1))
    raw = family.of(loc=9100 + signal, scale=40.0).raw
    stacked = np.stack([raw] * member_count) if member_count else raw
    calibration = jn.fit_calibration(family, stacked, np.where(where, y, 0), where=where)
    dist = family(jax.jit(lambda calibration, raw: calibration.apply(raw))(calibration, raw))
    line = stats.linregress(signal[where], y[where])
    residuals = (y - line.intercept - line.slope * signal)[where]
    assert_allclose(
        dist.nll(y)[where].mean(), stats.norm(scale=residuals.std()).entropy(), atol=2e-3
    )


def test_classes_get_a_temperature_and_an_excluded_class_stays_excluded(generator):
    family = jn.Categorical(4)
    logits = generator.normal(size=(3000, 4)) + np.array([2, 0, -1, -np.inf])
    y = (logits + generator.gumbel(size=logits.shape)).argmax(-1)

    def compute_nll(inverse_temperature):
        return -special.log_softmax(inverse_temperature * logits, -1)[np.arange(3000), y].mean()

    expected = optimize.minimize_scalar(compute_nll, bounds=(0.5, 2)).fun
    calibrated = jn.fit_calibration(family, 3 * logits, y).apply(3 * logits)
    assert_allclose(family.nll(calibrated, y).mean(), expected, atol=1e-3)
    assert (calibrated[:, 3] == -np.inf).all()
