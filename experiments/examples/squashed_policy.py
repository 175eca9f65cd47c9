"""A policy with actions in (-1, 1), trained for reward plus entropy as in soft actor-critic.

python -m experiments.examples.squashed_policy

The task is one step long: push a point towards 0 with a bounded force. The best policy is
proportional to exp(reward / temperature), so its objective is known.
"""

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxnll as jn

TEMPERATURE = 0.1
ACTION = jn.Transformed(jn.Normal(), jn.bijections.Tanh())


def reward(position, action):
    return -((position + action) ** 2)


class Policy(nn.Module):
    @nn.compact
    def __call__(self, position):
        return jn.Head(ACTION)(nn.tanh(nn.Dense(32)(position[:, None])))


def objective(params, key, count):
    position_key, action_key = jax.random.split(key)
    position = jax.random.uniform(position_key, (count,), minval=-2, maxval=2)
    # Draws carry the gradient, and their log density holds even where tanh has rounded to ±1.
    action, log_prob = ACTION(Policy().apply(params, position)).sample_and_log_prob(action_key)
    return (reward(position, action) - TEMPERATURE * log_prob).mean()


def best_objective():
    """The temperature times the log of ∫ exp(reward / temperature), averaged over positions."""
    grid = (np.arange(1000) + 0.5) / 500 - 1
    weights = np.exp(reward(2 * grid[:, None], grid) / TEMPERATURE)
    return TEMPERATURE * np.log(2 * weights.mean(1)).mean()


def main(steps=2000):
    optimizer, key = optax.adam(optax.cosine_decay_schedule(2e-2, steps)), jax.random.key(0)

    def step(state, key):
        params, opt_state = state
        gradient = jax.grad(lambda params: -objective(params, key, 256))(params)
        updates, opt_state = optimizer.update(gradient, opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    params = jax.jit(Policy().init)(key, np.zeros(1))
    start = params, optimizer.init(params)
    params = jax.lax.scan(step, start, jax.random.split(key, steps))[0][0]
    found = float(jax.jit(objective, static_argnums=2)(params, key, 500_000))
    print(f"reward plus entropy bonus: {found:.3f}; the best of any policy: {best_objective():.3f}")
    return best_objective() - found


if __name__ == "__main__":
    main()
