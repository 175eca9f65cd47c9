"""`approximate_posterior` against statsmodels and conjugate Bayesian regression."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from flax import nnx
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxnll as jn

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(60, 3)).astype(np.float32)
Y = (X @ [1.0, -2.0, 0.5] + GENERATOR.normal(size=60)).astype(np.float32)
UNIT_NORMAL = jn.Normal(scale=1.0)


def apply_linear(coefficients, x):
    return x @ coefficients


def fit_ridge(precision, x=X):
    """The exact posterior's mean and covariance, for noise of variance 1."""
    covariance = np.linalg.inv(x.T.astype(float) @ x + precision * np.eye(x.shape[1]))
    return (covariance @ x.T @ Y).astype(np.float32), covariance


def approximate_linear(coefficients, x=X, y=Y, family=UNIT_NORMAL, **options):
    return jn.approximate_posterior(coefficients, x, y, family, apply=apply_linear, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Poisson", "Binomial", "NegativeBinomial"])
def test_glm_standard_errors_equal_statsmodels(name, dtype, generator):
    design = sm.add_constant(generator.normal(size=(1500, 2)) * [1, 50] + [0, 200])
    trials, weights = generator.integers(5, 30, 1500), generator.integers(0, 3, 1500)
    y = generator.binomial(trials, stats.logistic.cdf(design[:, 1]))
    if name == "Binomial":
        family, rows = jn.Binomial(jn.KNOWN), {"known": {"trials": trials}}
        model = sm.GLM(np.c_[y, trials - y], design, sm.families.Binomial(), freq_weights=weights)
    else:
        family = jn.Poisson() if name == "Poisson" else jn.NegativeBinomial(concentration=2.0)
        peer_family = (
            sm.families.Poisson() if name == "Poisson" else sm.families.NegativeBinomial(alpha=0.5)
        )
        rows = {"offset": np.log(trials)}
        model = sm.GLM(y, design, peer_family, freq_weights=weights, **rows)
    peer = model.fit(tol=1e-13)
    posterior = approximate_linear(
        peer.params, design, y, family, weights=weights, prior_precision=0, **rows
    )
    assert_allclose(posterior.standard_errors, peer.bse, rtol=2e-5 if dtype == "float32" else 1e-6)


@pytest.mark.slow
def test_linear_regression_is_exact():
    mean, covariance = fit_ridge(2.0)
    posterior = approximate_linear(mean, prior_precision=2.0)
    assert_allclose(posterior.standard_errors, np.sqrt(np.diag(covariance)), rtol=1e-5)
    evidence = stats.multivariate_normal.logpdf(Y, cov=np.eye(60) + X.astype(float) @ X.T / 2)
    assert_allclose(posterior.log_evidence, evidence, rtol=1e-5)
    x = 5 * X[:4]
    expected = stats.norm(x @ mean, np.sqrt(1 + np.einsum("ri,ij,rj->r", x, covariance, x)))
    for dist in (posterior.predict(x), jax.jit(lambda p, x: p.predict(x))(posterior, x)):
        assert_allclose(dist.variance(), expected.var(), rtol=1e-4)
        assert_allclose(dist.cdf(expected.ppf(0.9)), 0.9, atol=2e-3)


def test_the_default_prior_maximises_the_evidence():
    mean = fit_ridge(1.0)[0]

    def compute_loss(log_precision):
        return -approximate_linear(mean, prior_precision=np.exp(log_precision)).log_evidence

    expected = np.exp(optimize.minimize_scalar(compute_loss, bounds=(-5, 5)).x)
    assert_allclose(approximate_linear(mean).prior_precision, expected, rtol=1e-3)


@pytest.mark.slow
def test_batches_and_masks_equal_arrays_of_the_kept_rows():
    mean, is_kept = fit_ridge(1.0)[0], np.arange(60) % 3 > 0
    x, y = np.where(is_kept[:, None], X, np.nan), np.where(is_kept, Y, np.nan)
    batches = [{"x": x[s], "y": y[s], "where": is_kept[s]} for s in np.split(np.arange(60), [25])]
    actual = approximate_linear(mean, lambda: iter(batches), None)
    expected = approximate_linear(mean, X[is_kept], Y[is_kept])
    assert_allclose(actual.standard_errors, expected.standard_errors, rtol=1e-5)
    assert_allclose(actual.log_evidence, expected.log_evidence, rtol=1e-5)


@pytest.mark.slow
def test_masks_by_output_and_sequences():
    x = X.reshape(20, 3, 3)
    where = np.stack([np.ones((20, 3), bool), x[..., 0] > 0], -1)
    family, y = jn.Independent(UNIT_NORMAL, 2), np.where(where, 0, np.nan)
    posterior = approximate_linear(np.zeros((3, 2)), x, y, family, where=where, prior_precision=1)
    for output, rows in enumerate([X, X[X[:, 0] > 0]]):
        expected = np.sqrt(np.diag(np.linalg.inv(rows.T @ rows + np.eye(3))))
        assert_allclose(posterior.standard_errors[:, output], expected, rtol=1e-5)
    assert posterior.predict(x[:1, :2]).shape == (1, 2)


@pytest.mark.slow
def test_censored_rows_count_for_less(generator):
    times = generator.exponential(size=4000)
    is_event, times = times < 0.3, np.minimum(times, 0.3)
    y = np.c_[times, np.where(is_event, times, np.inf)]
    log_mean = np.log([times.sum() / is_event.sum()])
    family = jn.Censored(jn.Exponential())
    posterior = approximate_linear(log_mean, np.ones((4000, 1)), y, family, prior_precision=0)
    assert_allclose(posterior.standard_errors, is_event.sum() ** -0.5, rtol=0.03)


@pytest.mark.slow
def test_a_low_rank_is_exact_if_it_covers_the_data_and_else_a_lower_bound(generator):
    x = (X @ generator.normal(size=(3, 40))).astype(np.float32)
    mean, covariance = fit_ridge(2.0, x)
    posterior = approximate_linear(mean, x, prior_precision=2.0, rank=5)
    assert_allclose(posterior.standard_errors, np.sqrt(np.diag(covariance)), rtol=1e-3)
    evidence = stats.multivariate_normal.logpdf(Y, cov=np.eye(60) + x.astype(float) @ x.T / 2)
    assert_allclose(posterior.log_evidence, evidence, rtol=1e-4)
    queries = np.r_[x[:2], np.eye(40)[:2]]
    variances = np.var(posterior.predict_components(queries, component_count=4000).raw[..., 0], 0)
    assert_allclose(variances, np.einsum("ri,ij,rj->r", queries, covariance, queries), rtol=0.1)

    x = (generator.normal(size=(60, 40)) * 0.7 ** np.arange(40)).astype(np.float32)
    mean, covariance = fit_ridge(2.0, x)
    errors = approximate_linear(mean, x, prior_precision=2.0, rank=5).standard_errors
    assert (errors < 1.01 * np.sqrt(np.diag(covariance))).all()
    assert_allclose(errors[:2], np.sqrt(np.diag(covariance))[:2], rtol=0.1)


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        features = jnp.tanh(nn.Dense(16)(x))
        return nn.Dense(1)(features)


@pytest.mark.slow
def test_intervals_widen_away_from_the_data_and_a_last_layer_is_a_regression(generator):
    x = np.r_[np.linspace(-2, -1, 30), np.linspace(1, 2, 30)][:, None].astype(np.float32)
    y = np.sin(2 * x[:, 0]) + generator.normal(0, 0.1, 60).astype(np.float32)
    module, family, optimizer = Regressor(), jn.Normal(scale=0.1), optax.adam(0.02)
    step = jn.train_step(family, optimizer, apply=module.apply)
    params = jax.jit(module.init)(jax.random.key(0), x)
    state = params, optimizer.init(params)
    params = jax.lax.fori_loop(0, 1000, lambda _, state: step(*state, x, y)[:2], state)[0]
    posterior = jn.approximate_posterior(params, x, y, family, apply=module.apply)
    inside, gap, outside = np.sqrt(posterior.predict(np.c_[[1.5, 0, 5]]).variance())
    assert 0.1 < inside < 0.12
    assert min(gap, outside) > 2 * inside

    subset = {"params": {"Dense_0": False, "Dense_1": True}}
    errors = jn.approximate_posterior(
        params, x, y, family, apply=module.apply, subset=subset, prior_precision=1.0
    ).standard_errors["params"]
    hidden = params["params"]["Dense_0"]
    features = np.c_[np.tanh(x @ hidden["kernel"] + hidden["bias"][None]), np.ones(60)]
    expected = np.sqrt(np.diag(np.linalg.inv(100 * features.T @ features + np.eye(17))))
    actual = np.r_[errors["Dense_1"]["kernel"][:, 0], errors["Dense_1"]["bias"]]
    assert_allclose(actual, expected, rtol=1e-3)
    assert not errors["Dense_0"]["kernel"].any()


@pytest.mark.slow
def test_an_nnx_module_is_evaluated_without_dropout_and_keeps_its_state():
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
    model = nnx.Sequential(*layers)
    subset = jax.tree.map_with_path(lambda path, _: "kernel" in jax.tree_util.keystr(path), model)
    posterior = jn.approximate_posterior(model, X, Y, UNIT_NORMAL, subset=subset, prior_precision=2)
    expected = np.sqrt(np.diag(fit_ridge(2.0)[1]))
    assert_allclose(posterior.standard_errors.layers[2].kernel[...][:, 0], expected, rtol=1e-4)
    assert_allclose(posterior.predict(X).mean(), X @ layers[2].kernel[...][:, 0], atol=1e-4)
    assert not layers[0].mean[...].any()
    assert not layers[1].deterministic
    assert "10 parameters" in repr(jn.approximate_posterior(model, X, Y, UNIT_NORMAL, rank=2))


@pytest.mark.slow
def test_an_equinox_classifier_becomes_less_confident():
    model = eqx.nn.MLP(3, 3, 4, 1, key=jax.random.key(0))
    labels, family = np.digitize(Y, [-1, 1]), jn.Categorical(3)
    posterior = jn.approximate_posterior(
        model, X, labels, family, apply=lambda model, x: 5 * jax.vmap(model)(x)
    )
    plain = family(5 * jax.vmap(model)(10 * X))
    assert posterior.predict(10 * X).entropy().mean() > 1.2 * plain.entropy().mean()


def fail_if_called(params, x):
    raise AssertionError("The model was traced.")


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (5_001, {}, "5,001 parameters.*`subset`.*rank="),
        (2**24 + 1, {"rank": 2}, "limit is 16,777,216"),
        (10**6, {"rank": 600}, "rank is 600.*limit is 536"),
        (9, {"rank": 2, "prior_precision": 0}, "needs the full matrix"),
        (9, {"prior_precision": -1}, "prior_precision is -1"),
        (9, {"subset": False}, "selects no"),
        (9, {"subset": {"a": True}}, "structure of params"),
    ],
)
def test_limits_are_checked_before_the_model_runs(size, options, message):
    params = np.zeros(size, np.float32)
    with pytest.raises(ValueError, match=message):
        jn.approximate_posterior(params, X, Y, UNIT_NORMAL, apply=fail_if_called, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X[:, [0, 1, 1]], "prior_precision": 0}, "do not determine params"),
        ({"y": np.where(Y > 0, Y, np.nan)}, "loss at params is nan"),
        ({"y": Y[:50]}, r"y has shape \(50,\)"),
        ({"weights": np.ones(64)}, r"`weights` has shape \(64,\)"),
        ({"weights": -np.ones(60)}, "weights has the value -1"),
        ({"x": [], "y": None}, "no rows"),
    ],
)
def test_invalid_data_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        approximate_linear(np.zeros(3, np.float32), **options)
