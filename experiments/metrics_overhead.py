"""What `compute_metrics` and `merge` add to an evaluation step of a 1,000,000-parameter network."""

import argparse
import time
from collections.abc import Callable
from itertools import pairwise

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

import jaxnll as jn

FAMILIES = [
    jn.Normal(),
    jn.StudentT(),
    jn.Gamma(),
    jn.NegativeBinomial(),
    jn.Mixture(jn.Normal(), 5),
    jn.MultivariateNormal(8),
    jn.Bernoulli(),
    jn.Categorical(10),
    jn.Categorical(1000),
]
PARAMETER_COUNT, WIDTH, ROW_COUNT = 1_000_000, 512, 1024


def time_steps(family: jn.Family, clock: Callable[[], float], repeat_count: int) -> np.ndarray:
    """The median seconds of a step that sums only the NLL, and of one that merges the metrics."""
    generator = np.random.default_rng(0)
    input_count = PARAMETER_COUNT // WIDTH - WIDTH - family.num_outputs
    shapes = pairwise([input_count, WIDTH, WIDTH, family.num_outputs])
    kernels = jax.device_put([generator.normal(0, shape[0] ** -0.5, shape) for shape in shapes])
    x = jax.device_put(generator.normal(size=(ROW_COUNT, input_count)))

    def predict(kernels: list[Array], x: Array) -> jn.Distribution:
        for kernel in kernels[:-1]:
            x = jax.nn.relu(x @ kernel)
        return family(x @ kernels[-1])

    @jax.jit
    def add_nll(total: Array, kernels: list[Array], x: Array, y: PyTree) -> Array:
        return total + predict(kernels, x).nll(y).sum()

    @jax.jit
    def add_metrics(total: jn.Metrics, kernels: list[Array], x: Array, y: PyTree) -> jn.Metrics:
        return total.merge(jn.compute_metrics(predict(kernels, x), y))

    y = jax.jit(lambda *arguments: predict(*arguments).sample(jax.random.key(0)))(kernels, x)
    steps = [(add_nll, jax.device_put(np.float32(0))), (add_metrics, jn.Metrics.empty(family))]

    def time_step(step: Callable[..., PyTree], total: PyTree) -> float:
        start = clock()
        jax.block_until_ready(step(total, kernels, x, y))
        return clock() - start

    # The two alternate, so that a drift in the machine's speed affects both. The first compiles.
    return np.median([[time_step(*step) for step in steps] for _ in range(repeat_count + 1)][1:], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, not wall time")
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print("| family | NLL alone (ms) | with metrics (ms) | added |\n| --- | --- | --- | --- |")
    for family in FAMILIES:
        plain, full = 1000 * time_steps(family, clock, options.repeats)
        print(f"| `{family}` | {plain:.2f} | {full:.2f} | {full / plain - 1:.1%} |", flush=True)


if __name__ == "__main__":
    main()
