"""Fit the polynomials in jaxnll/special/polynomials.json.

    python -m experiments.derive_polynomials

Each is the Chebyshev interpolant of a smooth function, cut where its remaining terms fall below
the precision of the float type, and written in powers of a variable that spans [-1, 1].
"""

import json
from pathlib import Path

import mpmath as mp
import numpy as np

NODES = 96
TOLERANCES = {"float32": 6e-8, "float64": 1e-16}


def stirling(a):
    return mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2


def half_step(a):
    return mp.loggamma(a) - mp.loggamma(a + 0.5) + mp.log(a) / 2


def log_i0(k):
    return mp.log(mp.besseli(0, k))


def resultant(k):
    return mp.besseli(1, k) / mp.besseli(0, k)


def half_step_derivative(a):
    return a * (mp.psi(0, a) - mp.psi(0, a + 0.5)) + 0.5


# Functions of w in (0, 1] that vanish at 0; the fit is of f(w) / w.
VANISHING = {
    "log1p": mp.log1p,
    "stirling_below": lambda w: mp.loggamma(1 + w) + w,
    "stirling_above": lambda w: stirling(1 / w),
    "stirling_derivative_below": lambda w: w * mp.psi(0, 1 + w),
    "stirling_derivative_above": lambda w: (mp.psi(0, 1 / w) + mp.log(w)) / w + 0.5,
    "half_step_below": lambda w: half_step(w) + mp.log(mp.pi * w) / 2,
    "half_step_above": lambda w: half_step(1 / w),
    "half_step_derivative_below": lambda w: half_step_derivative(w) + 0.5,
    "half_step_derivative_above": lambda w: half_step_derivative(1 / w),
    "bessel_below": lambda w: log_i0(4 * mp.sqrt(w)),
    "bessel_above": lambda w: log_i0(4 / w) - 4 / w + mp.log(8 * mp.pi / w) / 2,
    "bessel_derivative_below": lambda w: 4 * mp.sqrt(w) * resultant(4 * mp.sqrt(w)),
    "bessel_derivative_above": lambda w: 4 / w * (resultant(4 / w) - 1) + 0.5,
}


def angle(x):
    return mp.sqrt((x + 1) / 2) * mp.pi / 2


FUNCTIONS = {
    **{name: lambda x, f=f: f((x + 1) / 2) / ((x + 1) / 2) for name, f in VANISHING.items()},
    "deviance": lambda x: (x / 4 - mp.log1p(x / 4)) / (x / 4) ** 2,
    "sin": lambda x: mp.sin(angle(x)) / angle(x),
    "cos": lambda x: (1 - mp.cos(angle(x))) / angle(x) ** 2,
}


def chebyshev_series(function):
    angles = [mp.pi * (k + 0.5) / NODES for k in range(NODES)]
    values = [function(mp.cos(t)) for t in angles]
    return [
        mp.fdot(values, [mp.cos(n * t) for t in angles]) * (2 if n else 1) / NODES
        for n in range(NODES)
    ]


def powers(series, tolerance):
    """Coefficients of the truncated series, highest power first."""
    tolerance *= max(1, abs(series[0]))
    kept = next(n for n in range(NODES) if sum(map(abs, series[n:])) < tolerance)
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(np.array(series[:kept]))[::-1]]


def derive():
    with mp.workdps(60):
        series = {name: chebyshev_series(f) for name, f in FUNCTIONS.items()}
        return {
            dtype: {name: powers(terms, tolerance) for name, terms in series.items()}
            for dtype, tolerance in TOLERANCES.items()
        }


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "jaxnll/special/polynomials.json"
    path.write_text(json.dumps(derive(), indent=1) + "\n")
