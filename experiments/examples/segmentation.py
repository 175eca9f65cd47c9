"""A class per pixel: a small convolutional network finds discs and squares in noisy images.

python -m experiments.examples.segmentation
"""

import flax.linen as nn
import numpy as np

import jaxnll as jn

SIDE = 24


def pictures(count, seed):
    random, (rows, columns) = np.random.default_rng(seed), np.indices((SIDE, SIDE))
    labels = np.zeros((count, SIDE, SIDE), int)
    for label, norm in ((1, 2), (2, np.inf)):
        centres = random.uniform(4, SIDE - 4, (2, count, 1, 1))
        labels[np.linalg.norm([rows - centres[0], columns - centres[1]], norm, axis=0) < 4] = label
    return np.array([0, 1, -1])[labels][..., None] + random.normal(size=(*labels.shape, 1)), labels


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, images):
        for dilation in (1, 2, 1):
            images = nn.silu(nn.Conv(12, (3, 3), kernel_dilation=dilation)(images))
        return images


def main(count=1000, steps=600):
    family = jn.Independent(jn.Categorical(3), (SIDE, SIDE))
    model = jn.fit(
        *pictures(count, 0), family, network=Convolutions(), members=1, steps=steps, batch_size=16
    )
    images, labels = pictures(100, 1)
    found, baseline = (
        jn.evaluate(d, labels)
        for d in (model.predict(images), model.baseline().broadcast_to((100,)))
    )
    for name, scores in (("network", found), ("baseline", baseline)):
        print(
            f"{name}: {scores['nll'] / SIDE**2:.3f} nats per pixel, {scores['accuracy']:.1%} of "
            "pixels right"
        )
    return found["nll"] / baseline["nll"]


if __name__ == "__main__":
    main()
