"""Targets that are built from several columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn
from jaxnll.data.target_columns import TargetColumns

NAN = np.nan


def test_targets_come_from_columns_without_the_command_line():
    table = {"t": np.array([5.0, 7, -1]), "seen": np.array([1.0, 0, 0]), "n": np.array([1.0, 2, 4])}
    spec = TargetColumns(["t"], event="seen", missing=[-1], exposure="n").with_family("weibull")
    assert spec.parsed == jn.Censored(jn.Weibull())
    assert_array_equal(spec.values(table), [[5, 5], [7, np.inf], [NAN, NAN]])
    assert_allclose(spec.known_values(table)["offset"], np.log([1, 2, 4]))
    assert_allclose(TargetColumns(["n"], degrees=True).values(table), np.radians([1, 2, 4]))


def test_an_exposure_is_rejected_only_where_the_mean_has_the_softplus_link():
    spec = TargetColumns(["t"], exposure="n")
    assert spec.with_family("LogNormal(link='softplus')").parsed == jn.LogNormal(link="softplus")
    with pytest.raises(ValueError, match="proportional to an exposure"):
        spec.with_family("Poisson(link='softplus')")
