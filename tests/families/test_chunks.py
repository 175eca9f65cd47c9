"""Outside `jit`, a distribution compiles a bounded number of programs and works in chunks."""

import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxnll as jn
from jaxnll.families import chunks

KEY = jax.random.key(0)
PARTS = jn.Product(size=jn.Exponential(), flags=jn.Independent(jn.Bernoulli(), 2))


def create_distribution(family, *batch_shape):
    return family(np.random.default_rng(0).normal(size=(*batch_shape, family.num_outputs)))


def call_every_method(row_count):
    dist, y = create_distribution(jn.Normal(), row_count), np.zeros(row_count)
    dist.mean(), dist.variance(), dist.median(), dist.mode(), dist.entropy(), dist.params
    dist.interval(0.9), dist.interval(y + 0.5), dist.quantile(np.array([[0.1], [0.9]]))
    dist.nll(y), dist.nll(y, where=y > 0), dist.log_prob(0.0), dist.crps(list(y))
    dist.cdf(y), dist.log_cdf(y), dist.sf(y), dist.log_sf(y), dist.hazard(y)
    dist.sample(KEY), dist.sample_and_log_prob(KEY, 2), dist[1:], dist.broadcast_to((2, row_count))
    jn.entropy(dist, unit="bits"), jn.kl(dist, dist[0]), jn.cross_entropy(dist, dist[::-1])
    jn.kl(dist, create_distribution(jn.Laplace()), key=KEY, samples=4)
    parts = create_distribution(PARTS, row_count)
    parts.mean(), parts["flags"].decide(threshold=0.3), parts["flags"].decide()
    jn.Poisson()(y.astype(np.float32), offset=y).mean()


@pytest.mark.slow
def test_new_row_counts_compile_nothing(compilations):
    call_every_method(20)
    assert compilations
    compilations.clear()
    for row_count in range(21, 31):
        call_every_method(row_count)
    assert compilations == []


def test_any_row_count_takes_one_of_a_few_programs(compilations):
    for row_count in np.unique(np.geomspace(1, 300_000, 60).astype(int)):
        dist = create_distribution(jn.LogNormal(scale=0.25), row_count)
        assert_allclose(dist.mean(), np.exp(np.asarray(dist.raw)[:, 0] + 1 / 32), rtol=1e-5)
    assert len(compilations) == len(chunks.CHUNK_SIZES)


def test_arguments_broadcast_against_each_part():
    family = jn.Product(a=jn.Normal(scale=1.0), b=jn.Independent(jn.Normal(scale=1.0), 2))
    dist = create_distribution(family, 37)
    a, b = np.split(np.asarray(dist.raw), [1], 1)
    y = np.array([-1.0, 0.0, 2.0])[:, None, None]
    found = dist.cdf(y)
    assert_allclose(found["a"], stats.norm.cdf(y, a[:, 0]), rtol=1e-4)
    assert_allclose(found["b"], stats.norm.cdf(y, b), rtol=1e-4)
    found = dist.cdf({"a": 0.5, "b": np.array([0.0, 1.0])})
    assert_allclose(found["b"], stats.norm.cdf([0, 1], b), rtol=1e-4)
    assert list(dist.params["a"]) == ["loc", "scale"]


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [5, 300])
def test_draws_and_estimates_are_the_same_under_jit(row_count, dtype):
    raw = np.random.default_rng(0).normal(size=(row_count, 2)).astype(dtype)

    def compute_draws(raw):
        dist = jn.Normal()(raw)
        return dist.sample(KEY, 301), jn.kl(dist, jn.Laplace()(raw), key=KEY, samples=2001)

    eager, traced = compute_draws(raw), jax.jit(compute_draws)(raw)
    for found, expected in zip(eager, traced, strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_each_chunk_has_its_own_draws():
    draws = np.asarray(jn.Normal()(np.zeros(2)).sample(KEY, 2 * chunks.CHUNK_SIZES[-1]))
    assert abs(np.corrcoef(draws.reshape(2, -1))[0, 1]) < 0.02


def test_python_numbers_do_not_widen_the_result(float64):
    dist = jn.Normal()(np.zeros((3, 2), np.float32))
    assert dist.nll(0.5).dtype == dist.quantile(0.3).dtype == np.float32
    assert dist.nll(np.zeros(3)).dtype == np.float64


def test_a_constant_distribution_works_inside_jit():
    dist = create_distribution(jn.Normal(), 5)
    assert_allclose(jax.jit(lambda: dist[1:].mean())(), np.asarray(dist.raw)[1:, 0])


def test_results_stay_on_the_devices_of_the_raw_outputs():
    dist = create_distribution(jn.Normal(), 8)
    device = jax.devices()[1]
    assert jax.device_put(dist, device).cdf(0.0).devices() == {device}
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    sharded = jax.device_put(dist, jax.NamedSharding(mesh, jax.P("rows")))
    assert sharded.mean().sharding.spec == jax.P("rows")
    assert_array_equal(sharded.mean(), dist.mean())


@pytest.mark.slow
def test_a_model_predicts_any_row_count_in_the_memory_of_its_result(compilations, generator):
    x = generator.normal(size=(100_000, 3))
    y, offset = generator.poisson(2.0, 100), np.zeros(len(x))
    model = jn.fit(x[:100], y, jn.Poisson(), offset=offset[:100], members=16, steps=1)

    def predict_rows(row_count):
        rows, known = x[:row_count], {"offset": offset[:row_count]}
        model.predict(rows, **known).mean(), model.predict_members(rows, **known).mean()
        model.uncertainty(rows, **known), model.baseline(**known)

    predict_rows(70)
    compilations.clear()
    for row_count in range(71, 300, 23):
        predict_rows(row_count)
    assert compilations == []

    tracemalloc.start()
    dist = model.predict(x, offset=offset)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The encoded inputs fit beside the result, but a second copy of it does not.
    assert peak_bytes < 2 * dist.raw.nbytes
    assert_allclose(dist[-3:].mean(), model.predict(x[-3:], offset=0.0).mean(), rtol=1e-5)
