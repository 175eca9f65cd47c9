"""Every combinator around every other: the loss, the predictions, `evaluate` and saving."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn
from jaxnll.families.catalog import EXAMPLES, parse_family
from jaxnll.families.combinators.mixture import pool

pytestmark = pytest.mark.usefixtures("unoptimized_compilation")

WRAP = {
    "Mixture": lambda base: jn.Mixture(base, 2),
    "Hurdle": jn.Hurdle,
    "ZeroInflated": jn.ZeroInflated,
    "Transformed": lambda base: jn.Transformed(base, jn.bijections.Affine(0, -2)),
    "Truncated": lambda base: jn.Truncated(base, low=-2),
    "Discretized": lambda base: jn.Discretized(base, low=-3, high=4),
    "Censored": jn.Censored,
    "Independent": lambda base: jn.Independent(base, 2),
    "Product": lambda base: jn.Product(part=base),
}
PAIRS = list(itertools.product(WRAP, WRAP))
OF_ONE_NUMBER = {"Hurdle", "ZeroInflated", "Transformed", "Truncated", "Discretized", "Censored"}
REFUSED = [
    (outer, inner)
    for outer, inner in PAIRS
    if (outer in OF_ONE_NUMBER and inner in ("Censored", "Independent", "Product"))
    or {outer, inner} <= {"Hurdle", "ZeroInflated"}
]
CROSSED = {
    f"{outer}-{inner}": WRAP[outer](WRAP[inner](jn.Logistic()))
    for outer, inner in PAIRS
    if (outer, inner) not in REFUSED
}
QUICK = ["Mixture-Censored"]
ROWS = 2048


def test_every_combinator_is_nested():
    plain = jn.Parametric
    assert set(WRAP) == {type(f).__name__ for f in EXAMPLES if not isinstance(f, plain)}


def test_invalid_pairs_raise():
    for outer, inner in REFUSED:
        with pytest.raises(ValueError, match=f"{outer} needs a"):
            WRAP[outer](WRAP[inner](jn.Logistic()))


def test_every_pair_is_read_back_from_its_name():
    for family in CROSSED.values():
        assert parse_family(repr(family)) == family
        assert len(family.outputs) == family.num_outputs


@jax.jit
def draws_and_gradients(dist):
    y = dist.sample(jax.random.key(0))
    losses, pull_back = jax.vjp(lambda raw: dist.family.nll(raw, y), dist.raw)
    return y, losses, pull_back(np.ones(ROWS, "float32"))[0]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CROSSED]
)
def test_a_pairs_own_draws_agree_with_its_loss_and_its_predictions(name):
    family = CROSSED[name]
    row = 0.4 * np.random.default_rng(0).normal(size=family.num_outputs)
    dist = family(np.tile(row, (ROWS, 1)))
    y, losses, gradients = jax.device_get(draws_and_gradients(dist))
    family.validate(y)
    # At the true parameters the gradient averages 0, which holds only if the density is normalised.
    assert (np.abs(gradients.mean(0)) <= 4.5 * gradients.std(0) / ROWS**0.5 + 1e-6).all()

    scores = jn.evaluate(dist, y)
    assert_allclose(scores["nll"], losses.mean(), rtol=1e-5)
    while "parts" in scores:
        scores, y = scores["parts"]["part"], y["part"]
    if "Censored" in name:
        assert 0 < scores["brier"] < 0.3
    else:
        assert_allclose([scores["coverage_50"], scores["coverage_90"]], [0.5, 0.9], atol=0.04)
        assert abs(scores["bias"]) < 4.5 * y.std() / ROWS**0.5
        assert_allclose(scores["crps"], np.abs(y - np.roll(y, 1, 0)).mean() / 2, rtol=0.1)

    # The other predictions are only traced here. They have tests of their own.
    def others(dist):
        members = dist.broadcast_to((2, ROWS))
        pooled = pool(np.full(members.shape, -np.log(2), "float32"), members)
        return dist.mode(), pooled.median(), dist.sample_and_log_prob(jax.random.key(0))[1]

    assert {leaf.shape[0] for leaf in jax.tree.leaves(jax.eval_shape(others, dist))} == {ROWS}


@pytest.mark.slow
def test_every_pair_is_fitted_saved_and_loaded(tmp_path):
    family, x = jn.Product(**CROSSED), np.linspace(0, 1, 40)

    def values(target):
        if target.parts:
            return {name: values(part) for name, part in target.parts.items()}
        column = 2.0 * (np.arange(40) % 3 - 1)
        return np.broadcast_to(column.reshape(-1, *[1] * len(target.shape)), (40, *target.shape))

    brief = {"members": 1, "steps": 2, "validation": 0, "beta": 0}
    model = jn.fit(x, values(family.target), family, network=jn.MLP((4,)), **brief)
    model.save(tmp_path / "model.safetensors")
    before, after = (m.predict(x) for m in (model, jn.load(tmp_path / "model.safetensors")))
    assert after.family == family
    assert np.isfinite(after.raw).all()
    assert_array_equal(after.raw, before.raw)
