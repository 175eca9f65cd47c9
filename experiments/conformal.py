"""Conformal 90% intervals against MAPIE's conformalised quantile regression on LightGBM.

    python -m experiments.conformal [TABLE ...] [--quick]

Both train on three fifths of a table, are calibrated on one fifth, and are tested on the last.
"""

import argparse
import warnings
from statistics import geometric_mean

import numpy as np
from lightgbm import LGBMRegressor, early_stopping
from mapie.regression import ConformalizedQuantileRegressor
from sklearn.model_selection import train_test_split

import jaxnll as jn
from experiments.markdown import print_table
from experiments.tables import TABLES, split

COVERAGE = 0.9


def ours(x, y, x_held, y_held, x_test, quick):
    return jn.conformal(jn.fit(x, y, quick=quick), x_held, y_held).interval(x_test, COVERAGE)


def mapie(x, y, x_held, y_held, x_test):
    """Each quantile's model is stopped early on a tenth of the training rows."""
    x_fit, x_stop, y_fit, y_stop = train_test_split(x, y, test_size=0.1, random_state=0)
    settings = {"n_estimators": 1000, "learning_rate": 0.05, "n_jobs": 1, "verbose": -1}
    models = [
        LGBMRegressor(objective="quantile", alpha=level, **settings).fit(
            x_fit, y_fit, eval_set=(x_stop, y_stop), callbacks=[early_stopping(30, verbose=False)]
        )
        for level in ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2, 0.5)
    ]
    regressor = ConformalizedQuantileRegressor(models, COVERAGE, prefit=True)
    return regressor.conformalize(x_held, y_held).predict_interval(x_test)[1][:, :, 0].T


def compare(name, quick):
    x, x_test, y, y_test = split(name)
    x, x_held, y, y_held = train_test_split(x, y, test_size=0.25, random_state=0)
    given = x, y, x_held, y_held, x_test
    row = {"table": name}
    for method, (low, high) in {"jaxnll": ours(*given, quick), "MAPIE": mapie(*given)}.items():
        row[f"{method} covers"] = f"{np.mean((low <= y_test) & (y_test <= high)):.1%}"
        row[f"{method} width"] = float(np.maximum(high - low, 0).mean())
    return row | {"ratio": row["jaxnll width"] / row["MAPIE width"]}


def main():
    regression = [name for name, entry in TABLES.items() if not entry.get("classes")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", default=regression)
    parser.add_argument("--quick", action="store_true", help="fit with quick=True")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = print_table(compare(name, options.quick) for name in options.tables)
    ratio = geometric_mean(row["ratio"] for row in rows)
    print(f"\nOur mean width over MAPIE's has a geometric mean of {ratio:.3f}.")


if __name__ == "__main__":
    main()
