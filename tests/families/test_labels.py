"""A prediction keeps its class labels, and they cause no compilation."""

import pickle

import jax
import numpy as np
import pytest

import jaxnll as jn
from jaxnll.inference.ensembles import mix_ensemble

LABELS = ["cat", "dog", "fox"]


def create_prediction(labels, *batch_shape):
    raw = np.random.default_rng(0).normal(size=(*batch_shape, 3)).astype(np.float32)
    return jn.Distribution(jn.Categorical(3), jax.device_put(raw), labels)


@pytest.mark.parametrize(
    "transform",
    [
        lambda dist: dist[1:],
        lambda dist: dist[0, np.array([2, 0])],
        lambda dist: dist.broadcast_to((3, 2, 4)),
        lambda dist: pickle.loads(pickle.dumps(dist)),
        lambda dist: mix_ensemble(dist[:1]),
        mix_ensemble,
        jax.jit(lambda dist: dist[0]),
        jax.vmap(lambda dist: dist),
    ],
)
def test_labels_survive(transform):
    for labels in (LABELS, [0, 1, 2], [False, True, 2], None):
        assert repr(transform(create_prediction(labels, 2, 4)).classes) == repr(labels)


def test_part_has_its_own_labels():
    dist = jn.Product(animal=jn.Categorical(3), size=jn.Exponential())(np.zeros((5, 4)))
    dist.classes = {"animal": LABELS}
    assert dist[1:]["animal"].classes == LABELS
    assert jax.jit(lambda dist: dist["animal"])(dist).classes == LABELS
    assert dist["size"].classes is None


@pytest.mark.slow
def test_other_labels_compile_nothing(compilations):
    def call_methods(labels):
        dist, y = create_prediction(labels, 6), np.array([0, 1, 2, 2, 1, 0])
        dist.nll(y), dist.mode(), dist.entropy(), dist.cdf(y), dist.decide(), dist.params
        dist.sample(jax.random.key(0)), jn.kl(dist, dist[0]), dist[0].mode(), dist[0].cdf(1)
        mix_ensemble(dist)
        return jn.evaluate(dist[2:], np.array(labels)[y[2:]])

    expected = call_methods(LABELS)
    assert compilations
    compilations.clear()
    assert call_methods(["red", "green", "blue"]) == expected
    assert compilations == []
