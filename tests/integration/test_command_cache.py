"""The compilation cache, across processes."""

import os
import subprocess
import sys
import zlib
from compression import zstd

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME")
@pytest.mark.parametrize("home", ["cache", "table.csv"])
def test_cache_is_used_only_if_writable(finished, tmp_path, home):
    variables = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    command = [sys.executable, "-m", "jaxnll", "predict", "run", "table.csv"]
    variables["XDG_CACHE_HOME"] = str(tmp_path / home)
    cold, warm = (
        subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        for _ in range(2)
    )
    assert (cold.returncode, cold.stderr, cold.stdout.count("\n")) == (0, "", 401)
    assert (warm.returncode, warm.stderr, warm.stdout) == (0, "", cold.stdout)
    assert any(tmp_path.glob("cache/jaxnll/*-trace")) == (home == "cache")


@pytest.mark.slow
def test_truncated_cache_entries_are_replaced_silently(finished, tmp_path):
    variables = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", "jaxnll", "predict", "run", "table.csv"]
    options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True}
    expected = subprocess.run(command, **options).stdout
    entries = [*tmp_path.glob("cache/*-cache")], [*tmp_path.glob("cache/*-trace")]
    assert all(entries)
    for index, path in enumerate(entries[0] + entries[1]):
        os.truncate(path, path.stat().st_size // 2 if index else 0)
    result = subprocess.run(command, **options)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", expected)
    for paths, decompress in zip(entries, (zstd.decompress, zlib.decompress), strict=True):
        assert all(decompress(path.read_bytes()) for path in paths)
