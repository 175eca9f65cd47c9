"""Files as people save them give the clean file's columns, or a message that names the cause."""

import gzip

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxnll.data.columns import to_columns
from jaxnll.data.files.cells import Conventions
from jaxnll.data.files.table import open_table

CLEAN = """size,kind,day,paid
1250.5,"a, b",2024-01-13,true
-2,c,2024-02-01,false
,c,2024-03-02,true
0.25,,2024-04-25,false
"""
SEMICOLONS = CLEAN.replace(",", ";").replace('"a; b"', "a, b")
EXPECTED = {
    "size": [1250.5, -2, np.nan, 0.25],
    "kind": ["a, b", "c", "c", ""],
    "day": np.array(["2024-01-13", "2024-02-01", "2024-03-02", "2024-04-25"], "datetime64[us]"),
    "paid": [1, 0, 1, 0],
}


def replace_dates(text, *days):
    for old, new in zip(EXPECTED["day"].astype("datetime64[D]").astype(str), days, strict=True):
        text = text.replace(old, new)
    return text


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, names=EXPECTED, **conventions):
        (path := tmp_path / "it's [a] table*.csv").write_bytes(
            text if isinstance(text, bytes) else text.encode()
        )
        with open_table(path, Conventions(**conventions)) as table:
            return table.read(dict.fromkeys(names))

    return read_text


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "padded cells": SEMICOLONS.replace(";", " ; "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "title": "Sales, by day\n\n" + CLEAN,
    "padded title": "Sales,,,\nExported,today,,\n,,,\n" + CLEAN,
    "missing spellings": CLEAN.replace("\n,c", "\nN/A,c").replace(",,", ",NULL,"),
    "header case": CLEAN.replace("size,kind", "SIZE, Kind"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1250", "1.250"),
    "day first": replace_dates(CLEAN, "13/01/2024", "01/02/2024", "02/03/2024", "25/04/2024"),
    "month first": replace_dates(CLEAN, "1/13/2024", "2/1/2024", "3/2/2024", "4/25/2024"),
    "month names": replace_dates(CLEAN, "13 Jan 2024", "1 Feb 2024", "2 Mar 2024", "25 Apr 2024"),
    "offsets": CLEAN.replace("2024-01-13", "2024-01-13T02:00:00+02:00"),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_the_same_columns(read_text, name):
    np.testing.assert_equal(
        read_text(EQUIVALENT_FILES[name]),
        {key: np.array(values) for key, values in EXPECTED.items()},
    )


AMBIGUOUS = replace_dates(CLEAN, "03/01/2024", "01/02/2024", "02/03/2024", "05/04/2024")
INVALID_FILES = {
    "'size' holds numbers, but row 2 is 'oops'": CLEAN.replace("-2,", "oops,"),
    "row 1 is '.1250.5'. Write every cell in one way": "size\n$1250.5\n€2\n",
    "row 2 is '5%'. Write every cell in one way": "size\n0.5\n5%\n",
    "row 3 is 'ask'": "size\n$1.50\n$2.50\nask\n",
    "row 2 is '1_000'": "size\n1\n1_000\n3\n",
    "row 1 is 'kg'. If that row gives units": CLEAN.replace("paid\n", "paid\nkg,,,\n"),
    "Row 5, the last .* is a total: see column 'kind'": CLEAN + "1248.75,Total,,\n",
    "'day' has '03/01/2024' in row 1.*date_format": AMBIGUOUS,
    "'day' holds dates, but row 2 is 'soon'": CLEAN.replace("2024-02-01", "soon"),
    "'size' has '1,250' in row 1.*decimal": CLEAN.replace("1250.5", '"1,250"').replace("0.25", "7"),
    "Row 1 .* more cells": CLEAN.replace('"', ""),
    "Row 5 .* fewer cells": CLEAN + "Source: us\n",
    "two columns named 'size'": CLEAN.replace("kind", "size"),
    "no rows": "size,kind\n",
    "no header": "1,2\n3,4\n",
    "is empty": "",
    "not UTF-8": CLEAN.replace("a, b", "é").encode("latin-1"),
    "limit is 2,000": "\n".join([",".join(f"c{i}" for i in range(2001))] * 2),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_a_message_names_the_cause(read_text, message):
    with pytest.raises(ValueError, match=message):
        read_text(INVALID_FILES[message])


def test_a_total_with_no_label_is_detected(read_text):
    with pytest.raises(ValueError, match="Row 6.*total"):
        read_text("a,b\n" + "2,3\n" * 5 + "10,15\n", "ab")


def test_an_invalid_word_far_down_a_long_column_is_detected(read_text):
    with pytest.raises(ValueError, match="row 30001 is 'oops'"):
        read_text("a\n" + "".join(f"{i}.5\n" for i in range(30_000)) + "oops\n", "a")


def test_conventions_settle_what_is_ambiguous(read_text):
    assert read_text(AMBIGUOUS, date_format="%d/%m/%Y")["day"][0] == np.datetime64("2024-01-03")
    assert [read_text("a;b\n1.250;x\n7;y\n", "a", decimal=mark)["a"][0] for mark in ".,"] == [
        1.25,
        1250,
    ]


def test_names_never_reach_sql(read_text):
    name = "x'); DROP TABLE file0; --{0}"
    assert read_text(f'"{name}",n\n1,2\n', [name, "n"]) == {name: [1], "n": [2]}


def test_a_directory_of_parquet_files(tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN)
    for part in (0, 1):
        duckdb.read_csv(str(tmp_path / "clean.csv")).limit(2, 2 * part).write_parquet(
            str(tmp_path / f"{part}.parquet")
        )
    with open_table(tmp_path, Conventions()) as table:
        np.testing.assert_equal(
            table.read(dict.fromkeys(EXPECTED)), {k: np.array(v) for k, v in EXPECTED.items()}
        )
        last = table.list_chunks(1)[-1]
        assert (table.get_first_row(last), table.read({"size": None}, last)) == (
            4,
            {"size": [0.25]},
        )


def test_a_long_table_keeps_its_row_order(read_text):
    columns = read_text(
        "n,kind\n" + "".join(f"{n},{'abc'[n % 3]}\n" for n in range(300_000)), ["n", "kind"]
    )
    np.testing.assert_array_equal(columns["n"], np.arange(300_000))
    assert (columns["kind"] == np.array([*"abc"] * 100_000)).all()


def test_odd_files_are_not_misread(read_text):
    assert read_text(",,x,y\na,b,1,2\nc,d,3,4\n", "x")["x"].tolist() == [1, 3]
    assert read_text('a,b\n1.234,"1,5"\n950,"2,25"\n', "a")["a"].tolist() == [1234, 950]
    assert read_text("a,b\n1,good\n5,bad\n3,bad\n2,average\n", "b")["b"][-1] == "average"
    with pytest.raises(ValueError, match="Row 1 .* Close its quote"):
        read_text('a,b\n1,"x\n2,y\n3,z"\n4,w\n', "ab")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1_12 11_2", ["1_12", "11_2"]),
        ("0x10 0b1", ["0x10", "0b1"]),
        ("$2118.74 -$5 $-0.50 ($7.25) NA", [2118.74, -5, -0.5, -7.25, np.nan]),
        ("12,50\u00a0€ 1.200,00€", [12.5, 1200]),
        ("2.5 (7.25)", [2.5, -7.25]),
        ("(1) (2)", ["(1)", "(2)"]),
        ("12.5% 0 -50%", [0.125, 0, -0.5]),
        ("12.5\u00a0kg 3\u00a0kg", [12.5, 3]),
        (
            "2024-01-01T00:00:00.000000 2024-01-01T01:00:00.500000000+0100",
            np.array(["2024-01-01", "2024-01-01T00:00:00.5"], "M8[us]"),
        ),
    ],
)
def test_how_cells_are_read(read_text, cells, expected):
    text = "a;b\n" + "".join(f"{cell};x\n" for cell in cells.split(" "))
    np.testing.assert_array_equal(read_text(text, "a")["a"], expected)


@pytest.mark.parametrize("spelling", ["%Y %b", "%B %Y", "%b-%Y", "%Y-%m"])
def test_a_month_is_a_date(read_text, spelling):
    months = pd.date_range("1939-01", periods=14, freq="MS")
    table = read_text(
        "a,b\n" + "".join(f"{month:{spelling}},Mark 2020\n" for month in months), "ab"
    )
    np.testing.assert_array_equal(table["a"], months)
    assert table["b"][0] == "Mark 2020"


def test_a_last_row_is_a_total_only_if_it_looks_like_one(read_text):
    rows = "kind,a\nMean,1200\nMax,700\nMin,900\n"
    assert read_text(rows + "Sum,800\n", ["kind"])["kind"][-1] == "Sum"
    for total in ('Sum,"2,800"', "Total,"):
        with pytest.raises(ValueError, match="is a total"):
            read_text(f"{rows}{total}\n", ["kind"])


@pytest.mark.parametrize("seed", range(4))
def test_any_mixture_of_line_ends(read_text, seed):
    ends = np.random.default_rng(seed).choice(["\r\n", "\r", "\n"], 20)
    text = "a,b\r\n" + "".join(f"{11 * n},2{end}" for n, end in enumerate(ends))
    assert read_text(text, "a")["a"].tolist() == [11 * n for n in range(20)]


def read_all(path):
    with open_table(path, Conventions()) as table:
        return table.read(dict.fromkeys(table.names))


def test_parts_are_read_in_natural_order_with_their_directories_as_columns(tmp_path):
    places = {"month=2/part.2": 0, "month=2/part.10": 1.5, "month=10/part.1": 2, "_draft/a": 9}
    for place, value in places.items():
        (path := tmp_path / "city=S%C3%A3o" / f"{place}.parquet").parent.mkdir(
            parents=True, exist_ok=True
        )
        pl.DataFrame({"a": [value]}).write_parquet(path)
    expected = {"a": [0, 1.5, 2], "city": ["São"] * 3, "month": [2, 2, 10]}
    assert {name: values.tolist() for name, values in read_all(tmp_path).items()} == expected


def test_a_damaged_file_is_rejected(tmp_path):
    for name in ("cut.csv.gz", "cut.xlsx", "cut.parquet"):
        (tmp_path / name).write_bytes(gzip.compress(CLEAN.encode())[:-12])
        with pytest.raises(ValueError, match=f"{name} (is cut short|cannot be read)"):
            read_all(tmp_path / name)


@pytest.mark.parametrize("values", [[[1], [2, 3]], [{"a": 1}, {"a": 2}]])
def test_a_list_or_struct_column_is_rejected_by_name(tmp_path, values):
    pl.DataFrame({"tags": values}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="'tags' holds lists or records"):
        read_all(tmp_path / "a.parquet")


def test_what_is_skipped_or_missing_is_counted(tmp_path):
    (path := tmp_path / "a.csv").write_text("Sales\na,b,c\n$1.50,NA,1\n\n,EU,2\n$2,NA,3\n")
    with open_table(path, Conventions()) as table:
        assert table.list_notes(dict.fromkeys("abc")) == [
            "Skipped 1 row(s) above the header.",
            "Read 'a' as numbers, without its '$'.",
            "Missing values: 1 in 'a'; 2 in 'b' (written as 'NA').",
        ]


def create_random_frame(generator):
    rows = generator.integers(5, 40)
    words = [
        "a, b",
        'say "hi"',
        "x;y",
        "1_12",
        "11_2",
        "Köln",
        "東京",
        "Sum",
        "none",
        "it's",
        "a|b",
    ]
    times = pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.integers(0, 1e8, rows), "s")
    frame = pd.DataFrame(
        {
            "real": generator.normal(size=rows) * 10.0 ** generator.integers(-12, 12),
            "money": generator.gamma(2, 500, rows).round(generator.integers(0, 4)),
            "whole": pd.array(generator.integers(-(10**9), 10**9, rows), "Int64"),
            "flag": pd.array(generator.random(rows) < 0.5, "boolean"),
            "label, long": generator.choice(words, rows),
            "kind": pd.Categorical(generator.choice(words[:3], rows)),
            "day": times.normalize(),
            "moment": times,
        }
    )
    gaps = generator.random(frame.shape) < generator.choice([0, 0.2])
    gaps[0] = gaps[:, 0] = False
    return frame.mask(gaps)[generator.permutation(frame.columns)]


WRITERS = {
    "pandas.csv": lambda frame, path: frame.to_csv(path, index=False),
    "pandas.csv.gz": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "pandas.parquet": lambda frame, path: frame.to_parquet(path),
    "pandas.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "polars.csv": lambda frame, path: pl.from_pandas(frame).write_csv(path),
    "polars.parquet": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
    "duckdb.csv": lambda frame, path: duckdb.from_df(frame).write_csv(str(path)),
    "duckdb.parquet": lambda frame, path: duckdb.from_df(frame).write_parquet(str(path)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_saved_frame_reads_back_equal(tmp_path, name):
    for seed in range(3):
        frame = create_random_frame(np.random.default_rng([seed, *name.encode()]))
        WRITERS[name](frame, tmp_path / name)
        found, expected = read_all(tmp_path / name), to_columns(frame)
        assert list(found) == list(expected)
        for column, values in expected.items():
            if values.dtype.kind == "f":
                np.testing.assert_allclose(found[column], values, rtol=1e-14)
            else:
                np.testing.assert_array_equal(found[column], values, strict=True)
