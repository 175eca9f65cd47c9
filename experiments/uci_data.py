"""Five regression sets and their 20 standard splits (Hernández-Lobato and Adams 2015)."""

import numpy as np

NAMES = ("concrete", "energy", "kin8nm", "power", "yacht")


def splits(folder, name, count=20):
    """Yield (x, y, x_test, y_test). `folder` holds uci/NAME.csv, with the target last."""
    table = np.loadtxt(folder / "uci" / f"{name}.csv", delimiter=",", skiprows=1)
    state, rows = np.random.RandomState(1), len(table)
    for _ in range(count):
        train, test = np.split(table[state.choice(rows, rows, replace=False)], [round(0.9 * rows)])
        yield train[:, :-1], train[:, -1], test[:, :-1], test[:, -1]
