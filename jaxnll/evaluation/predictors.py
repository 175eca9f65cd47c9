"""What `conformal`, `explain` and `cross_validate` need of a model."""

from typing import Protocol

from jaxnll.checks import Keywords
from jaxnll.families.arrays import Data
from jaxnll.families.distribution import Distribution


class Predictor(Protocol):
    """A `Model`, or any object whose `predict(x)` returns a `Distribution`."""

    def predict(self, x: Data, /) -> Distribution:
        """Predict each row of `x`. `offset=` and `known=` are passed only if the user gave them."""


def omit_none(**arguments: Data) -> Keywords:
    return {name: value for name, value in arguments.items() if value is not None}


def predict_distribution(model: Predictor, x: Data, **arguments: Data) -> Distribution:
    """`model.predict`, checked, with those of `arguments` that are not None."""
    if not hasattr(model, "predict"):
        raise TypeError(
            f"The model is a {type(model).__name__}, which has no predict method. Wrap it with "
            "Model.from_function(apply, params, family)."
        )
    if not isinstance(dist := model.predict(x, **omit_none(**arguments)), Distribution):
        raise TypeError(
            f"{type(model).__name__}.predict returned a {type(dist).__name__}, expected a "
            "Distribution such as family(raw). For a jaxnll.sklearn estimator, use its model_."
        )
    return dist
