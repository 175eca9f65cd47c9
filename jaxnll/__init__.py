"""Maximum-likelihood training in JAX: name the target's distribution, and get the loss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxnll.families import bijections, parameters, support
from jaxnll.families.base import Family
from jaxnll.families.combinators.censored import Censored
from jaxnll.families.combinators.discretized import Discretized
from jaxnll.families.combinators.independent import Independent
from jaxnll.families.combinators.mixture import Mixture
from jaxnll.families.combinators.product import Product
from jaxnll.families.combinators.transformed import Transformed
from jaxnll.families.combinators.truncated import Truncated
from jaxnll.families.combinators.zeros import Hurdle, ZeroInflated
from jaxnll.families.distribution import Distribution
from jaxnll.families.distributions.bernoulli import Bernoulli
from jaxnll.families.distributions.beta import Beta
from jaxnll.families.distributions.binomial import Binomial
from jaxnll.families.distributions.categorical import Categorical
from jaxnll.families.distributions.dirichlet import Dirichlet
from jaxnll.families.distributions.exponential import Exponential
from jaxnll.families.distributions.gamma import Gamma
from jaxnll.families.distributions.laplace import Laplace
from jaxnll.families.distributions.log_normal import LogNormal
from jaxnll.families.distributions.logistic import Logistic
from jaxnll.families.distributions.multivariate_normal import MultivariateNormal
from jaxnll.families.distributions.negative_binomial import NegativeBinomial
from jaxnll.families.distributions.normal import Normal
from jaxnll.families.distributions.ordinal import Ordinal
from jaxnll.families.distributions.plackett_luce import PlackettLuce
from jaxnll.families.distributions.poisson import Poisson
from jaxnll.families.distributions.sinh_arcsinh import SinhArcsinh
from jaxnll.families.distributions.spline import Spline
from jaxnll.families.distributions.student_t import StudentT
from jaxnll.families.distributions.tweedie import Tweedie
from jaxnll.families.distributions.von_mises import VonMises
from jaxnll.families.distributions.weibull import Weibull
from jaxnll.families.known import KNOWN
from jaxnll.families.parametric import Parametric
from jaxnll.inference.metrics import Metrics, compute_metrics
from jaxnll.losses.beta import beta_weighted
from jaxnll.losses.information import cross_entropy, entropy, kl
from jaxnll.losses.likelihood import nll, reduce
from jaxnll.losses.projection import compute_projected_loss, projected_nll
from jaxnll.warnings import (
    IdentifierColumnWarning,
    InputValueWarning,
    JaxnllWarning,
    MissingValueWarning,
    NetworkMismatchWarning,
    OutOfRangeWarning,
    SpellingWarning,
    TrainingDivergedWarning,
    TrainingInterruptedWarning,
    UnseenCategoryWarning,
)

if TYPE_CHECKING:
    from jaxnll.data.columns import to_columns
    from jaxnll.data.target_columns import TargetColumns
    from jaxnll.evaluation.conformity import conformal
    from jaxnll.evaluation.cross_validation import cross_validate
    from jaxnll.evaluation.explanation import explain
    from jaxnll.evaluation.scores import evaluate
    from jaxnll.inference.calibration import fit_calibration
    from jaxnll.inference.ensembles import Uncertainty, mix_ensemble
    from jaxnll.inference.initialization import initialize_outputs
    from jaxnll.inference.output_transform import Calibration
    from jaxnll.inference.posterior import Posterior, approximate_posterior
    from jaxnll.models.model import Model
    from jaxnll.networks.head import Head
    from jaxnll.networks.mlp import MLP
    from jaxnll.tabular.fitting import fit
    from jaxnll.tabular.linear import LinearFit, compare_likelihoods, fit_linear
    from jaxnll.tabular.loading import load
    from jaxnll.tabular.network import TabularNetwork
    from jaxnll.training.recipe import Recipe
    from jaxnll.training.step import train_step

# These need Flax, Optax or more, and load on first use.
_LAZY = {
    "fit_calibration": "inference.calibration",
    "initialize_outputs": "inference.initialization",
    "mix_ensemble": "inference.ensembles",
    "Calibration": "inference.output_transform",
    "Uncertainty": "inference.ensembles",
    "Head": "networks.head",
    "MLP": "networks.mlp",
    "TabularNetwork": "tabular.network",
    "Model": "models.model",
    "LinearFit": "tabular.linear",
    "Posterior": "inference.posterior",
    "approximate_posterior": "inference.posterior",
    "compare_likelihoods": "tabular.linear",
    "Recipe": "training.recipe",
    "conformal": "evaluation.conformity",
    "cross_validate": "evaluation.cross_validation",
    "evaluate": "evaluation.scores",
    "explain": "evaluation.explanation",
    "fit": "tabular.fitting",
    "fit_linear": "tabular.linear",
    "load": "tabular.loading",
    "TargetColumns": "data.target_columns",
    "to_columns": "data.columns",
    "train_step": "training.step",
}

__all__ = [
    "KNOWN",
    "MLP",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Calibration",
    "Categorical",
    "Censored",
    "Dirichlet",
    "Discretized",
    "Distribution",
    "Exponential",
    "Family",
    "Gamma",
    "Head",
    "Hurdle",
    "IdentifierColumnWarning",
    "Independent",
    "InputValueWarning",
    "JaxnllWarning",
    "Laplace",
    "LinearFit",
    "LogNormal",
    "Logistic",
    "Metrics",
    "MissingValueWarning",
    "Mixture",
    "Model",
    "MultivariateNormal",
    "NegativeBinomial",
    "NetworkMismatchWarning",
    "Normal",
    "Ordinal",
    "OutOfRangeWarning",
    "Parametric",
    "PlackettLuce",
    "Poisson",
    "Posterior",
    "Product",
    "Recipe",
    "SinhArcsinh",
    "SpellingWarning",
    "Spline",
    "StudentT",
    "TabularNetwork",
    "TargetColumns",
    "TrainingDivergedWarning",
    "TrainingInterruptedWarning",
    "Transformed",
    "Truncated",
    "Tweedie",
    "Uncertainty",
    "UnseenCategoryWarning",
    "VonMises",
    "Weibull",
    "ZeroInflated",
    "approximate_posterior",
    "beta_weighted",
    "bijections",
    "compare_likelihoods",
    "compute_metrics",
    "compute_projected_loss",
    "conformal",
    "cross_entropy",
    "cross_validate",
    "entropy",
    "evaluate",
    "explain",
    "fit",
    "fit_calibration",
    "fit_linear",
    "initialize_outputs",
    "kl",
    "load",
    "mix_ensemble",
    "nll",
    "parameters",
    "projected_nll",
    "reduce",
    "support",
    "to_columns",
    "train_step",
]


def __getattr__(name: str) -> Any:
    if name in ("nnx", "testing"):
        return import_module(f"jaxnll.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxnll' has no attribute {name!r}")
    return getattr(import_module(f"jaxnll.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
