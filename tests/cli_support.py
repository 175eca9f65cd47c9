"""Data and arguments that the command line's tests share."""

from pathlib import Path

import numpy as np
import pandas as pd

CONFIGS = Path(__file__).parents[1] / "configs"

TINY = [
    f"--set={change}"
    for change in (
        "training.members=1",
        "training.steps=200",
        "network.hidden=[8]",
        "network.frequencies=0",
    )
]

UNSAFE_COLUMN_NAME = "=<b>$x_{$</b>'"

VISITS = ["--target=VISITS", "--exposure=hours", "--family=negative_binomial", *TINY]

FIT_COMMAND = ["fit", "table.csv", "--out=run", *VISITS]


def make_table():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "order_id": [f"{n:05}" for n in generator.permutation(400)],
            "x": generator.normal(size=400).round(3),
        }
    )
    frame["shop"], frame["hours"] = (
        generator.choice(list("abcdefghij"), 400),
        generator.integers(1, 50, 400),
    )
    frame["visits"] = generator.poisson(frame.hours * np.exp(frame.x))
    frame[UNSAFE_COLUMN_NAME] = np.where(
        frame.x + 0.3 * generator.normal(size=400) > 0, "@high", "none"
    )
    return frame


def read_files(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir() if file.is_file()}
