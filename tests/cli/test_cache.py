"""The size limit of the compilation cache."""

import os

from jaxnll.cli.cache import trim_cache
from tests.cli_support import read_files


def test_cache_evicts_least_recently_used_entries(tmp_path):
    for age in range(4):
        (tmp_path / f"{age}-cache").write_bytes(bytes(100))
        os.utime(tmp_path / f"{age}-cache", (1e9 - age, 1e9 - age))
    trim_cache(tmp_path, 250)
    assert sorted(read_files(tmp_path)) == ["0-cache", "1-cache"]
