"""What the families share that hold a base between two limits."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnll.checks import append_axes, check_number
from jaxnll.families import expectation
from jaxnll.families.arrays import PerRow, Raw
from jaxnll.families.combinators.wrapper import Wrapper
from jaxnll.families.known import KNOWN, Known, ParameterSource
from jaxnll.families.law import Offers
from jaxnll.families.layout import Output, Unpacked
from jaxnll.families.validation import Fault, KnownFault

NO_LIMIT = {"low": -math.inf, "high": math.inf}


class Limited[P: Unpacked](Wrapper[P]):
    """A family with the settings `low` and `high`, each a number, `KNOWN` or None.

    Its means and its mode come from its own density, by quadrature.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_scalar_base("Normal()")
        for name, unlimited in NO_LIMIT.items():
            value = getattr(self, name)
            if value is None or isinstance(value, ParameterSource):
                continue
            if np.ndim(value):
                raise ValueError(
                    f"A fixed {name} is one value for all rows, but it has shape {np.shape(value)}."
                    f" For values that differ by row, set {name}=jaxnll.KNOWN and pass them in "
                    "`known`."
                )
            label = f"{type(self).__name__}'s {name}"
            object.__setattr__(
                self, name, None if value == unlimited else check_number(value, label)
            )
        low, high = self.fixed_limits
        if not low < high:
            raise ValueError(f"{type(self).__name__} needs low < high, not {low} and {high}.")

    def _check_limits(self) -> None:
        """Refuse limits that leave at most one of the base's values."""
        if not self.support.low < self.support.high:
            raise ValueError(
                f"{self} leaves no choice of values: its base takes those from "
                f"{self.base.support.low} to {self.base.support.high}. Widen the limits."
            )

    @property
    def fixed_limits(self) -> tuple[float, float]:
        """The limits that hold for all rows."""
        low, high = (
            value if isinstance(value := getattr(self, name), int | float) else unlimited
            for name, unlimited in NO_LIMIT.items()
        )
        return low, high

    @property
    def offers(self) -> Offers:
        if "cdf" not in self.base.offers:
            return frozenset()
        return frozenset({"sample", "mean", "variance", "mode", "cdf", "entropy"})

    @property
    def outputs(self) -> tuple[Output, ...]:
        ends = self.support.low, self.support.high
        return tuple(
            o._replace(limits=ends) if o.location == "linear" else o for o in super().outputs
        )

    def split(self, raw: Raw) -> tuple[Raw, PerRow, PerRow]:
        """The base's raw outputs, and each row's two limits."""
        base_raw, bound = self._split_known(raw)
        low, high = (
            bound[name] if name in bound else jnp.full_like(raw.sum(-1), fixed)
            for name, fixed in zip(NO_LIMIT, self.fixed_limits, strict=True)
        )
        return base_raw, low, high

    def _get_host_limits(self, known: Known, rank: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Each row's limits, with one shape of at least `rank` axes."""
        given = [
            np.asarray(known[name] if getattr(self, name) is KNOWN else fixed, float)
            for name, fixed in zip(NO_LIMIT, self.fixed_limits, strict=True)
        ]
        rank = max(rank, *(limit.ndim for limit in given))
        low, high = np.broadcast_arrays(*(append_axes(limit, rank) for limit in given))
        return low, high

    def known_faults(self, known: Known) -> list[KnownFault]:
        low, high = self._get_host_limits(known)
        # On a grid, equal limits leave one certain value.
        empty = low > high if self.support.discrete else low >= high
        rules = {"low": (low, "a number below `high`"), "high": (high, "a number above `low`")}
        return self.base.known_faults(known) + [
            KnownFault(name, values, empty | np.isnan(values), wording)
            for name, (values, wording) in rules.items()
            if getattr(self, name) is KNOWN
        ]

    def _find_limit_faults(self, start: np.ndarray, end: np.ndarray, known: Known) -> Fault:
        """Where no target from `start` to `end` lies within the row's limits."""
        low, high = self._get_host_limits(known, start.ndim)
        slack = 1e-3 * self.support.step
        beyond = (end < low - slack) | (start > high + slack)
        if not self.target.has_atom:
            beyond |= (start < end) & ((end == low) | (start == high))
        return Fault(beyond, "within the row's limits")

    def mean_of(self, p: P) -> Array:
        return expectation.compute_expectation(self, p)

    def variance_of(self, p: P) -> Array:
        return expectation.compute_variance(self, p)

    def mode_of(self, p: P) -> Array:
        return expectation.find_mode(self, p)

    def entropy_of(self, p: P) -> Array:
        return expectation.compute_entropy(self, p)
