import base64
import csv
import io
import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.cli.config import read_config
from tests.cli_support import CONFIGS, FIT_COMMAND, TINY, UNSAFE_COLUMN_NAME, VISITS


@pytest.mark.slow
def test_the_wind_forecast_beats_its_baseline(jaxnll):
    out, _ = jaxnll("fit", CONFIGS / "wind.toml")
    metrics = json.loads(Path("runs/wind/metrics.json").read_text())
    scores, baseline = (metrics[which]["targets"] for which in ("test", "baseline"))
    assert baseline["direction"]["nll"] - scores["direction"]["nll"] > 0.9
    assert scores["speed"]["nll"] < baseline["speed"]["nll"]
    assert metrics["test"]["nll"] < metrics["baseline"]["nll"]
    assert scores["direction"]["rows"] < scores["speed"]["rows"]
    assert f"{scores['direction']['nll']:.4f}" in out
    assert Path("runs/wind/report.html").read_text().count("data:image/svg") == 12
    assert metrics["remarks"] == []


@pytest.mark.slow
def test_from_a_table_to_predictions(jaxnll, table):
    out, err = jaxnll("fit", "table.csv", "--target=VISITS", "--exposure=hours", "--json", *TINY)
    assert "Chose NegativeBinomial() for 'VISITS': it is a count over" in err
    assert "Left out 'order_id'" in err
    assert sorted(p.name for p in Path("runs/table").iterdir()) == [
        "config.toml",
        "history.jsonl",
        "metrics.json",
        "model.safetensors",
        "report.html",
    ]
    assert (
        json.loads(jaxnll("fit", "runs/table/config.toml", "--json")[0])["test"]
        == json.loads(out)["test"]
    )

    new = table.drop(columns="visits").iloc[::-1, ::-1].assign(shop=["new", *table.shop[1:]])
    new.to_csv("new.csv", index=False, sep=";", decimal=",")
    _, err = jaxnll("predict", "runs/table", "new.csv", "--out=out.csv", "--quantile=0.975")
    assert err.count("unseen in training count as no category: 1 in 'shop'") == 1
    result = pd.read_csv("out.csv", dtype={"order_id": str})
    assert list(result.order_id) == list(new.order_id)
    with pytest.warns(jn.UnseenCategoryWarning, match="unseen"):
        dist = jn.load("runs/table").predict(new, offset=np.log(new.hours.to_numpy()))
    assert_allclose(
        result[["VISITS_mean", "VISITS_param_mean", "VISITS_q97.5"]].T,
        [dist.mean(), dist.mean(), dist.quantile(0.975)],
        rtol=1e-5,
    )
    assert np.corrcoef(result.VISITS_mean, new.hours * np.exp(new.x))[0, 1] > 0.95

    scores = json.loads(jaxnll("evaluate", "runs/table", "table.csv", "--json")[0])
    dist = jn.load("runs/table").predict(table, offset=np.log(table.hours.to_numpy()))
    assert_allclose(scores["test"]["nll"], dist.nll(table.visits.to_numpy()).mean(), rtol=1e-5)

    new.drop(columns="x").to_csv("short.csv", index=False)
    assert (
        "column 'x'" in jaxnll("predict", "runs/table", "short.csv", "--out=none.csv", status=2)[1]
    )
    assert not Path("none.csv").exists()
    assert "--overwrite" in jaxnll("predict", "runs/table", "new.csv", "--out=out.csv", status=2)[1]
    assert "not empty" in jaxnll("fit", "runs/table/config.toml", "--out=runs/table", status=2)[1]


@pytest.mark.slow
def test_spline_predictions_omit_shape_parameters(jaxnll, table):
    jaxnll("fit", "table.csv", "--target=x", "--family=Spline(bins=4)", *TINY)
    result = pd.read_csv(io.StringIO(jaxnll("predict", "runs/table", "table.csv")[0]))
    assert list(result.filter(like="_param_")) == ["x_param_loc", "x_param_scale"]


def test_python_and_the_command_line_give_the_same_warnings(jaxnll, finished, table):
    table.loc[:1, "shop"], table.loc[2:4, "x"], table.loc[5, "x"] = "new", np.nan, 1e6
    table.to_csv("new.csv", index=False)
    with pytest.warns(jn.InputValueWarning) as records:
        jn.load("run").predict(table, offset=0)
    assert {record.category: record.message.counts for record in records} == {
        jn.UnseenCategoryWarning: {"shop": 2},
        jn.MissingValueWarning: {"x": 3},
        jn.OutOfRangeWarning: {"x": 1},
    }
    assert {record.filename for record in records} == {__file__}
    for command in ("predict", "evaluate", "explain"):
        stderr = jaxnll(command, "run", "new.csv")[1]
        assert [stderr.count(str(record.message)) for record in records] == [1, 1, 1]


def test_a_missing_feature_is_named(jaxnll, finished, table):
    table.drop(columns="shop").to_csv("new.csv", index=False)
    _, err = jaxnll("predict", "run", "new.csv", status=2)
    assert "The table has no column 'shop'" in err


@pytest.mark.slow
def test_labels_round_trip_and_are_escaped(jaxnll, table, monkeypatch):
    jaxnll("fit", "table.csv", "--target", UNSAFE_COLUMN_NAME, "--out=run", *TINY)
    page = Path("run/report.html").read_text()
    assert "<b>$x" not in page
    assert "&lt;b&gt;$x" in page
    monkeypatch.setattr("jaxnll.cli.predict.CHUNK_VALUE_COUNT", 2000)
    header, *rows = csv.reader(io.StringIO(jaxnll("predict", "run", "table.csv")[0]))
    assert header == [
        "order_id",
        *(f"'{UNSAFE_COLUMN_NAME}_{end}" for end in ("predicted", "p_@high", "p_none")),
    ]
    assert [row[0] for row in rows] == list(table.order_id)
    assert (
        np.mean([row[1] for row in rows] == table[UNSAFE_COLUMN_NAME].replace("@high", "'@high"))
        > 0.85
    )


@pytest.mark.slow
def test_compare_ranks_by_paired_differences(jaxnll, table):
    table.assign(y=table.x + np.random.default_rng(0).standard_cauchy(400) / 9).to_csv(
        "heavy.csv", index=False
    )
    options = "compare", "heavy.csv", "--target=y", "--set=data.features=['x']", "--family=normal"
    best, other = json.loads(jaxnll(*options, "--family=student_t", "--json", *TINY)[0])
    assert (best["family"], best["difference"]) == ("StudentT()", 0)
    assert_allclose(other["difference"], other["nll"] - best["nll"])
    assert other["difference"] > other["difference_se"] > 0
    mixed = "compare", "table.csv", "--target=visits", "--family=normal", "--family=poisson"
    assert "do not compare" in jaxnll(*mixed, status=2)[1]


@pytest.mark.slow
def test_a_sweep_ends_in_one_table(jaxnll, table):
    target = 'targets.VISITS.exposure = "hours"'
    Path("sweep.toml").write_text(
        f'data.path = "table.csv"\n{target}\nsweep.training.seed = [0, 1]'
    )
    rows = json.loads(jaxnll("fit", "sweep.toml", "--json", *TINY)[0])
    assert [row["training.seed"] for row in rows] == [0, 1]
    assert rows[0]["nll"] != rows[1]["nll"]
    assert_allclose(pd.read_csv("runs/sweep/sweep.csv").nll, [row["nll"] for row in rows])
    first, second = (row["nll"] for row in rows)
    expected = [(first + second) / 2, abs(first - second) / 2]
    assert_allclose([rows[0]["mean_nll"], rows[0]["mean_nll_se"]], expected)
    again = jaxnll("fit", "sweep.toml", "--out=runs/sweep", "--resume", *TINY)[0]
    assert again.splitlines()[-1].split() == ["2", *(f"{value:.4f}" for value in expected)]
    assert tomllib.loads(Path("runs/sweep/2/config.toml").read_text())["training"]["seed"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target=visit"], "Did you mean 'visits'"),
        (["--target=x", "--family=gama"], "Did you mean 'Gamma'"),
        (["--target=x", "--set=training.sed=1"], "Did you mean 'seed'"),
        (["--target=x", "--set=training.members=0"], "at least 1"),
        (["--target=x", "--set=data.features=['x']"], "cannot be a feature"),
        (
            ["--target=hours", "--family=beta"],
            "Column 'hours' has 400 value(s) that Beta() cannot fit",
        ),
        (["--target=hours", "--family=von_mises"], "degrees = true"),
        (["--target=shop", "--family=ordinal"], "lowest first"),
        (["--target=hours", "--weights=x"], "weights in column 'x' must be"),
        (["--target=x", "--set=network.hidden=[99999,99999]"], "limit"),
        ([], "with --target"),
    ],
)
def test_invalid_input_gives_one_message_and_no_output(jaxnll, table, arguments, message):
    out, err = jaxnll("fit", "table.csv", "--out=run", *arguments, status=2)
    assert message in err.splitlines()[-1]
    assert not out
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(CONFIGS.glob("targets/*.toml")), ids=lambda path: path.stem)
def test_each_example_config_fits_and_predicts(jaxnll, path):
    metrics = json.loads(jaxnll("fit", path, "--out=run", "--json", *TINY)[0])
    assert metrics["test"]["nll"] < metrics["baseline"]["nll"]
    data = read_config(path, {}).data.path
    result = pd.read_csv(io.StringIO(jaxnll("predict", "run", data)[0]))
    assert len(result) == len(pd.read_csv(data))
    assert result.notna().all(axis=None)


@pytest.mark.slow
def test_a_parameter_that_is_known_for_each_row(jaxnll, table):
    wins = np.random.default_rng(0).binomial(table.hours, 1 / (1 + np.exp(-table.x)))
    table[["x", "hours"]].assign(wins=wins).to_csv("wins.csv", index=False)
    known = "--set=targets.wins.known={trials = 'hours'}"
    _, err = jaxnll("fit", "wins.csv", "--target=wins", "--out=run", known, *TINY)
    assert "Binomial(" in err
    assert read_config(Path("run/config.toml"), {}).data.features == ["x"]
    result = pd.read_csv(io.StringIO(jaxnll("predict", "run", "wins.csv")[0]))
    assert np.abs(result.wins_mean / table.hours - 1 / (1 + np.exp(-table.x))).mean() < 0.03
    table[["x", "hours"]].assign(wins=table.hours + 1).to_csv("bad.csv", index=False)
    assert "row 1" in jaxnll("evaluate", "run", "bad.csv", status=2)[1]


def test_explain_ranks_the_informative_column_first(jaxnll, finished):
    result = json.loads(jaxnll("explain", "run", "table.csv", "--json")[0])["importance"]
    assert result["x"]["nll"] > 5 * result["x"]["nll_se"]
    assert abs(result["shop"]["nll"]) < 0.1 * result["x"]["nll"]
    assert next(iter(json.loads(finished["metrics.json"])["importance"])) == "x"
    assert "as x changes" in finished["report.html"].decode()


@pytest.mark.slow
def test_a_refit_keeps_the_scores_and_saves_a_model_of_all_rows(jaxnll, finished):
    before = json.loads(finished["metrics.json"])
    after = json.loads(jaxnll(*FIT_COMMAND, "--overwrite", "--refit", "--json")[0])
    assert after["test"] == before["test"]
    assert (before["training"]["rows"], jn.load("run").summary["rows"]) == (320, 400)
    assert "The saved model is a second one" in Path("run/report.html").read_text()


def test_with_no_test_rows_there_are_no_scores(jaxnll, table):
    jaxnll(*FIT_COMMAND, "--set=split.test=0")
    assert jn.load("run").summary["rows"] == 400
    assert "there are no scores" in Path("run/report.html").read_text()
    assert "no test rows" in jaxnll("predict", "run", "table.csv", "--conformal", status=2)[1]
    assert "not empty" in jaxnll(*FIT_COMMAND, status=2)[1]


def test_folds_test_every_row_and_save_a_model_of_all(jaxnll, table):
    metrics = json.loads(jaxnll(*FIT_COMMAND, "--folds=4", "--json")[0])
    assert metrics["test"]["rows"] == jn.load("run").summary["rows"] == 400
    assert_allclose(np.mean(metrics["folds"]), metrics["test"]["nll"])
    assert metrics["test"]["nll"] < metrics["baseline"]["nll"] - 0.5
    assert "come from 4 models" in Path("run/report.html").read_text()
    many = "fit", "table.csv", *VISITS, "--folds=11", "--group=shop"
    assert "11 folds need 11 groups" in jaxnll(*many, status=2)[1]


@pytest.mark.slow
def test_time_series_folds_report_the_last_value_baseline(jaxnll, generator):
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=120).repeat(3)})
    levels = generator.normal(size=(120, 3)).cumsum(0) + np.array([0, 50, 100])
    frame.assign(shop=[1, 2, 3] * 120, y=levels.ravel()).to_csv("series.csv", index=False)
    options = "series.csv", "--target=y", "--time=day", "--group=shop", "--folds=3", *TINY
    out, err = jaxnll("fit", *options, "--family=normal", "--ignore=shop", "--out=run", "--json")
    metrics = json.loads(out)
    assert metrics["test"]["rows"] == 270
    errors = [levels[start : start + 30] - levels[start - 1] for start in (30, 60, 90)]
    assert_allclose(metrics["last_value"]["y"]["rmse"], np.sqrt(np.mean(np.square(errors))))
    assert "last value has a smaller error" in err
    svg = re.findall(r"base64,([^\"]*)", Path("run/report.html").read_text())[0]
    assert ">Apr<" in base64.b64decode(svg).decode()
    (best,) = json.loads(
        jaxnll("compare", *options, "--family=normal", "--ignore=shop", "--json")[0]
    )
    assert_allclose(best["nll"], metrics["test"]["nll"], rtol=0.05)


@pytest.mark.slow
def test_miscalibration_is_reported_and_conformal_intervals_correct_it(jaxnll, generator):
    for name in ("old.csv", "new.csv"):
        x = generator.normal(size=2500)
        y = np.exp(x / 2) * generator.gamma(8, size=2500)
        pd.DataFrame({"x": x, "y": y}).to_csv(name, index=False)
    _, err = jaxnll("fit", "old.csv", "--target=y", "--family=exponential", "--out=run", *TINY)
    assert "too wide" in err
    assert "too wide" in Path("run/report.html").read_text()
    for options, level in (([], 1), (["--conformal"], 0.9)):
        result = pd.read_csv(io.StringIO(jaxnll("predict", "run", "new.csv", *options)[0]))
        assert abs(((result.y_q5 <= y) & (y <= result.y_q95)).mean() - level) < 0.04
    too_far = "predict", "run", "new.csv", "--conformal", "--quantile=0.9999"
    assert "at least 4,999" in jaxnll(*too_far, status=2)[1]


@pytest.mark.slow
def test_target_leakage_is_reported(jaxnll, table):
    table.assign(copy=table.x.round(1) * 3).to_csv("leaky.csv", index=False)
    _, err = jaxnll("fit", "leaky.csv", "--target=x", "--family=normal", "--out=run", *TINY)
    assert "'copy' alone nearly gives the answer" in err
    assert "alone nearly gives the answer" in Path("run/report.html").read_text()
