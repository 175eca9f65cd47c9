"""The projected loss on a mesh: the right result, with nothing large gathered."""

import math
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnll as jn
from tests.losses.test_projection import assert_close, cross_entropy

STYLES = ["auto", "explicit", "shard_map"]
# The mesh axes that split batch, sequence, width and classes, on a mesh of 2 × 2 devices.
LAYOUTS = {
    "batch": (("a", "b"), None, None, None),
    "sequence": (None, ("a", "b"), None, None),
    "class": (None, None, None, ("a", "b")),
    "batch and sequence": ("a", "b", None, None),
    "batch and class": ("a", None, None, "b"),
    "sequence and width": (None, "a", "b", None),
    "width and class": (None, None, "a", "b"),
}
data_generator = np.random.default_rng(0)
FEATURES, KERNEL, BIAS = (
    data_generator.normal(size=shape).astype("float32") for shape in [(4, 28, 8), (8, 40), 40]
)
LABELS, KEPT = (
    data_generator.integers(40, size=(4, 28), dtype="int32"),
    data_generator.random((4, 28)) > 0.3,
)
INPUTS = FEATURES, KERNEL, BIAS, LABELS, KEPT


def make_mesh(style):
    axis_type = AxisType.Explicit if style == "explicit" else AxisType.Auto
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)


def make_specs(batch, sequence, width, classes):
    return P(batch, sequence, width), P(width, classes), P(classes), *[P(batch, sequence)] * 2


def compile_on_mesh(function, mesh, specs, inputs):
    shapes = [
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))
        for array, spec in zip(inputs, specs, strict=True)
    ]
    with jax.set_mesh(mesh):
        return jax.jit(function).lower(*shapes).compile()


def list_transfer_sizes(compiled):
    """The element counts of the collectives that move data, as opposed to summing it."""
    pattern = r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\("
    results = "".join(re.findall(pattern, compiled.as_text()))
    return [
        math.prod(map(int, re.findall(r"\d+", shape))) for shape in re.findall(r"\[.*?\]", results)
    ]


def compile_projected_nll(style, layout, inputs, reduction="sum", **options):
    mesh, specs, (*row_axes, width_axis, class_axis) = make_mesh(style), make_specs(*layout), layout

    def compute_loss(features, kernel, bias, labels, where, **axis_names):
        settings = options | axis_names | {"where": where, "reduction": reduction}
        return jn.projected_nll(features, kernel, labels, bias, **settings).sum()

    def compute_on_shard(*inputs):
        loss = compute_loss(*inputs, width_axis_name=width_axis, class_axis_name=class_axis)
        return lax.psum(loss, tuple(jax.tree.leaves(row_axes)))

    loss = compute_loss
    if style == "shard_map":
        loss = jax.shard_map(compute_on_shard, mesh=mesh, in_specs=specs, out_specs=P())
    return compile_on_mesh(jax.value_and_grad(loss, (0, 1, 2)), mesh, specs, inputs)


@cache
def compute_dense_result():
    def compute_loss(features, kernel, bias):
        logits = 5 * jnp.tanh((features @ kernel + bias[None, None]) / 5)
        target = optax.smooth_labels(jax.nn.one_hot(LABELS, 40), 0.1)
        losses = optax.softmax_cross_entropy(logits, target)
        return (losses + 0.1 * jax.nn.logsumexp(logits, -1) ** 2).sum(where=KEPT)

    return jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))(FEATURES, KERNEL, BIAS)


def check_projected_nll(style, layout, reduction):
    options = {"soft_cap": 5.0, "z_loss": 0.1, "smoothing": 0.1, "block_rows": 64}
    compiled = compile_projected_nll(style, layout, INPUTS, reduction, **options)
    assert_close(jax.device_get(compiled(*INPUTS)), compute_dense_result(), atol=1e-4)
    return compiled


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "batch and class"))
        for name in LAYOUTS
    ],
)
def test_nothing_is_gathered(layout, style):
    assert list_transfer_sizes(check_projected_nll(style, LAYOUTS[layout], "sum")) == []


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("layout", ["batch and class", "sequence and width"])
def test_nothing_is_gathered_for_per_row_losses(layout, style):
    assert list_transfer_sizes(check_projected_nll(style, LAYOUTS[layout], "none")) == []


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_memory_per_device_falls_with_the_devices(style):
    shapes = [(4, 2048, 512), (512, 32_000), (32_000,), (4, 2048), (4, 2048)]
    inputs = [jax.ShapeDtypeStruct(s, a.dtype) for s, a in zip(shapes, INPUTS, strict=True)]

    def measure_bytes(layout):
        memory = compile_projected_nll(style, layout, inputs).memory_analysis()
        return memory.temp_size_in_bytes + memory.argument_size_in_bytes

    sizes = {name: measure_bytes(LAYOUTS[name]) for name in ("batch", "sequence", "class")}
    sizes["width"] = measure_bytes((None, None, ("a", "b"), None))
    replicated = measure_bytes((None,) * 4)
    assert sizes["sequence"] < 1.05 * sizes["batch"] < replicated
    assert max(sizes["class"], sizes["width"]) < 2 / 3 * replicated


def test_explicitly_sharded_inputs_need_no_current_mesh():
    mesh = make_mesh("explicit")
    shardings = [NamedSharding(mesh, spec) for spec in (P("a"), P(None, "b"), P("a"))]
    inputs = jax.device_put((FEATURES, KERNEL, LABELS), tuple(shardings))
    dense = jax.value_and_grad(lambda kernel: cross_entropy(FEATURES @ kernel, LABELS).mean())
    expected = jax.jit(dense)(KERNEL)
    assert_close(
        jax.device_get(jax.jit(jax.value_and_grad(jn.projected_nll, 1))(*inputs)), expected
    )
    assert_close(jax.device_get(jn.projected_nll(*inputs)), expected[0])


def test_a_kernel_that_shares_the_mesh_axis_of_the_rows_is_gathered_once():
    specs = P("a"), P("a", "b"), P(), P(), P()

    def compute_loss(features, kernel, bias, labels, where):
        options = {"soft_cap": 5.0, "z_loss": 0.1, "smoothing": 0.1, "reduction": "sum"}
        return jn.projected_nll(
            features, kernel, labels, bias, where=where, block_rows=32, **options
        )

    function = jax.value_and_grad(compute_loss, (0, 1, 2))
    compiled = compile_on_mesh(function, make_mesh("explicit"), specs, INPUTS)
    assert_close(jax.device_get(compiled(*INPUTS)), compute_dense_result(), atol=1e-4)
    assert list_transfer_sizes(compiled).count(KERNEL.size // 2) == 1


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_a_row_function_with_a_learned_temperature_and_aux(style):
    mesh, specs = (
        make_mesh(style),
        make_specs("a", None, None, None if style == "shard_map" else "b"),
    )

    def compute_loss(features, kernel, bias, labels, where):
        temperature = jnp.exp(bias.mean())

        def compute_row_losses(logits, labels):
            dist = jn.Categorical(40)(logits / temperature)
            return dist.nll(labels) - 0.1 * dist.entropy(), dist.mode()

        options = {"where": where, "reduction": "sum", "has_aux": True, "block_rows": 32}
        loss, aux = jn.compute_projected_loss(
            compute_row_losses, features, kernel, labels, **options
        )
        return lax.psum(loss, "a") if style == "shard_map" else loss, aux

    def compute_dense(features, kernel, bias):
        log_probs = jax.nn.log_softmax(features @ kernel / jnp.exp(bias.mean()))
        losses = cross_entropy(log_probs, LABELS) + 0.1 * (jnp.exp(log_probs) * log_probs).sum(-1)
        return losses.sum(where=KEPT), log_probs.argmax(-1) * KEPT

    if style == "shard_map":
        compute_loss = jax.shard_map(
            compute_loss, mesh=mesh, in_specs=specs, out_specs=(P(), P("a"))
        )
    differentiate = partial(jax.value_and_grad, argnums=(0, 1, 2), has_aux=True)
    compiled = compile_on_mesh(differentiate(compute_loss), mesh, specs, INPUTS)
    expected = jax.jit(differentiate(compute_dense))(FEATURES, KERNEL, BIAS)
    assert_close(jax.device_get(compiled(*INPUTS)), expected, atol=1e-4)
    # `argmax` gathers one candidate per row and class shard.
    assert max(list_transfer_sizes(compiled), default=0) <= 32


@pytest.mark.parametrize(
    ("style", "class_count"), [("auto", 40), ("explicit", 40), ("explicit", 8)]
)
def test_categorical_nll_takes_logits_that_are_split_by_class(class_count, style):
    inputs = (FEATURES @ KERNEL)[..., :class_count], LABELS % class_count, KEPT
    family = jn.Categorical(class_count, smoothing=0.1)

    def compute_dense(logits, labels, where):
        target = optax.smooth_labels(jax.nn.one_hot(labels, class_count), 0.1)
        return optax.softmax_cross_entropy(logits, target).sum(where=where)

    function = jax.value_and_grad(lambda *inputs: family.nll(*inputs).sum())
    compiled = compile_on_mesh(
        function, make_mesh(style), (P("a", None, "b"), P("a"), P("a")), inputs
    )
    assert_close(
        jax.device_get(compiled(*inputs)), jax.jit(jax.value_and_grad(compute_dense))(*inputs)
    )
    assert list_transfer_sizes(compiled) == []


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_each_accelerator_that_shares_the_rows_gets_enough_of_them(style):
    mesh = make_mesh(style)
    by_row = NamedSharding(mesh, P(("a", "b")))
    features = jax.ShapeDtypeStruct((32_768, 64), "float32", sharding=by_row)
    labels = jax.ShapeDtypeStruct((32_768,), "int32", sharding=by_row)
    with jax.set_mesh(mesh):
        traced = jax.jit(jn.projected_nll).trace(
            features, jax.ShapeDtypeStruct((64, 256_000), "float32"), labels
        )
        assert "tensor<4096x256000xf32>" in traced.lower(lowering_platforms=("cuda",)).as_text()
