import numpy as np
import pytest

import jaxnll as jn
from jaxnll.evaluation import coverage_remark


@pytest.mark.parametrize(
    ("distort", "expected"),
    [
        (lambda z: z / 2, "too wide"),
        (lambda z: 1.3 * z, "too narrow"),
        (lambda z: z**3 / 1.5, "wrong shape"),
        (lambda z: z + 1, "too low"),
    ],
)
def test_a_remark_says_how_intervals_miss(generator, distort, expected):
    dist = jn.Normal()(np.zeros((1000, 2)))
    assert expected in coverage_remark(dist, distort(generator.normal(size=1000)))


def test_the_advice_leaves_out_the_family_in_use(generator):
    dist = jn.Gamma().of(mean=np.ones(1000), concentration=50.0)
    remark = coverage_remark(dist, generator.exponential(size=1000))
    assert "Weibull" in remark and "Gamma" not in remark


def test_calibrated_predictions_seldom_get_a_remark(generator):
    dist, groups = jn.Normal()(np.zeros((200, 2))), np.repeat(np.arange(40), 5)
    draws = generator.normal(size=(200, 200))
    assert sum(coverage_remark(dist, y) is not None for y in draws) <= 4
    plain, grouped = (
        sum(coverage_remark(dist, y[groups], groups=labels) is not None for y in draws)
        for labels in (None, groups)
    )
    assert grouped <= 20 < 40 <= plain
