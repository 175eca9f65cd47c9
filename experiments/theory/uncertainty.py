"""Noise in the data stays as the data grows; disagreement between models shrinks."""

import numpy as np

import jaxnll as jn
from experiments.theory import close, excess, increasing, rounded, simulate


def run(settings, figure):
    def truth(x):
        return jn.Normal().of(loc=np.sin(3 * x), scale=settings.noise)

    left, right = figure.subplots(1, 2)
    (x_test, y_test), wide, found = simulate(truth, 2000, 1), np.linspace(-3, 3, 2000), []
    for rows in settings.sizes:
        model = jn.fit(*simulate(truth, rows, 0), jn.Normal(), shared="scale", **settings.fit)
        parts = [float(part.mean()) ** 0.5 for part in model.uncertainty(x_test)]
        found.append([*parts, excess(model.predict(x_test), truth, x_test, y_test)])
    noise, doubt, gaps = np.transpose(found)
    away = model.uncertainty(wide)
    close(noise, [settings.noise] * len(noise), 0.1)
    increasing(doubt[-1], doubt[0] / 1.5)
    increasing(3 * doubt[-1], np.sqrt(away.epistemic[np.abs(wide) > 2].mean()))
    total = np.asarray(away.aleatoric + away.epistemic)
    increasing(total[np.abs(wide) < 1].max(), total[np.abs(wide) > 2].mean())
    close(gaps[-1], 0, 0.03)
    for name, by_size, by_input in zip(
        ("aleatoric", "epistemic"), (noise, doubt), away, strict=True
    ):
        left.semilogx(settings.sizes, by_size, "o-", label=name)
        right.plot(wide, np.sqrt(by_input), label=name)
    left.set(xlabel="training rows", ylabel="standard deviation, in y's units")
    right.axvspan(-1, 1, color="0.92", label="range of the data", zorder=0)
    right.set(xlabel="x", ylabel="standard deviation, in y's units")
    left.legend()
    right.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    return {
        "rows": settings.sizes,
        "aleatoric": rounded(noise),
        "epistemic": rounded(doubt),
        "NLL above the truth's": rounded(gaps),
    }
