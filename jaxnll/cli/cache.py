"""The command line's persistent compilation cache."""

import atexit
import glob
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import platformdirs

from jaxnll.compilation import set_export_cache_directory

MAX_CACHE_BYTES = 200 * 2**20
# JAX reports a failed cache access only as a plain warning with this text.
JAX_CACHE_ERROR = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"


def enable_compilation_cache() -> None:
    """Enable JAX's cache and the export cache, by default in the user's cache directory."""
    settings = jax.config.values
    configured = settings["jax_compilation_cache_dir"]
    if (
        not settings["jax_enable_compilation_cache"]
        or configured == ""
        or "://" in (configured or "")
    ):
        return
    directory = Path(configured) if configured else platformdirs.user_cache_path("jaxnll")
    try:
        # Whoever can write to the cache can run code as this user.
        directory.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        return
    set_export_cache_directory(directory)
    if not configured:
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        atexit.register(trim_cache, directory)


@contextmanager
def repair_compilation_cache() -> Iterator[None]:
    """Delete each entry that JAX fails to read or write, and hide its warning.

    JAX never overwrites an entry. After a failed read it compiles the program, and then stores it
    in place of the deleted one.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if match := re.match(JAX_CACHE_ERROR, str(message)):
            _delete_corrupt_entries(program_name=match[2])
        else:
            show_warning(message, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", JAX_CACHE_ERROR)
        warnings.showwarning = handle_warning
        yield


def _delete_corrupt_entries(program_name: str) -> None:
    """The warning names the program, which has an entry for each signature."""
    directory = Path(jax.config.values["jax_compilation_cache_dir"])
    with suppress(OSError, ImportError):
        from compression import zstd  # An optional part of Python's standard library.

        for path in directory.glob(f"{glob.escape(program_name)}-*-cache"):
            try:
                zstd.decompress(path.read_bytes())
            except zstd.ZstdError:
                path.unlink()


def trim_cache(directory: Path, max_bytes: int = MAX_CACHE_BYTES) -> None:
    """Delete the least recently used entries until the cache holds at most `max_bytes`.

    JAX's size limit would list the whole directory again for every entry that it adds.
    """
    with suppress(OSError):
        files = {
            file: file.stat()
            for suffix in ("cache", "trace")
            for file in directory.glob(f"*-{suffix}")
        }
        total_bytes = 0
        for file in sorted(files, key=lambda file: files[file].st_atime, reverse=True):
            total_bytes += files[file].st_size
            if total_bytes > max_bytes:
                file.unlink(missing_ok=True)
