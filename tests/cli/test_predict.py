"""The columns that `jaxnll predict` writes."""

import numpy as np
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.cli.predict import _compute_mixture_and_parameters, format_cells


def test_predictions_keep_every_digit():
    values = np.array([1_700_001_024, 1_700_001_152, 0.1, 16_777_215, 1234.5677, 3, np.inf, 1e-9])
    expected = "1700001024 1700001152 0.1 16777215 1234.5677 3 inf 1e-09"
    assert " ".join(format_cells(values)) == expected


def test_a_mixtures_parameters_are_not_averaged_over_members_that_number_it_differently():
    family, loc = jn.Mixture(jn.Normal(), 2), np.array([[[0.0, 10]], [[10, 0]], [[0, 10]]])
    members = family.of(weights=[0.5, 0.5], components={"loc": loc, "scale": 1.0})
    assert_allclose(_compute_mixture_and_parameters(members)[1]["components"]["loc"], [[0, 10]])
