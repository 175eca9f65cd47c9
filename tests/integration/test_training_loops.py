"""Every family trains through `Head` and `train_step` to near the NLL of the truth."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxnll as jn
from tests.family_catalog import ALL

ROW_COUNT, STEP_COUNT = 1024, 600
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.05, STEP_COUNT))
BIMODAL = jn.Mixture(jn.Normal(), 2)
# Each with a map from a real number to its target.
NESTED_MIXTURES = [
    (BIMODAL, lambda y: y),
    (jn.Mixture(BIMODAL, 2), lambda y: y),
    (jn.Independent(BIMODAL, 1), lambda y: y[:, None]),
    (jn.Product(a=BIMODAL), lambda y: {"a": y}),
    (jn.Truncated(BIMODAL, low=-9.0), lambda y: y),
    (jn.Mixture(jn.Product(a=jn.Normal()), 2), lambda y: {"a": y}),
    (jn.Mixture(jn.MultivariateNormal(1), 2), lambda y: y[:, None]),
    (jn.Mixture(jn.Normal(link="softplus"), 2), lambda y: y),
]


def train_linen(family, x, y):
    module = jn.Head(family)
    return train(module.init(jax.random.key(0), x), module.apply, family, x, y)


def train_nnx(family, x, y):
    head = jn.nnx.Head(x.shape[-1], family, rngs=nnx.Rngs(0))
    return train(head, None, family, x, y)


def train(params, apply, family, x, y):
    """The loss at the last step."""
    step = jn.train_step(family, OPTIMIZER, apply=apply)

    def advance(carry, _):
        *carry, loss = step(*carry, x, y)
        return carry, loss

    return jax.lax.scan(advance, [params, OPTIMIZER.init(params)], length=STEP_COUNT)[1][-1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ALL, ids=repr)
def test_every_family_reaches_the_nll_of_the_truth(family):
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (ROW_COUNT, 1)).astype("float32")
    slope, intercept = generator.normal(size=(2, 1, family.num_outputs)).astype("float32")
    truth = family(0.3 * x * slope + intercept)
    y = truth.sample(jax.random.key(0))
    expected = jax.jit(family.nll)(truth.raw, y).mean()
    for actual in (train_linen(family, x, y), train_nnx(family, x, y)):
        assert expected - 0.06 < actual < expected + 0.02


@pytest.mark.parametrize(
    ("family", "to_target"),
    [NESTED_MIXTURES[0], *(pytest.param(*c, marks=pytest.mark.slow) for c in NESTED_MIXTURES[1:])],
    ids=[repr(family) for family, _ in NESTED_MIXTURES],
)
def test_the_components_of_a_mixture_separate(family, to_target, generator):
    x = generator.normal(size=(ROW_COUNT, 1)).astype("float32")
    y = generator.choice([-2, 2], ROW_COUNT) + 0.3 * generator.normal(size=ROW_COUNT)
    module = nn.Sequential([nn.Dense(4), jnp.tanh, jn.Head(family)])
    actual = train(module.init(jax.random.key(0), x), module.apply, family, x, to_target(y))
    entropy = np.log(2) + np.log(0.3 * np.sqrt(2 * np.pi * np.e))
    assert abs(actual - entropy) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "first", "second"),
    [
        (jn.Poisson(), [0.0], [2.5]),
        (jn.Beta(), [-2.0, 3.0], [2.0, 3.0]),
        (jn.VonMises(), [0.0, 1.0, 3.0], [0.0, -1.0, 3.0]),
        (jn.Hurdle(jn.Gamma()), [-2.0, -1.0, 3.0], [-2.0, 1.0, 3.0]),
        (jn.Independent(jn.Bernoulli(), 4), [3.0] * 4, [-3.0] * 4),
        (jn.PlackettLuce(4), [6.0, 4.0, 2.0, 0.0], [0.0, 2.0, 4.0, 6.0]),
    ],
    ids=str,
)
def test_components_without_a_linear_location_separate(base, first, second):
    family, x = jn.Mixture(base, 2), np.zeros((ROW_COUNT, 1), "float32")
    truth = family(np.tile(np.float32([0, 0, *first, *second]), (ROW_COUNT, 1)))
    y = truth.sample(jax.random.key(0))
    assert abs(train_linen(family, x, y) - truth.nll(y).mean()) < 0.02
