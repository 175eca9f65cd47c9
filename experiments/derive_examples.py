"""Simulate configs/data/shop.csv, which has a column for each kind of target.

python -m experiments.derive_examples
"""

import csv
from pathlib import Path

import numpy as np


def simulate(rows=600):
    random = np.random.default_rng(0)
    price, region = (
        random.uniform(-1, 1, rows).round(2),
        random.choice(["north", "south", "west"], rows),
    )
    appeal, hours = (region == "south") - 1.5 * price, random.integers(4, 13, rows)
    lifetime = 30 * np.exp(appeal / 2) * random.weibull(2, rows)
    noise = random.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], rows)
    scores = np.c_[appeal, -appeal, 0 * appeal] + random.gumbel(size=(rows, 3))
    ranking = np.array(["tea", "coffee", "juice"])[np.argsort(-scores)]
    return {
        "price_change": price,
        "region": region,
        "hours": hours,
        "profit": (20 * appeal + 5 * random.standard_t(3, rows)).round(1),
        "basket": random.gamma(8, np.exp(1 + appeal / 2)).round(2),
        "refunds": (random.gamma(2, 9, rows) * (random.logistic(size=rows) > 2 * appeal)).round(2),
        "visits": random.negative_binomial(8, 8 / (8 + hours * np.exp(appeal))),
        "share": random.beta(6 * np.exp(appeal / 2), 6 * np.exp(-appeal / 2)).round(4),
        "renewed": np.where(random.logistic(size=rows) < 2 * appeal, "yes", "no"),
        "rating": np.array(["poor", "fair", "good"])[
            np.digitize(2 * appeal + random.logistic(size=rows), [-1, 2])
        ],
        "weeks": np.minimum(lifetime, 52).round(2),
        "left": (lifetime < 52).astype(int),
        "morning": (10 + appeal + noise[:, 0]).round(2),
        "evening": (12 + 2 * appeal + noise[:, 1]).round(2),
        "first": ranking[:, 0],
        "second": ranking[:, 1],
    }


if __name__ == "__main__":
    columns = simulate()
    with (Path(__file__).parents[1] / "configs/data/shop.csv").open("w") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [columns, *zip(*columns.values(), strict=True)]
        )
