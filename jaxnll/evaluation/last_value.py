"""The naive forecast, which repeats the last value of each series."""

import numpy as np

from jaxnll.data.kinds import Columns, get_kind
from jaxnll.data.splits import Fold
from jaxnll.training.hashing import hash_rows


def last_values(y: np.ndarray, time: np.ndarray, series: np.ndarray, fold: Fold) -> np.ndarray:
    """For each test row, the latest target that its series has among the training rows.

    Rows that share that time are averaged. A new series gets the mean of the other series.

    Args:
        y: The targets, of shape `(rows,)`. NaN marks a missing one.
        time: A date or number per row.
        series: The label of each row's series.
        fold: The indices of the `train` and `test` rows, such as one of `CrossValidation.folds`.

    Returns:
        The forecasts, of shape `(len(fold.test),)`.
    """
    labels, series_index = np.unique(series, return_inverse=True)
    time_index = np.unique(time, return_inverse=True)[1]
    observed_rows = fold.train[~np.isnan(y[fold.train])]
    latest_times = np.full(len(labels), -1)
    np.maximum.at(latest_times, series_index[observed_rows], time_index[observed_rows])
    latest_rows = observed_rows[
        time_index[observed_rows] == latest_times[series_index[observed_rows]]
    ]
    counts = np.bincount(series_index[latest_rows], minlength=len(labels))
    means = np.bincount(series_index[latest_rows], y[latest_rows], len(labels)) / np.maximum(
        counts, 1
    )
    return np.where(counts > 0, means, means[counts > 0].mean())[series_index[fold.test]]


def find_series(x: Columns, time: np.ndarray) -> np.ndarray:
    """Each row's series: the fewest text columns that leave one row per time, or else just one."""

    def is_series(columns: list[np.ndarray]) -> bool:
        return len(np.unique(hash_rows(time, *columns))) == len(time)

    text_columns = [values for values in x.values() if get_kind(values) == "text"]
    for columns in ([], *([values] for values in text_columns), text_columns):
        if is_series(columns):
            return np.broadcast_to(hash_rows(*columns), len(time))
    return np.zeros(len(time))
