"""How a config and a table give features, targets and test rows. Nothing here is fitted."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnll as jn
from jaxnll.cli.config import build_config
from jaxnll.cli.dataset import Dataset
from jaxnll.cli.fitting import _choose_families
from jaxnll.cli.metrics import compute_last_value_scores
from jaxnll.cli.reading import list_reading_notes
from jaxnll.data.files.arrays import ArrayTable
from jaxnll.data.files.table import open_table
from jaxnll.data.identifiers import split_identifiers
from jaxnll.data.kinds import get_kind
from jaxnll.data.targets import encode_targets, learn_classes
from jaxnll.tabular.family_selection import choose_default_family
from tests.cli_support import make_table

NAN = np.nan


@pytest.fixture
def load_dataset(tmp_path):
    def load_dataset(frame, target=(), name="t.csv", index=False, **sections):
        save = frame.to_csv if name.endswith("csv") else frame.to_parquet
        save(tmp_path / name, index=index)
        sections["data"] = {"path": tmp_path / name} | sections.get("data", {})
        config = build_config(sections | {"targets": {"y": dict(target)}}, {})
        table = stack.enter_context(open_table(config.data.path, config.data.conventions))
        return Dataset(table, config)

    with ExitStack() as stack:
        yield load_dataset


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("split", [{}, {"time": "x"}, {"group": "shop"}])
def test_splits(load_dataset, split, stream):
    table = make_table().rename(columns={"visits": "y"})
    data = {"features": ["x", "shop", "order_id"], "stream": stream}
    dataset = load_dataset(table, data=data, split=split)
    is_test = table.order_id.astype(int).isin(dataset.test.rows.x["order_id"])
    source = dataset.build_fit_arguments(jn.Poisson())["x"]
    if stream:
        trained = np.concatenate([rows.x.numbers[:, 0] for rows in source.source.read_chunks()])
    else:
        trained = source["order_id"]
    train, test = table[~is_test], table[is_test]
    assert sorted(trained) == sorted(train.order_id.astype(int))
    assert abs(len(test) - 80) <= (20 if "group" in split else 1)
    assert (test.x.min() > train.x.max()) == ("time" in split)
    assert set(test.shop).isdisjoint(train.shop) == ("group" in split)


@pytest.mark.parametrize("options", [{}, {"data": {"stream": True}}, {"split": {"folds": 3}}])
def test_copies_stay_on_one_side_and_observations_do_not(load_dataset, generator, options):
    copies = pd.DataFrame(generator.normal(size=(200, 3)), columns=[*"aby"]).iloc[[*range(200)] * 5]
    few = pd.DataFrame(generator.integers(0, 3, (1000, 3)), columns=[*"aby"])
    for frame, are_copies in ((copies, True), (few, False)):
        dataset = load_dataset(frame, **options)
        for fold in dataset.create_folds():
            train, test = (set(frame.iloc[rows].itertuples(index=False)) for rows in fold)
            assert train.isdisjoint(test) if are_copies else train == test
            assert len(fold.test) >= 200


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
@pytest.mark.parametrize("data", [{}, {"ids": []}])
def test_a_frames_index_is_not_a_feature(load_dataset, generator, name, data):
    frame = pd.DataFrame({"x": generator.normal(size=300), "y": np.sort(generator.random(300))})
    dataset = load_dataset(
        frame[frame.x > 0.5], name=name, index=None if "parquet" in name else True, data=data
    )
    assert list(dataset.kinds) == ["x"]
    assert "Left out" in dataset.list_notes()[0]


def test_the_time_column_and_ids_that_repeat_are_features(load_dataset, generator):
    codes = generator.integers(0, 20, 100)
    frame = pd.DataFrame(
        {
            "day": range(1, 101),
            "row": range(100),
            "movieId": codes,
            "product_id": [f"B{code}" if code < 3 else str(code) for code in codes],
            "y": generator.normal(size=100),
        }
    )
    dataset = load_dataset(frame, split={"time": "day"})
    assert dataset.kinds == {"day": "number", "movieId": "text", "product_id": "text"}
    assert Dataset(dataset.table, dataset.config).kinds == dataset.kinds


def test_the_family_of_a_streamed_table_covers_its_rarest_value(
    load_dataset, generator, monkeypatch
):
    monkeypatch.setattr("jaxnll.cli.dataset.SAMPLE_CHUNK_COUNT", 2)
    monkeypatch.setattr("jaxnll.cli.dataset.SAMPLE_CHUNK_ROWS", 50)
    frame = pd.DataFrame({"x": generator.normal(size=300), "y": generator.gamma(2, size=300)})
    frame.loc[150, "y"] = 0
    dataset = load_dataset(frame, data={"stream": True})
    assert dataset.sample.rows.y.min() > 0
    assert _choose_families(dataset)[0].target.atoms == (0,)


@pytest.mark.parametrize(
    ("cells", "target", "classes", "numbers", "note"),
    [
        ("Yes no yes ?", {}, "no Yes", [1, 0, 1, NAN], "Read 1 cell(s) 'yes' of 'y' as 'Yes'"),
        ("0 1 -99 1", {"missing": [-99]}, "0 1", [0, 1, NAN, 1], "Dropped 1 cell(s) '-99'"),
        ("1 3 4 5", {"family": "ordinal", "missing": [3]}, "1 4 5", [0, NAN, 1, 2], "Dropped 1"),
        ("0.25 0.5 0.5 0.25", {"family": "bernoulli"}, "", [0.25, 0.5, 0.5, 0.25], ""),
        ("1_12 11_2", {}, "11_2 1_12", [1, 0], ""),
        ("NA EU APAC NA", {}, "APAC EU", [NAN, 1, 0, NAN], "classes=['APAC', 'EU', 'NA']"),
        ("NA EU APAC", {"classes": ["NA", "EU", "APAC"]}, "NA EU APAC", [0, 1, 2], ""),
        ("yes no none", {}, "no yes", [1, 0, NAN], "Dropped 1 cell(s) 'none'"),
        ("yes no None", {"classes": ["none", "no", "yes"]}, "none no yes", [2, 1, 0], "as 'none'"),
    ],
)
def test_classes_and_missing_values(load_dataset, cells, target, classes, numbers, note):
    dataset = load_dataset(pd.DataFrame({"x": 0.5, "y": cells.split()}), target)
    assert (dataset.targets.specs["y"].classes or []) == classes.split()
    assert_array_equal(dataset.sample.rows.y, numbers)
    notes = " ".join(list_reading_notes(dataset.table, dataset.config, dataset.kinds))
    assert note in notes if note else not notes


def test_in_parquet_na_is_a_label(load_dataset):
    frame = pd.DataFrame({"x": ["NA", "EU", None], "y": ["NA", "EU", None]})
    rows = load_dataset(frame, name="t.parquet").sample.rows
    assert rows.x["x"].tolist() == ["NA", "EU", ""]
    assert_array_equal(rows.y, [1, 0, NAN])


@pytest.mark.parametrize("split", [{"group": "shop"}, {}, {"folds": 2, "group": "shop"}])
def test_the_last_value_of_each_series(load_dataset, generator, split):
    frame = pd.DataFrame({"day": np.repeat(range(30), 3), "shop": [*"abc"] * 30})
    frame = frame.assign(y=generator.normal(size=90) + [0, 10, 50] * 30).sample(
        frac=1, random_state=0
    )
    frame.loc[(frame.day == 23) & (frame.shop == "a"), "y"] = NAN
    dataset = load_dataset(frame, split=split | {"time": "day"})
    errors = []
    for start, stop in [(10, 20), (20, 30)] if "folds" in split else [(24, 30)]:
        last = frame[frame.day < start].sort_values("day").groupby("shop").y.last()
        test = frame[frame.day.between(start, stop - 1)]
        errors += list((test.y - test.shop.map(last)).dropna())
    found = compute_last_value_scores(dataset)["y"]
    expected = [np.sqrt(np.mean(np.square(errors))), np.abs(errors).mean()]
    assert_allclose([found["rmse"], found["crps"]], expected)
    assert "shop" in dataset.kinds


@pytest.mark.parametrize("split", [{"test": 0.2}, {"folds": 2}])
def test_rows_that_are_yet_to_be_forecast_fill_no_test_period(load_dataset, generator, split):
    y = np.r_[generator.normal(size=150), np.full(100, np.nan)]
    frame = pd.DataFrame({"day": np.arange(250), "y": y})
    dataset = load_dataset(frame, split={"time": "day"} | split)
    tested = [np.isfinite(y[fold.test]).sum() for fold in dataset.create_folds()]
    assert tested == ([30] if "test" in split else [50, 50])


@pytest.mark.parametrize(
    ("values", "family"),
    [
        ([1, 2], None),
        ([-1, 1], None),
        ([0.3, 7.1], None),
        ([0, 1], None),
        ([True, False], None),
        ([1, 2, 3, 4, 5], None),
        (["b", "A", "c"], None),
        (["1", "2"], jn.Bernoulli()),
        (["0.25", "0.5"], jn.Bernoulli()),
        (["0", "2"], jn.Categorical(3)),
        (["10", "9", "2"], jn.Ordinal(3)),
    ],
    ids=str,
)
def test_python_and_the_command_line_agree_on_a_target(load_dataset, generator, values, family):
    frame = pd.DataFrame({"x": generator.normal(size=60), "y": np.resize(values, 60)})
    dataset = load_dataset(frame, {"family": repr(family)} if family else {})
    classes = learn_classes(frame.y, family)
    expected = family or choose_default_family(frame.y, classes, None, None).family
    assert _choose_families(dataset)[0] == expected
    assert_array_equal(dataset.sample.rows.y, encode_targets(frame.y, classes))
    assert np.isfinite(expected(np.zeros(expected.num_outputs)).nll(dataset.sample.rows.y)).all()


@pytest.mark.parametrize(
    "names", [["order_id"], ["order_id", "row"], ["movieId"], ["x", "movieId", "row"]], ids=str
)
def test_python_and_the_command_line_agree_on_ids(load_dataset, generator, names):
    frame = pd.DataFrame(
        {
            "order_id": generator.permutation(1000)[:100],
            "row": range(100),
            "movieId": generator.integers(0, 9, 100),
            "x": generator.normal(size=100),
        }
    )[names]
    features, ids = split_identifiers(jn.to_columns(frame))
    dataset = load_dataset(frame.assign(y=generator.normal(size=100)))
    assert dataset.config.data.ids == ids == ["row"] * ("x" in names)
    assert dataset.kinds == {name: get_kind(values) for name, values in features.items()}


def test_several_arrays_need_a_network_of_the_users(generator):
    arrays = {"image": generator.random((20, 3, 3)), "size": np.arange(20), "y": np.arange(20) % 2}
    values = {"data": {"path": "a.npz"}, "targets": {"y": {}}}
    with pytest.raises(ValueError, match="set network.factory"):
        Dataset(ArrayTable("a.npz", arrays), build_config(values, {}))
    dataset = Dataset(ArrayTable("a.npz", arrays), build_config(values, {"network.factory": "a:b"}))
    for name in ("image", "size"):
        assert_array_equal(dataset.sample.rows.x[name], arrays[name], strict=True)
