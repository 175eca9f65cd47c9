import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxnll.data.splits import create_folds

LABELS = st.lists(st.integers(0, 9), min_size=1, max_size=60).map(np.array)


@given(LABELS, st.integers(2, 6))
def test_folds_by_group_test_every_row_once(groups, count):
    if len(set(groups)) < count:
        with pytest.raises(ValueError, match=f"need {count} groups"):
            create_folds(len(groups), count, groups=groups)
        return
    found = create_folds(len(groups), count, groups=groups)
    assert sorted(np.concatenate([fold.test for fold in found])) == list(range(len(groups)))
    for train, test in found:
        assert len(test) == len(groups) - len(train) > 0
        assert set(groups[train]).isdisjoint(groups[test])


@given(LABELS, st.integers(2, 6))
def test_folds_by_time_never_see_the_future(time, count):
    time = time**3
    if len(set(time)) <= count:
        with pytest.raises(ValueError, match=f"need {count + 1} distinct times"):
            create_folds(len(time), count, time=time)
        return
    found = create_folds(len(time), count, time=time, groups=np.arange(len(time)) % 2)
    assert len(found) == count
    for train, test in found:
        assert_array_equal(train, np.flatnonzero(time < time[test].min()))
    tested = np.concatenate([found[0].train, *(fold.test for fold in found)])
    assert sorted(tested) == list(range(len(time)))


def test_folds_are_even_and_follow_the_seed():
    assert sorted(len(fold.test) for fold in create_folds(103, 5)) == [20, 20, 21, 21, 21]
    assert [len(fold.test) for fold in create_folds(120, 5, time=np.arange(120))] == [20] * 5
    assert_array_equal(create_folds(103, 5)[0].test, create_folds(103, 5)[0].test)
    assert set(create_folds(103, 5)[0].test) != set(create_folds(103, 5, seed=1)[0].test)


def test_a_row_with_no_time_is_rejected():
    with pytest.raises(ValueError, match="no value in row 1"):
        create_folds(3, 2, time=[1, np.nan, 2])
