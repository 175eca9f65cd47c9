"""`jit` with a persistent cache of exported functions, for a fit's larger programs.

JAX's compilation cache skips compilation, but its key requires tracing, which takes about half of
a short command's time.
"""

import hashlib
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from importlib.metadata import version
from pathlib import Path

import jax
from jax import Array
from jax.stages import Wrapped
from jaxtyping import PyTree

from jaxnll.files import write_atomically

_cache_directory: Path | None = None


def set_export_cache_directory(directory: Path | None) -> None:
    """Cache exported functions in `directory`, or disable the cache with None.

    The cache key covers only this package's source, so enable it only in a process whose families
    and networks are all built in.
    """
    global _cache_directory
    _cache_directory = directory


@cache
def jit_with_export_cache(function: Callable[..., PyTree], static_count: int = 0) -> Wrapped:
    """`jax.jit` of `function`, with its first `static_count` arguments static."""

    @wraps(function)
    def call_function(*arguments: PyTree) -> PyTree:
        # An exported function is specific to its device count.
        if _cache_directory is None or jax.device_count() > 1:
            return function(*arguments)
        return _call_exported(
            _cache_directory, partial(function, *arguments[:static_count]), arguments[static_count:]
        )

    return jax.jit(call_function, static_argnums=range(static_count))


def _call_exported(directory: Path, function: partial[PyTree], arguments: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(arguments)
    name = f"{function.func.__module__}.{function.func.__qualname__}"
    key = (
        function.args,
        structure,
        [*map(jax.typeof, leaves)],
        _compute_environment_key(),
        jax.config.values,
    )
    path = directory / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()}-trace"
    try:
        content = zlib.decompress(path.read_bytes())
    except OSError, zlib.error:
        content = _export_function(function, arguments)
        with suppress(OSError):
            write_atomically(path, zlib.compress(content))
    exported, outputs = pickle.loads(content)
    return outputs.unflatten(jax.export.deserialize(exported).call(*leaves))


def _export_function(function: partial[PyTree], arguments: PyTree) -> bytes:
    """The serialised export of the flattened function, with the tree structure of its outputs."""
    leaves, structure = jax.tree.flatten(arguments)
    structures = []

    def call_flattened(*leaves: Array) -> list[Array]:
        outputs = function(*jax.tree.unflatten(structure, leaves))
        structures.append(jax.tree.structure(outputs))
        return jax.tree.leaves(outputs)

    exported = jax.export.export(jax.jit(call_flattened))(*leaves).serialize()
    return pickle.dumps((exported, structures[0]))


@cache
def _compute_environment_key() -> list[str]:
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        source.update(path.read_bytes() if path.suffix in (".py", ".json") else b"")
    libraries = map(version, ("jax", "jaxlib", "flax", "optax", "numpy"))
    return [source.hexdigest(), *libraries, jax.default_backend()]
