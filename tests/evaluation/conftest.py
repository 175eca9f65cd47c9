"""A small table, and its cross-validation, shared by the tests of this directory."""

import numpy as np
import pandas as pd
import pytest

import jaxnll as jn

SMALL_FIT = {"network": jn.MLP((16,), 0), "members": 2, "steps": 300}


def create_table(seed, rows=600):
    generator = np.random.default_rng(seed)
    x = pd.DataFrame(generator.uniform(-1, 1, (rows, 3)), columns=["level", "spread", "idle"])
    x["$hop$"] = generator.choice(["a", "b", "c"], rows)
    mean = 2 * x.level + (x["$hop$"] == "b")
    return x, (mean + 0.4 * np.exp(x.spread) * generator.normal(size=rows)).to_numpy()


(X, Y), (X_NEW, Y_NEW) = create_table(0), create_table(1, 2000)


@pytest.fixture(scope="session")
def result():
    return jn.cross_validate(X, Y, jn.Normal(), folds=3, **SMALL_FIT)


@pytest.fixture(scope="session")
def model(result):
    return result.models[0]
