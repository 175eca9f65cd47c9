"""No trick for speed may change a result, or stand in the way of a transformation."""

import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxnll as jn
from jaxnll.special import batching

close = partial(chex.assert_trees_all_close, rtol=2e-4, atol=2e-6)
SAMPLE = [
    jn.Gamma(),
    jn.VonMises(),
    jn.Categorical(5),
    jn.Mixture(jn.Normal(), 2),
    jn.PlackettLuce(3),
    jn.MultivariateNormal(2),
]


def rows(family, count):
    generator = np.random.default_rng(1)
    raw = generator.normal(size=(count, family.num_outputs)).astype("float32")
    return raw, np.asarray(family(raw).sample(jax.random.key(0))), generator.random(count) > 0.3


@pytest.mark.parametrize(
    ("family", "block_values", "marks"),
    [
        (jn.Gamma(), 16, ["while"]),
        (jn.Mixture(jn.Normal(), 2), 32, ["while"]),
        (jn.Laplace(), 128, ["100x2xf32", "1x2xf32"]),
        (jn.Laplace(), 4096, ["102x2xf32"]),
    ],
    ids=["blocks", "blocks of a mixture", "the last row apart", "padded"],
)
def test_blocks_change_no_derivative(family, block_values, marks, monkeypatch):
    monkeypatch.setattr(batching, "BLOCK_VALUES", block_values)
    monkeypatch.setattr(batching, "MAX_REUSED_VALUES", 0 if block_values < 100 else 2**23)
    monkeypatch.setattr(batching, "MIN_THREADED_VALUES", 0)
    raw, y, where = rows(family, 101)

    def derivatives(score, raw, y):
        gradient = jax.value_and_grad(lambda raw, y: score(raw, y, where).sum(), (0, 1))
        return jax.jvp(gradient, (raw, y), (jnp.ones_like(raw), jnp.ones_like(y)))

    blocked = partial(derivatives, partial(batching.score_in_blocks, family.score))
    text = jax.jit(blocked).lower(raw, y).as_text()
    assert all(mark in text for mark in marks)
    found = jax.jit(jax.vmap(blocked))(raw[None], y[None])
    expected = jax.jit(partial(derivatives, family.score))(raw, y)
    close(jax.tree.map(lambda leaf: leaf[0], found), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("mask_shape", "block_values"), [((), 8), ((7, 1), 8), ((7, 5), 8), ((7, 5), 32)]
)
def test_blocks_run_across_rows_and_outputs(mask_shape, block_values, monkeypatch, generator):
    family, where = jn.Independent(jn.Gamma(), 5), generator.random(mask_shape) < 0.7
    raw, y, _ = rows(family, 7)
    plain = jax.jit(jax.value_and_grad(lambda raw: family.score(raw, y, where).sum()))(raw)
    monkeypatch.setattr(batching, "BLOCK_VALUES", block_values)
    monkeypatch.setattr(batching, "MAX_REUSED_VALUES", 0)
    monkeypatch.setattr(batching, "MIN_THREADED_VALUES", 0)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    for loss in (
        lambda raw: family.score(raw, y, where),
        lambda raw: batching.score_in_blocks(
            family.base.score, raw.reshape(7, 5, 2), y, jnp.array(where)
        ),
    ):
        blocked = jax.jit(jax.value_and_grad(lambda raw, loss=loss: loss(raw).sum()))
        assert "while" in blocked.lower(raw).as_text()
        close(blocked(raw), plain, atol=1e-5)


def test_blocks_of_sequences_keep_no_second_copy_of_the_gradient():
    family = jn.Mixture(jn.Normal(), 20)
    raw, y = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(5001, 41, 60), (5001, 41)])
    compiled = jax.jit(jax.grad(lambda *a: family.nll(*a).mean())).lower(raw, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * raw.size / 2


def test_other_back_ends_get_no_cpu_optimizations(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    shapes = jax.ShapeDtypeStruct((2**21, 3), "float32"), jax.ShapeDtypeStruct((2**21,), "float32")
    traced = jax.jit(jax.value_and_grad(lambda *a: jn.VonMises().nll(*a).mean())).trace(*shapes)
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        tricks = ["reduce_precision" in text, "while" in text, "stablehlo.sine" not in text]
        assert tricks == [platform == "cpu"] * 3


@pytest.mark.parametrize("family", SAMPLE, ids=repr)
def test_the_plain_forms_for_other_back_ends_agree(family, monkeypatch):
    raw, y, where = rows(family, 20)

    def run():
        return jax.jit(jax.value_and_grad(lambda raw: family.score(raw, y, where).sum()))(raw)

    tuned = run()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    close(run(), tuned, atol=1e-4)


def sharded(style, loss, weights, *batch, devices=4):
    """`loss(weights, *batch)`, a sum over rows, with its gradient and its compiled program."""
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh, by_row = jax.make_mesh((devices,), ("rows",), axis_types=(kind,)), PartitionSpec("rows")
    total = loss
    if style == "shard_map":
        specs = {
            "in_specs": (PartitionSpec(), *[by_row] * len(batch)),
            "out_specs": PartitionSpec(),
        }
        total = jax.shard_map(lambda *a: jax.lax.psum(loss(*a), "rows"), mesh=mesh, **specs)
    with jax.set_mesh(mesh):
        batch = jax.device_put(batch, NamedSharding(mesh, by_row))
        compiled = jax.jit(jax.value_and_grad(total)).lower(weights, *batch).compile()
        result = jax.device_get(compiled(weights, *batch))
    assert "all-reduce" in compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    return result


@pytest.mark.parametrize(
    "family", [jn.Dirichlet(3), jn.Mixture(jn.Gamma(), 3), jn.Categorical(20)], ids=repr
)
def test_one_long_loop_changes_no_derivative(family):
    raw, y, kept = rows(family, 401)

    def derivatives(count):
        def loss(raw):
            return family.score(raw, y[:count], kept[:count]).sum()

        return jax.jit(lambda raw: jax.jvp(jax.grad(loss), (raw,), (raw,)))(raw[:count])

    close(jax.tree.map(lambda array: array[:10], derivatives(401)), derivatives(10), atol=1e-4)


STYLES = pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])


@pytest.mark.slow
@STYLES
@pytest.mark.parametrize(
    "family",
    [
        *SAMPLE,
        jn.Categorical(20),
        jn.Independent(jn.Gamma(), 2),
        jn.Censored(jn.Weibull()),
        jn.Binomial(3),
    ],
    ids=repr,
)
def test_a_sharded_batch_is_never_gathered(family, style):
    def loss(weights, x, y, where):
        return jn.nll(weights, x, y, family, apply=lambda w, x: x @ w, where=where, reduction="sum")

    batch, weights = rows(family, 16), np.eye(family.num_outputs, dtype="float32")
    expected = jax.jit(jax.value_and_grad(loss))(weights, *batch)
    close(sharded(style, loss, weights, *batch), expected, atol=1e-4)


@STYLES
def test_an_odd_batch_on_three_devices_is_never_gathered(style):
    def loss(weights, x, y):
        return jn.nll(weights, x, y, jn.Laplace(), apply=lambda w, x: x @ w, reduction="sum")

    batch, weights = rows(jn.Laplace(), 1503)[:2], np.eye(2, dtype="float32")
    expected = jax.jit(jax.value_and_grad(loss))(weights, *batch)
    close(sharded(style, loss, weights, *batch, devices=3), expected, atol=1e-2)


def test_an_odd_batch_of_many_classes_is_not_copied():
    shapes = jax.ShapeDtypeStruct((50_001, 40), "float32"), jax.ShapeDtypeStruct((50_001,), "int32")
    gradient = jax.jit(jax.value_and_grad(lambda *inputs: jn.Categorical(40).nll(*inputs).mean()))
    memory = gradient.lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * shapes[0].size / 2
