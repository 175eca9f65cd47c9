"""Detecting id columns."""

import pandas as pd
from numpy.testing import assert_array_equal

from jaxnll.data.columns import to_columns
from jaxnll.data.identifiers import split_identifiers


def test_ids_that_repeat_are_categories_and_the_rest_are_left_out(generator):
    repeats = generator.integers(0, 30, 100)
    frame = pd.DataFrame(
        {
            "movieId": repeats,
            "product_id": repeats + 2**60,
            "order_id": generator.permutation(1000)[:100],
            "__index_level_0__": repeats,
            "age": repeats,
        }
    )
    kept, ids = split_identifiers(to_columns(frame))
    assert ids == ["order_id", "__index_level_0__"]
    for name in ("movieId", "product_id"):
        assert kept[name].tolist() == frame[name].astype(str).tolist()
    assert_array_equal(kept["age"], repeats)
