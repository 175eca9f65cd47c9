"""A run reads later files and frames as it read its training table."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.cli.commands import main

pytestmark = pytest.mark.slow


def simulate_table(start, hour_count, seed):
    """A shop that opens at 08:00 local time, so that its sales follow the local clock."""
    generator = np.random.default_rng(seed)
    time = pd.date_range(start, periods=hour_count, freq="h", tz="Europe/Vienna")
    table = pd.DataFrame(
        {
            "time": time,
            "joined": pd.to_datetime(generator.choice(["2023-02-11", "2023-11-02"], hour_count)),
            "größe": generator.integers(1001, 9999, hour_count),
        }
    )
    table["mean"] = 20.0 * ((time.hour >= 8) & (time.hour < 18)) + table.joined.dt.month
    return table.assign(sales=table["mean"] + generator.normal(size=hour_count))


def write_table(table, path, **replacements):
    text = table.drop(columns="mean").assign(
        joined=table.joined.dt.strftime("%d/%m/%Y"),
        größe=table.größe.map("{:,}".format).str.replace(",", "."),
    )
    for name, (row, cell) in replacements.items():
        text.loc[row, name] = cell
    text.to_csv(path, sep=";", decimal=",", index=False, encoding="windows-1252")
    return text


def run_command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments)])
    return stop.value.code


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    write_table(simulate_table("2024-02-15", 900, 0), directory / "a.csv", joined=(0, "13/02/2023"))
    options = ["--target=sales", "--family=normal", "--encoding=windows-1252"]
    options += ["--set=training.members=2", "--set=training.steps=600"]
    assert run_command("fit", directory / "a.csv", "--out", directory / "run", *options) == 0
    return directory / "run"


@pytest.mark.filterwarnings("ignore:Values lie far outside")
def test_ambiguous_cells_past_a_clock_change_are_read_as_in_training(
    run_directory, tmp_path, capsys
):
    table = simulate_table("2024-03-31 04:00", 48, 1)
    text = write_table(table, path := tmp_path / "new.csv")
    assert run_command("predict", run_directory, path) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out)).sales_mean
    # By UTC, two hours of each day would be off by 20, which is an RMSE of 5.8.
    assert np.sqrt(np.mean((predicted - table["mean"]) ** 2)) < 2

    model = jn.load(run_directory)
    for frame in (table, text):
        assert_allclose(model.predict(frame).mean(), predicted, rtol=1e-4)
    assert run_command("evaluate", run_directory, path, "--json") == 0
    nll = json.loads(capsys.readouterr().out)["test"]["nll"]
    assert_allclose(nll, model.predict(table).nll(table.sales.to_numpy()).mean(), rtol=1e-4)


@pytest.mark.parametrize("command", ["predict", "evaluate", "explain"])
@pytest.mark.parametrize(("name", "cell"), [("joined", "10/13/2023"), ("größe", "3.5")])
def test_a_mistyped_cell_is_named(run_directory, tmp_path, capsys, command, name, cell):
    write_table(simulate_table("2024-03-01", 9, 1), tmp_path / "new.csv", **{name: (6, cell)})
    assert run_command(command, run_directory, tmp_path / "new.csv") == 2
    assert f"row 7 is {cell!r}" in capsys.readouterr().err
