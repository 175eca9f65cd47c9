"""Text becomes the same numbers and dates in a frame and a file, and later tables match."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from jaxnll.data.columns import as_kind, convert_features, infer_features
from jaxnll.data.files.cells import Conventions
from jaxnll.data.files.table import open_table
from jaxnll.data.kinds import get_kind


def to_dates(*texts):
    return np.array(texts, "M8[us]")


@pytest.fixture
def read_file(tmp_path):
    def read_file(cells, kind=None, trained=None, **options):
        path = tmp_path / "a.csv"
        path.write_text("a;b\n" + "".join(f"{cell};x\n" for cell in cells.split("|")))
        options = {"trained_formats": {"a": trained} if trained else {}} | options
        with open_table(path, Conventions(**options)) as table:
            return table.read({"a": kind})["a"], table.get_format("a", kind)

    return read_file


def read_frame(cells, kind=None, trained=None):
    frame = pd.DataFrame({"a": cells.split("|")})
    if trained:
        values = convert_features(frame, {"a": kind}, {"a": trained})["a"]
        return as_kind("a", values, kind), trained
    columns, formats = infer_features(frame)
    return columns["a"], formats["a"]


@pytest.fixture(params=["file", "frame"])
def read(request, read_file):
    return read_file if request.param == "file" else read_frame


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("Jan-24|Feb-24|NA|Dec-99", to_dates("2024-01", "2024-02", "NaT", "1999-12")),
        ("JAN 24|MAY 24", to_dates("2024-01", "2024-05")),
        ("March-24|May-24", to_dates("2024-03", "2024-05")),
        ("01/2024|2/2024", to_dates("2024-01", "2024-02")),
        ("12/25/99|01/02/05", to_dates("1999-12-25", "2005-01-02")),
        ("25/12/99|01/02/05", to_dates("1999-12-25", "2005-02-01")),
        ("13/01/2024|01/02/2024", to_dates("2024-01-13", "2024-02-01")),
        ("2024-1-5 9:30|2024-01-05T24:00:00", to_dates("2024-01-05T09:30", "2024-01-06")),
        ("1,23,456|999|12,345|1,00,00,000.5", [123456, 999, 12345, 10000000.5]),
        ("₹1,23,456|-₹50", [123456, -50]),
        ("1.234,5|2,5|-", [1234.5, 2.5, np.nan]),
        ("12.5%|0|-50%", [0.125, 0, -0.5]),
        ("$2,118.74|($7.25)", [2118.74, -7.25]),
        ("Mark 20|Jan|1st", ["Mark 20", "Jan", "1st"]),
    ],
)
def test_text_is_parsed(read, cells, expected):
    assert_array_equal(read(cells)[0], expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("24/01/15|24/01/16", "2015-01-24 or, year first, 2024-01-15"),
        ("24-01-15|24-01-16", "2015-01-24 or, year first, 2024-01-15"),
        ("24.01.15 10:00", "year first"),
        ("25/12/55|14/02/69", "could be 1955 or 2055"),
        ("Jan-55|Feb-56", "could be 1956 or 2056"),
        ("Jan-24|Jan-25|Jan-26", "a year or a day"),
        ("03/01/2024", "2024-01-03 or, month first, 2024-03-01"),
    ],
)
def test_ambiguous_dates_are_refused(read, cells, message):
    remedy = "pd.to_datetime" if read is read_frame else "--date-format"
    with pytest.raises(ValueError, match=f"'a' has .* in row .* ambiguous.*{message}.*{remedy}"):
        read(cells)


def test_options_settle_two_digit_years(read_file):
    assert read_file("24/01/15", date_format="%y/%m/%d")[0] == to_dates("2024-01-15")
    found, trained = read_file("25/12/55|14/02/69|13/03/05", century_start=1920)
    assert_array_equal(found, to_dates("1955-12-25", "1969-02-14", "2005-03-13"))
    for read in (read_file, read_frame):
        assert read("01/02/30", "date", trained)[0] == to_dates("1930-02-01")
    # A run that stored no formats was trained with the day first.
    assert read_file("24/01/15", trained_formats=None)[0] == to_dates("2015-01-24")


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        ("13/01/2024", "04/10/2024|01/02/2024", to_dates("2024-10-04", "2024-02-01")),
        ("01/13/2024", "04/10/2024|01/02/2024", to_dates("2024-04-10", "2024-01-02")),
        ("13/01/2024", "04-10-2024 09:30", to_dates("2024-10-04T09:30")),
        ("13/01/2024", "04/10/24", to_dates("2024-10-04")),
        ("13/01/2024", "2024-10-04", to_dates("2024-10-04")),
        ("13/01/2024", "4 Oct 2024", to_dates("2024-10-04")),
        ("1,5|2,25", "1.250|7", [1250, 7]),
        ("1,5|2,25", "1,250|7", [1.25, 7]),
        ("$1.5|$2.25", "1,250|7", [1250, 7]),
        ("1,5|2,25", "3.5|7", [3.5, 7]),
        ("1,5|2,25", "3.5|1.250|0.125", [3.5, 1.25, 0.125]),
        ("12.5%", "0.25|0.5", [0.25, 0.5]),
        ("12.5 kg", "3|4", [3, 4]),
    ],
)
def test_a_later_table_is_read_as_in_training(read, training, later, expected):
    values, trained = read(training)
    assert_array_equal(read(later, get_kind(values), trained)[0], expected)


@pytest.mark.parametrize(
    ("training", "later", "message"),
    [
        ("13/01/2024", "04/10/2024|10/13/2024", "row {} is '10/13/2024'.*'%d/%m/%Y' in training"),
        ("01/13/2024", "04/10/2024|13/10/2024", "row {} is '13/10/2024'.*'%m/%d/%Y' in training"),
        ("1,5|2,25", "1.250|3.5", "mark ',' in training, but row {} is '3.5'"),
        ("$1.5|$2.25", "1,250|3,5", "mark '.' in training, but row {} is '3,5'"),
        ("12.5 kg", "3 lb|4 lb", "unit 'kg' in training, but row {} is '4 lb'"),
        ("$12.5", "€3|€4", "unit '\\$' in training, but row {} is '€4'"),
        ("12.5%", "0.5|25", "unit '%' in training, but row {} is '25'"),
        ("12,5", "5%|25%", "no unit in training, but row {} is '25%'"),
    ],
)
def test_a_cell_that_contradicts_training_is_named(read, training, later, message):
    values, trained = read(training)
    with pytest.raises(ValueError, match=message.format(1 if read is read_frame else 2)):
        read(later, get_kind(values), trained)


def test_an_option_overrides_the_trained_format(read_file):
    found, _ = read_file("04/10/2024", "date", read_file("13/01/2024")[1], date_format="%m/%d/%Y")
    assert found == to_dates("2024-04-10")
    assert read_file("1.250", "number", read_file("1,5")[1], decimal=".")[0] == 1.25


def test_plain_digits_in_a_frame_stay_labels():
    assert read_frame("01234|10001")[0].tolist() == ["01234", "10001"]
