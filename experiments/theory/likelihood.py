"""A density is not a likelihood, and logs keep a product from underflowing."""

import numpy as np

import jaxnll as jn
from experiments.theory import close, increasing, rounded


def run(settings, figure):
    left, middle, right = figure.subplots(1, 3)
    grid, narrow = np.linspace(-1.5, 1.5, 2001), jn.Normal().of(loc=0.0, scale=settings.scale)
    density = np.exp(narrow.log_prob(grid))
    means = np.linspace(0.01, 30, 3000)
    likelihood = np.exp(jn.Exponential().of(mean=means).log_prob(1.0))
    areas = np.trapezoid(density, grid), np.trapezoid(likelihood, means)
    close(areas[0], 1, 1e-4)
    increasing(narrow.nll(0.0), 0, 1, density.max())
    increasing(2, areas[1])
    left.plot(grid, density)
    left.set(
        xlabel="target y", ylabel="density", title=f"A density: area {areas[0]:.2f}, peak above 1"
    )
    middle.plot(means, likelihood)
    middle.set(
        xlabel="exponential's mean",
        ylabel="likelihood of y = 1",
        title=f"A likelihood: area {areas[1]:.2f} so far",
    )

    y = np.random.default_rng(0).normal(1, 1, settings.rows)
    losses = np.asarray(jn.Normal().of(loc=1.0, scale=1.0).nll(y))
    products, counts = np.cumprod(np.exp(-losses)), np.arange(1, len(y) + 1)
    close(products[-1], 0, 0)
    close(losses.sum(), np.sum((y - 1) ** 2 + np.log(2 * np.pi)) / 2, 1e-3)
    right.plot(counts, losses.cumsum(), label="sum of NLLs")
    right.plot(
        counts[products > 0],
        -np.log(products[products > 0]),
        linewidth=5,
        alpha=0.5,
        label="-log product, until it is 0",
    )
    right.set(xlabel="rows", ylabel="NLL (nats)", title="In float32 the product underflows")
    right.legend()

    locs = np.linspace(0, 2, 201)
    few = jn.Normal().of(loc=locs[:, None], scale=1.0).nll(y[:10])
    optima = [
        np.exp(-few).prod(1).argmax(),
        (-few).sum(1).argmax(),
        few.sum(1).argmin(),
        few.mean(1).argmin(),
    ]
    close(locs[np.array(optima)], [y[:10].mean()] * 4, 0.0051)

    surprises = jn.Bernoulli().of(probs=[0.9, 0.5, 0.1, 0.01]).nll(1)
    totals = jn.Bernoulli().of(probs=[[0.8, 0.7, 0.6], [0.9, 0.2, 0.9]]).nll(1).sum(1)
    close(surprises, [0.105, 0.693, 2.303, 4.605], 5e-4)
    close([totals, np.exp(-totals)], [[1.0906, 1.8202], [0.336, 0.162]], 5e-5)
    return {
        "area under the density, and under the likelihood": rounded(areas),
        "rows before the product underflows": int((products > 0).sum()),
        "-log p for p = 0.9, 0.5, 0.1, 0.01": rounded(surprises),
        "NLL of true-class probabilities (0.8, 0.7, 0.6) and (0.9, 0.2, 0.9)": rounded(totals),
    }
