"""`fit` on pytrees of inputs, targets per token, and networks of each library."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn

pytestmark = pytest.mark.slow
GENERATOR = np.random.default_rng(0)
X = {
    "image": 1000 + 50 * GENERATOR.normal(size=(400, 2, 2)),
    "extra": {"token": GENERATOR.integers(3, size=400), "flag": GENERATOR.random(400) < 0.5},
}
MEAN = (X["image"][:, 0, 1] - 1000) / 50 + 2 * (X["extra"]["token"] == 1) + X["extra"]["flag"]
Y = MEAN + 0.3 * GENERATOR.normal(size=400)


def join_inputs(x):
    assert (x["extra"]["token"].dtype, x["extra"]["flag"].dtype) == (jnp.int32, bool)
    pixels = x["image"].reshape(*x["image"].shape[:-2], 4)
    tokens = jax.nn.one_hot(x["extra"]["token"], 3)
    return jnp.concatenate([pixels, tokens, x["extra"]["flag"][..., None].astype(pixels.dtype)], -1)


def create_nnx(key):
    return nnx.Sequential(join_inputs, nnx.Linear(8, 8, rngs=nnx.Rngs(key)))


class EquinoxNetwork(eqx.Module):
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.linear, self.dropout = eqx.nn.Linear(8, 8, key=key), eqx.nn.Dropout(0.02)

    def __call__(self, x, *, key=None):
        return self.dropout(self.linear(join_inputs(x)), key=key)


@pytest.mark.parametrize(
    ("network", "module_class", "call_module"),
    [
        (nn.Sequential([join_inputs, nn.Dense(8)]), nn.Sequential, lambda module, x: module(x)),
        (create_nnx, nnx.Sequential, lambda module, x: module(x)),
        (EquinoxNetwork, EquinoxNetwork, lambda module, x: jax.vmap(module)(x)),
    ],
    ids=["linen", "nnx", "equinox"],
)
def test_a_network_learns_from_a_pytree(network, module_class, call_module, tmp_path):
    model = jn.fit(X, Y, jn.Normal(), network=network, members=2, steps=300, calibrate=False)
    assert np.std(model.predict(X).mean() - MEAN) < 0.1
    model.save(tmp_path / "model")
    loaded = jn.load(tmp_path / "model", network=network)
    assert_array_equal(loaded.predict(X).raw, model.predict(X).raw)

    modules = [loaded.get_network(index) for index in range(2)]
    assert isinstance(modules[1], module_class)
    first, second = (call_module(module, model.encode(X)) for module in modules)
    assert np.abs(first - second).mean() > 0.1
    outputs = second @ model.ensemble.weights.params["head"]["kernel"][1]
    assert np.corrcoef(outputs[:, 0], model.predict_members(X).mean()[1])[0, 1] > 0.9999


def test_a_pytree_streams_and_exports(tmp_path):
    batches = [(jax.tree.map(lambda a, i=i: a[i::2], X), Y[i::2]) for i in range(2)]
    model = jn.fit(
        batches, family=jn.Normal(), network=create_nnx, members=2, steps=300, calibrate=False
    )
    assert np.std(model.predict(X).mean() - MEAN) < 0.1
    model.export(tmp_path / "model")
    function = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert_allclose(function.call(X)["mean"], model.predict(X).mean(), atol=1e-5)
    with pytest.raises(
        ValueError, match=r"x\['image'\] has shape \(400, 2\), expected \(400, 2, 2\)"
    ):
        model.predict(X | {"image": X["image"][:, 0]})
    with pytest.raises(TypeError, match="x is a pytree of arrays"):
        jn.fit(X, Y, jn.Normal())


def test_a_table_exports_with_its_inputs_as_a_dict(generator, tmp_path):
    x = pd.DataFrame({"size": generator.normal(size=200), "kind": generator.choice([*"abc"], 200)})
    y = generator.gamma(4, np.exp(x["size"] / 2))
    model = jn.fit(
        x, y, jn.Gamma(), network=jn.TabularNetwork((4,)), members=2, steps=20, quick=True
    )
    model.export(tmp_path / "model", quantiles=(0.9,))
    function = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    x["size"] *= 1.5
    actual = function.call(model.encode(x[:33])._asdict())["quantiles"][:, 0]
    assert_allclose(actual, model.predict(x[:33]).quantile(0.9), rtol=1e-4)


def test_targets_per_token_reach_the_entropy_of_the_source(generator, tmp_path):
    tokens = generator.integers(20, size=(300, 12))
    y = np.where(generator.random(tokens.shape) < 0.8, (tokens + 1) % 20, tokens).astype(float)
    y[np.arange(12)[None] >= generator.integers(3, 13, (300, 1))] = np.nan
    model = jn.fit(tokens, y, jn.Categorical(20), network=nn.Embed(20, 24), members=1, steps=300)
    assert model.family == jn.Independent(jn.Categorical(20), 12)
    probs = model.predict(tokens).params["probs"]
    assert_allclose(
        np.take_along_axis(probs, (tokens[..., None] + 1) % 20, -1).mean(), 0.8, atol=0.04
    )
    assert probs[:, -1].max(-1).min() > 0.6
    model.save(tmp_path / "model")
    loaded = jn.load(tmp_path / "model", network=nn.Embed(20, 24), family=jn.Categorical(20))
    assert jn.fit(tokens, y, jn.Categorical(20), start=loaded, steps=1).family == model.family
    with pytest.raises(ValueError, match="cannot hold 2.5"):
        model.predict(np.full((1, 12), 2.5))


def test_a_fit_to_an_array_exports_in_the_arrays_own_units(tmp_path):
    x = X["image"].reshape(400, 4)
    model = jn.fit(x, Y > 1, jn.Bernoulli(), network=jn.MLP(()), members=1, steps=20, quick=True)
    model.export(tmp_path / "model")
    function = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    actual = function.call(x[:65])["parameters"]["probs"]
    assert_allclose(actual, model.predict(x[:65]).params["probs"], atol=1e-5)


def test_a_network_that_ends_in_a_head_learns():
    class Network(nnx.Module):
        def __init__(self, rngs):
            self.head = jn.nnx.Head(4, jn.Normal(), rngs=rngs)

        def __call__(self, x):
            return self.head(x)

    x = X["image"].reshape(400, 4)
    model = jn.fit(x, x[:, 0] + Y, jn.Normal(), network=Network, members=1, steps=300, quick=True)
    assert np.corrcoef(model.predict(x).mean(), x[:, 0])[0, 1] > 0.99
    assert model.get_network()(model.expand_inputs(x)).shape == (400, 2)


def test_an_equinox_modules_integer_arrays_are_saved(tmp_path):
    class Permutation(eqx.Module):
        order: jax.Array

        def __call__(self, x):
            return x[self.order]

    class Renamed(Permutation):
        pass

    x = X["image"].reshape(400, 4)
    model = jn.fit(
        x, Y, jn.Normal(), network=Permutation(jnp.arange(4)), members=1, steps=9, quick=True
    )
    model.save(tmp_path / "model")
    with pytest.warns(jn.NetworkMismatchWarning, match="fitted with a Permutation"):
        loaded = jn.load(tmp_path / "model", network=Renamed(jnp.arange(4)[::-1]))
    assert_array_equal(loaded.predict(x).raw, model.predict(x).raw)
