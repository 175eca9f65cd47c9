"""Arrays from an .npz file or a loader."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import jaxnll as jn
from jaxnll.data.files.arrays import open_batches, read_npz

ARRAYS = {
    "image": np.arange(120, dtype=np.uint8).reshape(20, 3, 2),
    "label": np.array(["cat", "horse"] * 10),
    "id": 2**60 + np.arange(20),
}
KINDS = {"image": "array", "label": "label", "id": "verbatim"}


def test_batches_and_an_npz_file_give_the_same_rows(tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    batches = ({n: a[i : i + 7].copy() for n, a in ARRAYS.items()} for i in range(0, 20, 7))
    with open_batches("loader", batches) as spooled:
        for table in (read_npz(tmp_path / "a.npz"), spooled):
            chunks = [table.read(KINDS, chunk) for chunk in table.list_chunks(6)]
            columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in KINDS}
            assert_equal(columns, table.read(KINDS))
            assert_array_equal(columns["image"], ARRAYS["image"], strict=True)
            assert columns["id"].tolist() == [str(2**60 + i) for i in range(20)]
            assert table.count_labels("label", 5) == {"cat": 10, "horse": 10}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"x": np.ones(3), "y": np.ones(4)}, "expected equal first axes"),
        (None, "of type NoneType, expected a dict of arrays"),
        ([], "no batches"),
        ([(np.ones((2, 3)), np.ones(2)), (np.ones((2, 4)), np.ones(2))], "Batch 1 of loader"),
        (itertools.repeat(ARRAYS), "again and again"),
    ],
)
def test_an_invalid_loader_is_rejected(result, message):
    with pytest.raises(ValueError, match=message), open_batches("loader", result):
        pass


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(ValueError, match="cannot be read as an .npz file"):
        read_npz(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("normal", jn.Independent(jn.Normal(), (3, 2))),
        ("multivariate_normal", jn.Independent(jn.MultivariateNormal(2), 3)),
    ],
)
def test_an_array_target_gets_a_family_of_its_shape(text, expected):
    target = jn.TargetColumns(["y"], shape=[3, 2]).with_family(text)
    y = ARRAYS["image"].astype(float)
    assert target.parsed == expected
    assert_array_equal(target.values({"y": y}), y)
    with pytest.raises(ValueError, match=r"but 'y' has \(3, 2\)"):
        target.with_family("multivariate_normal(5)")
