"""Derivatives of entropies, divergences and draws, against those of exact sums and integrals."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxnll as jn
from jaxnll import testing
from tests import family_catalog

pytestmark = pytest.mark.usefixtures("unoptimized_compilation")

KEY = jax.random.key(0)
# Independent repeats of each estimate give its standard error.
REPEAT_COUNT, SAMPLE_COUNT = 32, 400
FAST_COMPILATION = {"xla_backend_optimization_level": 0}
NESTED = [
    jn.Mixture(jn.Hurdle(jn.Exponential()), 2),
    jn.Mixture(jn.Independent(jn.LogNormal(), 2), 2),
    jn.Mixture(jn.Mixture(jn.Logistic(), 2), 2),
    jn.Hurdle(jn.Mixture(jn.LogNormal(), 2)),
    jn.Censored(jn.Mixture(jn.Weibull(), 2)),
    jn.Transformed(jn.Hurdle(jn.Exponential()), jn.bijections.Affine(1.0, 2.0)),
    jn.Product(count=jn.Discretized(jn.Logistic(), low=0, high=3), size=jn.Logistic()),
]


def compute_statistic(xp, family, y, rank):
    """A smooth, bounded function of each target; for angles, a periodic one."""
    leaves = [leaf.reshape(*leaf.shape[:rank], -1) for leaf in jax.tree.leaves(y)]
    values = xp.concatenate(leaves, -1).astype(float)
    angles = values if family.support.circular else 2 * xp.tanh(values / 2)
    return sum(xp.sin(angles[..., i] + i + 1) for i in range(values.shape[-1]))


def compute_exact_values(family, q_raw, p_raw):
    """The entropy, the KL divergence and the mean statistic, by sums over a grid."""
    q, p = (testing._build_grid(family.uncensored(raw)) for raw in (q_raw, p_raw))
    statistic = compute_statistic(np, family, q.y, 1)
    return np.array([q.expect(q.loss), q.expect(p.loss) - q.expect(q.loss), q.expect(statistic)])


def get_marginals(family):
    found = []
    family.map_marginals(lambda f, _: found.append(f), jnp.zeros(family.num_outputs))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("family", family_catalog.ALL + NESTED, ids=repr)
def test_derivatives_match_those_of_sums_over_a_grid(family, generator):
    raws, directions = 0.3 * generator.normal(size=(2, 2, family.num_outputs))
    directions = np.sign(directions) / 2 + directions
    marginals = get_marginals(family)
    is_discrete = all(marginal.support.discrete for marginal in marginals)
    is_continuous = not any(marginal.support.discrete for marginal in marginals)
    # Draws from these mixtures carry no gradient for the weights.
    has_choice = isinstance(family, jn.Mixture) and not (
        family.target.is_scalar and family.target.kind == "number"
    )

    def compute_total(q_raws, p_raw):
        # Each quantity has its own copy of q, so one backward pass gives every gradient.
        q, options = [*map(family, q_raws)], {"key": KEY, "samples": SAMPLE_COUNT}
        y, log_probs = family(jnp.stack(q_raws[2:])).sample_and_log_prob(KEY, SAMPLE_COUNT)
        y = y[..., 0] if isinstance(family, jn.Censored) else y
        statistic = compute_statistic(jnp, family, y, 3)[:, 0]
        if is_discrete:
            statistic = (statistic - statistic.mean()) * log_probs[:, 0]
        by_draws = (statistic - log_probs[:, 1]).mean(0)
        return (
            jn.entropy(q[0], **options) + jn.kl(q[1], family(p_raw), **options) + by_draws
        ).sum()

    q_raw, p_raw = np.repeat(raws[:, None], REPEAT_COUNT, 1).astype(np.float32)
    compute_gradients = jax.jit(jax.grad(compute_total, (0, 1)), compiler_options=FAST_COMPILATION)
    by_q, by_p = map(np.array, compute_gradients([q_raw] * 4, p_raw))

    def check_derivatives(found, q_direction, p_direction, indices):
        step = 1e-4 * np.stack([q_direction, p_direction])
        with jax.enable_x64():
            ahead, behind = (compute_exact_values(family, *raws + s) for s in (step, -step))
        errors = stats.sem(found, 1)
        assert errors.max() < 0.08
        expected = ((ahead - behind) / 2e-4)[indices]
        assert (np.abs(found.mean(1) - expected) < 4 * errors + 2e-3).all(), (
            found.mean(1),
            expected,
        )

    found = by_q @ directions[0]
    found[1] += by_p @ directions[1]
    checked = [0, 1]
    if is_discrete or (is_continuous and not has_choice):
        checked.append(2)
        if not any(marginal.target.has_atom for marginal in marginals):
            checked.append(3)
    check_derivatives(found[checked], *directions, [0, 1, 2, 0][: len(checked)])
    if 2 not in checked:
        is_choice = [re.search("weights|kind|flags|count", o.label) for o in family.outputs]
        direction = np.where(list(map(bool, is_choice)), 0, directions[0])
        check_derivatives(by_q[2:3] @ direction, direction, 0 * direction, [2])


@pytest.mark.slow
def test_estimates_for_counts_have_first_and_second_derivatives():
    family, counts = jn.NegativeBinomial(), np.arange(400)

    def compute_exact_values(log_mean):
        q, p = (stats.nbinom(np.e, np.e / (np.e + np.exp(m))) for m in (log_mean, 2))
        cross_entropy = -q.pmf(counts) @ p.logpmf(counts)
        return np.array([cross_entropy - q.entropy(), cross_entropy])

    def compute_estimates(log_mean):
        q, p = family(jnp.array([log_mean, 1.0])), family(jnp.array([2.0, 1.0]))
        return jnp.stack([f(q, p, key=KEY, samples=50_000) for f in (jn.kl, jn.cross_entropy)])

    first, second = jax.jit(lambda m: jax.jvp(jax.jacfwd(compute_estimates), (m,), (1.0,)))(1.0)
    behind, middle, ahead = (compute_exact_values(1 + step) for step in (-0.01, 0, 0.01))
    assert_allclose(first, (ahead - behind) / 0.02, atol=0.02)
    assert_allclose(second, (ahead - 2 * middle + behind) / 1e-4, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("low", [None, -20])
def test_weights_of_separated_components_have_gradients(low):
    mixture = jn.Mixture(jn.Logistic(scale=1.0), 2)
    family = mixture if low is None else jn.Truncated(mixture, low=low)

    def compute_kl(logit):
        q, p = (family(jnp.array([first, 0, 0, 60.0])) for first in (logit, 0.0))
        return jn.kl(q, p, key=KEY, samples=4000)

    weight = stats.logistic.cdf(1.0)
    assert_allclose(jax.jit(jax.grad(compute_kl))(1.0), weight * (1 - weight), rtol=0.05)


def test_an_infinite_estimate_stays_infinite():
    q, p = jn.Poisson().of(mean=5.0), jn.Binomial(3).of(probs=0.5)
    assert jn.kl(q, p, key=KEY, samples=50) == np.inf
