import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy import stats

import jaxnll as jn
from tests import family_catalog

at_import = np.random.default_rng(0)
X = at_import.normal(size=(6, 3)).astype("float32")
Y = at_import.normal(size=6).astype("float32")


def of_raw(raw, y, family, **options):
    return jn.nll(raw, None, y, family, apply=lambda raw, _: raw, **options)


def normal_losses(raw):
    raw = np.asarray(raw)
    return -stats.norm.logpdf(Y, raw[:, 0], np.exp(raw[:, 1] / 2))


def test_plain_function():
    weights = X[:3, :2]
    found = jn.nll(weights, X, Y, jn.Normal(), apply=lambda w, x: x @ w, reduction="none")
    assert_allclose(found, normal_losses(X @ weights), rtol=1e-5)


def test_linen_by_apply_and_by_partial():
    module = nn.Dense(2)
    variables = module.init(jax.random.key(0), X)
    expected = normal_losses(module.apply(variables, X)).mean()
    assert_allclose(jn.nll(variables, X, Y, jn.Normal(), apply=module.apply), expected, rtol=1e-5)
    bound = jax.tree_util.Partial(module.apply, variables)
    assert_allclose(jax.jit(jn.nll)(bound, X, Y, jn.Normal()), expected, rtol=1e-5)
    with pytest.raises(TypeError, match="apply=module.apply"):
        jn.nll(variables, X, Y, jn.Normal())


def test_linen_with_dropout_and_batch_statistics():
    layers = [nn.Dense(8), nn.BatchNorm(False), nn.Dropout(0.5, deterministic=False), nn.Dense(2)]
    module, key = nn.Sequential(layers), jax.random.key(0)
    variables = module.init({"params": key, "dropout": key}, X)

    def loss(params):
        raw, state = module.apply(
            variables | {"params": params}, X, rngs={"dropout": key}, mutable="batch_stats"
        )
        return jn.reduce(jn.Normal().nll(raw, Y)), (raw, state)

    (value, (raw, state)), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(
        variables["params"]
    )
    assert_allclose(value, normal_losses(raw).mean(), rtol=1e-5)
    assert np.any(state["batch_stats"]["layers_1"]["mean"])
    assert np.any(gradient["layers_0"]["kernel"])
    with pytest.raises(TypeError, match="jaxnll.reduce"):
        of_raw((raw, state), Y, jn.Normal())


def test_nnx():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    value, gradient = jax.jit(jax.value_and_grad(jn.nll))(model, X, Y, jn.Normal())
    raw = np.asarray(model(X))
    assert_allclose(value, normal_losses(raw).mean(), rtol=1e-5)
    assert_allclose(gradient.bias[0], np.mean((raw[:, 0] - Y) * np.exp(-raw[:, 1])), rtol=1e-5)


weighted = jax.jit(
    jax.value_and_grad(
        lambda raw, y, where, weights: of_raw(raw, y, jn.Normal(), where=where, weights=weights)
    )
)


@given(
    arrays(bool, 6),
    arrays(np.float32, 6, elements=st.sampled_from([0, 0.5, 1, 7])),
    st.sampled_from([np.nan, np.inf, -1e30]),
)
def test_dropped_rows_add_nothing_whatever_they_hold(where, weights, junk):
    kept = where & (weights > 0)
    raw, y = np.where(kept[:, None], X[:, :2], junk), np.where(kept, Y, junk)
    value, gradient = weighted(raw, y, where, weights)
    shares = weights * kept / ((weights * kept).sum() or 1)
    assert_allclose(value, shares @ normal_losses(X), rtol=1e-5)
    assert_allclose(gradient[:, 0], shares * (X[:, 0] - Y) * np.exp(-X[:, 1]), rtol=1e-5)
    assert not np.any(gradient[~kept])


def test_reductions():
    losses, options = normal_losses(X), {"where": np.arange(6) > 1, "weights": np.arange(6.0)}
    each = losses * options["where"] * options["weights"]
    for reduction, expected in [("none", each), ("sum", each.sum()), ("mean", each.sum() / 14)]:
        assert_allclose(
            of_raw(X[:, :2], Y, jn.Normal(), reduction=reduction, **options), expected, rtol=1e-5
        )
    assert of_raw(X[:0, :2], Y[:0], jn.Normal()) == 0
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        jn.reduce(losses, reduction="meen")


@pytest.mark.parametrize("length", [3, 4])
def test_weights_masks_and_offsets_may_be_given_per_sequence(length, generator):
    raw, y = generator.normal(size=(3, length)), generator.integers(4, size=(3, length))
    weights, offset, where = np.array([1.0, 3, 5]), np.array([0.5, -1, 0]), np.array([1, 1, 0])
    expected = -stats.poisson.logpmf(y, np.exp(raw + offset[:, None])).mean(1) @ [0.25, 0.75, 0]
    found = of_raw(raw, y, jn.Poisson(), weights=weights, offset=offset, where=where)
    assert_allclose(found, expected, rtol=1e-5)
    twice = np.stack([raw, raw], -1)
    mixed = np.concatenate([twice, twice], -1)
    family = jn.Mixture(jn.Poisson(), 2)
    assert_allclose(
        family.nll(mixed, y, where, offset=offset).mean(1) @ weights / 4, expected, 1e-5
    )


def test_an_infinite_target_costs_infinity_and_has_no_gradient():
    for family in (jn.Normal(), jn.Laplace()):
        value, gradient = jax.value_and_grad(family.nll)(np.zeros(2), np.inf)
        assert value == np.inf
        assert not np.any(gradient)


def test_masks_per_output_count_the_rows_that_keep_anything():
    y = np.array([[1, np.nan], [np.nan, np.nan], [0, 2]])
    expected = (-stats.norm.logpdf([1, 0, 2]).sum()) / 2
    unit = jn.Normal(scale=1.0)
    assert_allclose(
        of_raw(np.zeros((3, 2)), y, jn.Independent(unit, 2), where=~np.isnan(y)),
        expected,
        rtol=1e-6,
    )
    parts = {"b": y[:, 0], "a": y[:, 1]}
    where = {name: ~np.isnan(part) for name, part in parts.items()}
    found = of_raw(
        np.zeros((3, 2)), parts, jn.Product(b=unit, a=unit), where=where, weights=np.ones(3)
    )
    assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("family", family_catalog.PLAIN + family_catalog.COMBINED[::3], ids=repr)
def test_an_unmasked_nan_gives_nan(family):
    raw = np.zeros((2, family.num_outputs), np.float32)
    inner = family.map_factors(
        lambda f, raw: np.broadcast_to(
            np.arange(4.0) if isinstance(f, jn.PlackettLuce) else f.support.inner,
            raw.shape[:-1] + f.event_shape,
        ),
        raw,
    )
    y = jax.tree.map(lambda leaf: np.array(leaf, np.float32), inner)
    raw[0], jax.tree.leaves(y)[0][1] = np.nan, np.nan
    assert np.isnan(family.nll(raw, y)).all()


@pytest.mark.parametrize(
    ("family", "raw", "y", "options", "message"),
    [
        (jn.Normal(scale=1.0), (3,), (3, 1), {}, r"\(3, 1\).*\(3,\).*squeeze"),
        (jn.Normal(), (3, 2), (3, 1), {}, r"\(3, 1\).*\(3, 2\).*squeeze"),
        (jn.Normal(), (3, 3), (3,), {}, r"needs 2 raw outputs.*\(3, 3\).*Head"),
        (jn.Categorical(4), (3, 4), (3, 3), {}, r"\(3, 3\).*\(3, 4\)"),
        (jn.MultivariateNormal(2), (3, 5), (3, 3), {}, r"\(2,\).*\(3, 3\)"),
        (jn.Independent(jn.Normal(), 2), (3, 4), (3,), {}, r"\(2,\).*\(3,\)"),
        (jn.Product(a=jn.Normal()), (3, 2), (3,), {}, "dict with the keys"),
        (jn.Normal(), (3, 2), (3,), {"weights": np.ones((3, 1))}, r"`weights`.*\(3, 1\).*\(3,\)"),
        (jn.Normal(), (3, 2), (3,), {"where": np.ones((3, 3))}, r"`where`.*\(3, 3\).*\(3,\)"),
        (jn.Poisson(), (3,), (3,), {"offset": np.ones(2)}, r"`offset`.*\(2,\).*\(3,\)"),
    ],
)
def test_shape_errors_give_both_shapes(family, raw, y, options, message):
    with pytest.raises(ValueError, match=message):
        of_raw(np.zeros(raw), np.zeros(y), family, **options)


@pytest.mark.parametrize(
    ("raw", "y"), [((3,), (3,)), ((3, 1), (3,)), ((3, 1), (3, 1)), ((1,), (1,)), ((1,), ())]
)
def test_a_last_axis_of_one_may_be_left_out(raw, y):
    assert jn.Bernoulli().nll(np.zeros(raw), np.ones(y)).shape == y


def test_a_class_per_pixel_in_either_layout(generator):
    logits, labels = generator.normal(size=(2, 4, 3, 3)), generator.integers(3, size=(2, 4, 3))
    family, expected = (
        jn.Independent(jn.Categorical(3), (4, 3)),
        jn.Categorical(3).nll(logits, labels),
    )
    assert_allclose(family.nll(logits, labels), expected.sum((1, 2)), rtol=1e-6)
    assert_allclose(
        family.nll(logits.reshape(2, -1), np.eye(3)[labels]), expected.sum((1, 2)), rtol=1e-6
    )
    assert_allclose(
        family.nll(logits, labels, labels > 0), (expected * (labels > 0)).sum((1, 2)), rtol=1e-6
    )
    np.testing.assert_array_equal(family(logits).mode(), logits.argmax(-1))


def test_an_offset_reaches_the_mean_inside_every_wrapper():
    offset, y = np.log([2.0, 3.0]), np.array([4, 1])
    plain = -stats.poisson.logpmf(y, [2, 3])
    assert_allclose(
        jn.Mixture(jn.Poisson(), 2).nll(np.zeros((2, 4)), y, offset=offset), plain, rtol=1e-6
    )
    assert_allclose(
        jn.ZeroInflated(jn.Poisson()).nll(np.zeros((2, 2)), y, offset=offset),
        plain + np.log(2),
        rtol=1e-6,
    )
    assert_allclose(
        jn.Independent(jn.Poisson(), 2).nll(np.zeros((2, 2)), np.c_[y, y], offset=offset),
        2 * plain,
        rtol=1e-6,
    )


def test_the_gradient_of_shared_raw_outputs_under_a_mapped_mask():
    def loss(raw):
        return jax.vmap(jn.Normal().nll, (None, 0, 0))(raw, Y, Y > 0).sum()

    assert_allclose(jax.grad(loss)(np.zeros(2))[0], -Y[Y > 0].sum(), rtol=1e-5)


def test_softplus_link_applies_to_the_variance():
    variance = np.log1p(np.exp(X[:, 1])) + 1e-6
    assert_allclose(
        jn.Normal(link="softplus").nll(X[:, :2], Y),
        -stats.norm.logpdf(Y, X[:, 0], variance**0.5),
        rtol=1e-5,
    )


def test_gradient_in_the_target():
    gradient = jax.grad(lambda y: jn.Gamma().of(mean=2.0, concentration=3.0).nll(y))(0.5)
    assert_allclose(gradient, 1.5 - 2 / 0.5, rtol=1e-5)


def test_hessian_at_zero_raw_outputs_and_under_scan():
    hessian = jax.hessian(lambda raw: jn.Gamma().nll(raw, 1.0))(jnp.zeros(2))
    assert_allclose(hessian, [[1, 0], [0, np.pi**2 / 6 - np.euler_gamma - 1]], atol=2e-5)
    total = jax.lax.scan(lambda t, row: (t + jn.Normal().nll(*row), None), 0.0, (X[:, :2], Y))[0]
    assert_allclose(total, normal_losses(X).sum(), rtol=1e-5)


def test_a_partly_observed_normal_row_scores_its_marginal(generator):
    family, seen = jn.MultivariateNormal(3), np.array(list(np.ndindex(2, 2, 2)), bool)
    raw, y = generator.normal(size=(8, 9)), generator.normal(size=(8, 3))
    params = jax.tree.map(np.asarray, family(raw).params)
    expected = [
        -stats.multivariate_normal(loc[m], covariance[np.ix_(m, m)]).logpdf(row[m])
        if m.any()
        else 0
        for loc, covariance, row, m in zip(
            params["loc"], params["covariance"], y, seen, strict=True
        )
    ]
    raw[:, :3], y = np.where(seen, raw[:, :3], np.nan), np.where(seen, y, np.nan)
    assert_allclose(family.nll(raw, y, seen), expected, rtol=1e-4)
    gradient = jax.jit(jax.grad(lambda raw: family.nll(raw, y, seen).sum()))(raw)
    assert np.isfinite(gradient).all()
    assert not np.any(gradient[:, :3][~seen])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jn.Normal(scale=0), "scale must be finite and above 0, not 0.0. Leave it out"),
        (lambda: jn.Normal(scale=[1, 2]), "one value for all rows"),
        (lambda: jn.Normal(link="softpluss"), "Did you mean 'softplus'"),
        (lambda: jn.Categorical(1), "at least 2, not 1"),
        (lambda: jn.Categorical(3, smoothing=1.5), "not 1.5"),
        (lambda: jn.Mixture(jn.Normal(), 1), "not 1. For one, use the base"),
        (lambda: jn.Independent(jn.Normal(), 0), "not 0"),
        (lambda: jn.Hurdle(jn.VonMises()), "one number per row"),
        (lambda: jn.Normal().of(loc=0, scale=-1), "not -1"),
        (lambda: jn.Normal().of(loc=0), "needs exactly: loc, scale"),
        (lambda: jn.Categorical(2).of(probs=[0.5, 0.7]), "sum to 1"),
        (lambda: jn.MultivariateNormal(2).of(loc=[0, 0], covariance=[[1, 2], [2, 1]]), "definite"),
        (lambda: jn.Categorical(4).validate([0, 3, 4, -1]), "2 value.*first is 4 in row 2"),
        (lambda: jn.Beta().validate([151, 75], name="share"), "share has 2 value.*151 in row 0"),
        (lambda: jn.Beta().validate([0.5, 1]), "row 1.*Bernoulli"),
        (lambda: jn.Gamma().validate([1, 0]), "row 1.*Hurdle"),
        (lambda: jn.Poisson().validate([1, 0.5]), "0.5 in row 1.*whole number"),
        (
            lambda: jn.PlackettLuce(3).validate([[0, 1, 2], [1, 1, 0]]),
            r"\[1, 1, 0\] in row 1.*twice",
        ),
        (lambda: jn.Censored(jn.Weibull()).validate([[1, 2], [3, 2]]), "row 1.*lower ≤ upper"),
        (lambda: jn.Product(a=jn.Gamma()).validate({"a": [1, -2]}), r"y\['a'\].*-2 in row 1"),
    ],
)
def test_invalid_input_raises(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_validate_skips_masked_rows():
    assert jn.Gamma().validate([1, np.nan, -1], where=[True, False, False]) is None
    with pytest.raises(ValueError, match="row 2"):
        jn.Gamma().validate([1, np.nan, -1], where=[True, False, True])


def test_families_are_immutable_values():
    assert len({jn.Normal(scale=1), jn.Normal(scale=1.0), jn.Laplace(scale=1.0)}) == 2
    with pytest.raises(AttributeError):
        jn.Normal().scale = 2.0


def test_a_wide_multivariate_normal_has_the_gradient_of_its_density(generator):
    family = jn.MultivariateNormal(12)
    raw = generator.normal(size=family.num_outputs).astype("float32") / 4
    y = generator.normal(size=12).astype("float32")

    def by_definition(raw):
        params = family(raw).params
        return -jax.scipy.stats.multivariate_normal.logpdf(y, params["loc"], params["covariance"])

    value, gradient = jax.jit(jax.value_and_grad(family.nll))(raw, y)
    expected, expected_gradient = jax.jit(jax.value_and_grad(by_definition))(raw)
    assert_allclose(value, expected, rtol=1e-5)
    assert_allclose(gradient, expected_gradient, rtol=1e-3, atol=1e-3)
