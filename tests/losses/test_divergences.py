"""Closed-form KL divergences keep their digits for nearly equal distributions."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnll as jn
from tests import family_catalog

pytestmark = pytest.mark.usefixtures("unoptimized_compilation")


def compute_softmax(logits):
    weights = [mp.exp(logit) for logit in logits]
    return [weight / sum(weights) for weight in weights]


def compute_discrete_kl(q, p):
    return sum(a * mp.log(a / b) for a, b in zip(q, p, strict=True))


def compute_ordinal_probs(loc, first, *log_gaps):
    cuts = np.cumsum([first, *map(mp.exp, log_gaps)])
    return np.diff([0, *(mp.sigmoid(cut - loc) for cut in cuts), 1])


def compute_dirichlet_kl(q, p):
    def compute_log_beta(shapes):
        return sum(map(mp.loggamma, shapes)) - mp.loggamma(sum(shapes))

    cross = sum((a - b) * (mp.digamma(a) - mp.digamma(sum(q))) for a, b in zip(q, p, strict=True))
    return compute_log_beta(p) - compute_log_beta(q) + cross


def compute_gamma_kl(q, p):
    (a, rate), (b, p_rate) = ((mp.exp(shape), mp.exp(shape - mean)) for mean, shape in (q, p))
    by_shape = (a - b) * mp.digamma(a) - mp.loggamma(a) + mp.loggamma(b)
    return by_shape + b * mp.log(rate / p_rate) + a * (p_rate / rate - 1)


def compute_weibull_kl(q, p):
    ratio, shift = mp.exp(p[1] - q[1]), mp.exp(p[1]) * (q[0] - p[0])
    return mp.exp(shift) * mp.gamma(1 + ratio) - 1 - shift - mp.log(ratio) + mp.euler * (ratio - 1)


def compute_von_mises_kl(q, p):
    a, b, angle = mp.exp(q[2]), mp.exp(p[2]), mp.atan2(q[1], q[0]) - mp.atan2(p[1], p[0])
    length = mp.besseli(1, a) / mp.besseli(0, a)
    return mp.log(mp.besseli(0, b) / mp.besseli(0, a)) + length * (a - b * mp.cos(angle))


def compute_normal_kl(q, p):
    return (mp.exp(q[1] - p[1]) - 1 - q[1] + p[1] + (q[0] - p[0]) ** 2 * mp.exp(-p[1])) / 2


def compute_laplace_kl(q, p):
    distance, a, b = abs(q[0] - p[0]), mp.exp(q[1]), mp.exp(p[1])
    return p[1] - q[1] + (a * mp.exp(-distance / a) + distance) / b - 1


def compute_bivariate_kl(q, p):
    def compute_whitening(raw):
        return mp.diag([mp.exp(-raw[2]), mp.exp(-raw[3])]) * mp.matrix([[1, 0], [-raw[4], 1]])

    cross = compute_whitening(p) * compute_whitening(q) ** -1
    z = compute_whitening(p) * (mp.matrix(q[:2]) - mp.matrix(p[:2]))
    return (mp.mnorm(cross, "f") ** 2 + mp.norm(z) ** 2) / 2 - 1 - mp.log(mp.det(cross))


def compute_bernoulli_kl(q, p):
    return compute_discrete_kl(compute_softmax([0, *q]), compute_softmax([0, *p]))


REFERENCES = {
    jn.Categorical(4): lambda *raws: compute_discrete_kl(*map(compute_softmax, raws)),
    jn.Bernoulli(): compute_bernoulli_kl,
    jn.Binomial(7): lambda q, p: 7 * compute_bernoulli_kl(q, p),
    jn.Ordinal(4): lambda q, p: compute_discrete_kl(*(compute_ordinal_probs(*r) for r in (q, p))),
    jn.Dirichlet(3): lambda *raws: compute_dirichlet_kl(*([*map(mp.exp, r)] for r in raws)),
    jn.Beta(): lambda *raws: compute_dirichlet_kl(
        *([mp.exp(r[1]) * share for share in compute_softmax([r[0], 0])] for r in raws)
    ),
    jn.Gamma(): compute_gamma_kl,
    jn.Exponential(): lambda q, p: compute_gamma_kl([*q, 0], [*p, 0]),
    jn.Weibull(): compute_weibull_kl,
    jn.VonMises(): compute_von_mises_kl,
    jn.Normal(): compute_normal_kl,
    jn.LogNormal(): compute_normal_kl,
    jn.Laplace(): compute_laplace_kl,
    jn.Poisson(): lambda q, p: mp.exp(q[0]) * (q[0] - p[0] - 1) + mp.exp(p[0]),
    jn.MultivariateNormal(2): compute_bivariate_kl,
}


def test_every_closed_form_has_a_reference():
    assert {family for family in family_catalog.PLAIN if "kl" in family.offers} == set(REFERENCES)


@pytest.mark.slow
@pytest.mark.parametrize("family", REFERENCES, ids=repr)
def test_kl_keeps_its_digits_at_any_distance(family, dtype, generator):
    distances = np.repeat([1e-6, 1e-4, 1e-2, 0.3, 1.0], 8)[:, None]
    q = (1.5 * generator.normal(size=(len(distances), family.num_outputs))).astype(dtype)
    p = (q + distances * generator.uniform(-1.5, 1.5, q.shape)).astype(dtype)
    with mp.workdps(50):
        rows = ([[*map(mp.mpf, row)] for row in raw.tolist()] for raw in (q, p))
        expected = np.array(list(map(REFERENCES[family], *rows, strict=True)), float)
    found = jn.kl(family(q), family(p))
    assert_allclose(found, expected, rtol=1e-4 if dtype == "float32" else 1e-11, atol=1e-40)
    assert not np.any(jn.kl(family(q), family(q)))


def test_kl_of_categoricals_ignores_a_shift_and_classes_that_are_ruled_out():
    q = np.array([0.5, -1.0, 2.0, -np.inf], np.float32)
    p = q + np.array([8, 8 + 2**-13, 8, 0], np.float32)
    with mp.workdps(50):
        expected = float(REFERENCES[jn.Categorical(4)](q[:3].tolist(), p[:3].tolist()))
    value, gradient = jax.value_and_grad(lambda q: jn.kl(*map(jn.Categorical(4), (q, p))))(q)
    assert_allclose(value, expected, rtol=1e-4)
    assert np.isfinite(gradient).all()
