"""Mean, median and mode answer different losses; a many-valued target needs a mixture."""

import jax
import numpy as np

import jaxnll as jn
from experiments.theory import close, excess, increasing, rounded, simulate


def branches(x):
    gap = 0.4 + 0.6 * (x + 1)
    return jn.Mixture(jn.Normal(), 2).of(
        weights=[0.35, 0.65], components={"loc": np.c_[-gap, gap], "scale": 0.15}
    )


def run(settings, figure):
    left, right = figure.subplots(1, 2)
    skewed, guesses = jn.Gamma().of(mean=2.0, concentration=2.0), np.linspace(0.01, 7, 700)
    draws, density = (
        np.asarray(skewed.sample(jax.random.key(0), 20_000)),
        np.exp(skewed.log_prob(guesses)),
    )
    errors = draws - guesses[:, None]
    best = guesses[
        [np.mean(errors**2, 1).argmin(), np.abs(errors).mean(1).argmin(), density.argmax()]
    ]
    summaries = {"mean": skewed.mean(), "median": skewed.median(), "mode": skewed.mode()}
    close(best, list(summaries.values()), 0.04)
    normal = jn.Normal().of(loc=3.0, scale=2.0)
    close([normal.mean(), normal.median(), normal.mode()], [3, 3, 3], 1e-6)
    close(jn.Categorical(3).of(probs=[0.2, 0.5, 0.3]).mean(), 1.1, 1e-6)
    left.plot(guesses, density, "k")
    for index, ((name, value), aim) in enumerate(
        zip(
            summaries.items(),
            ("least squared error", "least absolute error", "likeliest"),
            strict=True,
        )
    ):
        left.axvline(value, color=f"C{index}", label=f"{name}: {aim}")
    left.set(xlabel="y", ylabel="density")
    left.legend()

    (x, y), (x_test, y_test), grid = (
        simulate(branches, settings.rows, 0),
        simulate(branches, 2000, 1),
        np.linspace(-1, 1, 60),
    )
    single, mixed = (
        jn.fit(x, y, family, **settings.fit) for family in (jn.Normal(), jn.Mixture(jn.Normal(), 2))
    )
    gaps = [excess(model.predict(x_test), branches, x_test, y_test) for model in (mixed, single)]
    increasing(gaps[0], 0.12, 0.8, gaps[1])
    right.plot(x[:500], y[:500], "k.", markersize=2)
    right.plot(grid, single.predict(grid).mean(), label="a normal's mean")
    right.plot(
        grid, mixed.predict(grid).mode(), "C2", linewidth=2, label="a mixture's highest mode"
    )
    right.set(xlabel="x", ylabel="y", xticks=[-1, -0.5, 0, 0.5, 1])
    right.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return {
        "mean, median and mode": rounded(list(summaries.values())),
        "NLL above the truth's: mixture, normal": rounded(gaps),
    }
