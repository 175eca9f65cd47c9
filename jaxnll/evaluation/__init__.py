"""Scores, cross-validation, conformal prediction, feature importance and plots."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxnll.evaluation.conformity import Conformal, conformal_interval, conformity_scores
    from jaxnll.evaluation.cross_validation import CrossValidation
    from jaxnll.evaluation.explanation import Effect, Explanation
    from jaxnll.evaluation.last_value import last_values
    from jaxnll.evaluation.remarks import coverage_remark
    from jaxnll.evaluation.scores import pit

# Each loads on first use, so that scoring imports neither Flax nor Matplotlib.
_LAZY = {
    "Conformal": "conformity",
    "CrossValidation": "cross_validation",
    "Effect": "explanation",
    "Explanation": "explanation",
    "conformal_interval": "conformity",
    "conformity_scores": "conformity",
    "coverage_remark": "remarks",
    "last_values": "last_value",
    "pit": "scores",
}

__all__ = [
    "Conformal",
    "CrossValidation",
    "Effect",
    "Explanation",
    "conformal_interval",
    "conformity_scores",
    "coverage_remark",
    "last_values",
    "pit",
    "plots",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_LAZY.get(name, name)}")
    return getattr(module, name) if name in _LAZY else module
