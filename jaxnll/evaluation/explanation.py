"""Permutation importance and partial dependence, for the whole predictive distribution."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import PyTree

from jaxnll.checks import Keywords, check_count, format_unknown_name
from jaxnll.data.columns import as_kind, check_same_index, to_column
from jaxnll.data.kinds import get_kind, is_missing
from jaxnll.data.targets import as_numbers, encode_targets
from jaxnll.evaluation import scores
from jaxnll.evaluation.leaks import is_target_leak
from jaxnll.evaluation.predictors import Predictor, omit_none, predict_distribution
from jaxnll.families.arrays import Data
from jaxnll.families.combinators.independent import Independent
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known
from jaxnll.families.layout import align_targets
from jaxnll.families.target import Target
from jaxnll.inference.chunked import LARGE_CHUNK_ROWS, evaluate_in_chunks, evaluate_method
from jaxnll.inference.row_scores import get_marginals, mask_targets
from jaxnll.inference.targets import count_rows
from jaxnll.models.model import Model
from jaxnll.models.preprocessor import Preprocessor
from jaxnll.networks.base import flatten_by_path
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.inputs import FIRST_LEVEL
from jaxnll.tabular.reader import RowReader
from jaxnll.training.rows import (
    Rows,
    broadcast_known,
    check_one_per_row,
    check_weights,
    merge_required_offset,
)
from jaxnll.training.sources import label_copies

# The rows that are predicted for all columns together, by default, and the limits for one.
TOTAL_ROW_BUDGET, MIN_ROW_COUNT, MAX_ROW_COUNT, MAX_SHUFFLE_COUNT = 2**15, 256, 4096, 8
GRID_SIZE, EFFECT_COVERAGE = 16, 0.9
# Only a column with this fraction of the maximum importance is tested for leakage.
MIN_LEAK_IMPORTANCE = 0.1


class Feature(NamedTuple):
    """One column of the inputs, or one whole array.

    Attributes:
        values: Its value in each row, as the user gave it.
        indices: The entries that hold it, as an index into each leaf of the inputs that has any.
        codes: For text, each row's category, which is negative if the model does not know it.
    """

    values: np.ndarray
    indices: dict[int, Data]
    codes: np.ndarray | None = None

    def replace_values(self, x: PyTree[np.ndarray], source: PyTree[np.ndarray]) -> PyTree:
        """`x`, with this feature's values taken from `source`."""
        (leaves, structure), source_leaves = jax.tree.flatten(x), jax.tree.leaves(source)
        for leaf, index in self.indices.items():
            leaves[leaf] = leaves[leaf].copy()
            leaves[leaf][index] = source_leaves[leaf][index]
        return jax.tree.unflatten(structure, leaves)


class ModelInputs(NamedTuple):
    """All rows, the function that predicts any of them, and the features of any of them."""

    rows: Rows
    predict: Callable[[Rows], Distribution]
    list_features: Callable[[Rows], dict[str, Feature]]


class Effect(NamedTuple):
    """The partial dependence: the prediction at each of a column's values, averaged over the rows.

    Attributes:
        values: The column's values, of shape `(points,)`.
        mean: For a numeric target, the average mean, of shape `(points,)`.
        low: The average lower bound of the 90% interval, if the family has a cdf.
        high: The average upper bound.
        probs: For classes, the average probabilities, of shape `(points, classes)`.
    """

    values: np.ndarray
    mean: np.ndarray | None = None
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    probs: np.ndarray | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What `explain` returns.

    Attributes:
        importance: The increase in NLL per row when each column is shuffled, greatest first.
        standard_errors: Of each importance, over the rows.
        leaks: The columns that alone nearly determine the target. Check that each will be known
            when a prediction is needed.
    """

    importance: dict[str, float]
    standard_errors: dict[str, float]
    leaks: list[str]
    _predict: Callable[[Rows], Distribution]
    _rows: Rows
    _features: dict[str, Feature]

    def __repr__(self) -> str:
        top = ", ".join(
            f"{name!r}: {increase:.3g}" for name, increase in list(self.importance.items())[:5]
        )
        return f"Explanation({top}{', ...' * (len(self.importance) > 5)}, leaks={self.leaks})"

    def effect(self, column: str, part: str | None = None, output: int = 0) -> Effect:
        """How the prediction moves with one column.

        Args:
            column: A key of `importance`.
            part: Which part of a `Product`; by default the first.
            output: Which output, or which position of a sequence, where a row has several.

        Returns:
            The average prediction at up to 16 values of the column.
        """
        if column not in self._features:
            raise ValueError(format_unknown_name("column", column, self._features))
        feature, rows = self._features[column], self._rows
        if feature.values.ndim > 1:
            raise ValueError(
                f"Column {column!r} has shape {feature.values.shape[1:]} per row, but an effect "
                "needs one value per row."
            )
        source_rows = _select_grid_rows(feature)
        if not len(source_rows):
            raise ValueError(f"Column {column!r} has no value in these rows.")
        background_rows = _select_by_weight(rows.weights, LARGE_CHUNK_ROWS // GRID_SIZE)
        varied = rows.take(np.tile(background_rows, len(source_rows)))
        x = feature.replace_values(
            varied.x, rows.take(np.repeat(source_rows, len(background_rows))).x
        )
        dist = _select_output(self._predict(varied._replace(x=x)), part, output)
        return _average_predictions(dist, feature.values[source_rows])


def explain(
    model: Predictor,
    x: Data,
    y: Data,
    *,
    weights: Data = None,
    offset: Data = None,
    known: Known | None = None,
    rows: int | None = None,
    seed: int = 0,
) -> Explanation:
    """Each column's importance for the whole distribution, its effect, and any leak.

    Importance is in NLL, so a column that only moves the spread is found too. Columns that carry
    the same information share it.

    Args:
        model: A `Model`, or anything whose `predict(x)` returns a `Distribution`.
        x: Inputs, best of rows that the model was not fitted to. An array's columns are named
            "x0", "x1" and so on. In a pytree, a matrix has the columns "path[0]", "path[1]" and so
            on, and any other leaf is one feature, named by its path.
        y: Their targets, which may have further batch axes, such as `(rows, time)`.
        weights: A weight per row.
        offset: As in `predict`.
        known: As in `predict`.
        rows: How many of the rows to use. By default 256 to 4,096, fewer with more columns.
        seed: Fixes the choice of rows and the shuffles.

    Returns:
        The importances and leaks, with an `effect` method for each column.
    """
    check_same_index(x=x, y=y, weights=weights, offset=offset, known=known)
    if isinstance(model, Model) and isinstance(model.encoder, Encoder):
        inputs = _read_encoded_inputs(model, x, y, weights, offset, known)
    else:
        inputs = _read_pytree_inputs(model, x, y, weights, omit_none(offset=offset, known=known))
    usable, generator = inputs.rows.drop_unscored(), np.random.default_rng(seed)
    if usable.row_count < 2:
        raise ValueError(f"explain needs 2 or more rows with a target, and has {usable.row_count}.")
    feature_count = len(inputs.list_features(usable.take(slice(1))))
    row_budget = int(np.clip(TOTAL_ROW_BUDGET // feature_count, MIN_ROW_COUNT, MAX_ROW_COUNT))
    check_count(row_budget if rows is None else rows, 2, "rows")
    sample = usable.take(generator.permutation(usable.row_count)[: rows or row_budget])
    features = inputs.list_features(sample)

    shuffle_count = int(np.clip(row_budget // sample.row_count, 1, MAX_SHUFFLE_COUNT))
    repeated = sample.take(np.tile(np.arange(sample.row_count), shuffle_count))
    shuffled = sample.take(
        np.concatenate([_draw_permutation(sample.weights, generator) for _ in range(shuffle_count)])
    )
    dist = inputs.predict(repeated)
    jax.eval_shape(align_targets, dist.family, dist.raw, repeated.y)
    base_nll = scores.compute_row_nll(dist, repeated.y).reshape(shuffle_count, sample.row_count, -1)
    target_counts = (~np.isnan(base_nll[0])).sum(-1)

    def summarize_increase(feature: Feature) -> scores.Scores:
        varied = repeated._replace(x=feature.replace_values(repeated.x, shuffled.x))
        nll = scores.compute_row_nll(inputs.predict(varied), repeated.y).reshape(base_nll.shape)
        with np.errstate(invalid="ignore"):
            totals = np.where(np.isnan(base_nll), 0, nll - base_nll).sum(-1).mean(0)
            # The targets of one sequence are shuffled together, so they are one observation.
            return scores.summarize_losses(totals / target_counts, sample.weights * target_counts)

    summaries = {name: summarize_increase(feature) for name, feature in features.items()}
    ranked = sorted(summaries, key=lambda name: -summaries[name]["nll"])
    importance = {name: summaries[name]["nll"] for name in ranked}
    errors = {name: summaries[name]["nll_se"] for name in ranked}
    family = Independent(dist.family, dist.shape[1:]) if dist.shape[1:] else dist.family
    leaks = _find_leaks(family.target, sample, features, importance)
    return Explanation(importance, errors, leaks, inputs.predict, sample, features)


def _read_encoded_inputs(
    model: Model[Encoder], x: Data, y: Data, weights: Data, offset: Data, known: Known | None
) -> ModelInputs:
    """For a model of a table or an array, which is encoded once and shuffled in that form."""
    encoder, known = model.encoder, merge_required_offset(model.has_offset, known, offset)
    columns, reader = encoder.convert_inputs(x), RowReader(model.family, encoder, model.classes)

    def list_features(rows: Rows) -> dict[str, Feature]:
        # Leaf 0 of the inputs holds the numbers, and leaf 1 the codes.
        if isinstance(columns, np.ndarray):
            return {
                f"x{i}": Feature(columns[rows.position, ..., i], {0: np.s_[..., i]})
                for i in range(columns.shape[-1])
            }
        features, stop = {}, 0
        text_indices = {column.name: index for index, column in enumerate(encoder.text_columns)}
        for column in encoder.columns or ():
            start, stop = stop, stop + len(column.number_names)
            indices: dict[int, Data] = {0: np.s_[:, start:stop]}
            values = as_kind(column.name, columns[column.name][rows.position], column.kind)
            codes = None
            if column.name in text_indices:
                indices[1] = np.s_[:, text_indices[column.name]]
                codes = rows.x.codes[indices[1]] - FIRST_LEVEL
            features[column.name] = Feature(values, indices, codes)
        return features

    rows = reader.attach_targets(encoder.encode_unscaled(columns), y, weights, known)
    return ModelInputs(rows, partial(_predict_encoded, model), list_features)


def _read_pytree_inputs(
    model: Predictor, x: Data, y: Data, weights: Data, arguments: Keywords
) -> ModelInputs:
    """For any other model. `Rows.known` holds the keyword arguments of its `predict`."""
    schema = None
    if nw.dependencies.is_into_dataframe(x):
        frame = nw.from_native(x, eager_only=True)
        schema, x = (frame.columns, frame.implementation), frame.to_dict()
    x = Preprocessor().encode(x)
    predict, row_count = partial(_predict_pytree, model, schema), count_rows(x)
    weights = np.ones(row_count) if weights is None else as_numbers(weights, "weights")
    check_one_per_row(row_count, "weights", weights)
    check_weights(weights)
    rows = Rows(x, None, weights, broadcast_known(as_numbers(arguments, "known"), row_count))
    first = predict(rows.take(slice(2)))
    y = mask_targets(first.family, encode_targets(y, first.classes))
    for part in jax.tree.leaves(y):
        check_one_per_row(row_count, "y", part, rank=None)
    return ModelInputs(rows._replace(y=y), predict, _list_pytree_features)


def _list_pytree_features(rows: Rows) -> dict[str, Feature]:
    features = {}
    for leaf, (path, array) in enumerate(flatten_by_path(rows.x).items()):
        indices: dict[str, Data] = {path or "x": ...}
        if array.ndim == 2:
            names = (f"{path}[{i}]" if path else f"x{i}" for i in range(array.shape[1]))
            indices = {name: np.s_[:, i] for i, name in enumerate(names)}
        for name, index in indices.items():
            values, codes = array[index], None
            if values.ndim == 1 and get_kind(values := to_column(name, values)) == "text":
                codes = np.where(is_missing(values), -1, np.unique(values, return_inverse=True)[1])
            features[name] = Feature(values, {leaf: index}, codes)
    return features


def _predict_encoded(model: Model[Encoder], rows: Rows) -> Distribution:
    return model.predict_encoded(model.encoder.standardize(rows.x), rows.known)


def _predict_pytree(
    model: Predictor, schema: tuple[list[str], Data] | None, rows: Rows
) -> Distribution:
    """`schema` holds the column names and the library of inputs that were a data frame."""
    x = rows.x
    if schema is not None:
        x = nw.from_dict({name: x[name] for name in schema[0]}, backend=schema[1]).to_native()
    return predict_distribution(model, x, **rows.known or {})


def _select_by_weight(weights: np.ndarray, count: int) -> np.ndarray:
    """The indices of `count` rows, evenly spaced in their cumulative weight."""
    return np.searchsorted(weights.cumsum(), (np.arange(count) + 0.5) / count * weights.sum())


def _draw_permutation(weights: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A permutation of the rows or, if their weights differ, a draw in proportion to those."""
    return generator.permutation(_select_by_weight(weights, len(weights)))


def _find_leaks(
    target: Target, rows: Rows, features: dict[str, Feature], importance: dict[str, float]
) -> list[str]:
    # The copies of a row would be neighbours that agree, in any column.
    distinct = np.unique(label_copies(rows._replace(x=[f.values for f in features.values()])))
    y, threshold = (
        jax.tree.map(lambda part: part[distinct], rows.y),
        MIN_LEAK_IMPORTANCE * max(importance.values()),
    )
    return [
        name
        for name, increase in importance.items()
        if increase >= threshold > 0
        # Neighbours in time agree in any smooth series, but the date is no leak.
        and features[name].values.dtype.kind != "M"
        and features[name].values.ndim == 1
        and is_target_leak(features[name].values[distinct], y, target)
    ]


def _select_grid_rows(feature: Feature) -> np.ndarray:
    """Rows whose values span the column: its quantiles, or its most frequent categories."""
    if feature.codes is not None:
        known_rows = np.flatnonzero(feature.codes >= 0)
        codes = feature.codes[known_rows]
        _, first, counts = np.unique(codes, return_index=True, return_counts=True)
        return known_rows[first[np.sort(np.argsort(-counts, kind="stable")[:GRID_SIZE])]]
    present = np.flatnonzero(~is_missing(feature.values))
    distinct, first = np.unique(feature.values[present], return_index=True)
    if len(distinct) <= GRID_SIZE:
        return present[first]
    ordered = present[np.argsort(feature.values[present], kind="stable")]
    quantile_rows = ordered[(np.linspace(0.01, 0.99, GRID_SIZE) * len(ordered)).astype(int)]
    return quantile_rows[np.unique(feature.values[quantile_rows], return_index=True)[1]]


def _select_output(dist: Distribution, part: str | None, output: int) -> Distribution:
    while parts := dist.family.target.parts:
        if part is not None and part not in parts:
            raise ValueError(format_unknown_name("part", part, parts))
        dist, part = dist[part or next(iter(parts))], None
    if dist.family.target.kind == "ranking":
        raise ValueError("A ranking has no mean or interval, so it has no effect to draw.")
    marginal = dist if dist.family.target.is_scalar else evaluate_in_chunks(get_marginals, dist)
    raw = np.reshape(jax.device_get(marginal.raw), (dist.shape[0], -1, marginal.raw.shape[-1]))
    if not 0 <= output < raw.shape[1]:
        raise ValueError(f"output must be from 0 to {raw.shape[1] - 1}, not {output}.")
    return Distribution(marginal.family, jax.device_put(raw[:, output]))


def _average_predictions(dist: Distribution, values: np.ndarray) -> Effect:
    """`dist` holds equally many rows for each of the values in turn."""
    if dist.family.target.kind == "class":
        probs = scores.compute_class_probs(dist)
        return Effect(values, probs=probs.reshape(len(values), -1, probs.shape[-1]).mean(1))
    if "mean" in dist.family.offers:
        centers = evaluate_method(Distribution.mean, dist)
    else:
        centers = evaluate_method(Distribution.quantile, dist, 0.5)
    centers = centers.reshape(len(values), -1)
    mean = centers.mean(1)
    # Angles are averaged as directions, and their band moves with that average.
    rotation = 0.0
    if dist.family.target.kind == "angle":
        direction = np.unwrap(np.angle(np.exp(1j * centers).mean(1)))
        mean, rotation = direction, direction - mean
    if "cdf" not in dist.family.offers:
        return Effect(values, mean)
    low, high = (
        evaluate_method(Distribution.quantile, dist, level).reshape(len(values), -1).mean(1)
        + rotation
        for level in ((1 - EFFECT_COVERAGE) / 2, (1 + EFFECT_COVERAGE) / 2)
    )
    return Effect(values, mean, low, high)
