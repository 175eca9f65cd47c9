"""`fit` and `fit_linear` under the settings of a user's own process."""

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.training.sharding import ShardingConfig

X, X_TEST = np.random.default_rng(0).normal(size=(2, 200, 2))
Y, Y_TEST = (
    x[:, 0] + np.random.default_rng(i).normal(size=200) for i, x in enumerate((X, X_TEST), 1)
)


@pytest.mark.slow
@pytest.mark.parametrize("validation", [(X_TEST, Y_TEST), 0, None], ids=["rows", "none", "folds"])
def test_nnx_members_differ(validation):
    network = nnx.Sequential(nnx.Linear(2, 8, rngs=nnx.Rngs(0)), nnx.silu)
    model = jn.fit(X, Y, jn.Normal(), network=network, members=8, steps=300, validation=validation)
    means = np.asarray(model.predict_members(X_TEST).mean())
    distances = np.abs(means[:, None] - means).mean(-1)
    assert distances[~np.eye(8, dtype=bool)].min() > 0.01
    assert model.predict(X_TEST).nll(Y_TEST).mean() < model.baseline().nll(Y_TEST).mean() - 0.2


@pytest.mark.slow
def test_linear_members_disagree_by_the_variance_of_least_squares():
    options = {"network": jn.MLP(()), "shared": "scale", "validation": 0, "members": 32}
    model = jn.fit(X, Y, jn.Normal(), **options, weight_decay=0)
    # Three coefficients, fitted to 200 rows with unit noise.
    assert_allclose(model.uncertainty(X).epistemic.mean(), 3 / 200, rtol=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("passes_mesh", [True, False])
def test_a_fit_works_inside_a_context_mesh(passes_mesh):
    mesh = jax.make_mesh((4,), ("batch",))
    options = {"network": jn.MLP((8,), 0), "members": 2, "steps": 100}
    expected = jn.fit(X, Y, jn.Normal(), **options).predict(X_TEST).mean()
    with jax.set_mesh(mesh):
        model = jn.fit(X, Y, jn.Normal(), mesh=mesh if passes_mesh else None, **options)
        dist = model.predict(X_TEST)
        assert_allclose(dist.mean(), expected, atol=1e-3)
        assert np.isfinite(jn.evaluate(dist, Y_TEST)["crps"])
        assert jn.fit_linear(X, Y, jn.Normal()).coefficients["loc"]["x0"] > 0.7
        assert jax.sharding.get_mesh() == mesh


@pytest.mark.slow
def test_a_linear_fit_needs_no_cpu_back_end(monkeypatch):
    devices = jax.local_devices()

    def get_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return devices

    monkeypatch.setattr(jax, "local_devices", get_devices)
    slope = jn.fit_linear(X, Y, jn.Normal(), shared="scale").coefficients["loc"]["x0"]
    assert_allclose(slope, np.linalg.lstsq(np.c_[X, np.ones(200)], Y)[0][0], rtol=1e-6)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(RuntimeError, match="JAX_PLATFORMS=tpu,cpu"):
        jn.fit_linear(X, Y, jn.Normal())


def test_threads_follow_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    assert ShardingConfig().count_threads(16) == 2
