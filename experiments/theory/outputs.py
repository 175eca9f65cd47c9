"""Independent outputs add their NLLs; correlated ones need a joint family."""

import numpy as np

import jaxnll as jn
from experiments.theory import close, excess, rounded, simulate

WIND = jn.Product(direction=jn.VonMises(), speed=jn.Exponential())


def wind(x):
    return WIND.of(
        direction={"loc": np.arctan2(x, 1), "concentration": 5.0}, speed={"mean": np.exp(1 + x)}
    )


def run(settings, figure):
    def truth(x):
        covariance = [[1, settings.correlation], [settings.correlation, 1]]
        return jn.MultivariateNormal(2).of(loc=np.c_[x, -2 * x], covariance=covariance)

    *panels, last = figure.subplots(1, 3)
    (x, y), (x_test, y_test) = simulate(truth, settings.rows, 0), simulate(truth, 4000, 1)
    apart = jn.fit_linear(x, y, jn.Independent(jn.Normal(), 2), shared="scale").predict(x_test)
    joint = jn.fit_linear(x, y, jn.MultivariateNormal(2), shared="covariance").predict(x_test)
    close(apart.nll(y_test), jn.Normal().of(**apart.params).nll(y_test).sum(1), 1e-4)
    diagonal = jn.MultivariateNormal(2).of(
        loc=apart.mean(), covariance=np.diag(apart.variance()[0])
    )
    close(diagonal.nll(y_test), apart.nll(y_test), 1e-4)
    gaps = [excess(dist, truth, x_test, y_test) for dist in (apart, joint)]
    close(gaps, [-np.log(1 - settings.correlation**2) / 2, 0], 0.06)
    plane = np.stack(np.meshgrid(*[np.linspace(-3.5, 3.5, 80)] * 2), -1)
    for axes, name, dist, gap in zip(
        panels, ("independent", "joint"), (apart, joint), gaps, strict=True
    ):
        axes.plot(*np.transpose(y_test - dist.mean())[:, :400], "k.", markersize=2)
        axes.contour(
            *plane.transpose(2, 0, 1),
            dist[0].nll(plane + dist[0].mean()[None, None]) - dist[0].nll(dist[0].mean()),
            [0.5, 2, 4.5],
            colors="C0",
        )
        axes.set(
            xlabel="error of the first output",
            ylabel="error of the second",
            title=f"{name}: {gap:+.2f} nats",
        )

    (x, y), (x_test, y_test) = simulate(wind, settings.rows, 0), simulate(wind, 4000, 1)
    dist = jn.fit_linear(x, y, WIND).predict(x_test)
    parts, gap = (
        {name: dist[name].nll(y_test[name]) for name in y_test},
        excess(dist, wind, x_test, y_test),
    )
    close(dist.nll(y_test), sum(parts.values()), 1e-4)
    close(gap, 0, 0.02)
    last.bar(
        [*parts, "both"],
        [*(float(part.mean()) for part in parts.values()), float(dist.nll(y_test).mean())],
    )
    last.set(xlabel="part of a product", ylabel="test NLL (nats)", title="Mixed kinds add up")
    return {"NLL above the truth's: independent, joint, product": rounded([*gaps, gap])}
