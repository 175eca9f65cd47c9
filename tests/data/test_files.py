"""Preambles, encodings, Arrow types and wide tables."""

import os

import jax.experimental.sparse
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal, assert_equal

import jaxnll as jn
from jaxnll.cli.config import build_config
from jaxnll.cli.dataset import Dataset
from jaxnll.cli.reading import list_reading_notes
from jaxnll.data.columns import to_columns
from jaxnll.data.files import table as table_module
from jaxnll.data.files.cells import Conventions
from jaxnll.data.files.table import open_table


def read_table(path, **conventions):
    with open_table(path, Conventions(**conventions)) as table:
        return table.read(dict.fromkeys(table.names))


PREAMBLES = {
    "comments": "# Exported by the till\n# units: m, kg\n",
    "comment of the table's width": "# a, b, c\n",
    "wide comment": "# a, b, c, d, e, f\n#\n",
    "many comments": "# key, value\n" * 300,
    "comments with other separators": "// a; b\n" * 5,
    "comment with a quote": '# 5" pipes\n',
    "title of two cells": "Sales report,2024\n",
    "title and blank row": "Sales report,Q1 2024\n\n",
    "padded title": "Exported:,today,\n",
    "several titles": "Sales\nFrom,2024-01-01\nTo,2024-12-31\n",
}


@pytest.mark.parametrize("column_count", [2, 3, 5])
@pytest.mark.parametrize("name", PREAMBLES)
def test_rows_above_the_header_are_skipped(tmp_path, name, column_count):
    frame = pd.DataFrame(np.arange(20).reshape(4, 5) / 2, columns=[*"vwxyz"]).iloc[:, :column_count]
    (path := tmp_path / "a.csv").write_text(PREAMBLES[name] + frame.to_csv(index=False))
    assert_equal(read_table(path), to_columns(frame))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#,y\n1,2\n3,4\n", {"#": [1, 3], "y": [2, 4]}),
        ("# comment\n#id,y\n1,2\n3,4\n", {"#id": [1, 3], "y": [2, 4]}),
        ("colour,y\n#ff0000,2\nred,4\n", {"colour": ["#ff0000", "red"], "y": [2, 4]}),
        ("% fat,y\n1,2\n3,4\n", {"% fat": [1, 3], "y": [2, 4]}),
        ("dose 1,y\na,NA\nb,4\n", {"dose 1": ["a", "b"], "y": [np.nan, 4]}),
        ("Sales,2024\ncity,2023,2024\na,1,2\nb,3,4\n", {"city": [*"ab"], "2023": [1, 3]}),
        ("Sales,all\na,b,c\nu,v,w\nx,y,z\n", {"a": [*"ux"], "c": [*"wz"]}),
    ],
)
def test_the_header_is_found_whatever_its_names(tmp_path, text, expected):
    (path := tmp_path / "a.csv").write_text(text)
    found = read_table(path)
    for name, values in expected.items():
        assert_array_equal(found[name], values)


def test_a_row_of_units_is_not_taken_for_the_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("height,weight\nm,kg\n1,2\n3,4\n5,6\n")
    with pytest.raises(ValueError, match="'height' holds numbers, but row 1 is 'm'"):
        read_table(path)


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16", "utf-16-be", "utf-32"])
def test_an_encoding_is_specified_and_never_detected(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text('"größe",ort\r\n2 €,Köln\r\n', encoding)
    with pytest.raises(ValueError, match="not UTF-8 text.*--encoding"):
        read_table(path)
    assert read_table(path, encoding=encoding) == {"größe": [2], "ort": ["Köln"]}


def test_a_wrong_encoding_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\n1,2\n3")
    with pytest.raises(ValueError, match="--encoding. is 'ansi-x'"):
        read_table(path, encoding="ansi-x")
    with pytest.raises(ValueError, match="not utf-16 text.*--encoding"):
        read_table(path, encoding="utf-16")


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_parquet_duration_is_in_seconds(tmp_path, library, unit):
    frame = pd.DataFrame({"wait": pd.to_timedelta([90, None, -2], "s").as_unit(unit)})
    path = tmp_path / "a.parquet"
    frame.to_parquet(path) if library == "pandas" else pl.from_pandas(frame).write_parquet(path)
    assert_array_equal(read_table(path)["wait"], [90, np.nan, -2])


def test_parquet_files_may_differ_in_their_duration_unit(tmp_path):
    for unit in ("ms", "ns"):
        durations = pd.to_timedelta([1.5], "s").as_unit(unit)
        pd.DataFrame({"wait": durations}).to_parquet(tmp_path / f"{unit}.parquet")
    assert_array_equal(read_table(tmp_path)["wait"], [1.5, 1.5])


def test_parquet_names_may_differ_only_in_case(tmp_path):
    path, wait = tmp_path / "a.parquet", pd.to_timedelta([2], "s").as_unit("ms")
    pd.DataFrame({"t": [1], "T": wait}).to_parquet(path)
    assert read_table(path) == {"t": [1], "T": [2]}
    # A run that stored no formats was trained on these names and units.
    assert read_table(path, trained_formats=None) == {"t": [1], "T_1": [2000]}


@pytest.mark.parametrize("dtype", [pa.int64(), pa.uint64()])
def test_large_arrow_integers_are_read_as_from_polars(dtype):
    values = pa.array([2**60 + 1, None, 2**60 + 2], dtype)
    table = pa.table({"size": values, "user_id": values})
    expected = {"size": [2.0**60, np.nan, 2.0**60], "user_id": [f"{2**60 + 1}", "", f"{2**60 + 2}"]}
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(table)):
        assert_equal(to_columns(frame), {name: np.array(v) for name, v in expected.items()})


@pytest.mark.parametrize(
    "to_sparse",
    [scipy.sparse.csr_matrix, scipy.sparse.dok_array, jax.experimental.sparse.BCOO.fromdense],
)
def test_sparse_input_is_named(to_sparse):
    dense = np.eye(30)
    for fit in (jn.fit, jn.fit_linear):
        with pytest.raises(ValueError, match="x is sparse"):
            fit(to_sparse(dense), np.arange(30.0), jn.Normal())
        with pytest.raises(ValueError, match="y is sparse"):
            fit(dense, scipy.sparse.csr_array(dense[:, :1]), jn.Normal())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_wide_table_needs_few_queries(tmp_path, generator, monkeypatch, suffix):
    frame = pd.DataFrame(generator.normal(size=(20, 300))).add_prefix("x")
    frame.iloc[0] = np.nan
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"a.{suffix}", index=False)
    queries, connect = [], table_module.duckdb.connect

    class CountingConnection:
        def __init__(self, connection):
            self.connection = connection

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.connection.close()

        def __getattr__(self, name):
            queries.append(name)
            return getattr(self.connection, name)

    monkeypatch.setattr(
        table_module.duckdb, "connect", lambda config: CountingConnection(connect(config=config))
    )
    with open_table(path, Conventions()) as table:
        dataset = Dataset(table, build_config({"data": {"path": path}, "targets": {"x0": {}}}, {}))
        list_reading_notes(table, dataset.config, dataset.kinds)
        assert len(dataset.get_column_formats()) == 300
        np.testing.assert_allclose(dataset.sample.rows.x["x299"][-19:], frame.x299[1:])
    assert len(queries) < 60


@pytest.mark.parametrize("core_count", [1, 32])
def test_threads_and_memory_follow_the_usable_cores(tmp_path, monkeypatch, core_count):
    monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)
    (path := tmp_path / "a.csv").write_text("a\n1\n")
    with open_table(path, Conventions()) as table:
        ((thread_count, memory),) = table._fetch_rows(
            "SELECT current_setting('threads'), "
            "parse_formatted_bytes(current_setting('memory_limit'))"
        )
    assert thread_count == core_count
    assert memory >= 125e6 * core_count
