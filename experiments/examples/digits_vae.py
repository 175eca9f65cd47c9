"""A variational autoencoder for scikit-learn's digits, whose pixels are whole numbers up to 16.

python -m experiments.examples.digits_vae
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxnll as jn

LATENTS, BATCH = 8, 100
CODE = jn.Independent(jn.Normal(), LATENTS)
# The end bins take the tails, so the many blank pixels need no special case.
IMAGE = jn.Independent(jn.Discretized(jn.Logistic(), step=1 / 16, low=0, high=1), 64)


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, images, key):
        """Each image's negative evidence lower bound, in nats."""
        posterior = CODE(nn.Dense(CODE.num_outputs)(nn.silu(nn.Dense(128)(images))))
        prior = CODE(np.zeros(CODE.num_outputs))
        raw = nn.Dense(IMAGE.num_outputs)(nn.silu(nn.Dense(128)(posterior.sample(key))))
        return IMAGE.nll(raw, images) + jn.kl(posterior, prior)


def histogram_loss(train, test):
    """Nats per image where each pixel has its own histogram, and ignores the others."""
    counts = 0.5 + (train[..., None] == np.arange(17) / 16).sum(0)
    log_probs = np.log(counts / counts.sum(1, keepdims=True))
    return -log_probs[np.arange(64), np.round(16 * test).astype(int)].sum(1).mean()


def main(steps=4000):
    images = np.random.default_rng(0).permutation(load_digits().data / 16).astype("float32")
    train, test = images[:1500], images[1500:]
    model, key = Autoencoder(), jax.random.key(0)
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))

    def step(state, key):
        (params, opt_state), (row_key, code_key) = state, jax.random.split(key)
        batch = jax.random.choice(row_key, train, (BATCH,))
        gradient = jax.grad(lambda params: model.apply(params, batch, code_key).mean())(params)
        updates, opt_state = optimizer.update(gradient, opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    params = jax.jit(model.init)(key, test, key)
    start = params, optimizer.init(params)
    params = jax.lax.scan(step, start, jax.random.split(key, steps))[0][0]
    bound = float(jax.jit(model.apply)(params, test, key).mean())
    baseline = histogram_loss(train, test)
    print(f"autoencoder: at most {bound / 64 / np.log(2):.3f} bits per pixel on held-out images")
    print(f"a histogram for each pixel: {baseline / 64 / np.log(2):.3f}")
    return bound / baseline


if __name__ == "__main__":
    main()
