"""What training asks of a family, besides its loss."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array, lax

from jaxnll.families.arrays import HostTargets, PerRow
from jaxnll.families.known import Known
from jaxnll.families.layout import Layout, Unpacked

MARGINAL_STEPS = 200


class Origin(NamedTuple):
    """What some targets say of each raw output, under the exp link.

    Attributes:
        start: Values that roughly fit the targets.
        unit: The size of a typical change.
        low, high: Beyond these, a prediction is narrower than the gaps between recorded values, or
            a mixture's component is far above all of them.
    """

    start: np.ndarray
    unit: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def free(width: int) -> Origin:
        return Origin(*(np.full(width, value) for value in (0.0, 1.0, -np.inf, np.inf)))

    def unbounded(self) -> Self:
        return self._replace(low=self.low - np.inf, high=self.high + np.inf)

    @staticmethod
    def join(parts: list[Origin]) -> Origin:
        return Origin(*map(np.concatenate, zip(Origin.free(0), *parts, strict=True)))


def fit_marginal(loss: Callable[[Array], Array], start: Array) -> tuple[Array, Array]:
    """The outputs, in an `Origin`'s units, that minimise a loss without features; and that loss."""
    import optax  # The loss alone must not load it.

    optimizer = optax.adam(optax.exponential_decay(0.5, MARGINAL_STEPS, 2e-3), 0.7, 0.9)

    def step(
        _: int, state: tuple[Array, Array, optax.OptState]
    ) -> tuple[Array, Array, optax.OptState]:
        outputs, _value, opt_state = state
        value, gradient = jax.value_and_grad(loss)(outputs)
        updates, opt_state = optimizer.update(gradient, opt_state)
        return outputs + updates, value, opt_state

    first = start, start.sum(), optimizer.init(start)
    return lax.fori_loop(0, MARGINAL_STEPS, step, first)[:2]


class TrainingPolicy[P: Unpacked](Layout[P]):
    """The part of a `Family` that steers a fit and changes no prediction. It is optional."""

    def origin(self, y: HostTargets, known: Known | None = None) -> Origin:
        """Where a fit starts, from rows of valid targets or NaN, less their typical offset."""
        return Origin.free(self.num_outputs)

    def rounded_origin(self, rounded: np.ndarray, y: np.ndarray, known: Known | None) -> Origin:
        """The same for targets on a grid. `y` holds them again, spread over their bins."""
        return self.origin(y, known)

    def log_spread(self, p: P) -> PerRow | None:
        """The log of the predicted noise scale. None turns β-NLL off for this family.

        Its gradient must leave the location alone, since an ensemble is narrowed along it.
        """
        return None

    @property
    def unsmoothed(self) -> Self:
        """This family without the settings that only shape the training loss."""
        return self._map_bases(lambda base: base.unsmoothed)
