"""`train_step` trains parameters, and advances state."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn

X = np.random.default_rng(0).normal(5, 3, (64, 3)).astype("float32")
Y = X[:, 0] - 5
FAMILY, OPTIMIZER = jn.Normal(), optax.adamw(0.01, weight_decay=0.1)
STEP_COUNT = 20


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(3, momentum=0.7, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.linear = nnx.Linear(3, 2, rngs=rngs)
        self.constant = jnp.ones((1, 2))

    def __call__(self, x):
        return self.linear(self.dropout(self.norm(x))) * self.constant


class Tied(nnx.Module):
    def __init__(self):
        self.first = self.second = nnx.Linear(3, 3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))[:, :2]


def train_with_flax(model):
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jn.nll(model, X, Y, FAMILY))(model))

    for _ in range(STEP_COUNT):
        step(model, optimizer)
    return model


def assert_same_variables(actual, expected):
    for a, b in zip(*(jax.tree.leaves(nnx.state(m)) for m in (actual, expected)), strict=True):
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            assert a == b
        else:
            assert_allclose(a, b, rtol=1e-4, atol=1e-6)


def scan_steps(step, params, opt_state):
    def advance(carry, _):
        return step(*carry, X, Y)[:2], None

    return jax.lax.scan(advance, (params, opt_state), length=STEP_COUNT)[0][0]


@pytest.mark.parametrize("select", [lambda model: model, lambda model: nnx.state(model, nnx.Param)])
def test_an_nnx_module_ends_as_under_nnx_grad(select):
    model = Stateful()
    trained = scan_steps(jn.train_step(FAMILY, OPTIMIZER), model, OPTIMIZER.init(select(model)))
    assert_same_variables(trained, train_with_flax(Stateful()))
    assert_same_variables(model, Stateful())
    assert_allclose(trained.norm.mean[...], X.mean(0), rtol=0.01)
    assert_allclose(trained.norm.var[...], X.var(0), rtol=0.01)
    assert trained.dropout.rngs.count[...] == STEP_COUNT


def test_an_nnx_module_may_be_part_of_a_larger_pytree():
    params = {"model": Stateful(), "shift": jnp.zeros((1, 2))}
    step = jn.train_step(FAMILY, OPTIMIZER, apply=lambda p, x: p["model"](x) + p["shift"])
    trained = scan_steps(step, params, OPTIMIZER.init(params))
    assert trained["shift"].all()
    assert_allclose(trained["model"].norm.mean[...], X.mean(0), rtol=0.01)


def test_an_nnx_state_advances_through_apply():
    graph, state = nnx.split(Stateful())
    step = jn.train_step(FAMILY, OPTIMIZER, apply=lambda state, x: nnx.merge(graph, state)(x))
    trained = scan_steps(step, state, OPTIMIZER.init(state))
    assert_same_variables(trained, train_with_flax(Stateful()))


def test_tied_weights_stay_tied():
    model, step = Tied(), nnx.jit(jn.train_step(FAMILY, OPTIMIZER))
    opt_state = OPTIMIZER.init(nnx.state(model, nnx.Param))
    for _ in range(STEP_COUNT):
        model, opt_state, _ = step(model, opt_state, X, Y)
    assert model.first.kernel is model.second.kernel
    assert_same_variables(model, train_with_flax(Tied()))


def test_linen_batch_statistics_do_not_train():
    module = nn.Sequential([nn.BatchNorm(use_running_average=True), jn.Head(FAMILY)])
    variables = module.init(jax.random.key(0), X)
    step = jn.train_step(FAMILY, OPTIMIZER, apply=module.apply)
    trained = scan_steps(step, variables, OPTIMIZER.init(variables))
    jax.tree.map(assert_array_equal, trained["batch_stats"], variables["batch_stats"])
    assert trained["params"]["layers_1"]["kernel"].all()


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_microbatches_equal_one_batch_under_uneven_masks(beta, generator):
    x, y = generator.normal(size=(2, 8, 5, 3)).astype("float32")
    rows = {
        # Every fourth sequence is masked whole, and with it one microbatch.
        "where": np.arange(5)[None] < np.array([0, 1, 5, 2, 0, 4, 5, 3])[:, None],
        "weights": generator.uniform(1, 3, 8),
        "offset": 0.5,
    }
    y = np.where(rows["where"], y[..., 0], np.nan)
    params, optimizer = generator.normal(size=(3, 2)).astype("float32"), optax.sgd(1.0)

    def take_step(microbatch_count):
        step = jn.train_step(
            FAMILY,
            optimizer,
            apply=lambda kernel, x: x @ kernel,
            beta=beta,
            penalty=lambda kernel: (kernel**2).sum(),
            microbatch_count=microbatch_count,
        )
        return jax.jit(step)(params, optimizer.init(params), x, y, **rows)[::2]

    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-5), take_step(4), take_step(1))
    rows["where"] = np.zeros((8, 5), bool)
    assert_allclose(take_step(4)[0], params - 2 * params, rtol=1e-6)
    with pytest.raises(ValueError, match="microbatch_count is 3"):
        take_step(3)


def test_microbatches_advance_state_and_hold_less_memory():
    model = Stateful()
    step = jax.jit(jn.train_step(FAMILY, OPTIMIZER, microbatch_count=4))
    assert step(model, OPTIMIZER.init(model), X, Y)[0].dropout.rngs.count[...] == 4

    def measure_bytes(microbatch_count):
        def apply(kernel, x):
            return jnp.tanh(x @ kernel) @ kernel.T

        step = jn.train_step(FAMILY, OPTIMIZER, apply=apply, microbatch_count=microbatch_count)
        kernel, x = np.zeros((2, 512), "float32"), np.zeros((4096, 2), "float32")
        compiled = jax.jit(step).lower(kernel, OPTIMIZER.init(kernel), x, x[:, 0]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_bytes(8) < measure_bytes(1) / 4


def test_a_penalty_moves_the_gradient_and_not_the_loss():
    optimizer, params = optax.sgd(1.0), jnp.array([1.0, 0.0])
    plain, penalized = (
        jn.train_step(FAMILY, optimizer, apply=lambda p, x: jnp.tile(p, (64, 1)), penalty=penalty)(
            params, optimizer.init(params), X, Y
        )
        for penalty in (None, lambda p: 3 * p.sum())
    )
    assert penalized[2] == plain[2]
    assert_allclose(plain[0] - penalized[0], 3, rtol=1e-6)
