"""The hooks that a family may leave out, and the forms in which it may give the others."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxnll as jn
from jaxnll.families.combinators.wrapper import Packed, Wrapper


class Alias(Wrapper):
    """A combinator with no training hooks."""

    target = property(lambda self: self.base.target)
    offers = frozenset()

    def unpack(self, raw):
        return Packed(raw)

    def loss(self, p, y):
        return self.base.score(p.raw, y)


class SmallExponential(jn.Exponential):
    def faults(self, y):
        return [*super().faults(y), (y > 10, "at most 10; really")]


def test_combinator_needs_no_training_hooks():
    family, y = Alias(jn.Normal()), np.array([1.0, 4.0, 9.0])
    assert_array_equal(family.origin(y), jn.Normal().origin(y))
    assert family.log_spread(family.unpack(np.zeros((3, 2)))) is None


def test_wrapper_forwards_log_spread():
    family = jn.Discretized(jn.Normal())
    assert family.log_spread(family.unpack(family.of(loc=0.0, scale=np.e).raw)) == pytest.approx(1)


def test_combinator_keeps_wording_and_drops_hint():
    with pytest.raises(ValueError, match=r"above 0; for exact zeros wrap the family in Hurdle"):
        jn.Gamma().validate([-1.0])
    with pytest.raises(ValueError, match=r"must be 0, or above 0\.$"):
        jn.Hurdle(jn.Gamma()).validate([-1.0])
    with pytest.raises(ValueError, match=r"must be 0, or at most 10; really\.$"):
        jn.Hurdle(SmallExponential()).validate([0.0, 11.0])
