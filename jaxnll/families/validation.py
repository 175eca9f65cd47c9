"""How a family checks concrete data, on the host. NaN marks a missing target."""

from typing import NamedTuple

import numpy as np

from jaxnll.checks import append_axes
from jaxnll.families.arrays import Data, HostTargets, as_host, is_concrete
from jaxnll.families.known import Known
from jaxnll.families.layout import Layout, Unpacked, check_known_names


class Fault(NamedTuple):
    """Where targets break a rule, what the rule requires, and what to do about it."""

    invalid: np.ndarray
    wording: str
    hint: str = ""


class KnownFault(NamedTuple):
    """Where the known values of one parameter break a rule, and what the rule requires."""

    name: str
    values: np.ndarray
    invalid: np.ndarray
    wording: str


class Validation[P: Unpacked](Layout[P]):
    """The part of a `Family` that finds the rows on which it cannot train."""

    def faults(self, y: np.ndarray) -> list[Fault]:
        """Each rule for targets. Its mask has the shape of `y`, or of its leading axes.

        A plain pair of a mask and a wording serves as a `Fault`.
        """
        return [Fault(self.scored.refuses(y), self.scored.wording, self.scored.hint)]

    def known_faults(self, known: Known) -> list[KnownFault]:
        """Each rule for known values."""
        return []

    def ruled_out(self, start: np.ndarray, end: np.ndarray, known: Known) -> list[Fault]:
        """Each way in which a row's known values can rule out all targets from `start` to `end`."""
        return []

    def observed(self, y: HostTargets, rank: int = 1) -> HostTargets:
        """The mask of targets that are not missing, given the number of batch axes."""
        return ~np.isnan(y).any(tuple(range(rank, y.ndim)))

    def validate(
        self,
        y: Data,
        where: Data = None,
        *,
        known: Known | None = None,
        name: str = "y",
        first_row: int = 0,
    ) -> None:
        """Raise a `ValueError` that names the first row on which this family cannot train.

        Args:
            y: Concrete targets, `(*batch, *event)`.
            where: A mask, per row or per output. What it drops is not checked.
            known: If it is given, these values are checked too, and the targets against them.
            name: What the message calls `y`.
            first_row: The index of the first row of `y`, for the message.
        """
        y = np.atleast_1d(as_host(y))
        self.target_batch(y, None)
        kept = np.ones((), bool) if where is None else np.asarray(where, bool)
        faults = self.faults(y)
        if known is not None:
            check_known_names(self, known)
            known = as_host(known)
            for fault in self.known_faults(known):
                counted = np.asarray(kept.any(tuple(range(fault.invalid.ndim, kept.ndim))))
                _check_known_rule(self, fault, counted, first_row)
            faults += self.ruled_out(y, y, known)
        for invalid, *description in faults:
            counted = np.asarray(kept.all(tuple(range(invalid.ndim, kept.ndim))))
            invalid = invalid & append_axes(counted, invalid.ndim)
            _check_rule(self, name, y, Fault(invalid, *description), first_row)


def check_known_values(family: Validation, known: Known | None) -> None:
    """Raise a `ValueError` unless these known values can give a prediction."""
    check_known_names(family, known)
    if family.known_names and is_concrete(known):
        for fault in family.known_faults(as_host(known)):
            # A missing value is valid here: it gives a prediction of NaN.
            value_axes = tuple(range(fault.invalid.ndim, fault.values.ndim))
            _check_known_rule(family, fault, ~np.isnan(fault.values).any(value_axes))


def _check_known_rule(
    family: Validation, fault: KnownFault, mask: np.ndarray, first_row: int = 0
) -> None:
    invalid = fault.invalid & append_axes(mask, fault.invalid.ndim)
    values = np.broadcast_to(fault.values, invalid.shape + fault.values.shape[invalid.ndim :])
    _check_rule(family, f"known[{fault.name!r}]", values, Fault(invalid, fault.wording), first_row)


def _check_rule(
    family: Validation, name: str, values: np.ndarray, fault: Fault, first_row: int
) -> None:
    if not fault.invalid.any():
        return
    index = np.unravel_index(fault.invalid.argmax(), fault.invalid.shape)
    value = np.array2string(values[index], formatter={"all": "{:.8g}".format}, separator=", ")
    hint = f"; {fault.hint}" if fault.hint else ""
    raise ValueError(
        f"{name} has {fault.invalid.sum()} value(s) that {family} cannot fit; the first is {value} "
        f"in row {sum(index[:1]) + first_row}. Each must be {fault.wording}{hint}."
    )
