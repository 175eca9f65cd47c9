"""Which rows are held out."""

import numpy as np
from numpy.testing import assert_allclose

import jaxnll as jn
from jaxnll.tabular.reader import read_rows
from jaxnll.training import sources
from jaxnll.training.duplicates import are_frequency_weights
from jaxnll.training.folds import ValidationFolds


def assign_folds(x, y, groups=None, family=None):
    reader, rows = read_rows(family or jn.Normal(), x, y)
    source = reader.create_source(rows, groups, 0).source
    folds = ValidationFolds.from_source(source, None, 16)
    (rows,) = source.read_chunks()
    fold = folds.assign_folds(rows.group)
    for number, held in enumerate(folds.select_held_out(source, 2)):
        assert set(fold[held.position]) == {number}
    return fold


def test_a_group_is_held_out_whole_even_beyond_the_sample(generator, monkeypatch):
    monkeypatch.setattr(sources, "MAX_SAMPLE_ROWS", 300)
    groups = generator.integers(0, 40, 2000)
    fold = assign_folds(*generator.normal(size=(2, 2000)), groups.astype(str))
    assert len(set(zip(groups, fold, strict=True))) == 40
    assert set(fold) == set(range(8))


def test_copies_stay_together_and_rows_equal_by_chance_do_not(generator):
    x, y = generator.normal(size=(2, 200))
    assert not np.ptp(assign_folds(np.tile(x, 5), np.tile(y, 5)).reshape(5, 200), axis=0).any()
    flag, outcome = generator.integers(0, 2, (2, 800))
    fold = assign_folds(flag, outcome, family=jn.Bernoulli())
    assert len(set(zip(flag, outcome, fold, strict=True))) == 4 * 8


def test_only_weights_that_chance_explains_count_observations(generator):
    x, y = np.indices((8, 5)).reshape(2, -1).astype(float)
    assert are_frequency_weights(x, y, generator.integers(1, 9000, 40).astype(float))
    assert not are_frequency_weights(x, y, generator.uniform(1, 9000, 40))
    survey = generator.normal(size=(2000, 2)), generator.integers(2, size=2000).astype(float)
    assert not are_frequency_weights(*survey, generator.integers(500, 9000, 2000).astype(float))


def test_every_fold_gets_an_equal_fraction_of_each_counted_row(generator):
    x, y = np.indices((8, 5)).reshape(2, -1).astype(float)
    counts = generator.integers(20_000, 90_000, 40)
    reader, rows = read_rows(jn.Poisson(), x, y, weights=counts)
    source = reader.create_source(rows, None, 0).source
    for rows in ValidationFolds.from_source(source, None, 16).select_held_out(source, 1):
        assert_allclose(np.bincount(rows.position, rows.weights), counts / 8, rtol=0.08)
