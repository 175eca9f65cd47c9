import dataclasses
import io
import os
import sys
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxnll as jn
from jaxnll.networks.adapters import as_network
from jaxnll.networks.architecture import Architecture

GENERATOR = np.random.default_rng(0)
X, X_TEST = GENERATOR.uniform(-2, 2, (2, 400, 2))
SMALL = {"network": jn.MLP((16,), 0), "members": 2, "steps": 300}


def predict_truth(x):
    return jn.Normal().of(loc=np.sin(2 * x[:, 0]), scale=0.1 + 0.1 * (x[:, 1] + 2))


Y, Y_TEST = (
    np.asarray(predict_truth(x).sample(jax.random.key(i)), float) for i, x in enumerate((X, X_TEST))
)


@pytest.fixture(scope="module")
def model():
    return jn.fit(X, Y, jn.Normal(), **SMALL)


@pytest.mark.slow
def test_the_default_fit_comes_close_to_the_truth():
    fitted = jn.fit(X, Y, jn.Normal())
    dist = fitted.predict(X_TEST)
    assert dist.nll(Y_TEST).mean() < predict_truth(X_TEST).nll(Y_TEST).mean() + 0.08
    assert 0.86 < jn.evaluate(dist, Y_TEST)["coverage_90"] < 0.94
    near, far = fitted.uncertainty(X_TEST), fitted.uncertainty(X_TEST + 6)
    assert_allclose(near.aleatoric + near.epistemic, dist.variance(), rtol=1e-4)
    assert near.epistemic.mean() < 0.2 * near.aleatoric.mean()
    assert far.epistemic.mean() > 5 * near.epistemic.mean()


def test_a_seed_fixes_the_model_and_a_second_fit_compiles_nothing(model):
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        again, other = (jn.fit(X, Y, jn.Normal(), seed=seed, **SMALL) for seed in (0, 1))
        jn.fit(X_TEST, 5 * Y_TEST, jn.Normal(), **SMALL)
        jn.fit(X[:333], Y[:333], jn.Normal(), learning_rate=0.02, **SMALL | {"steps": 7})
        assert not compiled
        jn.fit(X, Y, jn.Normal(), batch_size=5, **SMALL | {"steps": 7})
        assert len(compiled) == 1  # The steps.
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    chex.assert_trees_all_equal(again.ensemble.weights, model.ensemble.weights)
    assert not np.allclose(other.predict(X).raw, model.predict(X).raw)


def test_units_of_the_inputs_and_the_target_change_nothing(model):
    scaled = jn.fit(X * 1e4 + 1.7e9, 1000 * Y, jn.Normal(), **SMALL)
    gap = scaled.predict(X_TEST * 1e4 + 1.7e9).nll(1000 * Y_TEST) - model.predict(X_TEST).nll(
        Y_TEST
    )
    assert_allclose(gap.mean(), 6.907755, atol=1e-3)


@pytest.mark.slow
def test_the_head_starts_at_the_marginal_fit(generator):
    y = generator.gamma(3, 200, 400)
    plain = {"members": 1, "steps": 1, "validation": 0, "bounded": False}
    fitted = jn.fit(X, y, jn.Gamma(link="softplus"), optimizer=optax.sgd(0.0), **plain)
    shape, _, scale = stats.gamma.fit(y, floc=0)
    for dist in (fitted.predict(X[:1])[0], fitted.baseline()):
        assert_allclose(
            [dist.params["mean"], dist.params["concentration"]], [shape * scale, shape], rtol=5e-3
        )


def test_with_every_part_off_it_is_plain_maximum_likelihood():
    off = {
        "members": 1,
        "validation": 0,
        "beta": 0,
        "average": False,
        "bounded": False,
        "weight_decay": 0,
    }
    fitted = jn.fit(
        X, Y, jn.Normal(), network=jn.MLP(()), shared="scale", batch_size=400, steps=600, **off
    )
    design = np.c_[np.ones(400), X]
    line = design @ np.linalg.lstsq(design, Y)[0]
    assert_allclose(fitted.predict(X).params["loc"], line, atol=2e-3)
    assert_allclose(fitted.predict(X).params["scale"], np.std(Y - line), rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        jn.Beta(),
        jn.Categorical(3),
        jn.Ordinal(4),
        jn.PlackettLuce(3),
        jn.MultivariateNormal(2),
        jn.Mixture(jn.VonMises(), 2),
        jn.Censored(jn.Weibull()),
        jn.Product(a=jn.Hurdle(jn.Gamma()), b=jn.Independent(jn.NegativeBinomial(), 2)),
    ],
    ids=repr,
)
def test_any_family_is_fitted(family):
    # Components must lie apart for 400 rows to tell them from each other.
    bias = np.array([[0, 0, 2, 0, 2, -2, 0, 2]]) if isinstance(family, jn.Mixture) else 0.5
    slopes = np.random.default_rng(1).normal(0, 0.5, (2, family.num_outputs))
    y, y_test = (
        family(x @ slopes + bias).sample(jax.random.key(i)) for i, x in enumerate((X, X_TEST))
    )
    fitted = jn.fit(X, y, family, **SMALL)
    best, actual = (
        float(d.nll(y_test).mean())
        for d in (family(X_TEST @ slopes + bias), fitted.predict(X_TEST))
    )
    assert actual - best < 0.5 * (fitted.baseline().broadcast_to((400,)).nll(y_test).mean() - best)


def test_members_train_in_threads_as_they_do_in_one(monkeypatch):
    fits = []
    for cores in (1, 3):
        monkeypatch.setattr(os, "process_cpu_count", lambda count=cores: count)
        fits.append(jn.fit(X, Y, jn.Normal(), **SMALL | {"steps": 20}).predict_members(X).raw)
    assert_allclose(*fits, atol=1e-4)
    assert not np.allclose(*fits[0], atol=1e-2)


@pytest.mark.slow
def test_jitter_is_a_ridge_penalty_and_by_rule_only_for_classes(model):
    x, plain = X / X.std(0), {"members": 1, "validation": 0, "weight_decay": 0, "jitter": 1.0}
    line = jn.fit(x, 3 * x[:, 0], jn.Normal(scale=1.0), network=jn.MLP(()), steps=1000, **plain)
    assert_allclose(np.diff(line.predict([[0, 0], [1, 0]]).mean()), 3 / (1 + 1**2), atol=0.05)
    classes = jn.fit(X, Y > 0, jn.Bernoulli(), **SMALL | {"steps": 1})
    assert classes.summary["recipe"]["jitter"] == (2 / 400) ** 0.5
    assert model.summary["recipe"]["jitter"] == 0


@pytest.mark.slow
def test_tied_targets_collapse_no_component(generator):
    y = np.where(generator.random(400) < 0.5, 0, np.round(Y, 1))
    fitted = jn.fit(X, y, jn.Mixture(jn.Normal(), 2), **SMALL | {"steps": 1500})
    narrowest = fitted.predict_members(X).params["components"]["scale"].min()
    assert 0.02 < narrowest < 0.06


def test_an_offset_applies_in_predict_too(generator):
    exposure = generator.uniform(1e3, 1e5, 400)
    y = generator.poisson(exposure * 1e-3 * np.exp(X[:, 0] / 2))
    fitted = jn.fit(X, y, jn.Poisson(), offset=np.log(exposure), **SMALL)
    means = fitted.predict(X, offset=np.log(2000.0)).mean()
    assert_allclose(means, 2000 * fitted.predict(X, offset=0.0).mean(), rtol=1e-5)
    assert np.median(np.abs(means / (2 * np.exp(X[:, 0] / 2)) - 1)) < 0.03
    assert fitted.baseline(offset=np.log(exposure)).shape == (400,)
    with pytest.raises(ValueError, match="fitted with an offset"):
        fitted.predict(X)


def test_missing_targets_weightless_rows_and_a_constant_column_are_harmless(model):
    x = np.r_[X, X[:30]]
    y, weights = np.r_[Y, np.full(10, np.nan), np.full(20, 1e9)], np.r_[np.ones(410), np.zeros(20)]
    fitted = jn.fit(x, y, jn.Normal(), weights=weights, **SMALL)
    assert (fitted.summary["rows"], fitted.summary["missing_targets"]) == (400, 10)
    assert_allclose(fitted.predict(X_TEST).raw, model.predict(X_TEST).raw, atol=1e-3)
    constant = jn.fit(np.c_[X[:, 0], np.full(400, 7)], Y, jn.Normal(), **SMALL)
    assert_array_equal(constant.predict([[1.0, 7.0]]).raw, constant.predict([[1.0, -50.0]]).raw)


@pytest.mark.slow
def test_training_stops_early_on_noise_and_keeps_its_best():
    records = []
    options = {
        "members": 1,
        "steps": 4000,
        "patience": 3,
        "calibrate": False,
        "callback": records.append,
    }
    fitted = jn.fit(X[:60], Y[::-1][:60], jn.Normal(), validation=(X_TEST, Y), **options)
    assert records == fitted.history
    assert records[-1]["step"] == fitted.summary["best_step"] + 300 < 4000
    best = min(record["validation_nll"] for record in records)
    assert_allclose(fitted.predict(X_TEST).nll(Y).mean(), best, rtol=1e-4)


def test_a_loss_that_diverges_is_an_error():
    with pytest.raises(FloatingPointError, match=r"at step \d+. Try a lower learning rate"):
        jn.fit(X, Y, jn.Normal(), optimizer=optax.sgd(1e6), bounded=False, **SMALL)


def test_ctrl_c_keeps_the_best_model_so_far():
    def interrupt(record):
        if record["step"] > 100:
            raise KeyboardInterrupt

    with pytest.warns(jn.TrainingInterruptedWarning, match="Interrupted"):
        fitted = jn.fit(X, Y, jn.Normal(), callback=interrupt, **SMALL)
    assert fitted.history[-1]["step"] == 104
    assert fitted.predict(X).nll(Y).mean() < fitted.baseline().nll(Y).mean()


def test_progress_is_a_bar_on_a_terminal_and_an_occasional_line_in_a_log(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (True, False):
        monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
        stream.isatty = lambda answer=is_terminal: answer
        jn.fit(X, Y, jn.Normal(), **SMALL)
        assert ("%" in stream.getvalue()) == is_terminal
    assert not stream.getvalue()
    monkeypatch.setattr("jaxnll.training.progress.LOG_INTERVAL_SECONDS", 0)
    jn.fit(X, Y, jn.Normal(), **SMALL)
    assert stream.getvalue().startswith("Step 8 of 300: NLL")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.where(X > 1.99, np.nan, X)}, "NaN or inf; the first is in row"),
        ({"y": Y[1:]}, r"400 rows, but y has shape \(399,\)"),
        ({"y": Y[:, None]}, "squeeze"),
        ({"x": X[:5], "y": Y[:5]}, "at least 10"),
        ({"y": np.ones(400)}, "constant"),
        ({"y": np.full(400, np.nan)}, "Only 0 row"),
        ({"weights": np.zeros(400)}, "Only 0 row"),
        ({"weights": np.r_[1, -2, np.ones(398)]}, "row 1 has -2"),
        ({"y": 1e9 + Y}, "Subtract a typical value"),
        ({"y": np.arange(400) % 5, "family": jn.Categorical(4)}, "first is 4 in row 4"),
        ({"y": np.r_[0.5, 1, np.full(398, 0.2)], "family": jn.Beta()}, "row 1.*Bernoulli"),
        ({"shared": ["sale"]}, "Did you mean 'scale'"),
        ({"network": jn.MLP((100_000, 100_000))}, "limit is 200,000,000"),
        ({"stepz": 5}, "Did you mean 'steps'"),
        ({"checkpoints": "gs://bucket/run"}, "is the URL gs://bucket/run"),
        ({"checkpoints": Path("s3://bucket/run")}, "is the URL s3:/bucket/run"),
        ({"x": pd.DataFrame(X).sort_values(0), "y": pd.Series(Y)}, "index of y differs"),
        ({"family": jn.Normal(scale=jn.KNOWN)}, "scale"),
        ({"start": "model.safetensors"}, "jaxnll.load"),
    ],
)
def test_bad_data_is_refused_before_anything_compiles(arguments, message, monkeypatch):
    monkeypatch.delattr("jaxnll.training.fitting._create_trainer")
    with pytest.raises((ValueError, TypeError), match=message):
        jn.fit(**{"x": X, "y": Y, "family": jn.Normal()} | arguments)


class Regularised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(32)(x))
        return nn.Dropout(0.1, deterministic=not train)(nn.tanh(2 * x))


def assert_learns_and_reloads(network, fresh, tmp_path):
    fitted = jn.fit(X, Y, jn.Normal(), **SMALL | {"network": network})
    assert fitted.predict(X_TEST).nll(Y_TEST).mean() < fitted.baseline().nll(Y_TEST).mean() - 0.3
    assert_allclose(fitted.predict(X_TEST[:3]).raw, fitted.predict(X_TEST).raw[:3], atol=1e-5)
    assert all(np.ptp(leaf) > 0 for leaf in jax.tree.leaves(fitted.ensemble.weights.state))
    fitted.save(tmp_path / "model")
    with pytest.raises(ValueError, match="Pass it as network="):
        jn.load(tmp_path / "model")
    assert_array_equal(
        jn.load(tmp_path / "model", network=fresh).predict(X).raw, fitted.predict(X).raw
    )


def test_a_linen_network_with_dropout_and_batch_statistics(tmp_path):
    assert_learns_and_reloads(Regularised(), Regularised(), tmp_path)


def test_an_nnx_network_with_dropout_and_batch_statistics(tmp_path):
    def build(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(2, 32, rngs=rngs), nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        return nnx.Sequential(*layers, lambda x: jnp.tanh(2 * x), nnx.Dropout(0.1, rngs=rngs))

    assert_learns_and_reloads(build(0), build(1), tmp_path)


def test_mixed_precision_runs_the_network_in_bfloat16(model):
    fitted = jn.fit(X, Y, jn.Normal(), mixed_precision=True, **SMALL)
    assert "bf16" in str(jax.make_jaxpr(fitted.apply)(fitted.encode(X)))
    assert fitted.predict(X).raw.dtype == jnp.float32
    assert_allclose(fitted.predict(X).nll(Y).mean(), model.predict(X).nll(Y).mean(), atol=0.02)


def test_train_step_is_pure_and_a_shared_output_has_no_weights(generator):
    family, optimizer = jn.Normal(), optax.adam(0.05)
    head = jn.Head(family, shared=("scale",))
    params = head.init(jax.random.key(0), X)
    assert params["params"]["kernel"].shape == (2, 1)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(jn.train_step(family, optimizer, apply=head.apply), n=1))
    state, y = optimizer.init(params), X @ [1, -2] + 0.5 * generator.normal(size=400)
    for _ in range(400):
        params, state, loss = step(params, state, X, y)
    assert_allclose(
        loss, -jn.fit_linear(X, y, family, shared="scale").log_likelihood / 400, atol=1e-3
    )


@pytest.mark.slow
def test_statistics_see_every_group_and_every_rare_input(generator):
    groups = np.repeat(np.arange(10), 40_000)
    rare = np.arange(400_000)[:, None] == np.arange(5)[None]
    y = 10.0 * groups + generator.normal(size=400_000)
    fitted = jn.fit(np.c_[groups, rare], y, jn.Normal(), groups=groups, **SMALL | {"steps": 5})
    assert_allclose(
        [fitted.baseline().mean(), fitted.baseline().variance() ** 0.5], [45, y.std()], rtol=0.02
    )
    assert min(fitted.encoder.scale) > 0


def test_apply_is_predict_under_jit_grad_and_export(model):
    def mean(inputs):
        return model.apply(inputs).mean()

    inputs, expected = model.encode(X), model.predict(X).mean()
    shapes = jax.export.symbolic_args_specs(inputs, "rows, ...")
    exported = jax.export.deserialize(jax.export.export(jax.jit(mean))(shapes).serialize())
    assert_allclose(exported.call(inputs), expected, atol=1e-5)
    gradient = jax.grad(lambda numbers: mean(inputs._replace(numbers=numbers)).sum())
    step = np.array([0.01, 0])
    difference = (model.predict(X + step).mean() - model.predict(X - step).mean()) / 0.02
    actual = jax.jit(gradient)(inputs.numbers)[:, 0] * model.encoder.scale[0]
    assert_allclose(actual, difference, atol=2e-3)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("network", [jn.MLP((4,), 2), Regularised()], ids=["MLP", "own"])
def test_matrix_products_are_float32_unless_less_is_asked_for(model, platform, network):
    architecture = Architecture(as_network(network), jn.Normal())
    inputs = model.encode(X).numbers
    weights = jax.eval_shape(
        lambda: architecture.initialize_weights(jax.random.key(0), 2, {}, inputs)
    )

    def products():
        def loss(weights):
            return (architecture.apply_members(weights, inputs) ** 2).sum()

        lowered = jax.jit(jax.grad(loss)).trace(weights).lower(lowering_platforms=(platform,))
        return [line for line in lowered.as_text().splitlines() if "dot_general" in line]

    assert {"[HIGHEST, HIGHEST]" in line for line in products()} == {True}
    with jax.default_matmul_precision("bfloat16"):
        assert {"HIGHEST" in line for line in products()} == {False}


def test_a_network_with_bfloat16_parameters_trains(tmp_path):
    layer = nn.Dense(16, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    assert_learns_and_reloads(*[nn.Sequential([layer, lambda x: nn.tanh(2 * x)])] * 2, tmp_path)


def test_train_step_trains_an_equinox_module():
    eqx = pytest.importorskip("equinox")
    layers = [eqx.nn.MLP(2, 2, 16, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.3, inference=True)]
    module, optimizer = eqx.nn.Sequential(layers), optax.adam(0.03)
    state = optimizer.init(eqx.filter(module, eqx.is_inexact_array))
    step = eqx.filter_jit(jn.train_step(jn.Normal(), optimizer, apply=lambda m, x: jax.vmap(m)(x)))
    for _ in range(200):
        module, state, loss = step(module, state, X, Y)
    assert loss < predict_truth(X).nll(Y).mean() + 0.2
    assert module[1].p == 0.3


def test_disagreement_is_found_under_any_noise(model):
    transform = model.ensemble.transform._replace(variance_correction=np.float32([0, 70]))
    ensemble = model.ensemble._replace(transform=transform)
    noisy, plain = (
        dataclasses.replace(model, ensemble=ensemble).uncertainty(X),
        model.uncertainty(X),
    )
    assert noisy.aleatoric.min() > 1e28
    assert_allclose(noisy.epistemic, np.var(model.predict_members(X).mean(), 0), rtol=1e-3)
    assert_allclose(plain.aleatoric + plain.epistemic, model.predict(X).variance(), rtol=1e-4)


@pytest.mark.slow
def test_known_values_reach_the_fit_its_batches_and_the_saved_model(generator, tmp_path):
    trials, chance = generator.integers(1, 60, 400), 1 / (1 + np.exp(-X[:, 0]))
    family, y, known = jn.Binomial(jn.KNOWN), generator.binomial(trials, chance), {"trials": trials}
    jn.fit(X, y, family, known=known, **SMALL).save(tmp_path / "model")
    streamed = jn.fit([{"x": X, "y": y, "known": known}], family=family, **SMALL)
    for fitted in (jn.load(tmp_path / "model"), streamed):
        assert_allclose(fitted.predict(X, known={"trials": 100}).mean(), 100 * chance, atol=8)
    assert_allclose(streamed.baseline(known=known).mean().sum(), y.sum(), rtol=1e-3)
    with pytest.raises(ValueError, match="trials"):
        streamed.predict(X)
    with pytest.raises(ValueError, match="row 0"):
        jn.fit(X, np.r_[99, y[1:]], family, known=known)


@pytest.mark.slow
def test_text_labels_are_classes_that_the_model_remembers(tmp_path):
    labels = np.where(Y + 2 * X[:, 0] > 0, "up", "down")
    jn.fit(X, labels, jn.Bernoulli(), **SMALL).save(tmp_path / "model")
    fitted = jn.load(tmp_path / "model")
    assert fitted.classes == ["down", "up"]
    assert np.mean(np.array(fitted.classes)[fitted.predict(X).decide()] == labels) > 0.75


def test_a_saved_model_goes_on_training(tmp_path):
    jn.fit(X, Y + 3 * X[:, 0], jn.Normal(), **SMALL).save(tmp_path / "model")
    start = jn.load(tmp_path / "model")
    still = jn.fit(X_TEST, Y_TEST, start=start, steps=1, learning_rate=1e-9)
    chex.assert_trees_all_close(still.ensemble.weights, start.ensemble.weights, atol=1e-7)
    slopes, short = np.array([3, 1]), {"steps": 30, "calibrate": False}
    onward, fresh = (
        jn.fit(X_TEST, Y_TEST + X_TEST @ slopes, jn.Normal(), **options | short)
        for options in ({"start": start}, SMALL)
    )
    scores = [m.predict(X).nll(Y + X @ slopes).mean() for m in (onward, fresh, start)]
    assert scores[0] < min(scores[1:]) - 0.1
    with pytest.raises(ValueError, match="its own family"):
        jn.fit(X, Y, jn.Laplace(), start=start)


def test_held_out_predictions_are_kept_and_give_the_validation_score(model):
    dist, rows = model.held_out()
    assert_allclose(rows.y, Y[rows.position], rtol=1e-6)
    assert len(set(rows.position)) == 100
    best = min(record["validation_nll"] for record in model.history)
    assert_allclose(dist.nll(rows.y).mean(), best, rtol=1e-4)


@pytest.mark.slow
def test_no_member_trains_on_the_rows_of_its_fold_unless_it_is_refitted():
    options = SMALL | {"members": 1, "calibrate": False, "patience": 0}
    first = jn.fit(X, Y, jn.Normal(), **options)
    # Swapping held-out targets leaves every statistic of the data as it was.
    held, swapped = first.held_out()[1].position, Y.copy()
    swapped[held] = Y[held[::-1]]
    second = jn.fit(X, swapped, jn.Normal(), **options)
    assert_allclose(*([r["train_nll"] for r in m.history] for m in (first, second)), atol=1e-3)
    refitted = jn.fit(X, Y, jn.Normal(), refit=True, **options)
    before, after = (m.predict(X[held]).nll(Y[held]).mean() for m in (first, refitted))
    assert after < before - 0.005
    assert refitted.history == first.history
