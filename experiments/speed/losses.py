"""Mean NLL and its gradient: alone, inside a training step, with masks, and to compile."""

import math
import zlib
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnll as jn
from experiments.speed import timing
from experiments.speed.libraries import TORCH_DEVICE, torch
from experiments.speed.peers import REPARAMETERISED, VALUE_ONLY, peers_of
from experiments.speed.timing import compare, compile_times, jitted, versus

PIXELS = jn.Discretized(jn.Mixture(jn.Logistic(), 10), low=0, high=255)
GROUPS = {
    "special": [
        jn.StudentT(),
        jn.Gamma(),
        jn.Beta(),
        jn.VonMises(),
        jn.NegativeBinomial(),
        jn.Mixture(jn.Normal(), 3),
        jn.Mixture(jn.Normal(), 20),
        jn.MultivariateNormal(3),
        jn.MultivariateNormal(16),
    ],
    "simple": [
        jn.Normal(),
        jn.Laplace(),
        jn.Exponential(),
        jn.Poisson(),
        jn.Bernoulli(),
        jn.Categorical(5),
        jn.Categorical(1000),
        jn.PlackettLuce(5),
        jn.PlackettLuce(50),
    ],
    "other": [
        jn.LogNormal(),
        jn.Weibull(),
        jn.Binomial(20),
        jn.Ordinal(5),
        jn.Hurdle(jn.Gamma()),
        jn.ZeroInflated(jn.Poisson()),
        jn.Censored(jn.Normal()),
    ],
    "flexible": [
        jn.Logistic(),
        jn.SinhArcsinh(),
        jn.Spline(),
        jn.Tweedie(power=1.6),
        jn.Dirichlet(5),
        jn.Truncated(jn.Normal(), low=-1, high=2),
        jn.Transformed(jn.Normal(), jn.bijections.Tanh()),
        PIXELS,
    ],
}
FEWEST_ROWS, HEADLINE_ROWS, MOST_ROWS = 1000, 20_000, 2_000_000
# Wide families get fewer rows, so that no peer runs out of memory.
MOST_VALUES = 2**25
# One timed call repeats the loss until it has passed over about this many raw outputs.
VALUES_PER_CALL = 2**19 if jax.default_backend() == "cpu" else 2**26
FEWEST_REPEATS, MOST_REPEATS = 8, 100


def chosen(options):
    return [
        (group, f)
        for group, members in GROUPS.items()
        for f in members
        if options.only in repr(f) or options.only == group
    ]


def draw_shapes(family, options):
    """Batch shapes of random size. Every other size is odd, and one in three is (batch, time)."""
    if options.rows:
        return [(rows,) for rows in options.rows]
    if family == PIXELS:
        return [(64, 784)]
    generator = np.random.default_rng([options.seed, zlib.crc32(repr(family).encode())])
    most = min(MOST_ROWS, MOST_VALUES // family.num_outputs)
    fewest, count = (HEADLINE_ROWS, 2) if options.quick else (FEWEST_ROWS, 6)
    # One size comes from each of `count` equal slices of the log scale.
    places = (generator.permutation(count) + generator.random(count)) / count
    shapes = []
    for number, place in enumerate(places):
        rows, odd = fewest * (most / fewest) ** place, number % 2
        time = [int(generator.integers(4, 100)) | odd] if generator.random() < 1 / 3 else []
        shapes.append((math.ceil(rows / math.prod(time) / 2) * 2 + odd, *time))
    return sorted(shapes, key=math.prod)


@cache
def some_targets(family):
    """Targets come from a few rows' predictions, since sampling is not what is timed."""
    raw = np.random.default_rng(0).uniform(-0.7, 1.3, (1000, family.num_outputs))
    return jax.device_get(family(raw.astype("float32")).sample(jax.random.key(0)))


def data(family, *shape):
    generator = np.random.default_rng(0)
    raw = 2 * generator.random((*shape, family.num_outputs), "float32") - 0.7
    picks = generator.integers(1000, size=shape)
    y = jax.tree.map(lambda leaf: leaf[picks], some_targets(family))
    if isinstance(family, jn.Censored):
        y[::3, ..., 1] = np.inf
    if isinstance(family, jn.Transformed):
        # The peers have no answer where tanh has rounded to ±1.
        y = np.clip(y, -0.999, 0.999)
    return raw, y.astype("float32") if isinstance(family, jn.Bernoulli) else y


def ours(family, raw, y, **options):
    return jn.nll(raw, None, y, family, apply=lambda raw, _: raw, **options)


def mean_losses(family):
    """Ours, and those of the peers that are written in JAX."""
    means = {
        name: lambda raw, y, loss=loss: loss(raw, y).mean()
        for name, loss in peers_of(family).items()
        if name not in ("PyTorch", *VALUE_ONLY)
    }
    return {"jaxnll": partial(ours, family), **means}


def in_pytorch(loss, raw, y):
    raw = torch.tensor(raw, requires_grad=True, device=TORCH_DEVICE)
    y = torch.tensor(y, device=TORCH_DEVICE, dtype=torch.long if y.dtype.kind == "i" else None)

    def call():
        value = loss(raw, y).mean()
        gradient = torch.autograd.grad(value, raw)
        return value.detach(), gradient

    return call


def in_numpy(loss, raw, y):
    raw, y = raw.astype(float), y.astype(float)
    return lambda: (loss(raw, y).mean(), None)


def contenders(family, shape, repeats):
    raw, y = data(family, *shape)
    calls = {
        name: timing.scanned(jax.value_and_grad(loss), repeats, raw, y)
        for name, loss in mean_losses(family).items()
    }
    flat = [array.reshape(-1, *array.shape[len(shape) :]) for array in (raw, y)]
    for name, loss in peers_of(family).items():
        if name not in calls:
            build = in_pytorch if name == "PyTorch" else in_numpy
            calls[name] = timing.looped(build(loss, *flat), repeats)
    values = [float(call()[0]) for call in calls.values()]
    if not isinstance(family, REPARAMETERISED):
        # The rows' losses have both signs, so their mean can cancel to nearly 0.
        np.testing.assert_allclose(values, values[0], 2e-3, 1e-5, err_msg=f"{family} {list(calls)}")
    return calls


def race_at(family, shape):
    rows = math.prod(shape)
    repeats = min(math.ceil(VALUES_PER_CALL / rows / family.num_outputs), MOST_REPEATS)
    # A loop starts by copying its inputs, which only many repeats make up for.
    repeats = repeats if repeats >= FEWEST_REPEATS else 1
    calls = timing.front_runners(contenders(family, shape, repeats))
    round_rows = max(round(rows / 128), 1) * 128
    if rows % 2:
        loss = jax.value_and_grad(partial(ours, family))
        calls["round size"] = timing.scanned(loss, repeats, *data(family, round_rows))
    times = timing.race(calls, seconds=0.09, rounds=3)
    row = versus(repr(family), rows, {name: time / repeats for name, time in times.items()})
    penalty = times["jaxnll"] / times["round size"] * round_rows / rows if rows % 2 else ""
    return row | {"shape": " × ".join(map(str, shape)), "over round size": penalty}


def loss_and_gradient(options):
    for group, family in chosen(options):
        for shape in draw_shapes(family, options) if peers_of(family) else ():
            yield race_at(family, shape) | {"group": group}


def against_jax_peers(options):
    return [family for _, family in chosen(options) if len(mean_losses(family)) > 1]


def training_step(options):
    """Adam on a 16-64-64 MLP, with 256 rows per step."""
    optimizer, generator = optax.adam(1e-3), np.random.default_rng(0)
    x = generator.normal(size=(256, 16)).astype("float32")

    def step(loss, layers, state, x, y):
        def objective(layers):
            hidden = x
            for kernel, bias in layers[:-1]:
                hidden = jax.nn.silu(hidden @ kernel + bias)
            return loss(hidden @ layers[-1][0] + layers[-1][1], y)

        value, gradient = jax.value_and_grad(objective)(layers)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(layers, updates), state, value

    for family in against_jax_peers(options):
        shapes = (16, 64), (64, 64), (64, family.num_outputs)
        layers = [(jnp.float32(generator.normal(0, 0.1, s)), jnp.zeros(s[1])) for s in shapes]
        arguments = layers, optimizer.init(layers), x, data(family, 256)[1]
        calls = {
            name: jitted(partial(step, f), *arguments) for name, f in mean_losses(family).items()
        }
        yield compare(repr(family), 256, calls, seconds=0.15, rounds=7)


def compilation(options):
    for family in against_jax_peers(options):
        functions = {name: jax.value_and_grad(f) for name, f in mean_losses(family).items()}
        yield versus(repr(family), 4000, compile_times(functions, *data(family, 4000)))


def overheads(options):
    """Masks, weights and combinators, against the plain losses of the same numbers."""

    def against_plain(label, size, loss, arguments, plain, plain_arguments):
        calls = {
            "jaxnll": jitted(jax.value_and_grad(loss), *arguments),
            "plain": jitted(jax.value_and_grad(plain), *plain_arguments),
        }
        return compare(label, size, calls, seconds=0.2, rounds=9)

    for rows in options.rows or (4000, 1_000_000):
        generator = np.random.default_rng(1)
        mask, weights = generator.random(rows) > 0.1, generator.random(rows, "float32")
        for family in (jn.Normal(), jn.Gamma(), jn.StudentT(), jn.Categorical(5)):
            raw, y = data(family, rows)
            plain = partial(ours, family), (raw, y)

            def masked(raw, y, where, weights, family=family):
                return ours(family, raw, y, where=where, weights=weights)

            yield against_plain(
                f"{family} with mask and weights", rows, masked, (raw, y, mask, weights), *plain
            )
            many = jn.Independent(family, 1000)
            arguments = raw.reshape(rows // 1000, -1), y.reshape(-1, 1000)
            yield against_plain(repr(many), rows, partial(ours, many), arguments, *plain)
        parts = {"a": jn.VonMises(), "b": jn.Gamma(), "c": jn.Normal()}
        both, each = jn.Product(**parts), [data(part, rows) for part in parts.values()]

        def separate(raws, ys, parts=parts):
            return sum(map(ours, parts.values(), raws, ys, strict=True))

        arguments = partial(ours, both), data(both, rows), separate, tuple(zip(*each, strict=True))
        yield against_plain("Product of VonMises, Gamma, Normal", rows, *arguments)
    times = {}
    for name, outputs in (("jaxnll", 1000), ("10 outputs", 10)):
        family = jn.Independent(jn.Gamma(), outputs)
        loss = jax.value_and_grad(partial(ours, family))
        times |= compile_times({name: loss}, *data(family, 40_000 // outputs))
    yield versus("compiling Independent(Gamma(), 1000)", 40_000, times)
