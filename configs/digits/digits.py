"""The data and the network that sweep.toml names."""

import flax.linen as nn
import jax
import numpy as np
from sklearn.datasets import load_digits


def load_arrays() -> dict[str, np.ndarray]:
    """1,797 images of shape (8, 8, 1), and their labels."""
    digits = load_digits()
    return {"image": digits.images[..., None], "label": digits.target}


class ConvNet(nn.Module):
    """From images to features. jaxnll adds the output layer."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(self.width, (3, 3))(images))
        x = nn.relu(nn.Conv(2 * self.width, (3, 3), strides=2)(x))
        return nn.relu(nn.Dense(4 * self.width)(x.reshape(len(x), -1)))
