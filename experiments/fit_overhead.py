"""The time of a step of `fit` with one member, over that of a handwritten Optax loop.

python -m experiments.fit_overhead

Both draw shuffled batches from arrays in memory, and use AdamW with clipping. The time of `fit`
includes its evaluations, but not what comes before the first or after the last.
"""

import time

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxnll as jn

ROW_COUNT, ROUND_COUNT = 20_000, 3


def create_mlp(width):
    return nn.Sequential([nn.Dense(width), nn.silu, nn.Dense(width), nn.silu])


def create_convolutions():
    layers = [nn.Conv(16, (3, 3)), nn.silu, nn.Conv(32, (3, 3), 2), nn.silu]
    return nn.Sequential([*layers, lambda x: x.mean((1, 2))])


# A network, the shape of a row, a family, the batch size and the steps.
CASES = {
    "MLP, width 64": (create_mlp(64), (20,), jn.Normal(), 128, 4000),
    "MLP, width 512": (create_mlp(512), (100,), jn.Normal(), 256, 800),
    "convolutions": (create_convolutions(), (12, 12, 3), jn.Categorical(10), 64, 800),
}


def time_loop(network, x, y, family, batch_size, step_count):
    module, optimizer = nn.Sequential([network, nn.Dense(family.num_outputs)]), optax.adamw(1e-3)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer)

    @jax.jit
    def step(params, opt_state, x, y):
        gradient = jax.grad(jn.nll)(params, x, y, family, apply=module.apply)
        updates, opt_state = optimizer.update(gradient, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params = module.init(jax.random.key(0), x[:1])
    state = step(params, optimizer.init(params), x[:batch_size], y[:batch_size])
    start = time.perf_counter()
    for index in np.random.default_rng(0).integers(len(x), size=(step_count, batch_size)):
        state = step(*state, x[index], y[index])
    jax.block_until_ready(state)
    return (time.perf_counter() - start) / step_count


def time_fit(network, x, y, family, batch_size, step_count):
    marks = []
    jn.fit(
        x,
        y,
        family,
        network=network,
        members=1,
        steps=step_count,
        batch_size=batch_size,
        learning_rate=1e-3,
        patience=0,
        callback=lambda record: marks.append((time.perf_counter(), record["step"])),
    )
    seconds, steps = np.subtract(marks[-1], marks[0])
    return seconds / steps


def main():
    generator = np.random.default_rng(0)
    for name, (network, shape, family, *sizes) in CASES.items():
        x = generator.normal(size=(ROW_COUNT, *shape)).astype("float32")
        raw = x.reshape(ROW_COUNT, -1)[:, : family.num_outputs]
        arguments = network, x, np.asarray(family(raw).sample(jax.random.key(0))), family, *sizes
        times = [(time_fit(*arguments), time_loop(*arguments)) for _ in range(ROUND_COUNT)]
        fit_ms, loop_ms = 1e3 * np.median(times, 0)
        print(f"{name}: fit {fit_ms:.3f} ms, loop {loop_ms:.3f} ms, ratio {fit_ms / loop_ms:.2f}")


if __name__ == "__main__":
    main()
