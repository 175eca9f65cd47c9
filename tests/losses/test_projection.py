"""The projected loss equals the same loss on dense logits, in less memory."""

import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.core import jaxprs_in_params
from scipy.special import softmax

import jaxnll as jn
from jaxnll.losses import chunking
from tests.special.test_devices import products

assert_close = partial(chex.assert_trees_all_close, rtol=2e-4, atol=1e-5)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels

CLASS_COUNT = 30
data_generator = np.random.default_rng(0)
FEATURES, KERNEL, BIAS, TEACHER_FEATURES, TEACHER_KERNEL = (
    data_generator.normal(size=shape).astype("float32")
    for shape in [(4, 7, 8), (8, CLASS_COUNT), CLASS_COUNT, (4, 7, 5), (5, CLASS_COUNT)]
)
LABELS = data_generator.integers(CLASS_COUNT, size=(4, 7))
WEIGHTS, KEPT = data_generator.random((4, 7), "float32"), data_generator.random((4, 7)) > 0.3
FAMILY = jn.Categorical(CLASS_COUNT)
PROJECTED = jax.value_and_grad(jn.projected_nll, (0, 1))


def make_shapes(row_count, width, class_count, dtype="float32"):
    return (
        jax.ShapeDtypeStruct((row_count, width), dtype),
        jax.ShapeDtypeStruct((width, class_count), dtype),
        jax.ShapeDtypeStruct((row_count,), "int32"),
    )


def measure_temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def count_products(jaxpr):
    return sum(
        (equation.primitive.name == "dot_general")
        + sum(map(count_products, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def assert_same_gradients(projected, dense, *arguments):
    indices = tuple(range(len(arguments)))
    found, expected = (
        jax.jit(jax.value_and_grad(f, indices))(*arguments) for f in (projected, dense)
    )
    assert_close(found, expected)


@pytest.mark.parametrize(("reduction", "block_rows"), [("mean", 5), ("sum", 28), ("none", 16)])
def test_projected_nll_matches_optax_to_second_order(reduction, block_rows):
    def compute_dense(features, kernel, bias):
        target = optax.smooth_labels(jax.nn.one_hot(LABELS, CLASS_COUNT), 0.1)
        logits = features @ kernel + bias[None, None]
        losses = optax.softmax_cross_entropy(logits, target) * WEIGHTS * KEPT
        mean = losses.sum() / (WEIGHTS * KEPT).sum()
        return {"mean": mean, "sum": losses.sum(), "none": losses}[reduction]

    def compute_projected(features, kernel, bias):
        features, labels = (
            jnp.where(KEPT[..., None], features, jnp.nan),
            np.where(KEPT, LABELS, -100),
        )
        options = {"where": KEPT, "weights": WEIGHTS, "reduction": reduction, "smoothing": 0.1}
        return jn.projected_nll(features, kernel, labels, bias, block_rows=block_rows, **options)

    def differentiate_twice(loss):
        gradient = jax.value_and_grad(lambda *inputs: (loss(*inputs) ** 2).sum(), (0, 1, 2))
        point = FEATURES, KERNEL, BIAS
        return jax.jit(lambda: (jax.jvp(loss, point, point), jax.jvp(gradient, point, point)))()

    found, expected = map(differentiate_twice, (compute_projected, compute_dense))
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_soft_cap_and_z_loss_match_dense_logits_and_keep_a_class_ruled_out():
    ruled_out = np.where(np.arange(CLASS_COUNT) == CLASS_COUNT - 1, -np.inf, 0)
    labels = LABELS % (CLASS_COUNT - 1)

    def compute_projected(features, kernel, z_loss):
        options = {"soft_cap": 3.0, "z_loss": z_loss, "block_rows": 8}
        return jn.projected_nll(features, kernel, labels, BIAS + ruled_out, **options)

    def compute_dense(features, kernel, z_loss):
        logits = 3 * jnp.tanh((features @ kernel + BIAS[None, None])[..., :-1] / 3)
        return (cross_entropy(logits, labels) + z_loss * jax.nn.logsumexp(logits, -1) ** 2).mean()

    assert_same_gradients(compute_projected, compute_dense, FEATURES, KERNEL, 0.1)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_infinite_logits_and_invalid_labels_are_scored_as_categorical_does(smoothing):
    labels = np.array([0, 1, 2, -1, CLASS_COUNT, 0.5, np.nan], "float32")
    biases = np.stack([BIAS, BIAS, BIAS, np.full_like(BIAS, -np.inf)])
    biases[1, 1], biases[2, :2] = -np.inf, np.inf

    def compute_projected(bias, label):
        return jn.projected_nll(FEATURES[0, 0], KERNEL, label, bias, smoothing=smoothing)

    def compute_dense(bias, label):
        return jn.Categorical(CLASS_COUNT, smoothing).nll(FEATURES[0, 0] @ KERNEL + bias, label)

    found, expected = (
        jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(loss), (None, 0)), (0, None)))(biases, labels)
        for loss in (compute_projected, compute_dense)
    )
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-5)
    assert_close(found[1][:, :-1], expected[1][:, :-1])


def test_an_entropy_bonus_and_accuracy_match_dense_logits():
    def compute_row_losses(logits, labels):
        dist = FAMILY(logits)
        return dist.nll(labels) - 0.3 * dist.entropy(), {"prediction": dist.mode()}

    def compute_projected(features, kernel):
        options = {"where": KEPT, "has_aux": True, "block_rows": 16}
        return jn.compute_projected_loss(compute_row_losses, features, kernel, LABELS, **options)

    def compute_dense(features, kernel):
        log_probs = jax.nn.log_softmax(features @ kernel)
        losses = cross_entropy(log_probs, LABELS) + 0.3 * (jnp.exp(log_probs) * log_probs).sum(-1)
        return losses.mean(where=KEPT), {"prediction": log_probs.argmax(-1) * KEPT}

    found, expected = (
        jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))(FEATURES, KERNEL)
        for loss in (compute_projected, compute_dense)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_learned_temperature_gets_no_nan_from_dropped_or_padded_rows(reduction):
    def compute_projected(kernel, temperature, row_temperatures):
        def compute_row_losses(logits, labels, row_temperatures):
            return FAMILY.nll(logits / (temperature * row_temperatures[:, None]), labels)

        row_arrays = LABELS, jnp.where(KEPT, row_temperatures, 0)
        options = {"where": KEPT, "reduction": reduction, "block_rows": 16}
        return jn.compute_projected_loss(
            compute_row_losses, FEATURES, kernel, *row_arrays, **options
        ).sum()

    def compute_dense(kernel, temperature, row_temperatures):
        logits = FEATURES @ kernel / (temperature * row_temperatures[..., None])
        return cross_entropy(logits, LABELS).sum(where=KEPT)

    assert_same_gradients(compute_projected, compute_dense, KERNEL, 1.5, 1 + WEIGHTS)


def test_a_clipped_policy_gradient_matches_dense_logits_and_returns_log_probabilities():
    old_log_probs, advantages = -cross_entropy(0.9 * FEATURES @ KERNEL, LABELS), WEIGHTS - 0.5

    def compute_objective(log_probs, old_log_probs, advantages):
        ratio = jnp.exp(log_probs - old_log_probs)
        return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)

    def compute_row_losses(logits, batch):
        log_probs = FAMILY(logits).log_prob(batch["actions"])
        return compute_objective(log_probs, batch["old"], batch["advantages"]), log_probs

    def compute_projected(kernel):
        batch = {"actions": LABELS, "old": old_log_probs, "advantages": advantages}
        options = {"has_aux": True, "block_rows": 8}
        return jn.compute_projected_loss(compute_row_losses, FEATURES, kernel, batch, **options)

    def compute_dense(kernel):
        log_probs = -cross_entropy(FEATURES @ kernel, LABELS)
        return compute_objective(log_probs, old_log_probs, advantages).mean(), log_probs

    found, expected = (
        jax.jit(jax.value_and_grad(loss, has_aux=True))(KERNEL)
        for loss in (compute_projected, compute_dense)
    )
    assert_close(found, expected)


def compute_distillation(features, kernel, teacher_features, teacher_kernel):
    def compute_row_losses(logits, teacher_features):
        return jn.kl(FAMILY(teacher_features @ teacher_kernel), FAMILY(logits))

    return jn.compute_projected_loss(
        compute_row_losses, features, kernel, teacher_features, block_rows=16
    )


def test_distillation_from_a_teacher_of_another_width_matches_dense_logits():
    def compute_dense(features, kernel, teacher_features, teacher_kernel):
        teacher = jax.nn.log_softmax(teacher_features @ teacher_kernel)
        return (jnp.exp(teacher) * (teacher - jax.nn.log_softmax(features @ kernel))).sum(-1).mean()

    arguments = FEATURES, KERNEL, TEACHER_FEATURES, TEACHER_KERNEL
    assert_same_gradients(compute_distillation, compute_dense, *arguments)


def test_only_the_gradients_that_are_requested_cost_a_product():
    def count_traced_products(loss, indices, *arguments):
        return count_products(jax.make_jaxpr(jax.value_and_grad(loss, indices))(*arguments).jaxpr)

    with_options = partial(jn.projected_nll, z_loss=1e-4, soft_cap=30.0, block_rows=8)
    assert count_traced_products(with_options, (0, 1, 3), FEATURES, KERNEL, LABELS, BIAS) == 3
    assert count_traced_products(with_options, 0, FEATURES, KERNEL, LABELS) == 2
    arguments = FEATURES, KERNEL, TEACHER_FEATURES, TEACHER_KERNEL
    assert count_traced_products(jax.jit(compute_distillation), (0, 1), *arguments) == 4


def test_the_gradient_of_a_jitted_loss_that_closes_over_a_traced_mask():
    @jax.jit
    def compute_projected(kernel, weights, is_allowed):
        def compute_row_losses(logits, labels):
            return FAMILY.nll(jnp.where(is_allowed[None], logits, -jnp.inf), labels)

        return jn.compute_projected_loss(
            compute_row_losses, FEATURES, kernel, LABELS % 9, weights=weights
        )

    def compute_dense(kernel, weights):
        return jnp.average(cross_entropy(FEATURES @ kernel[:, :9], LABELS % 9), weights=weights)

    with_mask = partial(compute_projected, is_allowed=np.arange(CLASS_COUNT) < 9)
    assert_same_gradients(with_mask, compute_dense, KERNEL, WEIGHTS)


def test_a_transposed_kernel_has_the_same_gradient_and_is_not_copied():
    def compute_tied(features, embedding, labels=LABELS):
        return jn.projected_nll(features, embedding, labels, transpose_kernel=True, block_rows=8)

    def compute_dense(features, embedding):
        return cross_entropy(features @ embedding.T, LABELS).mean()

    assert_same_gradients(compute_tied, compute_dense, FEATURES, KERNEL.T)
    features, kernel, labels = make_shapes(64, 256, 8000)
    embedding = jax.ShapeDtypeStruct(kernel.shape[::-1], kernel.dtype)
    tied = measure_temporary_bytes(jax.grad(compute_tied, (0, 1)), features, embedding, labels)
    untied = measure_temporary_bytes(partial(PROJECTED, block_rows=8), features, kernel, labels)
    assert tied < untied + 4 * kernel.size / 10


def test_bfloat16_under_vmap():
    features, kernel = FEATURES.astype(jnp.bfloat16), KERNEL.astype(jnp.bfloat16)
    loss = jax.value_and_grad(partial(jn.projected_nll, block_rows=2), 1)
    values, gradients = jax.jit(jax.vmap(loss, (0, None, 0)))(features, kernel, LABELS)
    assert (values.dtype, gradients.dtype) == (jnp.float32, jnp.bfloat16)
    value, gradient = loss(features[0].astype("float32"), kernel.astype("float32"), LABELS[0])
    assert_close((values[0], gradients[0].astype("float32")), (value, gradient), atol=5e-3)


def make_low_precision_case(dtype, row_count, class_count):
    """Inputs, and the float64 gradient of their mean NLL by the kernel."""
    generator = np.random.default_rng(2)
    features = generator.normal(size=(row_count, 16)).astype(dtype)
    kernel = (generator.normal(size=(16, class_count)) / 4).astype(dtype)
    labels = generator.integers(class_count, size=row_count)
    logit_gradient = softmax(features.astype(float) @ kernel.astype(float), -1)
    logit_gradient[np.arange(row_count), labels] -= 1
    return (features, kernel, labels), features.astype(float).T @ logit_gradient / row_count


def compute_relative_error(found, expected):
    return np.linalg.norm(np.asarray(found, float) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_with_loss_scaling_keeps_the_gradient_of_absent_classes(reduction):
    inputs, expected = make_low_precision_case("float16", 1024, 16_000)

    def compute_scaled_loss(*inputs):
        return 2.0**15 * jn.projected_nll(*inputs, reduction=reduction).mean()

    found = np.asarray(jax.jit(jax.grad(compute_scaled_loss, 1))(*inputs), float) / 2**15
    is_absent = ~np.isin(np.arange(16_000), inputs[2])
    assert compute_relative_error(found[:, is_absent], expected[:, is_absent]) < 2e-3


@pytest.mark.parametrize(
    ("reduction", "chunk_count", "tolerance"),
    [("sum", 8, 4.5e-3), ("sum", 128, 2.5e-3), ("none", 128, 3e-3)],
)
def test_the_bfloat16_error_of_an_accelerator_does_not_grow_with_many_chunks(
    reduction, chunk_count, tolerance, monkeypatch
):
    monkeypatch.setattr(chunking, "CPU_POLICY", chunking.ACCELERATOR_POLICY)
    inputs, expected = make_low_precision_case(jnp.bfloat16, 1024, 200)
    options = {"reduction": reduction, "block_rows": 1024 // chunk_count}
    found = jax.jit(jax.grad(lambda *a: jn.projected_nll(*a, **options).sum() / 1024, 1))(*inputs)
    assert compute_relative_error(found, expected) < tolerance


def test_float64_inputs_are_scored_in_float64(float64):
    features, kernel = FEATURES.astype(float), KERNEL.astype(float)
    found = jax.jit(partial(PROJECTED, block_rows=16))(features, kernel, LABELS)
    dense = jax.value_and_grad(lambda x, w: cross_entropy(x @ w, LABELS).mean(), (0, 1))
    assert_close(found, jax.jit(dense)(features, kernel), rtol=1e-11, atol=1e-13)


def test_a_mostly_ruled_out_vocabulary_has_zero_loss_and_gradient():
    bias = np.where(np.arange(100_000) == 7, 0, -np.inf)
    loss = jax.jit(jax.value_and_grad(partial(jn.projected_nll, block_rows=2), (0, 1, 3)))
    value, gradients = loss(np.ones((5, 2)), np.ones((2, 100_000)), np.full(5, 7), bias)
    assert value == 0
    assert not any(np.any(gradient) for gradient in gradients)


@pytest.mark.parametrize("row_count", [0, 3])
def test_a_batch_with_no_kept_row_has_zero_loss_and_gradient(row_count):
    def compute_loss(features, kernel):
        return jn.compute_projected_loss(
            lambda logits: jnp.linalg.norm(logits, axis=-1),
            features,
            kernel,
            where=np.zeros(row_count, bool),
        )

    result = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(FEATURES[0, :row_count], KERNEL)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(result))


def test_random_keys_can_be_row_arrays():
    keys = jax.random.split(jax.random.key(0), (4, 7))

    def compute_row_losses(logits, keys):
        return logits[:, 0] * jax.vmap(jax.random.normal)(keys)

    def compute_projected(kernel):
        options = {"where": KEPT, "block_rows": 16}
        return jn.compute_projected_loss(compute_row_losses, FEATURES, kernel, keys, **options)

    def compute_dense(kernel):
        return jax.vmap(compute_row_losses)(FEATURES @ kernel, keys).mean(where=KEPT)

    assert_same_gradients(compute_projected, compute_dense, KERNEL)


@given(st.lists(st.integers(1, 3000), max_size=3), st.integers(1, 5000))
def test_a_layout_respects_its_limit_and_pads_little(batch_shape, max_row_count):
    features = jax.ShapeDtypeStruct((*batch_shape, 2), "float32")
    layout = chunking.choose_layout(features, max_row_count)
    chunk_row_count = np.prod(layout.chunk_shape)
    assert chunk_row_count <= max_row_count
    assert 1 <= layout.chunk_count * chunk_row_count / np.prod(batch_shape) < 1.35


@pytest.mark.parametrize("batch_shape", [(), (13,), (6, 10), (3, 4, 5)])
def test_merging_chunks_restores_the_rows(batch_shape):
    array = np.arange(2 * np.prod(batch_shape, dtype=int)).reshape(*batch_shape, 2)
    layout = chunking.choose_layout(array, 12)
    np.testing.assert_array_equal(
        jax.jit(lambda a: layout.merge_rows(layout.split_rows(a)))(array), array
    )


def test_memory_is_a_fraction_of_the_dense_logits():
    assert (
        measure_temporary_bytes(PROJECTED, *make_shapes(4096, 256, 50_304))
        < 2 * 4096 * 50_304 * 4 / 15
    )


def test_memory_does_not_grow_with_the_visible_devices_or_the_options():
    assert jax.device_count() > 1
    shapes = make_shapes(8192, 64, 32_000)
    assert measure_temporary_bytes(PROJECTED, *shapes) < 44 * 2**20
    with_options = partial(PROJECTED, z_loss=1e-4, soft_cap=30.0)
    assert measure_temporary_bytes(with_options, *shapes) < 44 * 2**20


def find_chunk_row_count(platform, class_count, **options):
    traced = jax.jit(partial(PROJECTED, **options)).trace(*make_shapes(16_384, 24, class_count))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return max(map(int, re.findall(rf"tensor<(\d+)x{class_count}xf32>", text)))


def test_chunks_follow_the_compiled_platform_and_the_memory_budget():
    assert find_chunk_row_count("cpu", 128_256) == 128
    assert find_chunk_row_count("cuda", 128_256) == find_chunk_row_count("tpu", 128_256) == 2048
    assert find_chunk_row_count("cuda", 128_256, max_logit_bytes=2**28) == 512
    assert find_chunk_row_count("cpu", 128_256, max_logit_bytes=2**28, block_rows=64) == 64


def test_float32_products_keep_their_precision_unless_asked_for_less():
    found = products(PROJECTED, *make_shapes(16, 8, 30))
    assert len(found) == 6
    assert all("HIGHEST" in product for product in found)
    with jax.default_matmul_precision("bfloat16"):
        assert not any("HIGHEST" in each for each in products(PROJECTED, *make_shapes(16, 8, 30)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_product_of_bfloat16_inputs_has_bfloat16_operands(reduction):
    def compute_loss(*inputs):
        return jn.projected_nll(*inputs, reduction=reduction, block_rows=8).sum()

    found = products(
        jax.value_and_grad(compute_loss, (0, 1)), *make_shapes(16, 8, 30, jnp.bfloat16)
    )
    assert len(found) == (6 if reduction == "mean" else 8)
    assert all(re.search(r"\(tensor<\w+xbf16>, tensor<\w+xbf16>\)", each) for each in found)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": KERNEL.T}, r"kernel has shape \(30, 8\).*transpose_kernel=True"),
        ({"labels": LABELS[0]}, r"labels has shape \(7,\), expected \(4, 7\)"),
        ({"bias": BIAS[1:]}, r"bias has shape \(29,\), expected \(30,\)"),
        ({"soft_cap": 0}, "soft_cap must be positive, not 0"),
        ({"z_loss": -1.0}, "z_loss must be 0 or more, not -1.0"),
        ({"block_rows": 0}, "block_rows must be .* at least 1, not 0"),
        ({"max_logit_bytes": 100}, "max_logit_bytes must be .* at least 120, not 100"),
        ({"class_axis_name": "model"}, "class_axis_name is 'model', but kernel is not split"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        jn.projected_nll(**{"features": FEATURES, "kernel": KERNEL, "labels": LABELS} | changes)


@pytest.mark.parametrize(
    ("compute_row_losses", "row_arrays", "has_aux", "message"),
    [
        (jnp.mean, (), False, r"losses of shape \(\), expected"),
        (lambda logits: logits[:, 0], (), True, "has_aux=True"),
        (lambda logits: (logits[:, 0], logits), (), False, "has_aux=False"),
        (lambda logits: (logits[:, 0], logits.sum()), (), True, r"aux array of shape \(\)"),
        (FAMILY.nll, (LABELS, BIAS), False, r"Row array 1 has shape \(30,\).*bias="),
        (FEATURES, (), False, "must be a function"),
    ],
)
def test_a_bad_row_function_is_explained(compute_row_losses, row_arrays, has_aux, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.compute_projected_loss(
            compute_row_losses, FEATURES, KERNEL, *row_arrays, has_aux=has_aux
        )
