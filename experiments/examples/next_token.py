"""A small transformer in NNX, trained on `compute_projected_loss` across the visible devices.

    python -m experiments.examples.next_token

It has tied embeddings, padded sequences and a z-loss, and reports its accuracy. The text is a
Markov chain: a token has one likely successor, or else is followed by a draw from Zipf's law.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

import jaxnll as jn

WIDTH, HEAD_COUNT, LAYER_COUNT, MAX_LENGTH = 64, 4, 2, 32
PADDING_TOKEN, SUCCESSOR_PROBABILITY, Z_LOSS = 0, 0.7, 1e-4


class MarkovChain:
    def __init__(self, vocabulary_size):
        weights = np.r_[0, 1 / np.arange(1, vocabulary_size) ** 1.2]
        self.zipf, self.generator = weights / weights.sum(), np.random.default_rng(0)
        self.successors = self.generator.choice(vocabulary_size, vocabulary_size, p=self.zipf)

    def sample_batch(self, sequence_count):
        """Inputs and labels of shape `(sequence_count, MAX_LENGTH)`, padded at the end."""
        tokens = self.generator.choice(
            len(self.zipf), (sequence_count, MAX_LENGTH + 1), p=self.zipf
        )
        for index in range(MAX_LENGTH):
            follows = self.generator.random(sequence_count) < SUCCESSOR_PROBABILITY
            tokens[follows, index + 1] = self.successors[tokens[follows, index]]
        lengths = self.generator.integers(MAX_LENGTH // 2, MAX_LENGTH + 1, (sequence_count, 1))
        tokens[np.arange(MAX_LENGTH + 1) > lengths] = PADDING_TOKEN
        return tokens[:, :-1], tokens[:, 1:]

    def compute_nll(self, tokens, labels):
        tokens, labels = tokens[labels != PADDING_TOKEN], labels[labels != PADDING_TOKEN]
        follows = SUCCESSOR_PROBABILITY * (self.successors[tokens] == labels)
        return -np.log(follows + (1 - SUCCESSOR_PROBABILITY) * self.zipf[labels]).mean()


class TransformerBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEAD_COUNT, WIDTH, decode=False, out_kernel_init=nnx.initializers.zeros, rngs=rngs
        )
        self.mlp = nnx.Sequential(
            nnx.RMSNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(4 * WIDTH, WIDTH, kernel_init=nnx.initializers.zeros, rngs=rngs),
        )

    def __call__(self, features, mask):
        features += self.attention(self.attention_norm(features), mask=mask)
        return features + self.mlp(features)


class Transformer(nnx.Module):
    """Maps tokens to features. Its embedding is also the kernel of the loss."""

    def __init__(self, vocabulary_size, rngs):
        self.tokens = nnx.Embed(vocabulary_size, WIDTH, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((1, MAX_LENGTH, WIDTH)))
        self.blocks = nnx.List(TransformerBlock(rngs) for _ in range(LAYER_COUNT))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        # Padding comes last, so the causal mask already hides it from every real token.
        features, mask = self.tokens(tokens) + self.positions[...], nnx.make_causal_mask(tokens)
        for block in self.blocks:
            features = block(features, mask)
        return self.norm(features)


def compute_row_losses(logits, labels):
    dist = jn.Categorical(logits.shape[-1])(logits)
    nll, z_loss = dist.nll(labels), Z_LOSS * jax.nn.logsumexp(logits, -1) ** 2
    return nll + z_loss, {"nll": nll, "accuracy": dist.mode() == labels}


def compute_loss(model, tokens, labels):
    is_real = labels != PADDING_TOKEN
    loss, row_metrics = jn.compute_projected_loss(
        compute_row_losses,
        model(tokens),
        model.tokens.embedding[...],
        labels,
        where=is_real,
        has_aux=True,
        transpose_kernel=True,
    )
    return loss, {name: jn.reduce(values, where=is_real) for name, values in row_metrics.items()}


@nnx.jit
def train_step(model, optimizer, tokens, labels):
    gradients, metrics = nnx.grad(compute_loss, has_aux=True)(model, tokens, labels)
    optimizer.update(model, gradients)
    return metrics


def main(vocabulary_size=32_000, step_count=400):
    """Train, and return the test accuracy and the test NLL's excess over the true chain's."""
    chain, device_count = MarkovChain(vocabulary_size), jax.device_count()
    batch_size = device_count * max(16 // device_count, 1)
    with jax.set_mesh(jax.make_mesh((device_count,), ("batch",), axis_types=(AxisType.Auto,))):
        model = Transformer(vocabulary_size, nnx.Rngs(0))
        schedule = optax.cosine_decay_schedule(0.01, step_count)
        optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
        for step in range(1, step_count + 1):
            batch = jax.device_put(chain.sample_batch(batch_size), PartitionSpec("batch"))
            metrics = jax.device_get(train_step(model, optimizer, *batch))
            if step % 100 == 0:
                print(f"step {step}: NLL {metrics['nll']:.2f}, accuracy {metrics['accuracy']:.1%}")
        test_batch = chain.sample_batch(16 * batch_size)
        sharded_batch = jax.device_put(test_batch, PartitionSpec("batch"))
        _, metrics = jax.device_get(nnx.jit(compute_loss)(model, *sharded_batch))
    true_nll = chain.compute_nll(*test_batch)
    print(
        f"test accuracy {metrics['accuracy']:.1%} and NLL {metrics['nll']:.2f}; the true chain's "
        f"NLL is {true_nll:.2f}, and a uniform guess's {np.log(vocabulary_size):.2f}"
    )
    return metrics["accuracy"], metrics["nll"] - true_nll


if __name__ == "__main__":
    main()
