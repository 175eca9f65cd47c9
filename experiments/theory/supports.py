"""One recipe for counts, proportions, positive sizes, angles and rankings."""

import numpy as np

import jaxnll as jn
from experiments.theory import close, excess, rounded, simulate
from jaxnll.evaluation import plots

TRUTHS = {
    "count": lambda x: jn.Poisson().of(mean=np.exp(1 + 1.5 * x)),
    "proportion": lambda x: jn.Beta()(np.c_[2 * x, 3 + 0 * x]),
    "size": lambda x: jn.Gamma().of(mean=np.exp(x), concentration=6.0),
    "angle": lambda x: jn.VonMises().of(loc=np.arctan2(2 * x, -0.5), concentration=8.0),
    "ranking": lambda x: jn.PlackettLuce(3).of(scores=np.c_[2 * x, 0 * x, -2 * x]),
}


def run(settings, figure):
    gaps, grid = {}, np.linspace(-1, 1, 200)
    for axes, kind in zip(figure.subplots(1, len(settings.kinds)), settings.kinds, strict=True):
        truth = TRUTHS[kind]
        (x, y), (x_test, y_test) = (
            simulate(truth, settings.rows, 0),
            simulate(truth, settings.rows, 1),
        )
        fit = jn.fit_linear(x, y, truth(x).family)
        gaps[kind], dist = excess(fit.predict(x_test), truth, x_test, y_test), fit.predict(grid)
        if kind == "ranking":
            for item, name in enumerate("ABC"):
                axes.plot(grid, np.exp(dist.log_prob(np.array([item]))), label=name)
            axes.set(ylabel="chance of first place", ylim=(0, 1.05))
            axes.legend(ncols=3, loc="upper center", columnspacing=0.6, handlelength=1)
        elif kind == "angle":
            axes.plot(x[:300], np.degrees(y[:300]) % 360, "k.", markersize=2)
            axes.plot(grid, np.degrees(dist.mean()) % 360)
            axes.set_ylabel("angle (degrees)")
        else:
            plots.bands(axes, dist, x=grid, ylabel=kind).get_legend().remove()
            axes.plot(x[:300], y[:300], "k.", markersize=2)
        axes.set(xlabel="x", title=repr(fit.family))
    close(list(gaps.values()), np.zeros(len(gaps)), 0.02)
    return {f"NLL above the truth's, {kind}": rounded(gap) for kind, gap in gaps.items()}
