"""One recurrent network forecasts many series of very different sizes, a step ahead.

python -m experiments.examples.recurrent_forecaster
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxnll as jn

LENGTH, CONTEXT_LENGTH, BATCH_SIZE = 48, 12, 64
# The network predicts in each series' own units of shift and scale.
FAMILY = jn.Transformed(jn.StudentT(), jn.bijections.Affine(jn.KNOWN, jn.KNOWN))


def simulate_batch(key, series_count=BATCH_SIZE):
    """Seasonal series with heavy-tailed noise, their forecast targets, and the true forecast."""
    keys = jax.random.split(key, 4)
    size = 10 ** jax.random.uniform(keys[0], (series_count, 1), maxval=4)
    phase = jax.random.uniform(keys[1], (series_count, 1), maxval=2 * np.pi)
    season = size * (5 + jnp.sin(2 * np.pi * jnp.arange(LENGTH + 1)[None] / 12 + phase))
    series = jn.StudentT().of(loc=season, scale=0.2 * size, df=5.0).sample(keys[2])
    shift, scale = series[:, :CONTEXT_LENGTH].mean(1), series[:, :CONTEXT_LENGTH].std(1)
    # A series ends early, and the context that gave its scaling is not scored.
    end = jax.random.randint(keys[3], (series_count, 1), LENGTH // 2, LENGTH + 1)
    time = jnp.arange(LENGTH)[None]
    rows = {
        "where": (time >= CONTEXT_LENGTH) & (time < end),
        "known": {"affine_shift": shift, "affine_scale": scale},
    }
    truth = jn.StudentT().of(loc=season[:, 1:], scale=0.2 * size, df=5.0)
    return (series[:, :-1] - shift[:, None]) / scale[:, None], series[:, 1:], rows, truth


class Forecaster(nnx.Module):
    def __init__(self, rngs):
        self.cell = nnx.GRUCell(1, 32, rngs=rngs)
        self.head = jn.nnx.Head(32, FAMILY, rngs=rngs)

    def __call__(self, x):
        _, states = jax.lax.scan(self.cell, jnp.zeros((len(x), 32)), x.T[..., None])
        return self.head(states.swapaxes(0, 1))


def main(path=Path("forecaster.jax"), step_count=1000):
    network = Forecaster(nnx.Rngs(0))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, step_count))
    opt_state = optimizer.init(nnx.state(network, nnx.Param))
    step, simulate = jax.jit(jn.train_step(FAMILY, optimizer)), jax.jit(simulate_batch)
    train_key, calibration_key, test_key = jax.random.split(jax.random.key(0), 3)
    for key in jax.random.split(train_key, step_count):
        x, y, rows, _ = simulate(key)
        network, opt_state, _ = step(network, opt_state, x, y, **rows)

    x, y, rows, _ = simulate(calibration_key)
    calibration = jn.fit_calibration(FAMILY, network(x), y, **rows)

    @jax.jit
    def evaluate_batch(x, y, rows, truth):
        dist = FAMILY(calibration.apply(network(x)), known=rows["known"])
        return [jn.compute_metrics(each, y, where=rows["where"]) for each in (dist, truth)]

    batches = [simulate(key) for key in jax.random.split(test_key, 8)]
    metrics, true_metrics = evaluate_batch(*batches[0])
    for batch in batches[1:]:
        new, new_true = evaluate_batch(*batch)
        metrics, true_metrics = metrics.merge(new), true_metrics.merge(new_true)
    scores, true_nll = metrics.compute(), true_metrics.compute()["nll"]
    print(f"NLL {scores['nll']:.3f}, against {true_nll:.3f} for the truth")

    model = jn.Model.from_function(None, network, FAMILY, calibration=calibration)
    model.export(path, quantiles=(0.05, 0.95), example=x, overwrite=True)
    function = jax.export.deserialize(bytearray(path.read_bytes()))
    x, y, rows, _ = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    low, high = np.moveaxis(function.call(x, rows["known"])["quantiles"], -1, 0)
    coverage = ((low <= y) & (y <= high))[rows["where"]].mean()
    print(f"The 90% intervals of {path} cover {coverage:.1%}")
    return scores, true_nll, coverage


if __name__ == "__main__":
    main()
