"""`fit_linear` against statsmodels, on the data that it ships."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.training import linear

at_import = np.random.default_rng(0)


def assert_matches(found, output, peer):
    count = len(found.coefficients[output])
    assert_allclose(
        list(found.coefficients[output].values()), peer.params[:count], rtol=1e-4, atol=1e-6
    )
    assert_allclose(list(found.standard_errors[output].values()), peer.bse[:count], rtol=1e-3)
    assert_allclose(found.log_likelihood, peer.llf, atol=1e-4)


@pytest.mark.slow
def test_counts_of_doctor_visits():
    data = sm.datasets.randhie.load_pandas()
    found = jn.fit_linear(data.exog, data.endog, jn.Poisson())
    peer = sm.Poisson(data.endog, sm.add_constant(data.exog)).fit(disp=0)
    assert_matches(found, "log mean", peer)
    assert_allclose(found.aic, peer.aic)
    assert_allclose(found.predict(data.exog).mean(), peer.predict(), rtol=1e-4)
    wider = jn.fit_linear(data.exog, data.endog, jn.NegativeBinomial(), shared="concentration")
    assert_allclose(
        [found.log_likelihood, wider.log_likelihood], [-62419.589, -43383.662], atol=0.01
    )
    assert not jax.config.jax_enable_x64
    assert "lncoins" in found.summary()


def test_classes_with_a_factor():
    data = sm.datasets.anes96.load_pandas().data
    x = pd.DataFrame({"age": data.age, "school": data.educ.clip(3, 5).astype(int).astype(str)})
    design, y = (
        sm.add_constant(pd.get_dummies(x, drop_first=True, dtype=float)),
        (data.PID // 3).to_numpy(int),
    )
    found, peer = jn.fit_linear(x, y, jn.Categorical(3)), sm.MNLogit(y, design).fit(disp=0)
    assert list(found.coefficients["logit probs[2]"]) == [
        "intercept",
        "age",
        "school=4",
        "school=5",
    ]
    assert_allclose(list(found.coefficients["logit probs[2]"].values()), peer.params[1], rtol=1e-4)
    assert_allclose(list(found.standard_errors["logit probs[2]"].values()), peer.bse[1], rtol=1e-3)
    assert_allclose(found.aic, peer.aic)


def test_ordered_grades_with_frequency_weights():
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    data = sm.datasets.anes96.load_pandas().data[["PID", "selfLR"]]
    cells = data.value_counts().reset_index()
    found = jn.fit_linear(
        cells[["selfLR"]], cells.PID, jn.Ordinal(7), shared="cutpoints", weights=cells["count"]
    )
    peer = OrderedModel(data.PID, data[["selfLR"]], distr="logit").fit(
        method="bfgs", disp=0, gtol=1e-7
    )
    assert_allclose(found.log_likelihood, peer.llf, atol=1e-4)
    assert_allclose(found.standard_errors["loc"]["selfLR"], peer.bse.iloc[0], rtol=1e-3)


def test_each_parameter_can_have_its_own_columns(generator):
    x = generator.normal(size=(4000, 2)) * [100, 1] + [5000, 0]
    y = generator.normal(3 + 0.02 * x[:, 0], np.exp(0.4 * x[:, 1]))
    found = jn.fit_linear(x, y, jn.Normal(), columns={"loc": [0], "scale": [1]})
    assert found.num_parameters == 4
    for output, term, value in [
        ("loc", "intercept", 3),
        ("loc", "x0", 0.02),
        ("log variance", "x1", 0.8),
    ]:
        assert (
            abs(found.coefficients[output][term] - value) < 3 * found.standard_errors[output][term]
        )


X = at_import.normal(size=(60, 2))


@pytest.mark.slow
def test_families_with_a_kink_or_a_redundant_scale(generator):
    y = X[:, 0] + generator.laplace(size=60)
    found = jn.fit_linear(X, y, jn.Laplace(), shared="scale")
    peer = sm.QuantReg(y, sm.add_constant(X)).fit(0.5, p_tol=1e-9)
    assert_allclose(
        found.log_likelihood, -60 * (1 + np.log(2 * np.abs(peer.resid).mean())), atol=1e-2
    )
    assert all(0.03 < error < 0.5 for error in found.standard_errors["loc"].values())
    with pytest.raises(ValueError, match="need the Hessian"):
        jn.fit_linear(X, y, jn.Laplace(), shared="scale", covariance="robust")
    angles = generator.vonmises(np.arctan2(X[:, 0], 1 + X[:, 1] / 3), 9)
    found = jn.fit_linear(X, angles, jn.VonMises(), shared="concentration")
    assert found.num_parameters == 6
    assert 6 < found.predict(X).params["concentration"][0] < 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "y", "family", "message"),
    [
        (X, X[:, 0] > 0, jn.Bernoulli(), "x0.*separable"),
        (
            np.c_[X[:, 0], np.arange(60) < 5],
            (np.arange(60) < 5) | (X[:, 1] > 0),
            jn.Bernoulli(),
            "x1.*separable",
        ),
        (np.c_[X, X.sum(1)], X[::-1, 0], jn.Normal(), r"\['x0', 'x1', 'x2'\] are collinear"),
        (None, np.r_[np.zeros(30), 3 + X[:30, 0]], jn.Mixture(jn.Normal(), 2), "collapses"),
    ],
    ids=["separable", "partly separable", "collinear", "collapsing"],
)
def test_no_optimum_is_reported(x, y, family, message):
    with pytest.raises(ValueError, match=message):
        jn.fit_linear(x, y, family)


def test_known_trials_and_text_labels(generator):
    trials = generator.integers(1, 30, 60)
    wins = generator.binomial(trials, 1 / (1 + np.exp(-X[:, 0])))
    found = jn.fit_linear(X, wins, jn.Binomial(jn.KNOWN), known={"trials": trials})
    peer = sm.GLM(np.c_[wins, trials - wins], sm.add_constant(X), sm.families.Binomial()).fit()
    assert_matches(found, "logit probs", peer)
    assert_allclose(found.predict(X, known={"trials": 10}).mean(), 10 * peer.predict(), rtol=1e-4)
    assert jn.fit_linear(X, np.where(wins % 2, "b", "a"), jn.Bernoulli()).classes == ["a", "b"]


def test_it_runs_on_the_first_cpu_whatever_the_default_device(monkeypatch):
    def spy(*arguments):
        results = maximise(*arguments)
        used.extend(results[0].devices())
        return results

    used, maximise = [], linear._minimize_loss
    monkeypatch.setattr(linear, "_minimize_loss", spy)
    with jax.default_device(jax.devices()[1]):
        found = jn.fit_linear(
            {"[red]x": X[:, 0], "b": X[:, 1]}, X[:, 0] > X[::-1, 1], jn.Bernoulli()
        )
    assert used == jax.devices("cpu")[:1]
    assert found.summary().splitlines()[3].split()[:3] == ["logit", "probs", "[red]x"]


def test_masked_targets_are_missing_and_a_name_cannot_hide_the_intercept():
    y = np.ma.masked_equal([1.0, 3, -999], -999)
    assert_allclose(jn.fit_linear(None, y, jn.Normal()).coefficients["loc"]["intercept"], 2)
    with pytest.raises(ValueError, match="Rename the column 'intercept'"):
        jn.fit_linear({"intercept": X[:, 0]}, X[:, 1], jn.Normal())


@pytest.mark.slow
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "cluster"])
@pytest.mark.parametrize("name", ["least squares", "Poisson", "negative binomial"])
def test_covariances_match_statsmodels(name, cov_type, generator):
    x = generator.normal(size=(300, 2)) * [10, 1] + [50, 0]
    groups, design = generator.integers(0, 25, 300), sm.add_constant(x)
    y = generator.poisson(np.exp(0.02 * x[:, 0] + 0.3 * x[:, 1] + np.sin(groups)))
    peer_options = {"cov_type": cov_type}
    if cov_type == "cluster":
        peer_options["cov_kwds"] = {"groups": groups}
    newton = {"method": "newton", "tol": 1e-12, "disp": 0, **peer_options}
    if name == "least squares":
        family, shared, peer = jn.Normal(), "scale", sm.OLS(y, design).fit(**peer_options)
    elif name == "Poisson":
        family, shared, peer = jn.Poisson(), (), sm.Poisson(y, design).fit(**newton)
    else:
        model = sm.NegativeBinomial(y, design)
        family, shared = jn.NegativeBinomial(), "concentration"
        peer = model.fit(model.fit(disp=0).params, **newton)
    options = {"nonrobust": {}, "HC0": {"covariance": "robust"}, "cluster": {"groups": groups}}
    line = jn.fit_linear(x, y, family, shared=shared, **options[cov_type])
    expected = peer.cov_params()[:3, :3]
    if (name, cov_type) == ("least squares", "nonrobust"):
        # The maximum-likelihood variance divides by N, and that of least squares by N - K.
        expected *= 297 / 300
    assert_allclose(line.covariance[:3, :3], expected, rtol=1e-6)
    errors = [line.standard_errors[output][term] for output, term in line.labels]
    assert_allclose(np.square(errors), np.diag(line.covariance))
    assert [term for _, term in line.labels[:3]] == ["intercept", "x0", "x1"]


@pytest.mark.slow
def test_robust_weights_are_repeated_rows_and_missing_targets_leave_their_groups(generator):
    y, counts = generator.poisson(3, 60).astype(float), generator.integers(1, 4, 60)
    groups = np.array(list("abcdef") * 10, object)
    y[groups == "f"] = np.nan
    index = np.repeat(np.arange(60), counts * (groups != "f"))
    for options in ({"covariance": "robust"}, {"groups": groups}):
        line = jn.fit_linear(X, y, jn.Poisson(), weights=counts, **options)
        cluster = {"cov_kwds": {"groups": index % 6}, "cov_type": "cluster"}
        peer = sm.Poisson(y[index], sm.add_constant(X[index])).fit(
            disp=0, **(cluster if "groups" in options else {"cov_type": "HC0"})
        )
        assert_allclose(line.covariance, peer.cov_params(), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": "robst"}, "Did you mean 'robust'"),
        ({"groups": np.zeros(59)}, r"groups has shape \(59,\)"),
        ({"groups": np.zeros(60)}, "at least 2 clusters"),
        ({"groups": [None, *"a" * 30, *"b" * 29]}, "missing label None"),
    ],
)
def test_invalid_covariance_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jn.fit_linear(X, X[::-1, 0], jn.Normal(), **options)


@pytest.mark.slow
def test_likelihood_ratio_matches_statsmodels(generator):
    y = X @ [1, 0.3] + generator.normal(size=60)
    smaller, larger = (jn.fit_linear(x, y, jn.Normal(), shared="scale") for x in (X[:, :1], X))
    peers = [sm.OLS(y, sm.add_constant(x)).fit() for x in (X[:, :1], X)]
    result = jn.compare_likelihoods(smaller, larger)
    actual = result.statistic, result.p_value, result.degrees_of_freedom
    assert_allclose(actual, peers[1].compare_lr_test(peers[0]), rtol=1e-6)
    with pytest.raises(ValueError, match="smaller has 4 parameters and larger has 3"):
        jn.compare_likelihoods(larger, smaller)
    with pytest.raises(ValueError, match="different targets"):
        jn.compare_likelihoods(smaller, jn.fit_linear(X, y + 1, jn.Normal(), shared="scale"))
    with pytest.raises(ValueError, match="not nested"):
        jn.compare_likelihoods(smaller, jn.fit_linear(X[::-1], y, jn.Normal(), shared="scale"))
