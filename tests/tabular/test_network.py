"""The default network and its inputs."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.tabular import features


@given(st.integers(0, 2**31), st.floats(0, 0.99), st.integers(1, 4))
def test_knots_rise_from_the_least_value_to_the_greatest(seed, zeros, digits):
    random = np.random.default_rng(seed)
    values = random.lognormal(0, 3, 500).round(digits) * (random.random(500) > zeros)
    values = np.r_[0, 1, values]
    knots = features.compute_knots(values)
    assert knots.shape == (features.RAMP_COUNT + 1,)
    assert (np.diff(knots) > 0).all()
    assert (knots[0], knots[-1]) == (0, values.max())
    assert zeros < 0.3 or values[values > 0].min() in knots


@pytest.fixture(scope="module")
def table():
    generator = np.random.default_rng(0)
    shop = generator.integers(40, size=600)
    x = pd.DataFrame({"shop": [f"s{n}" for n in shop], "size": generator.lognormal(size=600)})
    means = x["size"] ** 0.5 * generator.lognormal(size=40)[shop]
    return x, generator.gamma(5, means / 5), means


@pytest.fixture(scope="module")
def model(table):
    return jn.fit(*table[:2], jn.Gamma(), network=jn.TabularNetwork((16,)), members=2, steps=300)


def test_the_default_network_learns_matches_the_total_and_reloads(table, model, tmp_path):
    x, y, means = table
    dist = model.predict(x)
    assert np.corrcoef(np.log(dist.mean()), np.log(means))[0, 1] > 0.97
    assert_allclose(dist.mean().sum(), y.sum(), rtol=0.006)
    model.save(tmp_path / "model")
    chex.assert_trees_all_equal(jn.load(tmp_path / "model").predict(x), dist)


def test_evaluate_refuses_targets_in_another_order_than_the_frame(table, model):
    x, y, _ = table
    dist, y = model.predict(x), pd.Series(y)
    with pytest.raises(ValueError, match=r"y.loc\[dist.index\]"):
        jn.evaluate(dist, y.sort_values())
    assert jn.evaluate(dist, y.sort_values().loc[dist.index]) == jn.evaluate(dist, y.to_numpy())


def test_the_default_network_is_differentiable_in_and_beyond_its_range(table, model):
    with pytest.warns(UserWarning, match="far outside"):
        inputs = model.encode(table[0][:3].assign(size=[1.0, 2.0, 500.0]))

    def total(numbers):
        return model.apply(inputs._replace(numbers=numbers)).mean().sum()

    gradient = jax.jit(jax.grad(total))(inputs.numbers)
    assert np.isfinite(gradient).all()
    assert gradient[:2].sum() > 0


def test_rows_beyond_the_range_keep_their_order_among_many(table, model, generator):
    x = table[0].sample(2500, replace=True, random_state=0)
    x["size"] = np.where(generator.random(2500) < 0.1, 1.5 * x["size"].max(), x["size"])
    at_once = model.apply(model.encode(x))
    assert_allclose(model.predict(x).raw, at_once.raw, atol=1e-4)


def test_a_loss_that_turns_non_finite_late_keeps_the_best_model(table):
    poison = optax.scale_by_schedule(lambda step: jnp.where(step < 100, 1, jnp.nan))
    options = {"network": jn.MLP((), 0), "members": 1, "steps": 200, "calibrate": False}
    with pytest.warns(
        jn.TrainingDivergedWarning, match="Keeping the model from step .* loss became nan"
    ):
        fitted = jn.fit(
            *table[:2], jn.Gamma(), optimizer=optax.chain(optax.adam(0.02), poison), **options
        )
    assert fitted.history[-1]["step"] == 100
    assert fitted.predict(table[0]).nll(table[1]).mean() < fitted.baseline().nll(table[1]).mean()
