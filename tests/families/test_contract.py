import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnll as jn
from jaxnll import testing
from jaxnll.families.combinators.wrapper import Wrapper
from tests import family_catalog

# Most families take long to compile, so the quick stage has only these.
QUICK = [
    jn.Normal(),
    jn.Poisson(),
    jn.Categorical(4),
    jn.PlackettLuce(4),
    jn.MultivariateNormal(2),
    jn.Censored(jn.Weibull()),
]


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in family_catalog.ALL],
    ids=repr,
)
def test_contract(family):
    testing.check_family(family)


def test_every_public_family_is_in_the_table():
    exported = {v for v in vars(jn).values() if isinstance(v, type) and issubclass(v, jn.Family)}
    assert exported - {jn.Family, jn.Parametric} == set(map(type, family_catalog.ALL))


def test_one_jitted_function_runs_each_familys_own_code():
    loss = jax.jit(lambda family, raw, y: family.nll(raw, y))
    alike = [jn.Normal(), jn.Laplace(), jn.LogNormal(), jn.Gamma(), jn.Beta(), jn.Weibull()]
    raw, y = jnp.array([[0.3, 0.2]]), jnp.array([0.4])
    expected = [float(f.guarded_loss(f.unpack(raw), y)[0]) for f in alike]
    assert len(set(expected)) == len(alike)
    for _ in range(10):
        np.testing.assert_allclose([loss(f, raw, y)[0] for f in alike], expected, rtol=1e-5)


@pytest.mark.parametrize("family", family_catalog.ALL, ids=repr)
def test_named_parameters_rebuild_the_distribution(family):
    dist = family(np.random.default_rng(0).normal(size=(5, family.num_outputs)))
    rebuild = jax.jit(lambda dist: family.of(**free(family, dist.params)).params)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5),
        rebuild(dist),
        jax.jit(lambda dist: dist.params)(dist),
    )
    assert len(family.outputs) == family.num_outputs


def free(family, params):
    if isinstance(family, jn.Mixture):
        return params | {"components": free(family.base, params["components"])}
    return {name: value for name, value in params.items() if getattr(family, name, None) is None}


class Unnormalised(jn.Laplace):
    def loss(self, p, y):
        return super().loss(p, y) + 0.1


class WrongGradient(jn.Laplace):
    def loss_and_slopes(self, p, y):
        loss, (by_loc, by_scale) = super().loss_and_slopes(p, y)
        return loss, (by_loc, 1.01 * by_scale)


class WrongSampler(jn.Laplace):
    def draw(self, p, key):
        return 1.2 * super().draw(p, key)


class UnsupportedMean(jn.Laplace):
    def mean_of(self, p):
        raise NotImplementedError


class WrongVariance(jn.Laplace):
    def variance_of(self, p):
        return p.scale**2


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Unnormalised, "total probability"),
        (WrongGradient, "derivative"),
        (WrongSampler, "Samples"),
        (WrongVariance, "variance"),
        (UnsupportedMean, "offers 'mean', but raises"),
    ],
)
def test_the_contract_catches_a_broken_family(broken, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_family(broken())


def test_a_wrapper_must_state_its_mathematics():
    class Silent(Wrapper):
        pass

    with pytest.raises(TypeError, match="methods 'loss', 'offers', 'target', 'unpack'$"):
        Silent(jn.Normal())


class Kumaraswamy(jn.Parametric):
    """Its starting values ignore the data, and its upper tail is NaN once the lower passes 1."""

    a: float | None = jn.parameters.positive()
    b: float | None = jn.parameters.positive()
    support = jn.support.UNIT

    def loss(self, p, y):
        return -(p.log_a + p.log_b + (p.a - 1) * jnp.log(y) + (p.b - 1) * jnp.log1p(-(y**p.a)))

    def log_tails(self, p, y):
        log_cdf = jnp.log1p(-((1 - y**p.a) ** p.b)) + 1e-7
        return log_cdf, jnp.log(-jnp.expm1(log_cdf))


@pytest.mark.slow
def test_components_separate_from_equal_initial_values(generator):
    y = generator.beta(*np.tile([[2, 20], [20, 4]], 200))
    family = jn.Mixture(Kumaraswamy(), 2)
    truth = jn.Mixture(jn.Beta(), 2).of(
        weights=[0.5, 0.5], components={"mean": [2 / 22, 20 / 24], "concentration": [22, 24]}
    )
    assert jn.fit_linear(None, y, family).log_likelihood > truth.log_prob(y).sum() - 10
    rankings = jn.Mixture(jn.PlackettLuce(3), 2).origin(np.array([[0.0, 1, 2], [2, 1, 0]] * 9))
    assert not np.allclose(rankings.start[2:5], rankings.start[5:])


def test_a_quantile_is_found_from_where_one_tail_is_nan():
    found = Kumaraswamy().of(a=2.0, b=200.0).quantile(0.9)
    assert np.isclose(found, (1 - 0.1 ** (1 / 200)) ** 0.5, rtol=1e-4)


def test_a_missing_support_raises():
    class Unbounded(Kumaraswamy):
        support = jn.support.REAL

    with pytest.raises(AssertionError, match="NaN at y = .*`support`"):
        jn.testing.check_family(Unbounded())
