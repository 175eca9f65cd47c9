from importlib import import_module

import pytest

from jaxnll import evaluation

DOCUMENTED_PATHS = [
    "conformity.Conformal",
    "conformity.conformal_interval",
    "conformity.conformity_scores",
    "cross_validation.CrossValidation",
    "explanation.Effect",
    "explanation.Explanation",
    "last_value.last_values",
    "remarks.coverage_remark",
    "scores.pit",
]


@pytest.mark.parametrize("path", DOCUMENTED_PATHS)
def test_short_and_released_paths_name_the_same_object(path):
    module, name = path.split(".")
    assert getattr(evaluation, name) is getattr(import_module(f"jaxnll.evaluation.{module}"), name)


def test_plots_load_on_first_use():
    assert evaluation.plots is import_module("jaxnll.evaluation.plots")
