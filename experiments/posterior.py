"""One network with a Laplace posterior, against five without, over the standard splits.

    python -m experiments.posterior --data DIR [--sets concrete] [--splits 20]

DIR holds uci/NAME.csv, as for experiments.uci. The NLL is that of standardised targets.
"""

import argparse
from operator import itemgetter
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import sem

import jaxnll as jn
from experiments.markdown import print_table
from experiments.uci_data import splits

FAMILY = jn.Normal()
MEMBER_COUNT, BATCH_SIZE, LEARNING_RATE = 5, 32, 0.01
# The validation rows are scored after each round of steps, and the best round is kept.
ROUND_COUNT, STEPS_PER_ROUND, VALIDATION_FRACTION = 50, 100, 0.1
# The precision of a normal prior on the weights.
WEIGHT_DECAY = 5.0
NETWORK = nn.Sequential([nn.Dense(32), nn.gelu, nn.Dense(32), nn.gelu, nn.Dense(2)])


def standardize_split(x, y, x_test, y_test):
    """Standardised (x, y) for training, for validation and for testing."""
    table, test = np.c_[x, y], np.c_[x_test, y_test]
    parts = *np.split(table, [round((1 - VALIDATION_FRACTION) * len(table))]), test
    parts = [((part - table.mean(0)) / table.std(0)).astype(np.float32) for part in parts]
    return [(part[:, :-1], part[:, -1]) for part in parts]


def train_network(key, training, validation):
    """The parameters of the round with the least validation loss."""
    x, y = training
    optimizer = optax.chain(
        optax.add_decayed_weights(WEIGHT_DECAY / len(y)),
        optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, ROUND_COUNT * STEPS_PER_ROUND)),
    )
    step = jn.train_step(FAMILY, optimizer, apply=NETWORK.apply)

    def take_step(state, index):
        return step(*state, x[index], y[index])[:2], None

    def run_round(carry, key):
        state, best = carry
        indices = jax.random.randint(key, (STEPS_PER_ROUND, BATCH_SIZE), 0, len(y))
        state = jax.lax.scan(take_step, state, indices)[0]
        loss = jn.nll(state[0], *validation, FAMILY, apply=NETWORK.apply)
        best = jax.tree.map(lambda *pair: jnp.where(loss < best[0], *pair), (loss, state[0]), best)
        return (state, best), None

    params = NETWORK.init(key, x[:1])
    start = (params, optimizer.init(params)), (jnp.inf, params)
    return jax.lax.scan(run_round, start, jax.random.split(key, ROUND_COUNT))[0][1][1]


@jax.jit
def train_members(key, training, validation):
    keys = jax.random.split(key, MEMBER_COUNT)
    return jax.vmap(train_network, (0, None, None))(keys, training, validation)


def score_split(index, training, validation, test):
    """Each method's test NLL and 90% coverage. "One network" is the mean over all five in turn."""
    members, (x, y) = train_members(jax.random.key(index), training, validation), test
    plain = FAMILY(jax.vmap(NETWORK.apply, (0, None))(members, x))
    methods = {"five networks": [jn.mix_ensemble(plain)], "one network": [plain]}
    last_layer = {"params": {name: name == "layers_4" for name in members["params"]}}
    for member in range(MEMBER_COUNT):
        params = jax.tree.map(itemgetter(member), members)
        full, partial, low_rank = (
            jn.approximate_posterior(params, *training, FAMILY, apply=NETWORK.apply, **options)
            for options in ({}, {"subset": last_layer}, {"rank": 32})
        )
        for label, dist in (
            ("full matrix", full.predict(x)),
            ("full matrix, 1,024 components", full.predict(x, component_count=1024)),
            ("last layer", partial.predict(x)),
            ("rank 32", low_rank.predict(x)),
        ):
            methods.setdefault(f"one network, {label}", []).append(dist)
    return {
        label: (
            np.mean([dist.nll(y) for dist in dists]),
            np.mean(np.abs(np.array([dist.cdf(y) for dist in dists]) - 0.5) <= 0.45),
        )
        for label, dists in methods.items()
    }


def compare_methods(directory, name, split_count):
    scores = [
        score_split(index, *standardize_split(*split))
        for index, split in enumerate(splits(directory, name, split_count))
    ]
    ensemble_losses = np.array([split["five networks"][0] for split in scores])
    for label in scores[0]:
        losses, coverages = np.array([split[label] for split in scores]).T
        differences = losses - ensemble_losses
        yield {
            "set": name,
            "method": label,
            "test NLL": f"{losses.mean():.3f} ± {sem(losses):.3f}",
            "median split": f"{np.median(losses):.3f}",
            "minus five networks": f"{differences.mean():.3f} ± {sem(differences):.3f}",
            "90% interval covers": f"{coverages.mean():.1%}",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="*", default=["concrete"])
    parser.add_argument("--splits", type=int, default=20)
    options = parser.parse_args()
    print_table(
        row for name in options.sets for row in compare_methods(options.data, name, options.splits)
    )
