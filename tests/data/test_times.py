"""Times with a zone or an offset follow their local clock, in frames and files alike."""

import json
from datetime import UTC

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn
from jaxnll.cli.reading import read_features
from jaxnll.data.columns import to_columns
from jaxnll.data.files.cells import Conventions
from jaxnll.data.files.table import open_table
from jaxnll.models.migrations import NO_FORMAT
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.reader import read_rows
from jaxnll.tabular.schema import ColumnSchema

# Clocks in Vienna went forward on 31 March 2024, and back on 27 October.
WINTER = pd.Series(pd.date_range("2024-03-01", periods=96, freq="h", tz="Europe/Vienna"))
LATER = pd.Series(pd.date_range("2024-03-30", "2024-10-28", freq="97min", tz="Europe/Vienna"))
LATER[3] = pd.NaT
LOCAL = LATER.dt.tz_localize(None).to_numpy()
UTC_TIMES = LATER.dt.tz_convert(None).to_numpy()

FRAMES = {
    "pandas": lambda times: pd.DataFrame({"t": times}),
    "arrow": lambda times: pd.DataFrame({"t": times}).convert_dtypes(dtype_backend="pyarrow"),
    "polars": lambda times: pl.from_pandas(pd.DataFrame({"t": times})),
    "objects": lambda times: {"t": list(times)},
    "iso text": lambda times: pd.DataFrame({"t": times.dt.strftime("%Y-%m-%dT%H:%M:%S%:z")}),
    "short text": lambda times: pl.DataFrame(pd.DataFrame({"t": times.dt.strftime("%F %R %z")})),
}
WRITERS = {
    "pandas.parquet": lambda times, path: FRAMES["pandas"](times).to_parquet(path),
    "ns.parquet": lambda times, path: FRAMES["pandas"](times.dt.as_unit("ns")).to_parquet(path),
    "polars.parquet": lambda times, path: FRAMES["polars"](times).write_parquet(path),
    "pandas.csv": lambda times, path: pd.DataFrame({"t": times, "a": 1}).to_csv(path),
    "polars.csv": lambda times, path: FRAMES["polars"](times).with_row_index().write_csv(path),
    "short.csv": lambda times, path: FRAMES["short text"](times).with_row_index().write_csv(path),
}


def learn_encoder(frame):
    return read_rows(jn.Normal(), frame, np.arange(len(WINTER), dtype=float))[0].encoder


def read_file(path, **conventions):
    with open_table(path, Conventions(**conventions)) as table:
        return read_features(table, {"t": "date"}, None)["t"], table.get_format("t")


@pytest.mark.parametrize("trained", FRAMES)
def test_frames_follow_the_local_clock_past_a_clock_change(trained):
    encoder = learn_encoder(FRAMES[trained](WINTER))
    for build_frame in FRAMES.values():
        assert_array_equal(encoder.convert_inputs(build_frame(LATER))["t"], LOCAL)
    assert_array_equal(to_columns(FRAMES[trained](LATER))["t"], UTC_TIMES)


@pytest.mark.parametrize("name", WRITERS)
def test_files_follow_the_local_clock_past_a_clock_change(tmp_path, name):
    WRITERS[name](WINTER, path := tmp_path / name)
    _, trained = read_file(path)
    assert trained.time_zone == ("Europe/Vienna" if "parquet" in name else "+01:00")
    WRITERS[name](LATER, path)
    assert_array_equal(read_file(path, trained_formats={"t": trained})[0], LOCAL)
    with open_table(path, Conventions()) as table:
        assert_array_equal(table.read({"t": None})["t"], UTC_TIMES)
    # A run that stored no formats was trained on UTC.
    assert_array_equal(read_file(path, trained_formats=None)[0], UTC_TIMES)


@pytest.mark.parametrize("zone", [UTC, "Asia/Kolkata"])
def test_later_times_are_converted_to_the_trained_zone(tmp_path, zone):
    encoder = learn_encoder(FRAMES["pandas"](WINTER))
    later = LATER.dt.tz_convert(zone)
    for build_frame in FRAMES.values():
        assert_array_equal(encoder.convert_inputs(build_frame(later))["t"], LOCAL)
    assert_array_equal(encoder.convert_inputs({"t": LOCAL})["t"], LOCAL)
    for name, write in WRITERS.items():
        write(later, path := tmp_path / name)
        trained = {"t": encoder.columns[0].format}
        assert_array_equal(read_file(path, trained_formats=trained)[0], LOCAL)
        assert_array_equal(read_file(path, time_zone="Europe/Vienna")[0], LOCAL)


def test_utc_is_converted_to_the_trained_offset():
    times = WINTER.dt.tz_convert("Asia/Kolkata")
    encoder = learn_encoder(FRAMES["iso text"](times))
    for build_frame in FRAMES.values():
        found = encoder.convert_inputs(build_frame(times.dt.tz_convert("UTC")))["t"]
        assert_array_equal(found, times.dt.tz_localize(None))


def test_the_record_keeps_the_zone_and_defaults_to_utc():
    encoder = learn_encoder(FRAMES["pandas"](WINTER))
    record = json.loads(json.dumps(encoder.columns[0].to_record()))
    without_format = record | {"format": NO_FORMAT}
    for each, expected in ((record, LOCAL), (without_format, UTC_TIMES)):
        loaded = Encoder([ColumnSchema.from_record(each)], encoder.shape)
        numbers = loaded.encode_unscaled(loaded.convert_inputs(FRAMES["pandas"](LATER))).numbers
        day_fraction = (expected - expected.astype("M8[D]")) / np.timedelta64(1, "D")
        assert_allclose(numbers[:, 1], np.sin(2 * np.pi * day_fraction), atol=1e-8)
