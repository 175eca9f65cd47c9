import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn
from jaxnll.data.columns import to_columns
from jaxnll.families.catalog import EXAMPLES, parse_family
from tests import family_catalog

FIXTURES = Path(__file__).parents[1] / "fixtures"
GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": np.where(GENERATOR.random(300) < 0.1, np.nan, GENERATOR.normal(size=300)),
        "colour": GENERATOR.choice(["red", "blue", None], 300),
        "member": GENERATOR.random(300) < 0.5,
        "day": pd.date_range("2024-01-01", periods=300),
    }
)
EFFECT = (
    FRAME["size"].fillna(3)
    + 2 * (FRAME.colour == "red")
    + FRAME.member
    + 2 * (FRAME.day.dt.day_of_week > 4)
)
SMALL = {"network": jn.MLP((16,), 2), "members": 2, "steps": 400}


@pytest.fixture(scope="module")
def model():
    generator = np.random.default_rng(1)
    return jn.fit(FRAME, EFFECT + 0.1 * generator.normal(size=300), jn.Normal(), **SMALL)


def test_frames_of_mixed_columns_match_by_name(model):
    expected = model.predict(FRAME)
    assert np.std(expected.mean() - EFFECT.to_numpy()) < 0.15
    other = pl.DataFrame(
        {
            name.upper(): [None if pd.isna(v) else v for v in FRAME[name]]
            for name in FRAME.columns[::-1]
        }
    )
    assert_array_equal(model.predict(other.with_columns(extra=1)).raw, expected.raw)
    with pytest.warns(UserWarning, match="2 in 'colour'"):
        assert np.isfinite(model.predict(FRAME[:2].assign(colour="green")).mean()).all()
    with pytest.raises(ValueError, match="column 'colour'"):
        model.predict(FRAME.drop(columns="colour"))
    with pytest.raises(ValueError, match="'size' was a number"):
        model.predict(FRAME.assign(size="big"))


def test_a_frames_id_column_is_no_feature_and_a_stray_word_no_category():
    with pytest.warns(jn.IdentifierColumnWarning, match="order_id"):
        fitted = jn.fit(FRAME.assign(order_id=np.arange(300) * 7), EFFECT, jn.Normal(), **SMALL)
    assert fitted.encoder.names == list(FRAME)
    with pytest.raises(ValueError, match="'size' holds numbers, but row 299 is 'oops'"):
        jn.fit(FRAME.assign(size=[*map(str, range(299)), "oops"]), EFFECT, jn.Normal())


def test_a_loaded_model_predicts_exactly_and_nothing_is_overwritten(model, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    loaded = jn.load(tmp_path)
    assert_array_equal(loaded.predict(FRAME).raw, model.predict(FRAME).raw)
    assert (loaded.history, loaded.summary) == (model.history, model.summary)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.save(path)


def test_a_failed_write_leaves_the_old_file(model, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError("No space left on device")

    (path := tmp_path / "model").write_text("old")
    monkeypatch.setattr("os.fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        model.save(path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_damaged_newer_and_mismatched_files_are_refused(model, tmp_path):
    model.save(path := tmp_path / "model")
    with pytest.raises(
        ValueError, match=r"params/head/kernel it holds \(2, 16, 2\), where \(2, 20, 2\)"
    ):
        jn.load(path, network=jn.MLP((20,), 2))
    with pytest.raises(ValueError, match="not Laplace"):
        jn.load(path, family=jn.Laplace())
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="model is truncated"):
        jn.load(path)
    path.write_bytes(safetensors.numpy.save({}, {"jaxnll": json.dumps({"version": 4})}))
    with pytest.raises(ValueError, match="version 4.*Upgrade"):
        jn.load(path)


def test_no_change_to_a_file_goes_unnoticed(model, tmp_path, generator):
    model.save(path := tmp_path / "model")
    whole = np.frombuffer(path.read_bytes(), np.uint8)
    version = whole.tobytes().index(b"version") + len('version\\": ')
    for place in [version, *generator.integers(0, len(whole), 300)]:
        changed = whole.copy()
        changed[place] ^= 3
        path.write_bytes(changed.tobytes())
        with pytest.raises(ValueError, match="damaged"):
            jn.load(path)
    for content in (whole.tobytes(), (FIXTURES / "format1/frame.safetensors").read_bytes()):
        path.write_bytes(content[:-2000] + bytes(2000))
        with pytest.raises(ValueError, match="damaged"):
            jn.load(path)


def test_inputs_are_numbers_and_codes(model):
    rows = FRAME[:3].assign(colour=["red", None, "green"], member=[1, np.nan, 0])
    with (
        pytest.warns(UserWarning, match="1 in 'colour'"),
        pytest.warns(UserWarning, match="no gap in training: 1 in 'member'"),
    ):
        inputs = model.encode(rows)
    assert inputs.codes.tolist() == [[3], [0], [1]]
    assert inputs.missing[:, 1].tolist() == [False, True, False]
    assert inputs.numbers.shape == (3, 5)
    assert np.isfinite(inputs.numbers).all()


def test_a_version_1_file_always_loads():
    record = json.loads((FIXTURES / "version1.json").read_text())
    x = record["x"] | {"day": np.array(record["x"]["day"], "datetime64[D]")}
    dist = jn.load(FIXTURES / "version1.safetensors").predict(x)
    for name, expected in record["mean"].items():
        assert_allclose(dist.mean()[name], expected, rtol=1e-4)
    assert_allclose(dist.nll(record["y"]), record["nll"], rtol=1e-4)


ODD = jn.Product(**{"it's <odd>": jn.MultivariateNormal(2, covariance=np.eye(2))})


@pytest.mark.parametrize("family", [*family_catalog.ALL, ODD], ids=repr)
def test_every_family_can_be_named(family):
    assert parse_family(repr(family)) == family
    assert type(family) in map(type, EXAMPLES)


def test_numpy_numbers_serve_as_settings(tmp_path):
    x, y = np.linspace(0, 1, 60)[:, None], np.arange(60) % 3
    settings = {"steps": np.int64(4), "members": np.int32(1), "seed": np.int64(1)}
    settings |= {"validation": np.float32(0.25), "checkpoints": tmp_path / "checkpoints"}
    model = jn.fit(x, y, jn.Categorical(y.max() + 1), network=jn.MLP(()), **settings)
    model.save(tmp_path / "model")
    assert jn.load(tmp_path / "model").family == jn.Categorical(3)
    mixed = jn.Mixture(jn.Spline(np.int64(8)), np.int64(2))
    assert repr(mixed) == "Mixture(Spline(bins=8), 2)"


@pytest.mark.parametrize("text", ["__import__('os').getcwd()", "Normal().nll", "open('file')", "3"])
def test_a_familys_name_is_never_run(text):
    with pytest.raises(ValueError, match="family"):
        parse_family(text)


def test_numbers_are_numbers_however_a_frame_stores_them():
    values = [1.5, 2.0, None]
    frame = pd.DataFrame(
        {
            "objects": pd.Series(values, dtype=object),
            "decimals": [Decimal("1.5"), Decimal(2), pd.NA],
            "seconds": pd.to_timedelta(values, unit="s"),
        }
    )
    for column in to_columns(frame).values():
        assert_array_equal(column, [1.5, 2, np.nan])
    assert to_columns(pd.DataFrame({"code": pd.Categorical(values)}))["code"].tolist() == [
        "1.5",
        "2",
        "",
    ]


def test_the_files_keys_are_those_of_format_3(model, tmp_path):
    model.save(tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        record, names = json.loads(file.metadata()["jaxnll"]), file.keys()
    assert " ".join(record) == (
        "version family network shared members mixed_precision offset encoder classes history "
        "summary extras"
    )
    assert " ".join(record["encoder"]) == "kind columns shape census fill centre scale effects"
    assert " ".join(record["encoder"]["census"]) == "rows low high gaps codes"
    assert " ".join(record["encoder"]["columns"][0]) == "name kind gaps levels cycles format"
    assert " ".join(sorted({name.split("/")[0] for name in names})) == (
        "calibration constants frame marginal mean_correction params state variance_correction"
    )
