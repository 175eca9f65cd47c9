"""Interleaved timing, so that a noisy machine slows every contender alike."""

import time
from functools import partial
from statistics import median

import jax
import jax.numpy as jnp
from jax import lax

# Contenders that are there for reference, and are not peers.
REFERENCES = ("jaxnll", "round size")


def race(contenders, seconds=0.25, rounds=5, stream=1):
    """The median seconds per call of each function, waiting for the result after `stream` calls."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            # Let the last contender's threads go to sleep, then wake this one's.
            time.sleep(0.01)
            wait(call())
            deadline, burst = time.perf_counter() + seconds / rounds, []
            while (start := time.perf_counter()) < deadline or not burst:
                for _ in range(stream):
                    result = call()
                wait(result)
                burst.append((time.perf_counter() - start) / stream)
                del result
            times[name].append(median(burst))
    return {name: median(values) for name, values in times.items()}


def wait(result):
    for leaf in jax.tree.leaves(jax.block_until_ready(result)):
        if getattr(leaf, "is_cuda", False):
            leaf.flatten()[0].item()


def jitted(function, *arguments):
    return partial(jax.jit(function), *jax.device_put(arguments))


def scanned(function, repeats, *arguments):
    """A call that runs `function` `repeats` times in one program, and so is dispatched once."""

    def step(state, nothing):
        # Adding a 0 that XLA cannot see to one entry keeps it from lifting work out of the loop.
        arguments = [a.at[(0,) * a.ndim].add(nothing.astype(a.dtype)) for a in state[0]]
        return (arguments, function(*arguments)), None

    def repeat(zeros, *arguments):
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))
        return lax.scan(step, (list(arguments), blank), zeros)[0][1]

    if repeats == 1:
        return jitted(function, *arguments)
    return jitted(repeat, jnp.zeros(repeats), *arguments)


def looped(call, repeats):
    """The same for a library that has no compiled loop."""

    def repeat():
        for _ in range(repeats):
            result = call()
        return result

    return repeat


def front_runners(contenders):
    """Leave out the peers that take over twice as long as the fastest on a first try."""
    peers = {name: call for name, call in contenders.items() if name not in REFERENCES}
    times = race(peers, seconds=0, rounds=1) if len(peers) > 1 else {}
    slow = [name for name, seconds in times.items() if seconds > 2 * min(times.values())]
    return {name: call for name, call in contenders.items() if name not in slow}


def compare(label, size, contenders, **options):
    """Race with each call awaited and, where calls are short, also issued 50 in a row.

    Below a millisecond, waking XLA's threads can take longer than the work. A training loop does
    not wait for each step, and so keeps them awake.
    """
    times = streamed = race(contenders, **options)
    if times["jaxnll"] < 5e-4:
        # Such times jump as the system moves threads between cores, so take many short rounds.
        times = race(contenders, **options | {"rounds": 15})
        streamed = race(contenders, stream=50, **options)
    return versus(label, size, times, streamed=versus(label, size, streamed)["speed-up"])


def compile_times(functions, *arguments, rounds=3):
    """The median seconds to trace and compile each function from cold caches."""
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(function).lower(*arguments).compile()
            times[name].append(time.perf_counter() - start)
    return {name: median(values) for name, values in times.items()}


def versus(label, size, times, **extra):
    """A row of the results: our time, the fastest peer's, and their ratio."""
    peers = {name: t for name, t in times.items() if name not in REFERENCES}
    peer = min(peers, key=peers.get)
    return {
        "what": label,
        "size": size,
        "jaxnll ms": 1e3 * times["jaxnll"],
        "against": peer,
        "its ms": 1e3 * peers[peer],
        "speed-up": peers[peer] / times["jaxnll"],
        **extra,
    }
