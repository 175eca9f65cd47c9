"""Least squares is the normal NLL; heavier tails shrug off outliers."""

import jax
import numpy as np

import jaxnll as jn
from experiments.theory import close, excess, increasing, rounded
from jaxnll.evaluation import plots


def two_sines(z, noise):
    return jn.Normal().of(loc=np.sin(2 * z) + 2 * np.sin(z), scale=noise)


def run(settings, figure):
    left, right = figure.subplots(1, 2)
    z, grid = np.linspace(-6, 6, 100), np.linspace(-6, 6, 2000)
    y, fresh = (
        two_sines(x, settings.noise).sample(jax.random.key(i)) for i, x in enumerate((z, grid))
    )
    dist = jn.fit(z, y, jn.Normal(), shared="scale", **settings.fit).predict(grid)
    error = np.std(dist.mean() - two_sines(grid, 1.0).mean())
    noise, gap = (
        np.sqrt(dist.variance()).mean(),
        excess(dist, lambda x: two_sines(x, settings.noise), grid, fresh),
    )
    close(gap, 0, 0.3)
    close([error, noise - settings.noise], [0, 0], 0.15)
    plots.bands(left, dist, x=grid, xlabel="z", ylabel="y = sin 2z + 2 sin z + noise").plot(
        z, y, "k.", markersize=3
    )

    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 200)
    y = (
        2 * x
        + 0.2 * random.normal(size=200)
        + 6 * (x < 0) * (random.random(200) < 2 * settings.outlier_share)
    )
    close(
        jn.Normal(scale=2.0).nll(2 * x, y), np.log(2 * np.pi * 4) / 2 + (y - 2 * x) ** 2 / 8, 1e-5
    )
    squares = jn.fit_linear(x, y, jn.Normal(scale=1.0)).coefficients["loc"]
    close([squares["x0"], squares["intercept"]], np.polyfit(x, y, 1), 1e-5)
    close(
        jn.fit_linear(None, y[:101], jn.Laplace(scale=1.0)).coefficients["loc"]["intercept"],
        np.median(y[:101]),
        2e-3,
    )
    right.plot(x, y, "k.", markersize=3)
    slopes, ends = {}, np.array([-1.0, 1.0])
    for family in (jn.Normal(), jn.Laplace(), jn.StudentT(df=3.0)):
        line = jn.fit_linear(x, y, family, shared="scale")
        slopes[repr(family)] = line.coefficients["loc"]["x0"]
        right.plot(ends, line.predict(ends).params["loc"], label=repr(family))
    normal, *robust = (abs(slope - 2) for slope in slopes.values())
    increasing(max(robust), 0.15, 0.5, normal)
    right.set(xlabel="x", ylabel="y = 2x + noise, with outliers")
    right.legend(loc="upper right")
    return {
        "error of the curve, fitted noise, NLL above the truth's": rounded([error, noise, gap]),
        **{f"slope under {name} (truly 2)": rounded(slope) for name, slope in slopes.items()},
    }
