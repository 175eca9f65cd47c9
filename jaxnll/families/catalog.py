"""Families by name: the text in a config or a saved model is the family's own `repr`."""

import ast
import inspect
from collections.abc import Collection
from typing import Any

from jaxnll.checks import Keywords, format_unknown_name
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.bijections import AFFINE_PREFIX, Affine, Exp, Sigmoid, Tanh
from jaxnll.families.combinators.censored import Censored
from jaxnll.families.combinators.discretized import Discretized
from jaxnll.families.combinators.independent import Independent
from jaxnll.families.combinators.mixture import Mixture
from jaxnll.families.combinators.product import Product
from jaxnll.families.combinators.transformed import Transformed
from jaxnll.families.combinators.truncated import Truncated
from jaxnll.families.combinators.zeros import Hurdle, ZeroInflated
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

# A small member of each family, and the kind of target that it is for.
EXAMPLES: dict[Family, str] = {
    Normal(): "real",
    Laplace(): "real",
    Logistic(): "real",
    StudentT(): "real",
    SinhArcsinh(): "real, skewed",
    Spline(4): "real, of any shape",
    Exponential(): "0 or more",
    Gamma(): "above 0",
    LogNormal(): "above 0",
    Weibull(): "above 0",
    Tweedie(): "0 or more",
    Beta(): "between 0 and 1",
    VonMises(): "angle",
    Bernoulli(): "0, 1 or a probability",
    Categorical(3): "class, or probabilities",
    Ordinal(3): "ordered grade",
    Binomial(10): "0 to n",
    Poisson(): "count",
    NegativeBinomial(): "count",
    PlackettLuce(3): "ranking",
    MultivariateNormal(2): "real vector",
    Dirichlet(3): "shares that sum to 1",
    Mixture(Normal(), 2): "as the base",
    Hurdle(Gamma()): "0, or as the base",
    ZeroInflated(Poisson()): "0, or as the base",
    Censored(Weibull()): "(lower, upper)",
    Transformed(Normal(), Tanh()): "the bijection of the base's",
    Truncated(Normal(), low=0): "the base's, within limits",
    Discretized(Logistic(), low=0, high=255): "multiples of a step",
    Independent(Bernoulli(), 2): "array of the base's",
    Product(a=Poisson(), b=Bernoulli()): "dict",
}
_CLASSES = {cls.__name__.lower(): cls for cls in (*map(type, EXAMPLES), Affine, Exp, Sigmoid, Tanh)}


def _number_or_literal(node: ast.expr) -> object:
    """A literal, or a fraction of two, such as the step 2/255."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return ast.literal_eval(node.left) / ast.literal_eval(node.right)
    return ast.literal_eval(node)


def parse_family(
    text: str, classes: int | None = None, columns: int | None = None, known: Collection[str] = ()
) -> Family:
    """The family that `text` names, such as "student_t(df=4)" or "Mixture(Normal(), 3)".

    The text is parsed, never run. A size that it leaves out is taken from the target's number of
    `classes` or of `columns`, and a parameter that it leaves out is `KNOWN` if `known` names it.
    """
    sizes: dict[type, int | None] = {
        Categorical: classes,
        Ordinal: classes,
        PlackettLuce: classes,
        MultivariateNormal: columns,
        Dirichlet: columns,
    }

    def build(node: ast.expr) -> Any:
        if isinstance(node, ast.Dict):
            return {
                ast.literal_eval(k): build(v)
                for k, v in zip(node.keys, node.values, strict=True)
                if k
            }
        if isinstance(node, ast.Name) and node.id.upper() == "KNOWN":
            return KNOWN
        call = ast.Call(node, [], []) if isinstance(node, ast.Name) else node
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            return _number_or_literal(node)
        if (cls := _CLASSES.get(call.func.id.replace("_", "").lower())) is None:
            raise LookupError(
                format_unknown_name("family", call.func.id, (c.__name__ for c in _CLASSES.values()))
            )
        arguments = [build(argument) for argument in call.args]
        settings: Keywords = {}
        for keyword in call.keywords:
            settings |= {keyword.arg: build(keyword.value)} if keyword.arg else build(keyword.value)
        if (
            sizes.get(cls)
            and not arguments
            and not settings.keys() & {"num_classes", "num_items", "dimension"}
        ):
            arguments = [sizes[cls]]
        if cls is Independent and len(arguments) == 1 and "shape" not in settings and columns:
            arguments.append(columns)
        unset = list(inspect.signature(cls).parameters)[len(arguments) :]
        inner = {name for base in arguments for name in getattr(base, "known_names", ())}
        prefix = AFFINE_PREFIX if cls is Affine else ""
        given = {name: KNOWN for name in unset if prefix + name in set(known) - inner}
        return cls(*arguments, **(given | settings))

    try:
        family = build(ast.parse(text.strip(), mode="eval").body)
        check_is_family(family)
    except LookupError as error:
        raise ValueError(error.args[0]) from None
    except (SyntaxError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise ValueError(
            f'Cannot read the family {text!r}: {str(error).rstrip(".")}. Write it like "gamma", '
            '"student_t(df=4)" or "mixture(normal, 3)"; `jaxnll families` lists them.'
        ) from None
    return family
