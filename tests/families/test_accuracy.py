"""Values and gradients against mpmath, at the extremes and on both sides of every branch."""

import json
import math
from itertools import product
from pathlib import Path

import jax
import mpmath as mp
import numpy as np
import pytest

import jaxnll as jn
from experiments import derive_polynomials
from tests import oracle

INF = math.inf


def around(*joints):
    return [joint + side for joint in joints for side in (-1e-3, 0, 1e-3)]


# The deviance switches to its series where a ratio is within 1/4 of 1.
RATIOS = [1e-6, *around(0.75, 1, 1.25), 40]
LOG_SHAPES = [-12, -2, *around(0), 3, 16]
COUNTS = [0, 1, 2, 30, 10**4, 10**7]
RANGES = [
    (-INF, 0.5),
    (0.5, INF),
    (2, 2),
    (0.3, 0.9),
    (1, 1.0001),
    (1, 1.04),
    (3, 4),
    (40, INF),
    (40, 41),
]
CASES = {
    jn.Normal(): product([0, 3e4], [-30, 0, 60], [0.5, -70]),
    jn.Laplace(): product([0, 3e4], [-30, 0, 60], [0.5, -70]),
    jn.Logistic(): product([0, 3e4], [-30, 0, 60], [*around(0), 0.5, -70]),
    jn.StudentT(): [
        *product([0.25], [-1, 0], [-5, *around(math.log(2)), 18, 64, 66, 95], [0.3, 9, 1e4]),
        *product([0], [0], [-1, 0, 5], [9e17, -1.1e18, 1e30]),
    ],
    jn.SinhArcsinh(): [
        *product([0.25], [-1], [-3, 0, 0.5], [-1, 0, 2], [-40, *around(0.25), 9]),
        *product([0], [0], [0.5], [1, 4], [9e7, -1.1e8, 1e30]),
    ],
    jn.Spline(4): product(
        [0.5],
        [-9, 0],
        [-4, 1],
        [0],
        [-7, 2],
        [0],
        [-40, 3.125],
        [0],
        [0, 30],
        [-1e20, -2.001, -1.999, 0.499, 0.501, 1.7, 60],
    ),
    jn.Exponential(): product([-30, 0, 30], [1e-9, 1, 1e9]),
    jn.Gamma(): [(m, s, r * math.exp(m)) for m, s, r in product([0, -9], LOG_SHAPES, RATIOS)],
    jn.Tweedie(): [
        *product([-9, 0.2], [0, 7], [-4, 0, 4], [0, 1e-9, 1.5]),
        # Here the series is first taken in strides of 2, and then of many.
        *product([0], [-1.1, -2, -2.4, -3.3, -5.5], [-2, 2], [1.02]),
        (14, 8, 0.5, 3e7),
    ],
    jn.Beta(): product(
        [-14, -1, *around(0), 9],
        [-5, *around(0, math.log(2)), 12],
        [1e-9, 0.374, 0.376, 0.5, 0.624, 0.626, 0.99999],
    ),
    jn.Dirichlet(3): [
        (*logs, *shares)
        for logs, shares in product(
            [(-12, -12, -9), (-1e-3, 0, 1e-3), (-5, 2, 14), (12, 12, 12.7), (2.29, 2, 2.47)],
            [(0.25, 0.25, 0.5), (2**-23, 2**-12, 1 - 2**-12 - 2**-23), (1e-30, 0.75, 0.25)],
        )
    ],
    jn.VonMises(): product(
        [1e-25, -2],
        [3e-25, 0.5],
        [-20, *around(math.log(4)), 15],
        [0.1, *around(math.pi / 2), -3, 100],
    ),
    jn.Bernoulli(): product([-200, *around(0), 30], [0, 0.25, 1]),
    jn.Categorical(3): product([-300, 0, 1000], [1], [0.5, 1000], [0, 1, 2]),
    jn.Poisson(): [(math.log(max(y, 1) * r), y) for y, r in product(COUNTS, RATIOS)],
    jn.NegativeBinomial(): [
        (math.log(max(y, 1) * r), s, y)
        for y, r, s in product(
            COUNTS,
            [1e-40, 0.49, 0.51, 0.74, 0.76, 1, 1.24, 1.26, 1.66, 1.67, 1e6],
            [-9, -1e-3, 0, 8, 30, 64, 66, 95],
        )
    ],
    jn.PlackettLuce(3): [
        (*s, *y)
        for s, y in product(
            [(2, 1, 0), (-300, 0, 300), (9, 9, 9)], [(0, 1, 2), (2, 1, 0), (1, -1, -1)]
        )
    ],
    jn.Mixture(jn.Normal(), 2): product([0, -90], [0.5], [0], [-20, 1], [3], [0], [1e-4, 80]),
    jn.MultivariateNormal(2): product([1], [-2], [-9, 0], [0, 9], [0, 30], [1.5], [-2.5, 400]),
    jn.LogNormal(): product([-9, 0.5], [-9, 3], [1e-20, 1.5, 1e20]),
    jn.Weibull(): product([-3, 0.5], [-3, 0, 1.5], [1e-20, 1.5, 30]),
    jn.Binomial(10**6): product(
        [-14, -0.52, -0.5, *around(0), 0.5, 0.52, 14], [0, 1, 500_000, 999_999, 10**6]
    ),
    jn.Ordinal(3): product([-60, 0, 60], [0.5], [-41, -39, 0, 3], [0, 1, 2]),
    jn.Hurdle(jn.Poisson()): product([-30, 1], [-110, -37, -35, -17, -15, 0, 5], [0, 1, 4]),
    jn.ZeroInflated(jn.Poisson()): product([-30, 1, 30], [-20, 0, 5], [0, 1, 4]),
    jn.Censored(jn.Normal()): [
        (m, 0, *r) for m, r in product([0, 0.5, *around(-7.5, -23.5), 300], RANGES)
    ],
    jn.Censored(jn.Gamma()): [(m, s, *r) for m, s, r in product([-2, 0.3, 6], [-2, 0, 3], RANGES)],
    jn.Censored(jn.StudentT()): [
        (m, 0, s, *r) for m, s, r in product([0.5, 0.504, 0.506, -90], [-1, 1.5, 5], RANGES)
    ],
    jn.Censored(jn.Weibull()): [
        (m, s, *r) for m, s, r in product([0.3, 9, 45], [-1, 0, 1], RANGES)
    ],
    jn.Censored(jn.Spline(4)): [
        (m, 0.3, -1, 0, -0.5, 1, h, 0, 2, *r)
        for m, h, r in product([-3, 0.4, 9], [-9], [*RANGES, (-5, 6)])
    ],
    jn.Censored(jn.Poisson()): [
        (m, *r) for m, r in product([-4, 1, 4], [(0, 0), (0, 3), (2, 2), (5, INF), (90, 95)])
    ],
}
CASES = {family: np.array(list(rows), float) for family, rows in CASES.items()}


@pytest.mark.parametrize("family", CASES, ids=repr)
def test_value_and_gradient(family, dtype):
    """An error may be what rounding each input by 32 units in the last place could cause."""
    width, rounding = family.num_outputs, 32 * float(np.finfo(dtype).eps)
    table = CASES[family].astype(dtype)
    raw, y = table[:, :width], table[:, width:].reshape(-1, *family.event_shape)
    each = jax.jit(jax.vmap(jax.value_and_grad(family.nll)))
    found = np.column_stack(each(raw, y))
    assert found.dtype == dtype
    # Ranges are integrated and then subtracted, which costs them two digits.
    slack = 30 if isinstance(family, jn.Censored) else 1
    for row, result in zip(table.tolist(), found, strict=True):
        exact = np.array(oracle.loss_and_gradient(family, row[:width], row[width:]), float)
        error = np.abs(result - exact)
        allowed = slack * rounding * (1 + np.abs(exact) + abs(exact[0]))
        if not (error <= allowed).all():
            for i in range(width if family.target.has_atom else len(row)):
                moved = [*map(mp.mpf, row)]
                moved[i] += rounding * (abs(row[i]) + (i < width)) if math.isfinite(row[i]) else 0
                other = oracle.loss_and_gradient(family, moved[:width], moved[width:])
                allowed += np.abs(np.array(other, float) - exact)
        assert (error <= allowed).all(), f"{row}: {result} should be {exact}"


def test_the_polynomials_are_those_that_the_script_derives():
    stored = json.loads((Path(jn.__file__).parent / "special/polynomials.json").read_text())
    assert stored == derive_polynomials.derive()
