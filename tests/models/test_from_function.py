"""A user's own function as a model: prediction, saving and export."""

import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxnll as jn

X = np.random.default_rng(0).normal(size=(70, 3)).astype("float32")
FAMILY, KEY = jn.Normal(link="softplus"), jax.random.key(0)


def create_linen(seed):
    module = nn.Dense(2, param_dtype=jnp.bfloat16)
    return module.apply, module.init(jax.random.key(seed), X)


def create_nnx(seed):
    rngs = nnx.Rngs(seed)
    return None, nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def create_equinox(seed):
    layers = [eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed)), eqx.nn.Dropout(0.5)]
    return lambda module, x: jax.vmap(module)(x), eqx.nn.Sequential(layers)


@pytest.mark.parametrize(
    ("create", "call_without_dropout", "get_load_arguments"),
    [
        (create_linen, lambda apply, params: apply(params, X), lambda apply, _: {"network": apply}),
        (create_nnx, lambda _, module: module.layers[0](X), lambda _, module: {"network": module}),
        (
            create_equinox,
            lambda apply, module: apply(module[0], X),
            lambda apply, module: {"network": apply, "params": module},
        ),
    ],
    ids=["linen", "nnx", "equinox"],
)
def test_a_function_predicts_and_reloads(
    create, call_without_dropout, get_load_arguments, tmp_path
):
    model = jn.Model.from_function(*create(0), FAMILY)
    assert_allclose(model.predict(X).raw, call_without_dropout(*create(0)), atol=1e-6)
    model.save(tmp_path / "model")
    loaded = jn.load(tmp_path / "model", **get_load_arguments(*create(1)))
    assert_array_equal(loaded.predict(X).raw, model.predict(X).raw)
    with pytest.raises(ValueError, match="Pass that function as network="):
        jn.load(tmp_path / "model")
    with pytest.raises(ValueError, match="no baseline"):
        model.baseline()


def test_sequences_calibration_and_classes_survive_saving(generator, tmp_path):
    def apply(params, x):
        return params["table"][x["tokens"]] * params["scales"][0]

    params = {"table": generator.normal(size=(5, 3)).astype("float32"), "scales": (4.0,)}
    x, family = {"tokens": generator.integers(5, size=(90, 7))}, jn.Categorical(3)
    raw = apply(params, x)
    calibration = jn.fit_calibration(family, raw, family(raw / 4).sample(KEY))
    model = jn.Model.from_function(apply, params, family, calibration=calibration, classes="abc")
    model.save(tmp_path / "model")
    loaded = jn.load(tmp_path / "model", network=apply)
    assert loaded.classes == ["a", "b", "c"]
    assert_allclose(loaded.predict(x).raw, calibration.apply(raw), atol=1e-5)
    assert np.ptp(loaded.predict(x).raw) < np.ptp(raw) / 2


@pytest.mark.slow
def test_an_exported_function_runs_without_jaxnll_on_any_row_count(tmp_path):
    family = jn.Product(size=jn.Normal(), hits=jn.Binomial(jn.KNOWN), kind=jn.Categorical(3))
    kernel = np.random.default_rng(1).normal(size=(3, 6)).astype("float32")
    model = jn.Model.from_function(lambda kernel, x: x @ kernel, kernel, family)
    with pytest.raises(ValueError, match="example="):
        model.export(tmp_path / "model")
    model.export(tmp_path / "model", quantiles=(0.05, 0.95), example=X[:1])
    script = """
import sys, jax, numpy as np
sys.modules["jaxnll"] = None
function = jax.export.deserialize(bytearray(open("model", "rb").read()))
x = np.load("x.npy")
result = function.call(x, {"hits": {"trials": np.full(len(x), 9, "float32")}})
np.savez("result", result["size"]["quantiles"], result["hits"]["mean"], result["kind"]["mode"])
"""
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    quantiles, mean, mode = np.load(tmp_path / "result.npz").values()
    raw = X @ kernel
    expected = stats.norm.ppf([0.05, 0.95], raw[:, :1], np.exp(raw[:, 1:2] / 2))
    assert_allclose(quantiles, expected, atol=1e-4)
    assert_allclose(mean, 9 / (1 + np.exp(-raw[:, 2])), rtol=1e-5)
    assert_array_equal(mode, raw[:, 3:].argmax(-1))


def test_parameters_are_copied_and_scalars_are_saved(tmp_path):
    def apply(params, x):
        return x[:, : params["width"]] * params["kernel"] / params["temperature"]

    params = {"kernel": np.ones((1, 2), "float32"), "temperature": 2.0, "width": 2}
    model = jn.Model.from_function(apply, params, FAMILY)
    params["kernel"] *= 5
    model.save(tmp_path / "model")
    for each in (model, jn.load(tmp_path / "model", network=apply)):
        assert_allclose(each.predict(X).raw, X[:, :2] / 2)
    with pytest.raises(ValueError, match="classes has 2 labels"):
        jn.Model.from_function(apply, params, jn.Categorical(3), classes=["a", "b"])


def test_a_module_without_weights_serves_as_the_template(tmp_path):
    model = jn.Model.from_function(*create_nnx(0), FAMILY)
    model.save(tmp_path / "model")
    loaded = jn.load(tmp_path / "model", network=nnx.eval_shape(lambda: create_nnx(1)[1]))
    assert_array_equal(loaded.predict(X).raw, model.predict(X).raw)
