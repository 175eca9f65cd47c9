"""The persistent cache of exported functions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxnll as jn
from jaxnll.compilation import jit_with_export_cache, set_export_cache_directory


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    set_export_cache_directory(tmp_path)
    yield tmp_path
    set_export_cache_directory(None)


@pytest.fixture
def call_uncached():
    """Call a function as a new process would. Also returns whether it was traced."""
    traced = []

    def compute_survival(factor, dist, y):
        traced.append(True)
        return {"sf": factor * dist.sf(y), "dist": dist}

    def call(*arguments):
        traced.clear()
        compiled = jit_with_export_cache(compute_survival, 1)
        compiled.clear_cache()
        return compiled(*arguments), bool(traced)

    return call


def make_student_t(df, row_count=2):
    return jn.StudentT(df=df)(np.zeros((row_count, 2), np.float32))


def test_cached_export_is_reused_for_other_values(cache_directory, call_uncached):
    assert call_uncached(2, make_student_t(3), np.float32(1))[1]
    result, was_traced = call_uncached(2, make_student_t(3), np.float32(4))
    assert not was_traced
    assert result["dist"].family == jn.StudentT(df=3)
    assert_allclose(result["sf"], 2 * stats.t.sf(4, 3), rtol=1e-5)


@pytest.mark.parametrize(("factor", "df", "row_count"), [(5, 3, 2), (2, 3.5, 2), (2, 3, 7)])
def test_cache_key_covers_static_arguments_family_and_shape(
    cache_directory, call_uncached, factor, df, row_count
):
    call_uncached(2, make_student_t(3), np.float32(1))
    result, was_traced = call_uncached(factor, make_student_t(df, row_count), np.float32(1))
    assert was_traced
    assert_allclose(result["sf"], np.full(row_count, factor * stats.t.sf(1, df)), rtol=1e-5)


def test_cache_key_covers_the_jax_config(cache_directory, call_uncached):
    call_uncached(2, make_student_t(3), np.float32(1))
    with jax.default_matmul_precision("highest"):
        assert call_uncached(2, make_student_t(3), np.float32(1))[1]


def test_corrupt_entry_is_replaced(cache_directory, call_uncached):
    call_uncached(2, make_student_t(3), np.float32(1))
    (path,) = cache_directory.iterdir()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert [call_uncached(2, make_student_t(3), np.float32(1))[1] for _ in range(2)] == [
        True,
        False,
    ]
