"""The settings of a fit, and the rules that fill them in from the size of the data."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnll.checks import Json, Keywords, check_count, format_unknown_name

EVALUATION_COUNT = 40


@dataclass(frozen=True)
class Recipe:
    """The keyword settings of `fit`. None means that a rule picks the value from the data.

    Attributes:
        members: Networks in the ensemble.
        steps: The most optimiser steps.
        batch_size: Rows per step, over all devices and hosts.
        learning_rate: The default optimiser's peak rate.
        weight_decay: The default optimiser's weight decay. By rule it follows the noise that the
            validation rows show, over the square root of the number of rows.
        smooth_curves: Decay a built-in network's learned curves, under any optimiser.
        penalize_gates: Add the L1 penalty of a `TabularNetwork`'s gates to the objective.
        beta: As in `beta_weighted`; 0 is plain maximum likelihood.
        jitter: The standard deviation of noise added to the standardised training inputs. By rule
            it is √(inputs / rows), at most 0.4, for classes and an `MLP`; otherwise 0.
        average: Use a running average of the weights.
        calibrate: Rescale each parameter to fit the validation rows, at every evaluation; by rule,
            unless `quick`.
        correct_variance: Remove the members' disagreement from their noise; by rule, unless
            `quick`.
        correct_mean: Match the predicted total of an amount or a count to the observed one; by
            rule, unless `quick`.
        bounded: Keep predictions no narrower than the rounding of the targets, and a Student-t's
            variance finite.
        patience: Stop after this many evaluations with no improvement; 0 never stops early.
        quick: Let the rules pick a smaller ensemble and fewer steps.
        mixed_precision: Run the network in bfloat16; weights, head and loss stay in float32.
    """

    members: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float = 0.01
    weight_decay: float | None = None
    smooth_curves: bool = True
    penalize_gates: bool = True
    beta: float = 0.5
    jitter: float | None = None
    average: bool = True
    calibrate: bool | None = None
    correct_variance: bool | None = None
    correct_mean: bool | None = None
    bounded: bool = True
    patience: int | None = None
    quick: bool = False
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        for name in ("members", "steps", "batch_size"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), 1, name)
        check_count(0 if self.patience is None else self.patience, 0, "patience")
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be above 0, not {self.learning_rate}.")
        for name in ("weight_decay", "jitter"):
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} must be 0 or more, not {value}.")
        if not 0 <= self.beta <= 1:
            raise ValueError(f"beta must be from 0 to 1, not {self.beta}.")

    @staticmethod
    def from_settings(**settings: Any) -> Recipe:
        """A recipe, or a `TypeError` that suggests the nearest name to an unknown setting."""
        names = [field.name for field in dataclasses.fields(Recipe)]
        for name in settings.keys() - set(names):
            raise TypeError(format_unknown_name("setting", name, names))
        return Recipe(**settings)

    def resolve(
        self,
        row_count: int,
        default_jitter: float = 0.0,
        observation_count: int | None = None,
        member_device_count: int = 1,
    ) -> ResolvedTrainingConfig:
        """Fill in each None. Copies lower `observation_count`, and frequency weights raise it."""
        observation_count = observation_count or row_count
        size = min(observation_count, 32 * row_count)
        steps = int(np.clip(round(2000 * (size / 1000) ** 0.2, -2), 2000, 8000))
        members = 16 if size <= 2_000 else 8 if size <= 30_000 else 4
        if self.quick:
            steps, members = steps // 10, 4
        defaults: Keywords = {
            "members": math.ceil(members / member_device_count) * member_device_count,
            "steps": steps,
            "batch_size": min(2 ** round(math.log2(2 * math.sqrt(size))), 512),
            "jitter": default_jitter,
            # On few rows the score is noisy while the learning rate is high, and steps are cheap.
            "patience": 20 if size <= 2_000 else 10,
            **dict.fromkeys(("calibrate", "correct_variance", "correct_mean"), not self.quick),
        }
        settings = defaults | {k: v for k, v in dataclasses.asdict(self).items() if v is not None}
        return ResolvedTrainingConfig(
            **settings, row_count=row_count, observation_count=observation_count
        )


@dataclass(frozen=True)
class ResolvedTrainingConfig(Recipe):
    """A recipe with every size filled in."""

    members: int = 1
    steps: int = 1
    batch_size: int = 1
    jitter: float = 0.0
    patience: int = 0
    row_count: int = 1
    observation_count: int = 1

    @property
    def evaluation_interval(self) -> int:
        return math.ceil(self.steps / (EVALUATION_COUNT // 4 if self.quick else EVALUATION_COUNT))

    def to_record(self) -> Json:
        """As `model.summary["recipe"]`."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(Recipe)}
        return settings | {"rows": self.row_count, "observations": self.observation_count}
