import gc
import os
import signal

import jax
import numpy as np
import pytest
from hypothesis import settings

# Tests mostly compile, which these flags cut by a third. Set XLA_FLAGS to "" for XLA's defaults.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Tracing makes many small objects, and by default Python collects after every 700.
gc.set_threshold(100_000)

# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """The workers, and the processes that tests start, share their compiled programs."""
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(config.cache.mkdir("jax"))
    cache = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0.05,
    }
    for name, value in cache.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    # One worker may come upon an entry that another is still writing, and then compiles its own.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def generator():
    """A stream for one test alone, so that its data do not depend on which tests ran before."""
    return np.random.default_rng(1)


@pytest.fixture
def unoptimized_compilation():
    """Halves the compile time, for tests that run large programs on few rows."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that is compiled or read from the cache."""
    events = []

    def listen(event, *_, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            events.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module", autouse=True)
def free_compiled_programs():
    """Each program holds memory maps, and a process that runs out of them crashes."""
    yield
    jax.clear_caches()
