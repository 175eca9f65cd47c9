"""Each family on a large batch, beside its JAX peers and the time of its memory traffic alone."""

import jax
import jax.numpy as jnp

from experiments.speed import losses
from experiments.speed.timing import jitted, race

VALUE_COUNT = 2**22 if jax.default_backend() == "cpu" else 2**25
DISTINCT_ROW_COUNT = 4099
# Calls are issued this many at a time, which hides the time to launch one.
STREAM_LENGTH = 10


def measure_bytes_per_second():
    buffer = jnp.ones(2 * VALUE_COUNT)
    seconds = race({"copy": jitted(jnp.negative, buffer)}, stream=STREAM_LENGTH)["copy"]
    return 2 * buffer.nbytes / seconds


def time_against_bandwidth(options):
    """The floor reads the raw outputs and the targets once, and writes the gradient once."""
    bytes_per_second = measure_bytes_per_second()
    for _, family in losses.chosen(options):
        index = jnp.arange(VALUE_COUNT // family.num_outputs | 1) % DISTINCT_ROW_COUNT
        raw, y = (jnp.asarray(array)[index] for array in losses.data(family, DISTINCT_ROW_COUNT))
        calls = {
            name: jitted(jax.value_and_grad(loss), raw, y)
            for name, loss in losses.mean_losses(family).items()
        }
        times = race(calls, seconds=0.1, rounds=3, stream=STREAM_LENGTH)
        seconds = times.pop("jaxnll")
        peer = min(times, key=times.get, default="")
        yield {
            "what": repr(family),
            "size": len(raw),
            "jaxnll ms": 1e3 * seconds,
            "over the memory floor": seconds * bytes_per_second / (2 * raw.nbytes + y.nbytes),
            "against": peer,
            "speed-up": times[peer] / seconds if peer else "",
        }
