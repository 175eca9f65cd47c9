"""What every family is: an immutable value that scores raw outputs against targets."""

import dataclasses
from collections.abc import Callable
from typing import dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnll.checks import Keywords
from jaxnll.families import numerical
from jaxnll.families.arrays import (
    Data,
    PerRow,
    Raw,
    Targets,
    apply_without_compiling,
    as_raw,
    as_target,
    is_eager,
)
from jaxnll.families.chunks import align_rows, map_in_chunks
from jaxnll.families.crps import integrate_crps
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known, merge_offset
from jaxnll.families.law import Law, compute_losses
from jaxnll.families.layout import Unpacked, align_targets, bind_known, get_settings
from jaxnll.families.policy import TrainingPolicy
from jaxnll.families.validation import Validation, check_known_values
from jaxnll.special.sampling import uniform

# (family, log weights, raw outputs) -> the `Mixture` of the predictions along the first axis
Mix = Callable[["Family", Array, Raw], Distribution]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Family[P: Unpacked](Law[P], Validation[P], TrainingPolicy[P]):
    """The distribution of a target, as a function of a network's raw outputs.

    A family is immutable and hashable, and passes through `jit` as it is. To write one, subclass
    `Parametric`. Its hooks come in four parts: `Layout`, `Law`, `Validation` and `TrainingPolicy`.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, repr=False)(cls)
        jax.tree_util.register_static(cls)

    def __post_init__(self) -> None:
        # A NumPy number, such as `y.max() + 1`, would not read back from a saved model's text.
        for name, value in get_settings(self).items():
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value.item())

    def __repr__(self) -> str:
        settings = [
            repr(value) if field.default is dataclasses.MISSING else f"{field.name}={value!r}"
            for field in sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)  # type: ignore[arg-type]
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    def __getstate__(self) -> Keywords:
        # What is cached beside the settings may not pickle.
        return get_settings(self)

    def __call__(
        self, raw: Data, *, offset: Data = None, known: Known | None = None
    ) -> Distribution:
        """The distribution that these raw outputs predict.

        Args:
            raw: Raw outputs, `(*batch, num_outputs)`. A last axis of 1 may be left out.
            offset: Added to the first raw output, such as the log exposure of a count.
            known: Each row's value of the parameters that are `KNOWN`, by name.

        Returns:
            A `Distribution` with shape `batch`.
        """
        raw, known = apply_without_compiling(self.flatten, as_raw(raw)), merge_offset(known, offset)
        check_known_values(self, known)
        return Distribution(
            self.bound.unsmoothed, _bind_in_chunks(self, raw, as_target(known)) if known else raw
        )

    def of(self, /, **parameters: Data) -> Distribution:
        """The distribution with these named parameters, the known ones among them.

        Args:
            **parameters: Each parameter that is not fixed, in the target's units. Their batch axes
                broadcast against each other.

        Returns:
            A `Distribution` with that batch shape.
        """
        return Distribution(self.bound.unsmoothed, as_raw(self.bound.pack(**parameters)))

    def nll(
        self,
        raw: Data,
        y: Data,
        where: Data = None,
        *,
        offset: Data = None,
        known: Known | None = None,
    ) -> PerRow:
        """Each row's negative log-likelihood.

        Args:
            raw: Raw outputs, of shape `(*batch, num_outputs)`. A last axis of 1 may be left out.
            y: Targets, with the same batch shape.
            where: A mask, per row or per output. What it drops adds 0 to value and gradient.
            offset: Added to the first raw output, such as the log exposure of a count.
            known: Each row's value of the parameters that are `KNOWN`, by name.

        Returns:
            The losses in nats, with shape `batch`.
        """
        raw, y = align_targets(self, raw, y)
        return compute_losses(
            self, raw, y, as_target(where), as_target(merge_offset(known, offset))
        )

    def pool(self, log_weights: Array, raw: Raw, mix: Mix) -> Distribution:
        """The mixture of the predictions along the first axis, in a simpler form if it has one."""
        return mix(self, log_weights, raw)

    # What follows from `loss` and `log_tails`, for a family that has no formula for it.

    def cdf_of(self, p: P, y: PerRow) -> PerRow:
        return jnp.exp(numerical.compute_log_tails(self, p, y)[0])

    def log_mass(self, p: P, low: PerRow, high: PerRow) -> PerRow:
        return numerical.compute_log_mass(self, p, low, high)

    def quantile_of(self, p: P, q: PerRow) -> PerRow:
        return numerical.compute_quantile(self, p, q)

    def landmarks(self, p: P) -> Array:
        return numerical.compute_quantile_landmarks(self, p)

    @property
    def has_crps_formula(self) -> bool:
        """Whether the CRPS needs no numerical integration."""
        return type(self).crps_of is not Family.crps_of

    def crps_of(self, p: P, y: PerRow) -> PerRow:
        return integrate_crps(self, p, y)

    def draw(self, p: P, key: Array) -> Targets:
        return self.quantile_of(p, uniform(key, p.like))


def _bind_in_chunks(family: Family, raw: Raw, known: Known) -> Raw:
    batch = raw.shape[:-1][:1]
    is_per_row = all(values.shape[:1] in ((), batch) for values in jax.tree.leaves(known))
    # In a batch this short, a vector that serves all rows could pass for one value per row.
    is_short = max(batch, default=0) <= family.bound.num_outputs
    if is_short or not is_per_row or not is_eager((raw, known)):
        return _bind(family, raw, known)
    known = jax.tree.map(lambda values: align_rows(values, batch, "known"), known)
    return map_in_chunks(_bind, batch, raw, known, settings=(family,))


@jax.jit
def _bind(family: Family, raw: Raw, known: Known) -> Raw:
    return bind_known(family, raw, known)


def check_is_family(family: object) -> None:
    """Raise a `TypeError` for anything else, such as a family's class."""
    if not isinstance(family, Family):
        raise TypeError(
            f"family must be one such as jaxnll.Normal(), with its brackets, not {family!r}."
        )
