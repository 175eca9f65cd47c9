"""Choosing a family from a target's values: the default, and the candidates for a comparison."""

from typing import NamedTuple

import jax
import numpy as np

from jaxnll.data.target_columns import TargetColumns
from jaxnll.data.targets import Classes, as_numbers, encode_targets
from jaxnll.families import heaps
from jaxnll.families.arrays import Data, HostTargets
from jaxnll.families.base import Family
from jaxnll.families.bijections import Affine
from jaxnll.families.combinators.censored import EVENT_FLAG_HINT, Censored
from jaxnll.families.combinators.discretized import Discretized
from jaxnll.families.combinators.independent import Independent
from jaxnll.families.combinators.mixture import Mixture
from jaxnll.families.combinators.product import Product
from jaxnll.families.combinators.transformed import Transformed
from jaxnll.families.combinators.zeros import Hurdle
from jaxnll.families.distributions.bernoulli import Bernoulli
from jaxnll.families.distributions.beta import Beta
from jaxnll.families.distributions.binomial import Binomial
from jaxnll.families.distributions.categorical import Categorical
from jaxnll.families.distributions.exponential import Exponential
from jaxnll.families.distributions.gamma import Gamma
from jaxnll.families.distributions.log_normal import LogNormal
from jaxnll.families.distributions.logistic import Logistic
from jaxnll.families.distributions.multivariate_normal import MultivariateNormal
from jaxnll.families.distributions.negative_binomial import NegativeBinomial
from jaxnll.families.distributions.plackett_luce import PlackettLuce
from jaxnll.families.distributions.spline import Spline
from jaxnll.families.distributions.tweedie import Tweedie
from jaxnll.families.distributions.von_mises import VonMises
from jaxnll.families.distributions.weibull import Weibull
from jaxnll.families.known import KNOWN, Known

# A closed scale of at most this many values gets a probability for each.
MAX_CATEGORICAL_VALUES = 24
# With more values than this, their grid is too fine to matter.
MAX_GRID_VALUES = 200
# An extreme value is a limit where this many rows, or this fraction of them, equal it.
MIN_LIMIT_ROWS, MIN_LIMIT_FRACTION = 10, 0.04

REAL_FAMILY = Spline(bins=10)
POSITIVE_FAMILY = Mixture(Gamma(), 3)
FRACTION_FAMILY = Mixture(Beta(), 2)
# The alternatives that `jaxnll compare` tries.
REAL_NAMES = ("student_t", "normal", "laplace", "spline", "mixture(normal, 3)")
POSITIVE_BASES = (Gamma(), LogNormal(), Weibull())


class FamilyChoice(NamedTuple):
    family: Family
    reason: str


def choose_default_family(
    y: Data, classes: Classes, weights: Data, known: Known | None
) -> FamilyChoice:
    """The default for targets that may be labels of `classes`. Rows of weight 0 are ignored."""
    numbers = encode_targets(y, classes)
    if weights is not None:
        has_weight = as_numbers(weights, "weights") != 0
        # Weights of the wrong length raise an error when the rows are read.
        numbers = jax.tree.map(
            lambda a: a[has_weight] if has_weight.shape == a.shape[:1] else a, numbers
        )
    return choose_family(numbers, classes, known)


def choose_family(
    y: HostTargets, classes: Classes = None, known: Known | None = None
) -> FamilyChoice:
    """The default for numbers, with NaN where missing. An offset is taken for a log exposure."""
    if isinstance(y, dict):
        labels = classes if isinstance(classes, dict) else {}
        parts = {k: choose_family(y[k], labels.get(k), (known or {}).get(k)) for k in y}
        reason = "; ".join(f"for {name!r}, {part.reason}" for name, part in parts.items())
        return FamilyChoice(Product(**{name: part.family for name, part in parts.items()}), reason)
    if classes:
        return _choose_for_labels(y, len(classes))
    if y.ndim > 1:
        return _choose_for_arrays(y)
    values = y[np.isfinite(y)]
    if len(np.unique(values)) < 2:
        return FamilyChoice(REAL_FAMILY, "it does not vary")
    if "offset" in (known or {}) and values.min() >= 0 and not np.isin(values, (0, 1)).all():
        return _choose_for_exposures(values)
    return _choose_for_grid(values) or _choose_for_continuous(values)


def _choose_for_labels(y: np.ndarray, class_count: int) -> FamilyChoice:
    if y.ndim == 2 and y.shape[1] > 1 and not (np.diff(np.sort(y)) == 0).any():
        return FamilyChoice(
            PlackettLuce(class_count), "its columns name items, which are taken as a ranking"
        )
    if y.ndim > 1:
        family, reason = _choose_for_labels(y.ravel(), class_count)
        return FamilyChoice(Independent(family, y.shape[1:]), f"it is an array, and {reason}")
    if class_count == 2:
        return FamilyChoice(Bernoulli(), "it has two values")
    return FamilyChoice(Categorical(class_count), f"it has {class_count} labels")


def _choose_for_arrays(y: np.ndarray) -> FamilyChoice:
    if y.shape[1:] == (2,) and np.isinf(y).any():
        base = Logistic() if (y < 0).any() else _add_zero_mass(Weibull(), y[:, 1])
        return FamilyChoice(Censored(base), "some of its values are censored")
    if y.ndim == 2 and np.isin(y[~np.isnan(y)], (0, 1)).all():
        return FamilyChoice(
            Independent(Bernoulli(), y.shape[1:]), "it is several values, each 0 or 1"
        )
    if y.shape[1:] == (2,) and np.isin(y[~np.isnan(y[:, 1]), 1], (0, 1)).all():
        raise ValueError(
            f"The target's second column is 0 or 1, as an event flag is. {EVENT_FLAG_HINT}. For "
            "two separate targets, pass a dict of them."
        )
    if y.ndim == 2 and y.shape[1] > 1 and np.nanmin(y, initial=0) < 0:
        return FamilyChoice(MultivariateNormal(y.shape[1]), "it is several real numbers")
    family, reason = choose_family(y.ravel())
    return FamilyChoice(Independent(family, y.shape[1:]), f"it is an array, and {reason}")


def _choose_for_exposures(values: np.ndarray) -> FamilyChoice:
    if (values == np.floor(values)).all() and len(np.unique(values)) <= MAX_GRID_VALUES:
        return FamilyChoice(NegativeBinomial(), "it is a count over an exposure")
    if values.min() == 0:
        return FamilyChoice(Tweedie(), "it is an amount over an exposure, and sometimes exactly 0")
    return FamilyChoice(POSITIVE_FAMILY, "it is a positive amount over an exposure")


def _is_limit(values: np.ndarray, end: float) -> bool:
    """Whether the extreme value `end` is too frequent to be part of a tail."""
    return (values == end).sum() >= min(MIN_LIMIT_ROWS, max(MIN_LIMIT_FRACTION * len(values), 3))


def _find_grid_unit(values: np.ndarray) -> float | None:
    return next((unit for unit in (1, 0.5, 0.25) if not (values % unit).any()), None)


def _choose_for_grid(values: np.ndarray) -> FamilyChoice | None:
    distinct = np.unique(values)
    low, high = distinct[[0, -1]].tolist()
    if distinct.tolist() == [0, 1]:
        return FamilyChoice(Bernoulli(), "it is 0 or 1")
    if len(distinct) == 2 and _is_limit(values, low) and _is_limit(values, high):
        pair = Transformed(Categorical(2), Affine(low, high - low))
        return FamilyChoice(pair, f"it takes only the values {low:g} and {high:g}")
    unit = _find_grid_unit(distinct)
    if unit is None or len(distinct) > min(MAX_GRID_VALUES, len(values) / 3):
        return None
    step = unit * int(np.gcd.reduce(np.diff(distinct / unit).astype(np.int64)))
    value_count = round((high - low) / step) + 1
    has_floor = low == 0 or _is_limit(values, low)
    if value_count <= MAX_CATEGORICAL_VALUES and has_floor and _is_limit(values, high):
        family: Family = Transformed(Categorical(value_count), Affine(low, step))
        return FamilyChoice(
            family, f"it takes only the {value_count} values from {low:g} to {high:g}"
        )
    if value_count > 5 * MAX_GRID_VALUES:
        return None
    base = REAL_FAMILY if heaps.fit_outline(values, Spline.bins - 1) is None else Spline()
    if low < 0:
        grid = Discretized(base, step=step if low % step == 0 else unit)
        return FamilyChoice(grid, f"it is a multiple of {grid.step:g}, of either sign")
    floor = low if has_floor else low % step
    grid = Discretized(base, step=step, low=floor)
    return FamilyChoice(grid, f"it goes up from {floor:g} in steps of {step:g}")


def _add_zero_mass(family: Family, values: np.ndarray) -> Family:
    return Hurdle(family) if (values == 0).any() else family


def _choose_for_continuous(
    values: np.ndarray, positive: Family = POSITIVE_FAMILY, fraction: Family = FRACTION_FAMILY
) -> FamilyChoice:
    low, high = values.min(), values.max()
    if high <= 0:
        family, _ = _choose_for_continuous(-values, positive, fraction)
        return FamilyChoice(Transformed(family, Affine(0, -1)), "it is never above 0")
    if low < 0:
        return FamilyChoice(REAL_FAMILY, "it is a real number of either sign")
    if high <= 1:
        return FamilyChoice(_add_limit_masses(fraction, values), "it lies between 0 and 1")
    if high == 100 and _is_limit(values, high):
        family = Transformed(_add_limit_masses(fraction, values / 100), Affine(0, 100))
        return FamilyChoice(family, "it lies between 0 and 100")
    reason = "it is positive, or exactly 0" if low == 0 else "it is positive"
    return FamilyChoice(_add_zero_mass(positive, values), reason)


def _add_limit_masses(family: Family, fractions: np.ndarray) -> Family:
    if fractions.max() == 1:
        family = Transformed(Hurdle(family), Affine(1, -1))
    return _add_zero_mass(family, fractions)


def choose_target_family(target: TargetColumns, y: np.ndarray) -> FamilyChoice:
    """The default for a config's target, whose values are `y`."""
    if target.degrees:
        return FamilyChoice(VonMises(), "it is an angle")
    if "trials" in target.known:
        return FamilyChoice(Binomial(KNOWN), "it counts successes in known trials")
    if target.is_cut and not np.isinf(y).any():
        y = y[:, 0]
    has_offset = target.exposure or "offset" in target.known
    return choose_family(y, target.classes, {"offset": 0} if has_offset else None)


def describe_measure(family: Family) -> str:
    """The base measure of a family's likelihood. NLLs are comparable only if theirs are equal."""
    if family.target.support.discrete:
        return "a probability mass"
    atoms = " and ".join(f"{atom:g}" for atom in family.target.atoms)
    return f"a density with a mass at {atoms}" if atoms else "a density"


def list_candidate_families(target: TargetColumns, y: np.ndarray) -> list[str]:
    """The default family, then those that can score `y` and whose NLLs are comparable to its."""
    default = choose_target_family(target, y).family
    texts = [repr(default), *filter(None, [target.family]), *_list_alternatives(target, y, default)]
    candidates = (target.with_family(text) for text in texts)
    measures = {c.family: describe_measure(c.parsed) for c in candidates if c.family and c.parsed}
    return [text for text in measures if measures[text] == next(iter(measures.values()))]


def _list_alternatives(target: TargetColumns, y: np.ndarray, default: Family) -> list[str]:
    values = y[np.isfinite(y)]
    if target.degrees:
        return ["mixture(von_mises, 2)"]
    if target.classes or "trials" in target.known or np.isin(values, (0, 1)).all():
        return []
    if default.target.kind == "range":
        if not (target.event and values.min() >= 0):
            return [f"censored({name})" for name in REAL_NAMES[:3]]
        bases = (_add_zero_mass(base, y[:, 1]) for base in (*POSITIVE_BASES, Exponential()))
        return [repr(Censored(base)) for base in bases]
    names = _list_scalar_alternatives(values, default.target.support.discrete, target.exposure)
    if default.event_shape:
        return ["multivariate_normal", *(f"independent({name})" for name in names)]
    return names


def _list_scalar_alternatives(
    values: np.ndarray, is_discrete: bool, exposure: str | None
) -> list[str]:
    low = values.min()
    if is_discrete and (low < 0 or (values % 1).any()):
        unit = _find_grid_unit(values)
        return [f"discretized({name}, step={unit})" for name in REAL_NAMES[:3] if unit]
    if is_discrete:
        with_zeros = ["zero_inflated(negative_binomial)", "hurdle(negative_binomial)"] * (not low)
        flexible = ["discretized(spline, low=0)"] * (not exposure)
        return ["negative_binomial", "poisson", *flexible, *with_zeros]
    if exposure and low >= 0:
        return [repr(_add_zero_mass(base, values)) for base in POSITIVE_BASES]
    bounded = [_choose_for_continuous(values, base, Beta()).family for base in POSITIVE_BASES]
    return [*map(repr, bounded), *["tweedie"] * (not low), *["gamma"] * bool(low > 0), *REAL_NAMES]
