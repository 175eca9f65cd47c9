"""Mixing the members of an ensemble."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import jaxnll as jn
from jaxnll.inference.ensembles import mix_ensemble


def test_an_ensemble_over_grades_is_one_table_of_probabilities(generator):
    family = jn.Transformed(jn.Categorical(4), jn.bijections.Affine(1, 0.5))
    members = family(generator.normal(size=(8, 5, 4)))
    pooled = mix_ensemble(members)
    assert pooled.family == family
    assert_allclose(pooled.cdf(2.0), members.cdf(2.0).mean(0), rtol=1e-5)


def test_an_ensemble_is_the_average_of_its_members_densities(generator):
    raw, y = generator.normal(size=(3, 5, 2)), generator.normal(size=5)
    densities = stats.norm.pdf(y, raw[..., 0], np.exp(raw[..., 1] / 2))
    assert_allclose(jn.mix_ensemble(jn.Normal()(raw)).nll(y), -np.log(densities.mean(0)), rtol=1e-5)
