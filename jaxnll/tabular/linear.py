"""Exact maximum likelihood where every raw output is linear in a table's columns."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import jax
import numpy as np
from jax.scipy.stats import chi2
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from jaxnll.checks import format_unknown_name
from jaxnll.data.columns import check_same_index, find_column
from jaxnll.data.targets import Classes
from jaxnll.families.arrays import Data
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known, merge_offset
from jaxnll.networks.head import select_outputs
from jaxnll.tabular.dense import NO_CODE, Term, list_terms
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.inputs import UnscaledInputs, flatten_rows
from jaxnll.tabular.reader import read_rows
from jaxnll.training.linear import solve_linear_model, use_float64
from jaxnll.training.rows import (
    Rows,
    broadcast_known,
    check_one_per_row,
    check_target_range,
    list_offsets,
    merge_required_offset,
)

INTERCEPT = "intercept"
CovarianceKind = Literal["observed", "robust"]


@dataclass(frozen=True, repr=False, eq=False)
class LinearFit:
    """What `fit_linear` returns. Print it for a summary.

    Attributes:
        coefficients: `[raw output][term]`, in the units of the inputs and the target.
        standard_errors: The same layout, from the diagonal of `covariance`.
        covariance: The covariance matrix of the coefficients, in the order of `labels`. Weights
            count as repeated rows, and a coefficient that is held at 0 has a row of zeros.
        labels: The `(raw output, term)` of each row and column of `covariance`.
        log_likelihood: The maximum, with every constant.
        num_parameters: The coefficients that were free to vary.
        rows: The rows that were fitted.
        classes: The labels of a target that had them, in the order of their numbers.
    """

    family: Family
    coefficients: dict[str, dict[str, float]]
    standard_errors: dict[str, dict[str, float]]
    covariance: np.ndarray
    labels: list[tuple[str, str]]
    log_likelihood: float
    num_parameters: int
    rows: int
    classes: Classes
    _encoder: Encoder
    _has_offset: bool
    _target_sums: np.ndarray

    @property
    def aic(self) -> float:
        """Akaike's information criterion; lower is better."""
        return 2 * self.num_parameters - 2 * self.log_likelihood

    def predict(self, x: Data, *, offset: Data = None, known: Known | None = None) -> Distribution:
        """As `Model.predict`: the fitted distribution, with batch shape `(rows,)`."""
        encoder, known = self._encoder, merge_required_offset(self._has_offset, known, offset)
        known = encoder.convert_known(known, x) if known else None
        inputs = encoder.encode_unscaled(encoder.convert_inputs(x))
        encoder.check_categories(inputs)
        coefficients = [
            [by_term.get(term.name, 0.0) for by_term in self.coefficients.values()]
            for term in _list_model_terms(encoder)
        ]
        raw = _build_design_matrix(encoder, inputs) @ coefficients
        dist = self.family(raw, known=broadcast_known(known, len(raw)))
        dist.classes = self.classes
        return dist

    def summary(self) -> str:
        """The coefficients with their standard errors, as text."""
        numbers = [Column(name, justify="right") for name in ("estimate", "std. error", "z")]
        table = Table("output", "term", *numbers, box=None, pad_edge=False)
        for output, by_term in self.coefficients.items():
            for term, value in by_term.items():
                error = self.standard_errors[output][term]
                spread = (f"{error:.4g}", f"{value / error:.2f}") if error else ("fixed", "")
                table.add_row(Text(output), Text(term), f"{value:.6g}", *spread)
        text = io.StringIO()
        Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
        scores = f"log-likelihood {self.log_likelihood:.4f}, AIC {self.aic:.2f}"
        return f"{self.family}, {self.rows:,} rows: {scores}\n{text.getvalue().rstrip()}"

    __repr__ = summary


def fit_linear(
    x: Data,
    y: Data,
    family: Family,
    *,
    shared: Sequence[str] | str = (),
    tied: Sequence[str] | str = (),
    columns: Mapping[str, Sequence[str | int]] | None = None,
    weights: Data = None,
    offset: Data = None,
    known: Known | None = None,
    classes: Classes = None,
    covariance: CovarianceKind = "observed",
    groups: Data = None,
) -> LinearFit:
    """Fit an intercept and a slope per input to each raw output, by L-BFGS in float64.

    It runs on the CPU if JAX has one, and JAX's global precision is left as it is. A text column
    is a factor, measured from its first level. Where outputs are redundant, as logits are, the
    first is 0.

    Args:
        x: An array or a data frame; None fits intercepts alone.
        y: The targets. NaN marks a missing one.
        family: The distribution of the target.
        shared: Parameters that get an intercept only.
        tied: Parameters whose coefficients are the same in every component or output.
        columns: The columns, by name or position, for each parameter that should not use all.
        weights: A weight per row, such as a frequency.
        offset: As in `nll`.
        known: As in `nll`.
        classes: As in `fit`.
        covariance: "observed" inverts the observed information. "robust" is the sandwich
            estimator HC0, which holds where the family's variance is wrong.
        groups: A label for each row. It selects the robust covariance for rows that are
            correlated within a group, with the factor G / (G - 1) · (N - 1) / (N - K).

    Returns:
        The coefficients with their standard errors, and a way to predict.

    Raises:
        ValueError: For collinear columns, separable classes or a collapsing scale.
    """
    check_is_family(family)
    if covariance not in get_args(CovarianceKind):
        raise ValueError(format_unknown_name("covariance", covariance, get_args(CovarianceKind)))
    check_same_index(x=x, y=y, groups=groups)
    known = merge_offset(known, offset)
    if x is None:
        x = np.zeros((len(jax.tree.leaves(y, lambda part: not isinstance(part, dict))[0]), 0))
    reader, rows = read_rows(
        family, x, y, weights=weights, known=known, classes=classes, exact=True
    )
    if groups is not None:
        check_one_per_row(rows.row_count, "groups", groups := np.asarray(groups))
    rows = rows._replace(group=groups).drop_unscored()
    if not rows.row_count:
        raise ValueError("No row has a target and a weight above 0. There is nothing to fit.")
    if groups is not None:
        rows = rows._replace(group=_number_clusters(rows.group))
    check_target_range(rows.y, in_float32=False)
    statistics = reader.encoder.summarize_inputs(rows.x)
    encoder = reader.encoder.fit_scaling(rows.x, statistics, keep_integers=False)
    design, terms = _build_design_matrix(encoder, rows.x), _list_model_terms(encoder)
    used = _select_terms(family, [term.column for term in terms], shared, columns or {})
    used[1:] &= np.ptp(design[:, 1:], axis=0)[:, None] > 0
    has_missing = any(np.isnan(part).any() for part in jax.tree.leaves(rows.y))
    rows = rows._replace(where=family.observed(rows.y) if has_missing else None)
    names, tied = [term.name for term in terms], [tied] if isinstance(tied, str) else tied
    is_robust = covariance == "robust" or groups is not None
    solution = solve_linear_model(family, rows.replace_inputs(design), used, tied, names, is_robust)
    errors = np.zeros(used.shape)
    errors.T[used.T] = np.sqrt(np.diag(solution.covariance).clip(0))

    def label_values(values: np.ndarray) -> dict[str, dict[str, float]]:
        return {
            output.label: {name: float(values[t, o]) for t, name in enumerate(names) if used[t, o]}
            for o, output in enumerate(family.outputs)
        }

    return LinearFit(
        family,
        label_values(solution.coefficients),
        label_values(errors),
        solution.covariance,
        [(family.outputs[o].label, names[t]) for o, t in np.argwhere(used.T)],
        solution.log_likelihood,
        solution.parameter_count,
        rows.row_count,
        reader.classes,
        encoder,
        bool(list_offsets(known)),
        _sum_targets(rows),
    )


class LikelihoodRatioTest(NamedTuple):
    """What `compare_likelihoods` returns.

    Attributes:
        statistic: Twice the gain in log-likelihood.
        degrees_of_freedom: The number of parameters that the larger model adds.
        p_value: The chi-squared probability of a larger statistic, if the smaller model is true.
    """

    statistic: float
    degrees_of_freedom: int
    p_value: float


def compare_likelihoods(smaller: LinearFit, larger: LinearFit) -> LikelihoodRatioTest:
    """The likelihood-ratio test of two nested fits to the same rows.

    It assumes independent rows and a correct family, whatever `covariance` the fits have.

    Args:
        smaller: A fit whose model is a special case of the other's.
        larger: A fit with more parameters.

    Returns:
        The statistic, its degrees of freedom and its p-value.

    Raises:
        ValueError: If the targets or weights differ, or the fits cannot be nested in this order.
    """
    for name, fit in (("smaller", smaller), ("larger", larger)):
        if not isinstance(fit, LinearFit):
            raise TypeError(f"{name} must be a result of fit_linear, not a {type(fit).__name__}.")
    if not np.allclose(smaller._target_sums, larger._target_sums, rtol=1e-9):
        raise ValueError(
            f"smaller ({smaller.rows:,} rows) and larger ({larger.rows:,} rows) were fitted to "
            "different targets or weights. Fit both to the same `y` and `weights`."
        )
    added_count = larger.num_parameters - smaller.num_parameters
    if added_count < 1:
        raise ValueError(
            f"smaller has {smaller.num_parameters} parameters and larger has "
            f"{larger.num_parameters}, expected more. Swap them, or compare their `aic`."
        )
    statistic = 2 * (larger.log_likelihood - smaller.log_likelihood)
    if statistic < -1e-6 * (1 + abs(smaller.log_likelihood)):
        raise ValueError(
            f"larger has the log-likelihood {larger.log_likelihood:.4f}, below the "
            f"{smaller.log_likelihood:.4f} of smaller, so they are not nested. Compare their `aic`."
        )
    statistic = max(statistic, 0.0)
    with use_float64():
        p_value = float(chi2.sf(statistic, added_count))
    return LikelihoodRatioTest(statistic, added_count, p_value)


def _sum_targets(rows: Rows) -> np.ndarray:
    """The weighted sums of 1, y and y², which identify the data in any order of its rows."""
    y = np.column_stack([flatten_rows(part) for part in jax.tree.leaves(rows.y)])
    y = np.nan_to_num(y, posinf=0, neginf=0)
    return np.array([rows.weights.sum(), *(rows.weights @ (y**power).sum(1) for power in (1, 2))])


def _number_clusters(labels: np.ndarray) -> np.ndarray:
    """Each row's cluster, numbered from 0."""
    for label in set(labels.tolist()):
        if not isinstance(label, str) and str(label) in ("nan", "None", "<NA>", "NaT"):
            raise ValueError(f"groups has the missing label {label}. Label or drop those rows.")
    names, numbers = np.unique(
        labels.astype(str) if labels.dtype == object else labels, return_inverse=True
    )
    if len(names) < 2:
        raise ValueError(f"groups has the one label {names[0]}, expected at least 2 clusters.")
    return numbers


def _list_model_terms(encoder: Encoder) -> list[Term]:
    """The intercept, then the dense matrix without each first category."""
    intercept = Term(INTERCEPT, "", 0)
    if encoder.columns is None:
        return [intercept, *(Term(f"x{i}", f"x{i}", i) for i in range(math.prod(encoder.shape)))]
    terms, lacks_reference = {INTERCEPT: intercept}, {c.name for c in encoder.text_columns}
    for term in list_terms(encoder):
        if term.column in lacks_reference and term.row_count:
            lacks_reference.remove(term.column)
        elif terms.setdefault(term.name, term) is not term:
            raise ValueError(
                f"Two terms would be named {term.name!r}. Rename the column {term.column!r}."
            )
    return list(terms.values())


def _build_design_matrix(encoder: Encoder, x: UnscaledInputs) -> np.ndarray:
    """A column for each term, in the inputs' own units and in float64."""
    parts = encoder.fill_missing(x.numbers), np.isnan(x.numbers), x.codes
    terms = _list_model_terms(encoder)[1:]
    values = np.concatenate([*map(flatten_rows, parts)], 1)[:, [term.source for term in terms]]
    codes = np.array([term.code for term in terms])
    return np.c_[np.ones(len(values)), np.where(codes == NO_CODE, values, values == codes)]


def _select_terms(
    family: Family,
    term_columns: list[str],
    shared: Sequence[str] | str,
    columns: Mapping[str, Sequence[str | int]],
) -> np.ndarray:
    """Which terms each raw output has, `(terms, outputs)`."""
    used = np.ones((len(term_columns), family.num_outputs), bool)
    names = list(dict.fromkeys(term_columns[1:]))
    for parameter, requested in columns.items():
        for column in requested:
            if not isinstance(column, str) and not 0 <= column < len(names):
                raise ValueError(format_unknown_name("column", column, map(str, range(len(names)))))
        selected = [find_column(c, names) if isinstance(c, str) else names[c] for c in requested]
        used[1:, select_outputs(family, parameter)] = np.isin(term_columns[1:], selected)[:, None]
    used[1:, select_outputs(family, shared)] = False
    return used
