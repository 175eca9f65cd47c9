"""The core fits a pytree of inputs with no table code, under any optimiser."""

import subprocess
import sys

import flax.linen as nn
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.tabular.network import GATE_PENALTY, GATE_RATE_FACTOR
from jaxnll.training.optimizer import choose_hyperparameters, create_optimizer


@pytest.mark.slow
def test_the_loop_trains_on_a_pytree_without_importing_table_code():
    script = """
import sys, flax.linen as nn, jax.numpy as jnp, numpy as np, jaxnll as jn
from jaxnll.networks.adapters import as_network
from jaxnll.networks.architecture import Architecture
from jaxnll.training import fitting, pipeline, rows, sources

a, b, noise = np.random.default_rng(0).normal(size=(3, 300)).astype("float32")
x, family = {"a": a, "b": (b[:, None],)}, jn.Normal()
source = sources.create_memory_source(rows.create_rows(family, x, a - b + noise / 10), None, 0)
network = as_network(nn.Sequential([lambda x: jnp.c_[x["a"], x["b"][0]], nn.Dense(4)]))
result = fitting.fit_ensemble(
    Architecture(network, family),
    {},
    pipeline.BatchPipeline(family, source, source, lambda x: x),
    jn.Recipe(members=1, steps=300, quick=True).resolve(300),
    fitting.FitOptions(),
)
assert np.std(result.ensemble.predict(x, None).mean() - (a - b)) < 0.05
assert not [name for name in sys.modules if name.startswith(("jaxnll.data", "jaxnll.tabular"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_the_gate_penalty_acts_under_a_users_optimizer(generator):
    x, y = generator.normal(size=(2, 200))
    options = {"network": jn.TabularNetwork((4,)), "optimizer": optax.sgd(0.1), "weight_decay": 0}
    options |= {"members": 1, "steps": 1, "validation": 0, "quick": True}
    penalized, plain = (
        jn.fit(x, y, jn.Normal(), penalize_gates=flag, **options).ensemble.weights.params
        for flag in (True, False)
    )
    # The head starts at 0, so at the first step the penalty is the gates' whole gradient.
    assert not plain["network"]["gates"].any()
    expected = -0.1 * GATE_PENALTY * GATE_RATE_FACTOR / 200
    assert_allclose(penalized["network"]["gates"], expected, rtol=1e-5)


@pytest.mark.parametrize("base", [None, optax.sgd(0.1)], ids=["default", "own"])
@pytest.mark.parametrize("smooth_curves", [True, False])
def test_curves_decay_whatever_the_optimizer_and_the_weight_decay(base, smooth_curves):
    config = jn.Recipe(weight_decay=0, smooth_curves=smooth_curves).resolve(1000)
    params = {"curves": np.ones((2, 2), "float32"), "kernel": np.ones((2, 2), "float32")}
    optimizer = create_optimizer(
        base, choose_hyperparameters(config), lambda _: {"curves": True, "kernel": False}
    )
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    assert_allclose(updates["curves"], -0.001 * smooth_curves, rtol=1e-6)
    assert not updates["kernel"].any()


def test_each_correction_has_a_setting_of_its_own():
    names = "calibrate", "correct_variance", "correct_mean"
    for name in names:
        record = jn.Recipe(**{name: False}).resolve(1000).to_record()
        assert [other for other in names if not record[other]] == [name]


@pytest.mark.slow
def test_a_convolution_steps_from_the_host_with_the_same_result(generator, monkeypatch):
    x = generator.normal(size=(100, 4, 1))
    network = nn.Sequential([nn.Conv(2, (3,)), lambda x: x.mean(1)])
    options = {"network": network, "members": 2, "steps": 25, "quick": True}
    with monkeypatch.context() as patch:
        patch.delattr("jaxnll.training.loop.run_train_steps")
        from_host = jn.fit(x, x.sum((1, 2)), jn.Normal(), **options)
    monkeypatch.setattr("jaxnll.training.fitting._has_convolution", lambda _: False)
    compiled = jn.fit(x, x.sum((1, 2)), jn.Normal(), **options)
    assert_allclose(from_host.predict(x).raw, compiled.predict(x).raw, atol=1e-4)
    assert_allclose(
        *([r["train_nll"] for r in m.history] for m in (from_host, compiled)), rtol=1e-4
    )
