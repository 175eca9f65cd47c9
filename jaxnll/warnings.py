"""The warning classes. Each holds its facts as attributes, and builds its message from them."""

import os
import warnings
from dataclasses import dataclass
from typing import ClassVar


class JaxnllWarning(UserWarning):
    """The base class of every warning that jaxnll issues."""


def issue_warning(warning: JaxnllWarning) -> None:
    """Issue `warning`, attributed to the first caller outside this package."""
    warnings.warn(warning, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


@dataclass(eq=False)
class InputValueWarning(JaxnllWarning):
    """The base class of the warnings about a table's values.

    Attributes:
        counts: The number of affected values, by column name.
    """

    counts: dict[str, int]
    summary: ClassVar[str] = "Values differ from those of training"

    def __str__(self) -> str:
        columns = ", ".join(f"{count:,} in {name!r}" for name, count in self.counts.items())
        return f"{self.summary}: {columns}."


class UnseenCategoryWarning(InputValueWarning):
    """A column holds categories that the training rows did not."""

    summary = "Values of a category unseen in training count as no category"


class MissingValueWarning(InputValueWarning):
    """A column that was complete in training has missing values."""

    summary = "Values are missing in columns that had no gap in training"


class OutOfRangeWarning(InputValueWarning):
    """A column holds numbers far outside its training range."""

    summary = "Values lie far outside the training range, so check their units"


class SpellingWarning(InputValueWarning):
    """A column holds labels that were merged with another spelling of the same category."""

    summary = "Values spelled in another way count as the usual spelling"


@dataclass(eq=False)
class IdentifierColumnWarning(JaxnllWarning):
    """Columns that look like row identifiers were not used as features.

    Attributes:
        columns: Their names.
        hint: How to use them anyway.
    """

    columns: list[str]
    hint: str

    def __str__(self) -> str:
        verb = "looks like an id" if len(self.columns) == 1 else "look like ids"
        return f"Left out {', '.join(map(repr, self.columns))}, which {verb}. {self.hint}"


@dataclass(eq=False)
class TrainingInterruptedWarning(JaxnllWarning):
    """Ctrl-C ended training, and `fit` returns the best model so far.

    Attributes:
        best_step: The step of that model.
    """

    best_step: int

    def __str__(self) -> str:
        return f"Interrupted; keeping the model from step {self.best_step}."


@dataclass(eq=False)
class TrainingDivergedWarning(JaxnllWarning):
    """The loss stopped being finite, and `fit` returns the best model so far.

    Attributes:
        best_step: The step of that model.
        error: The error that ended training.
    """

    best_step: int
    error: FloatingPointError

    def __str__(self) -> str:
        return f"Keeping the model from step {self.best_step}. {self.error}"


@dataclass(eq=False)
class NetworkMismatchWarning(JaxnllWarning):
    """`load` was given a network of another class than the saved one, which may only be renamed.

    Attributes:
        saved_name: The name of the class that was fitted.
        given_name: That of the class that was passed.
    """

    saved_name: str
    given_name: str

    def __str__(self) -> str:
        return f"The model was fitted with a {self.saved_name}, but network is a {self.given_name}."
