"""A shift and a scale that are known for each row, against SciPy and a fixed `Affine`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxnll as jn
from jaxnll.families.catalog import parse_family

KEY = jax.random.key(0)
Affine = jn.bijections.Affine
SHIFT, SCALE = np.array([-3.0, 0.5, 1000.0]), np.array([0.1, 2.0, 50.0])
KNOWN_VALUES = {"affine_shift": SHIFT, "affine_scale": SCALE}


def standardize(base):
    return jn.Transformed(base, Affine(jn.KNOWN, jn.KNOWN))


def create_raw(family):
    return 0.4 * np.random.default_rng(0).normal(size=(3, family.num_outputs))


@pytest.mark.slow
def test_methods_match_scipy(float64):
    dist = standardize(jn.Gamma()).of(mean=3.0, concentration=2.0, **KNOWN_VALUES)
    expected = stats.gamma(2.0, loc=SHIFT, scale=1.5 * SCALE)
    y, below = expected.ppf([0.1, 0.5, 0.999]), SHIFT - 1
    assert_allclose(dist.log_prob(y), expected.logpdf(y))
    assert_allclose(dist.cdf(y), expected.cdf(y))
    assert_allclose(dist.log_sf(y), expected.logsf(y))
    assert_allclose(dist.hazard(y), expected.pdf(y) / expected.sf(y))
    assert_allclose(dist.interval(0.9), expected.interval(0.9))
    assert_allclose(dist.quantile(np.array([[0.0], [1.0]])), expected.support())
    assert_allclose((dist.mean(), dist.variance()), expected.stats())
    assert_allclose(dist.mode(), SHIFT + 1.5 * SCALE)
    assert_allclose(dist.entropy(), expected.entropy())
    assert_array_equal([dist.nll(below), dist.cdf(below)], [[np.inf] * 3, [0] * 3])
    assert_allclose(dist.crps(below) - dist.crps(SHIFT), 1)
    assert_array_equal(dist.params["affine_scale"], SCALE)
    draws, log_probs = dist.sample_and_log_prob(KEY, 1000)
    assert_allclose(log_probs, expected.logpdf(draws), rtol=1e-7, atol=1e-9)
    assert stats.kstest(expected.cdf(dist.sample(KEY, 1000)).ravel(), "uniform").pvalue > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "shift", "scale"),
    [
        (jn.Exponential(), jn.KNOWN, -2.0),
        (jn.Hurdle(jn.Exponential()), 0.0, jn.KNOWN),
    ],
    ids=str,
)
def test_one_known_value_equals_fixed_affine(float64, base, shift, scale):
    family, raw = jn.Transformed(base, Affine(shift, scale)), create_raw(base)
    fixed = jn.Transformed(base, Affine(*(1.5 if v is jn.KNOWN else v for v in (shift, scale))))
    dist, expected = family(raw, known=dict.fromkeys(family.known_names, 1.5)), fixed(raw)
    y = np.array([0.0, 1.2, 4.0])
    for method in ("nll", "cdf", "crps"):
        assert_allclose(getattr(dist, method)(y), getattr(expected, method)(y))
    for method in ("median", "mean", "variance", "entropy"):
        assert_allclose(getattr(dist, method)(), getattr(expected, method)())


@pytest.mark.slow
def test_contract_holds():
    known = {"affine_shift": 4.0, "affine_scale": 0.3}
    jn.testing.check_family(standardize(jn.Normal()), known=known)


def test_combinators_pass_known_values_down(float64):
    shifts, y = SHIFT[:, None] + [0, 1], SHIFT + SCALE
    member = standardize(jn.Normal(scale=1.0))
    family = jn.Product(pair=jn.Independent(member, 2), mixed=jn.Mixture(member, 2))
    raw = create_raw(family)
    known = {"pair": {"affine_shift": shifts, "affine_scale": SCALE}, "mixed": KNOWN_VALUES}
    pair = stats.norm(shifts + SCALE[:, None] * raw[:, :2], SCALE[:, None])
    components = stats.norm(SHIFT[:, None] + SCALE[:, None] * raw[:, 4:], SCALE[:, None])
    weights = np.asarray(jax.nn.softmax(raw[:, 2:4]))
    expected = -pair.logpdf(y[:, None]).sum(1) - np.log(
        (weights * components.pdf(y[:, None])).sum(1)
    )
    assert_allclose(family.nll(raw, {"pair": np.c_[y, y], "mixed": y}, known=known), expected)
    means = family(raw, known=known).mean()
    assert_allclose(means["pair"], pair.mean())
    assert_allclose(means["mixed"], (weights * components.mean()).sum(1))


def test_gradients_reach_known_values_and_skip_masked_rows(float64):
    family, y = standardize(jn.Normal(scale=1.0)), np.array([1.0, 2.0, np.nan])

    def compute_loss(raw, known):
        return family.nll(raw, y, ~np.isnan(y), known=known).sum()

    known = {"affine_shift": SHIFT, "affine_scale": np.array([0.1, 2.0, np.nan])}
    by_raw, by_known = jax.grad(compute_loss, (0, 1))(np.zeros(3), known)
    z = (y - SHIFT) / SCALE
    assert_allclose(by_raw, np.nan_to_num(-z))
    assert_allclose(by_known["affine_scale"], np.nan_to_num((1 - z**2) / SCALE))


@pytest.mark.slow
def test_draws_stay_inside_each_rows_support():
    dist = standardize(jn.Gamma()).of(mean=1.0, concentration=0.05, **KNOWN_VALUES)
    assert np.isfinite(dist.nll(dist.sample(KEY, 50))).all()


@pytest.mark.slow
def test_kl_between_different_shifts_is_an_estimate():
    q, p = (
        standardize(jn.Normal()).of(loc=0.0, scale=1.0, affine_shift=shift, affine_scale=2.0)
        for shift in (0.0, 2.0)
    )
    with pytest.raises(NotImplementedError, match="key="):
        jn.kl(q, p)
    assert_allclose(jn.kl(q, p, key=KEY, samples=20_000), 0.5, atol=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: standardize(jn.Poisson()), r"base=Poisson\(\) is discrete.*`offset`"),
        (lambda: standardize(jn.Hurdle(jn.Gamma())), "put Hurdle outside"),
        (lambda: Affine(scale=SCALE), "scale=jaxnll.KNOWN"),
        (lambda: standardize(jn.Normal())(np.zeros(2)), "needs each row's affine_scale"),
        (
            lambda: standardize(jn.Normal())(
                np.zeros((3, 2)), known=KNOWN_VALUES | {"affine_scale": SHIFT}
            ),
            r"known\['affine_scale'\].* -3 in row 0.*above 0",
        ),
        (
            lambda: standardize(jn.Normal(scale=1.0)).of(
                loc=0.0, affine_shift=0.0, affine_scale=0.0
            ),
            "affine_scale must be finite and above 0, not 0.0",
        ),
        (
            lambda: standardize(jn.Gamma()).validate([1.0, 0.5, 2000.0], known=KNOWN_VALUES),
            "0.5 in row 1.*shift plus its scale times a value that is above 0",
        ),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_parser_reads_known_affine():
    family = standardize(jn.Normal())
    assert parse_family(repr(family)) == family
    assert parse_family("transformed(normal, affine(known, known))") == family
    assert parse_family("transformed(normal, affine)", known=list(KNOWN_VALUES)) == family
    parsed = parse_family("transformed(normal, affine(2))", known=["scale"])
    assert parsed == jn.Transformed(jn.Normal(scale=jn.KNOWN), Affine(2))


@pytest.mark.slow
def test_fit_recovers_standardized_target(generator, tmp_path):
    x, scale = generator.uniform(-1, 1, 600), 10 ** generator.uniform(-2, 3, 600)
    known = {"affine_shift": 5 * scale + 100, "affine_scale": scale}
    truth = stats.norm(known["affine_shift"] + scale * x, 0.2 * scale)
    y = truth.rvs(random_state=generator)
    model = jn.fit(x, y, standardize(jn.Normal()), known=known, quick=True)
    model.save(tmp_path / "model.safetensors")
    dist = jn.load(tmp_path / "model.safetensors").predict(x, known=known)
    assert_array_equal(dist.raw, model.predict(x, known=known).raw)
    scores = jn.evaluate(dist, y)
    assert abs(scores["nll"] + truth.logpdf(y).mean()) < 0.05
    assert abs(scores["coverage_90"] - 0.9) < 0.04
