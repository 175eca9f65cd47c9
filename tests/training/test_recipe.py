"""The rules that fill in a fit's settings."""

from jaxnll.training.optimizer import choose_hyperparameters
from jaxnll.training.recipe import Recipe


def test_smoothing_rises_when_validation_worsens_and_falls_while_it_gains():
    config = Recipe().resolve(1000)
    histories = [3, 2, 1], [3, 2.999, 2.998], [3, 3.1, 3.2]
    gaining, level, worsening = (
        choose_hyperparameters(config, scores=scores).curve_decay for scores in histories
    )
    assert gaining < level == choose_hyperparameters(config).curve_decay < worsening


def test_the_default_ensemble_fills_the_devices_that_split_it():
    members = [Recipe().resolve(100_000, member_device_count=count).members for count in (1, 3, 8)]
    assert members == [4, 6, 8]
