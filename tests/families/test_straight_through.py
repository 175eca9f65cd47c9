"""One-hot draws have the values of `sample` and the gradient of the class probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn

KEY = jax.random.key(0)


def compute_binary_probs(raw):
    return jax.nn.sigmoid(jnp.concatenate([-raw, raw], -1))


def compute_ordinal_probs(raw):
    loc, first, log_gap = jnp.unstack(raw, axis=-1)
    low, high = (jax.nn.sigmoid(cut - loc) for cut in (first, first + jnp.exp(log_gap)))
    return jnp.stack([low, high - low, 1 - high], -1)


def compute_part_probs(raw):
    pixels = jax.nn.softmax(raw[..., 1:].reshape(-1, 2, 3))
    return {"flag": compute_binary_probs(raw[..., :1]), "pixels": pixels}


def compute_mixture_probs(raw):
    weights = jax.nn.softmax(raw[..., :2])
    return (weights[..., None] * compute_binary_probs(raw[..., 2:, None])).sum(-2)


PARTS = jn.Product(flag=jn.Bernoulli(), pixels=jn.Independent(jn.Categorical(3), 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "compute_probs"),
    [
        (jn.Ordinal(3), compute_ordinal_probs),
        (PARTS, compute_part_probs),
        (jn.Mixture(jn.Bernoulli(), 2), compute_mixture_probs),
    ],
    ids=["ordinal", "parts", "mixture"],
)
def test_values_and_gradient(family, compute_probs, generator):
    raw = generator.normal(size=(5, family.num_outputs)).astype(np.float32)

    def draw(raw):
        return family(raw).sample_straight_through(KEY)

    def assert_one_hot(one_hot, classes):
        assert_array_equal(one_hot, np.eye(one_hot.shape[-1])[np.asarray(classes, int)])

    jax.tree.map(assert_one_hot, draw(raw), family(raw).sample(KEY))
    actual, expected = (jax.jit(jax.jacrev(function))(raw) for function in (draw, compute_probs))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), actual, expected)


def test_excluded_class_has_zero_gradient():
    def compute_mean(raw):
        return jn.Categorical(3)(raw).sample_straight_through(KEY, 4).mean(0)

    jacobian = jax.jit(jax.jacrev(compute_mean))(np.array([0, 0, -np.inf], np.float32))
    assert_allclose(jacobian, [[0.25, -0.25, 0], [-0.25, 0.25, 0], [0, 0, 0]], atol=1e-6)


def test_family_without_classes_raises():
    dist = jn.Product(flag=jn.Bernoulli(), size=jn.Exponential())(np.zeros(2))
    with pytest.raises(NotImplementedError, match=r"Exponential\(\) has no classes.*`sample`"):
        dist.sample_straight_through(KEY)
