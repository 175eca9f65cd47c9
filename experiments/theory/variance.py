"""Fixed, shared and predicted variance, and the trade-off inside the heteroscedastic loss."""

import numpy as np

import jaxnll as jn
from experiments.theory import close, excess, increasing, rounded, simulate
from jaxnll.evaluation import plots


def truth(x):
    return jn.Normal().of(loc=np.sin(3 * x), scale=0.05 + 0.15 * (x + 1) ** 2)


def run(settings, figure):
    *panels, last = figure.subplots(1, 4)
    (x, y), (x_test, y_test) = simulate(truth, settings.rows, 0), simulate(truth, 2000, 1)
    kinds = {
        "fixed": (jn.Normal(scale=1.0), ()),
        "shared": (jn.Normal(), "scale"),
        "predicted": (jn.Normal(), ()),
    }
    gaps = {}
    for axes, (name, (family, shared)) in zip(panels, kinds.items(), strict=True):
        dist = jn.fit(x, y, family, shared=shared, **settings.fit).predict(x_test)
        gaps[name] = excess(dist, truth, x_test, y_test)
        plots.bands(axes, dist, x=x_test).get_legend().remove()
        axes.plot(x[:300], y[:300], "k.", markersize=2)
        axes.set(title=f"{name}: {gaps[name]:+.2f} nats", ylim=(-3, 3))
    increasing(gaps["predicted"], 0.08, gaps["shared"], gaps["fixed"])

    line = jn.fit_linear(x, y, jn.Normal(), shared="scale").predict(x)
    close(line.variance()[0], np.mean((y - line.mean()) ** 2), 1e-5)
    variances, residual = np.geomspace(0.03, 8, 1000), 0.5
    row = jn.Normal().of(loc=0.0, scale=variances**0.5)
    best = variances[row.nll(residual).argmin()]
    close(best, residual**2, 2e-3)
    last.semilogx(variances, row.nll(residual), "k", label="NLL")
    last.semilogx(variances, row.nll(0.0), label="½ log 2πσ²")
    last.semilogx(variances, row.nll(residual) - row.nll(0.0), label="error² / 2σ²")
    last.set(xlabel="variance σ²", ylabel="nats", title="One row, with error 0.5")
    last.legend()
    return {
        **{f"NLL above the truth's, {name} variance": rounded(gap) for name, gap in gaps.items()},
        "best variance for a residual of 0.5": rounded(best),
    }
