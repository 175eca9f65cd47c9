"""The Tweedie family against its definition, summed term by term in SciPy."""

from itertools import product

import numpy as np
import pytest
from scipy import special, stats

import jaxnll as jn

MEAN = 3.0
# The mean number of terms, the power, and the target in standard deviations from the mean.
RATE, POWER, Z = np.array(
    list(product([1e-4, 0.3, 2, 9, 25, 60, 3000], [1.05, 1.3, 1.7, 1.97], [-9, -1, 0.1, 2, 12]))
).T
DISPERSION = MEAN ** (2 - POWER) / (RATE * (2 - POWER))
Y = MEAN * (1 + np.abs(Z) * np.sqrt(DISPERSION * MEAN ** (POWER - 2))) ** np.sign(Z)


def by_terms(method):
    count, shape = np.arange(1, 5000)[:, None], (2 - POWER) / (POWER - 1)
    gamma = stats.gamma(count * shape, scale=MEAN / (RATE * shape))
    return special.logsumexp(stats.poisson.logpmf(count, RATE) + getattr(gamma, method)(Y), 0)


def test_density_and_tails_match_the_series(dtype):
    parameters = {"mean": np.full_like(Y, MEAN), "dispersion": DISPERSION, "power": POWER}
    dist = jn.Tweedie().of(**parameters)
    tolerance = {"float32": 3e-4, "float64": 1e-9}[dtype]
    close = {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose(dist.log_prob(Y), by_terms("logpdf"), **close)
    np.testing.assert_allclose(dist.log_cdf(Y), np.logaddexp(by_terms("logcdf"), -RATE), **close)
    np.testing.assert_allclose(dist.log_sf(Y), by_terms("logsf"), **close)


@pytest.mark.slow
def test_a_linear_fit_recovers_claims_with_an_exposure(generator):
    x, exposure = generator.normal(size=4000), generator.uniform(0.2, 2, 4000)
    mean, dispersion, power = 200 * exposure * np.exp(0.5 * x), 40, 1.6
    rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    y = generator.gamma(generator.poisson(rate) * shape, mean / (rate * shape))
    model = jn.fit_linear(x, y, jn.Tweedie(), offset=np.log(exposure))
    found = model.predict([0.0, 1.0], offset=np.zeros(2)).params
    np.testing.assert_allclose(found["mean"], [200, 200 * np.exp(0.5)], rtol=0.1)
    np.testing.assert_allclose(found["power"], power, atol=0.03)
    np.testing.assert_allclose(found["dispersion"], dispersion, rtol=0.15)
