"""The encoder of tables, and its cross-fitted target statistics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.tabular import schema
from jaxnll.tabular.cross_fitting import add_target_statistics
from jaxnll.tabular.reader import read_rows


def fit_encoder(x, y, family, groups=None):
    """The training rows with their cross-fitted statistics, and the encoder."""
    reader, rows = read_rows(family, x, y)
    source = reader.create_source(rows, groups, 0).source.gather_hosts()
    encoder = reader.encoder.fit_scaling(source.sample.x, source.statistics.inputs, False)
    source, encoder = add_target_statistics(family, source, encoder)
    return source.in_memory_rows, encoder


def test_a_categorys_effect_is_its_posterior_mean(generator):
    shop = generator.integers(300, size=3000)
    y = generator.normal(size=300)[shop] + generator.normal(size=3000)
    x = {"shop": np.char.add("s", shop.astype(str))}
    encoder = fit_encoder(x, y, jn.Normal())[1]
    inputs, counts = encoder.encode(x), np.bincount(shop)
    effects, rare = inputs.effects[:, 0], ~np.isin(inputs.codes[:, 0], encoder.common_codes)
    posterior = (np.bincount(shop, y - y.mean()) / (counts + 1))[shop]
    assert np.corrcoef(effects[rare, 0], posterior[rare])[0, 1] > 0.99
    assert_allclose(effects[:, 1], np.log1p(counts[shop]), rtol=1e-6)


def test_no_training_row_sees_its_own_target_or_its_groups(generator):
    pair, y = np.arange(2000) // 2, generator.normal(size=1000).repeat(2)
    x = {"pair": np.char.add("p", pair.astype(str)), "other": generator.normal(size=2000)}
    shared, apart = (fit_encoder(x, y, jn.Normal(), g)[0] for g in (None, pair))
    assert np.corrcoef(shared.x.effects[:, 0, 0], y)[0, 1] > 0.85
    assert not apart.x.effects[:, 0].any()


def test_a_category_with_an_indicator_looks_the_same_in_every_fold(generator):
    shop = generator.integers(40, size=3000)
    y = generator.normal(size=40)[shop] + generator.normal(size=3000)
    rows = fit_encoder({"shop": np.char.add("s", shop.astype(str))}, y, jn.Normal())[0]
    means, codes = rows.x.effects[:, 0, 0], rows.x.codes[:, 0]
    versions = [len(np.unique(means[codes == code])) for code in np.unique(codes)]
    assert sorted(versions) == [1] * 32 + [8] * 8


def test_a_cross_is_found_where_no_column_alone_shows_anything(generator):
    x = generator.integers(12, size=(6000, 5)).astype(float)
    y = generator.normal(size=(12, 12))[x[:, 1].astype(int), x[:, 3].astype(int)]
    noise = generator.normal(size=6000)
    (cross,) = fit_encoder(x, y + noise, jn.Normal())[1].target_encoder.crosses
    assert {factor.column for factor in cross.factors} == {1, 3}
    assert not fit_encoder(x, noise, jn.Normal())[1].target_encoder.crosses


def test_too_many_categories_are_refused(monkeypatch):
    monkeypatch.setattr(schema, "MAX_LEVEL_COUNT", 20)
    with pytest.raises(ValueError, match="'shop' has 21 categories, and the limit is 20"):
        jn.fit({"shop": [f"s{n % 21}" for n in range(99)]}, np.arange(99.0))


def test_values_far_outside_the_training_range_are_counted(generator):
    x = {"share": generator.random(100), "same": np.ones(100), "kind": np.array(["a", "b"] * 50)}
    encoder = fit_encoder(x, generator.normal(size=100), jn.Normal())[1]
    with pytest.warns(UserWarning, match="far outside the training range.*: 2 in 'share'.$"):
        encoder.encode({"share": [0.5, 2, 88, -9], "same": [5] * 4, "kind": ["a"] * 4})
