"""What a release saved opens, and predicts as it did. Never regenerate these fixtures."""

import io
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.cli.commands import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMATS = ["format1", "format2"]


def read_cases(file_format):
    """The inputs, targets and options that each saved model was scored on."""
    rows = pd.read_csv(FIXTURES / file_format / "rows.csv", parse_dates=["day"])
    level, visits, offset = rows.level.to_numpy(), rows.visits.to_numpy(), np.log(rows.hours.values)
    if file_format == "format1":
        return {
            "frame": (rows, level, {}),
            "product": (rows, {"level": level, "spend": rows.spend.to_numpy()}, {}),
            "offset": (np.c_[level, rows.member], visits, {"offset": offset}),
        }
    options = {"known": {"sold": {"trials": rows.trials.to_numpy()}}, "offset": {"visits": offset}}
    return {
        "frame": (rows, rows.spend.to_numpy(), {}),
        "mixture": (np.c_[rows["size"].fillna(0), rows.hours], level, {}),
        "product": (rows, {"sold": rows.sold.to_numpy(), "visits": visits}, options),
    }


@pytest.mark.filterwarnings("ignore:Values lie far outside the training range.* 1 in .day.")
@pytest.mark.filterwarnings("ignore:Values of a category unseen.* 1 in .shop.")
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize(
    ("file_format", "name"), [(each, name) for each in FORMATS for name in read_cases(each)]
)
def test_a_model_predicts_as_it_did(file_format, name, saved_again, tmp_path):
    x, y, options = read_cases(file_format)[name]
    model = jn.load(FIXTURES / file_format / f"{name}.safetensors")
    if saved_again:
        model.save(tmp_path / "again")
        model = jn.load(tmp_path / "again")
    dist = model.predict(x, **options)
    actual = {
        "mean": dist.mean(),
        "q90": dist.quantile(0.9),
        "nll": dist.nll(y),
        "baseline": model.baseline(**options).nll(y),
    }
    expected = json.loads((FIXTURES / file_format / "expected.json").read_text())[name]
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-5), actual, expected)


def test_a_family_that_was_given_a_numpy_number_opens():
    model = jn.load(FIXTURES / "format1/numpy_count.safetensors")
    assert model.family == jn.Categorical(3)
    probs = model.predict(np.array([[0.5, -1.0]])).params["probs"]
    assert_allclose(probs, [[0.304823, 0.385268, 0.309909]], rtol=1e-4)


def run_command(command, directory, capsys, *options):
    with pytest.raises(SystemExit, match="0"):
        main([command, str(directory / "run"), str(directory / "rows.csv"), *options])
    return capsys.readouterr().out


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_run_predicts_as_it_did(file_format, capsys):
    actual = pd.read_csv(io.StringIO(run_command("predict", FIXTURES / file_format, capsys)))
    expected = pd.read_csv(FIXTURES / file_format / "run_predictions.csv")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("file_format", FORMATS)
def test_a_run_scores_as_it_did(file_format, capsys):
    actual = json.loads(run_command("evaluate", FIXTURES / file_format, capsys, "--json"))
    expected = json.loads((FIXTURES / file_format / "run_metrics.json").read_text())
    for which in ("test", "baseline"):
        for name, scores in expected[which]["targets"].items():
            for key, value in scores.items():
                assert_allclose(actual[which]["targets"][name][key], value, rtol=1e-4, atol=1e-6)
