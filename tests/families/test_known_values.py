"""Values that come with each row, and what a family says of its target."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxnll as jn
from jaxnll.families.catalog import parse_family
from jaxnll.families.combinators.mixture import pool

TRIALS, WINS = np.array([0, 1, 12, 400]), np.array([0, 1, 5, 180])
LOGITS = np.array([0.3, -1.0, 0.2, -0.1], np.float32)
PEER = stats.binom(TRIALS, 1 / (1 + np.exp(-LOGITS.astype(float))))
BINOMIAL, KNOWN = jn.Binomial(jn.KNOWN), {"trials": TRIALS}


def test_trials_per_row_against_scipy():
    def loss(raw):
        return jn.nll(lambda _: raw, None, WINS, BINOMIAL, known=KNOWN, reduction="sum")

    value, gradient = jax.jit(jax.value_and_grad(loss))(LOGITS)
    assert_allclose(value, -PEER.logpmf(WINS).sum(), rtol=1e-5)
    assert_allclose(gradient, PEER.mean() - WINS, rtol=1e-4)
    dist = BINOMIAL(LOGITS, known=KNOWN)
    assert_array_equal(dist.nll(TRIALS + 1), np.inf)
    assert_allclose(dist.cdf(WINS), PEER.cdf(WINS), rtol=1e-4)
    assert_array_equal(dist.quantile(np.array([[0.3], [1]])), [PEER.ppf(0.3), TRIALS])
    assert_allclose(dist[2:].mean(), PEER.mean()[2:], rtol=1e-5)
    assert_allclose(BINOMIAL.of(**dist.params).raw, dist.raw, atol=1e-6)


SCALES = np.array([0.5, 1.0, 2.0, 3.0])
NOISY = jn.Normal(scale=jn.KNOWN)
EACH = -stats.norm.logpdf(SCALES, 0, SCALES)


@pytest.mark.parametrize(
    ("family", "y", "known", "expected"),
    [
        (jn.Normal(scale=jn.KNOWN, link="softplus"), SCALES, {"scale": SCALES}, EACH),
        (jn.Normal(loc=jn.KNOWN, scale=jn.KNOWN), SCALES, {"loc": 0, "scale": SCALES}, EACH),
        (jn.Mixture(NOISY, 2), SCALES, {"scale": SCALES}, EACH),
        (jn.Hurdle(NOISY), SCALES, {"scale": SCALES}, EACH + np.log(2)),
        (jn.Censored(NOISY), np.c_[SCALES, SCALES], {"scale": SCALES}, EACH),
        (jn.Independent(NOISY, 2), np.c_[SCALES, SCALES], {"scale": SCALES}, 2 * EACH),
        (
            jn.Mixture(jn.Independent(NOISY, 2), 2),
            np.c_[SCALES, np.ones(4)],
            {"scale": np.c_[SCALES, np.ones(4)]},
            EACH + EACH[1],
        ),
        (
            jn.Product(a=NOISY, b=NOISY),
            {"a": SCALES, "b": SCALES + 1},
            {"a": {"scale": SCALES}, "b": {"scale": SCALES, "offset": 1}},
            2 * EACH,
        ),
        (
            jn.MultivariateNormal(2, covariance=jn.KNOWN),
            np.c_[SCALES, SCALES],
            {"covariance": SCALES[:, None, None] ** 2 * np.eye(2)},
            2 * EACH,
        ),
        (
            jn.VonMises(loc=jn.KNOWN),
            SCALES,
            {"loc": 2 * SCALES},
            -stats.vonmises.logpdf(SCALES, 1),
        ),
    ],
    ids=lambda value: repr(value) if isinstance(value, jn.Family) else "",
)
def test_any_parameter_can_be_known_however_it_is_wrapped(family, y, known, expected):
    raw = np.zeros((4, family.num_outputs))
    assert_allclose(family.nll(raw, y, known=known), expected, rtol=1e-5)
    family.validate(y, known=known)
    assert len(family.origin(y, known).start) == family.num_outputs == len(family.outputs)
    assert parse_family(repr(family)) == pickle.loads(pickle.dumps(family)) == family


def test_members_pool_with_their_known_values():
    members = BINOMIAL(np.stack([LOGITS, LOGITS]), known={"trials": TRIALS[None]})
    pooled = pool(np.full((2, 4), -np.log(2), np.float32), members)
    assert_allclose(pooled.nll(WINS), -PEER.logpmf(WINS), rtol=1e-5, atol=1e-6)


def test_a_masked_row_may_lack_its_known_value():
    known, where = {"scale": np.array([np.nan, -1, 2, 3])}, np.arange(4) > 1
    gradient = jax.grad(lambda raw: NOISY.nll(raw, SCALES, where, known=known).sum())(np.zeros(4))
    assert_allclose(gradient, [0, 0, -1 / 2, -1 / 3], rtol=1e-5)
    NOISY.validate(SCALES, where, known=known)


def test_a_fit_starts_at_the_success_rate_minus_the_offset():
    start = BINOMIAL.origin(WINS.astype(float), KNOWN | {"offset": np.full(4, 2.0)}).start
    assert_allclose(start, np.log(186 / 227) - 2, atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BINOMIAL.nll(LOGITS, WINS), "needs each row's trials. Pass known={'trials'"),
        (lambda: BINOMIAL(LOGITS), "needs each row's trials"),
        (lambda: jn.Product(a=BINOMIAL)(LOGITS), "known={'a': {'trials'"),
        (lambda: BINOMIAL(LOGITS, known={"trails": TRIALS}), "Did you mean 'trials'"),
        (lambda: jn.Poisson()(LOGITS, known={"mean": 1}), "set to jaxnll.KNOWN"),
        (lambda: jn.Poisson()(LOGITS, offset={"a": 1}), "no part 'a'"),
        (lambda: jn.Poisson()(LOGITS, offset=1, known={"offset": 1}), "twice"),
        (lambda: BINOMIAL(LOGITS, known={"trials": TRIALS[:3]}), r"`trials`.*\(3,\).*\(4,\)"),
        (lambda: NOISY(LOGITS, known={"scale": SCALES - 1}), "'scale'.*-0.5 in row 0.*above 0"),
        (lambda: BINOMIAL.validate(WINS, known={"trials": SCALES}), "0.5 in row 0.*whole"),
        (lambda: BINOMIAL.validate(WINS, known={"trials": 5}), "180 in row 3.*number of trials"),
    ],
)
def test_invalid_known_values_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_target_metadata():
    kinds = {
        jn.Hurdle(jn.Gamma()): ("number", (), (0.0,)),
        jn.Binomial(3): ("count", (), ()),
        jn.Independent(jn.Ordinal(3), (2, 4)): ("class", (2, 4), ()),
        jn.Mixture(jn.VonMises(), 2): ("angle", (), ()),
        jn.PlackettLuce(3): ("ranking", (3,), ()),
        jn.Mixture(jn.Censored(jn.Weibull()), 2): ("range", (2,), ()),
    }
    for family, expected in kinds.items():
        assert (family.target.kind, family.target.shape, family.target.atoms) == expected
    parts = jn.Independent(jn.Product(a=jn.Categorical(3), b=jn.Ordinal(3)), 2).target.parts
    assert [(part.shape, part.ordered) for part in parts.values()] == [((2,), False), ((2,), True)]
