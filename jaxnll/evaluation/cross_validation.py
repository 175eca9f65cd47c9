"""Cross-validation: a fit for each fold, and the scores of their out-of-fold predictions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import PyTree

from jaxnll.checks import Keywords
from jaxnll.data import splits
from jaxnll.data.columns import check_same_index, get_native_column, is_table, to_column, to_columns
from jaxnll.data.kinds import is_missing
from jaxnll.data.splits import Fold
from jaxnll.data.targets import Classes, as_numbers, encode_targets, learn_classes
from jaxnll.evaluation.predictors import Predictor, omit_none, predict_distribution
from jaxnll.evaluation.scores import Scores, create_scorer, read_targets
from jaxnll.families.arrays import Data, HostTargets
from jaxnll.families.base import Family, check_is_family
from jaxnll.families.distribution import Distribution
from jaxnll.families.known import Known, merge_offset
from jaxnll.inference.row_scores import mask_targets
from jaxnll.inference.targets import count_rows
from jaxnll.models.model import Model
from jaxnll.tabular.family_selection import choose_default_family
from jaxnll.tabular.fitting import fit as fit_model
from jaxnll.tabular.reader import TableSource, read_rows
from jaxnll.training.folds import compute_padded_sizes
from jaxnll.training.recipe import Recipe
from jaxnll.training.rows import Rows, check_one_per_row, check_weights, find_positions
from jaxnll.training.sources import PaddedSizes

# These are not means over rows, and so have no standard error over the folds.
NON_MEAN_KEYS = ("rows", "nll_se", "brier_time")
# The prediction of a fold's test rows, and their baseline.
type FoldPredictions = tuple[Distribution, Distribution | None]


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation:
    """What `cross_validate` returns.

    Attributes:
        scores: What `evaluate` gives for all out-of-fold predictions together.
        standard_errors: Of each score, from its spread over the folds.
        fold_scores: The scores of each fold.
        distribution: The out-of-fold prediction of each tested row, in row order.
        baseline: The same from each model's `baseline`, or None if the models have none.
        rows: The indices of the tested rows: all of them, unless the folds roll forward in time.
        y: Their targets, as numbers.
        weights: Their weights.
        folds: The indices of each fold's `train` and `test` rows.
        models: Each fold's model.
    """

    scores: Scores
    standard_errors: Scores
    fold_scores: list[Scores]
    distribution: Distribution
    baseline: Distribution | None
    rows: np.ndarray
    y: HostTargets
    weights: np.ndarray
    folds: list[Fold]
    models: list[Any]

    def __repr__(self) -> str:
        family = getattr(self.models[0], "family", self.distribution.family)
        return (
            f"CrossValidation({family}, folds={len(self.folds)}, "
            f"nll={self.scores['nll']:.4f} ± {self.standard_errors['nll']:.4f})"
        )

    @property
    def classes(self) -> Classes:
        """The labels of the classes, in the order of their numbers in `y`."""
        return getattr(self.models[0], "classes", self.distribution.classes)

    @property
    def baseline_scores(self) -> Scores:
        """What `evaluate` gives for `baseline`."""
        if self.baseline is None:
            raise ValueError("The models that fit returned have no baseline to score.")
        return create_scorer(self.baseline, self.y)(self.weights)


def cross_validate(
    x: Data,
    y: Data,
    family: Family | None = None,
    *,
    fit: Callable[..., Predictor] | None = None,
    folds: int | Sequence[Fold] = 5,
    groups: Data = None,
    time: Data = None,
    weights: Data = None,
    offset: Data = None,
    known: Known | None = None,
    classes: Classes = None,
    seed: int = 0,
    **options: Any,
) -> CrossValidation:
    """Predict every row from a fit that never saw it. Fits after the first compile nothing.

    Args:
        x: An array, a table or any pytree of arrays, in memory.
        y: The targets.
        family: The distribution of the target. By default it is chosen once, as `fit` chooses.
        fit: Your own function in place of `jaxnll.fit`. It is called as `fit(x, y, **options)` on
            each fold's training rows, with those of `family`, `weights`, `offset`, `known` and
            `classes` that were given. It returns anything whose `predict(x)` is a `Distribution`.
        folds: The count; or pairs of the indices of the rows to train on and of those to test.
        groups: A label per row, or the name of a column. A group is tested whole, by a fit to the
            others. Without groups, the copies of a row stay together.
        time: A date or number per row, or the name of a column. The folds then roll forward: each
            period is tested by a fit to all before it. Groups are then series that share periods.
        weights: A weight per row, for the fits and the scores.
        offset: As in `fit`.
        known: As in `fit`.
        classes: As in `fit`.
        seed: Fixes the folds, and the fits of `jaxnll.fit`.
        **options: Any others of `fit`, but `start` and `checkpoints`.

    Returns:
        The out-of-fold predictions, their scores, and each fold's model.
    """
    check_same_index(
        x=x, y=y, weights=weights, offset=offset, known=known, groups=groups, time=time
    )
    groups, times = _read_column(x, groups, "groups"), _read_column(x, time, "time")
    if times is not None:
        times = splits.compute_time_keys(times, time if isinstance(time, str) else "time")
    resolve_folds = partial(
        splits.resolve_folds, folds=folds, groups=groups, times=times, seed=seed
    )
    arguments = omit_none(weights=weights, offset=offset, known=known)
    if fit is not None:
        options |= omit_none(family=family, classes=classes)
        return _cross_validate_function(fit, x, y, arguments, resolve_folds, lambda _: options)

    for name in ("start", "checkpoints"):
        if options.get(name) is not None:
            raise TypeError(
                f"cross_validate trains each fold from scratch, so {name} must be None."
            )
    known = merge_offset(known, offset)
    if family is None:
        classes = learn_classes(y, None, classes)
        family = choose_default_family(y, classes, weights, known).family
    check_is_family(family)
    if options.get("network") is not None and find_positions(family, y):
        # Only `fit` itself can lay out a target per token or pixel.
        options |= {"family": family, "classes": learn_classes(y, family, classes), "seed": seed}

        def create_options(fold: Fold) -> Keywords:
            return options | {"groups": splits.assign_validation_groups(groups, times, fold.train)}

        return _cross_validate_function(fit_model, x, y, arguments, resolve_folds, create_options)
    keep = [time] if isinstance(time, str) else []
    # The layout comes from all rows, so that the folds share shapes. The statistics do not.
    reader, rows = read_rows(family, x, y, weights=weights, known=known, classes=classes, keep=keep)
    fold_list = resolve_folds(rows)

    def create_source(fold: Fold) -> TableSource:
        labels = splits.assign_validation_groups(groups, times, fold.train)
        return reader.create_source(rows.take(fold.train), labels, seed)

    def predict_fold(model: Model, fold: Fold) -> FoldPredictions:
        # Padding every fold to one length lets them share compiled programs.
        test = rows.take(np.resize(fold.test, max(len(fold.test) for fold in fold_list)))
        dist = model.predict_encoded(model.encoder.standardize(test.x), test.known)
        baseline = model.baseline(known=test.known).broadcast_to(dist.shape)
        return dist[: len(fold.test)], baseline[: len(fold.test)]

    models = _fit_folds(family, fold_list, create_source, options | {"seed": seed})
    return _score_folds(
        rows, fold_list, models, [*map(predict_fold, models, fold_list, strict=True)]
    )


def _cross_validate_function(
    fit: Callable[..., Predictor],
    x: Data,
    y: Data,
    arguments: Keywords,
    resolve_folds: Callable[[Rows], list[Fold]],
    create_options: Callable[[Fold], Keywords],
) -> CrossValidation:
    """Call `fit` on each fold's rows of `x`, `y` and `arguments`, in the form that they have."""
    labels = jax.tree.map(_to_array, y, is_leaf=lambda node: not isinstance(node, Mapping))
    row_count = count_rows(labels)
    take_rows = partial(_take_rows, row_count=row_count)
    inputs = jax.tree.map(_to_array, x, is_leaf=partial(_is_list_of_rows, row_count=row_count))
    for name, arrays in {"x": inputs, "y": labels}.items():
        for array in jax.tree.leaves(arrays):
            if array.shape[:1] != (row_count,):
                raise ValueError(
                    f"{name} has an array of shape {array.shape}, expected {row_count} rows."
                )
    weights = as_numbers(arguments.get("weights", np.ones(row_count)), "weights")
    check_one_per_row(row_count, "weights", weights)
    check_weights(weights)
    # Only the predictions know the classes. To choose the folds, any numbering of labels serves.
    rows = Rows(inputs, jax.tree.map(_number_labels, labels), weights)
    folds, models = resolve_folds(rows), []
    predictions: list[FoldPredictions] = []
    for fold in folds:
        train_x, train_y, train_arguments = take_rows((x, y, arguments), fold.train)
        models.append(model := fit(train_x, train_y, **train_arguments, **create_options(fold)))
        test_x, test_arguments = take_rows((x, arguments), fold.test)
        test_arguments.pop("weights", None)
        dist, baseline = predict_distribution(model, test_x, **test_arguments), None
        if isinstance(model, Model):
            if model.summary.get("interrupted"):
                raise KeyboardInterrupt
            with suppress(ValueError):
                baseline = model.baseline(**test_arguments).broadcast_to(dist.shape)
        first = predictions[0][0] if predictions else dist
        if (dist.family, dist.classes) != (first.family, first.classes):
            raise ValueError(
                f"Fold {len(models)} predicts {dist.family} with classes={dist.classes}, but fold "
                f"1 {first.family} with classes={first.classes}. fit must give all folds the same."
            )
        read_targets(dist, take_rows(y, fold.test))
        predictions.append((dist, baseline))
    y = mask_targets(first.family, encode_targets(y, first.classes))
    return _score_folds(Rows(None, y, weights), folds, models, predictions)


def _is_list_of_rows(node: Data, row_count: int) -> bool:
    return type(node) is list and len(node) == row_count


def _take_rows(data: Data, index: np.ndarray, row_count: int) -> Data:
    """Some rows of each array, list, series or frame in a pytree. A scalar serves all rows."""

    def take_leaf(leaf: Data) -> Data:
        if isinstance(leaf, Mapping):
            # JAX would sort the columns of a table.
            return {key: _take_rows(part, index, row_count) for key, part in leaf.items()}
        if isinstance(leaf, list):
            return [leaf[i] for i in index]
        frame = nw.from_native(leaf, eager_only=True, allow_series=True, pass_through=True)
        if frame is not leaf:
            return frame[index].to_native()
        return leaf[index] if np.ndim(leaf) else leaf

    def is_leaf(node: Data) -> bool:
        return isinstance(node, Mapping) or _is_list_of_rows(node, row_count)

    return jax.tree.map(take_leaf, data, is_leaf=is_leaf)


def _to_array(values: Data) -> PyTree[np.ndarray]:
    if is_table(values):
        return to_columns(values)
    # Images stay in their own type, which is far smaller than float64.
    return np.asarray(values) if np.ndim(values) > 2 else to_column("x", values)


def _number_labels(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return values
    return np.where(is_missing(values), np.nan, np.unique(values, return_inverse=True)[1])


def _read_column(x: Data, column: Data, name: str) -> np.ndarray | None:
    if column is None:
        return None
    if isinstance(column, str):
        if not is_table(x):
            raise ValueError(
                f"{name}={column!r} names a column, but x is not a table. Pass a value per row."
            )
        column = get_native_column(x, column)
    if (values := np.asarray(column)).dtype.kind in "iu":
        # Long ids would merge as floats, and their ranks do not.
        return np.unique(values, return_inverse=True)[1]
    return to_column(name, column)


@contextmanager
def _prefix_fold_errors(fold_index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the training rows of fold {fold_index + 1}: {error}") from None


def _fit_folds(
    family: Family,
    folds: list[Fold],
    create_source: Callable[[Fold], TableSource],
    options: Keywords,
) -> list[Model]:
    """Each fold's model. The largest fold goes first, and the others take its sizes."""
    order = sorted(range(len(folds)), key=lambda fold_index: -len(folds[fold_index].train))
    members, fold_sizes = options.get("members"), []
    for fold_index in order:
        with _prefix_fold_errors(fold_index):
            # Validate every fold before the first fit.
            source = create_source(folds[fold_index]).source.gather_hosts()
            recipe = Recipe(members=members, quick=options.get("quick", False))
            members = recipe.resolve(
                source.statistics.row_count, observation_count=source.observation_count
            ).members
            fold_sizes.append(
                compute_padded_sizes(source, options.get("validation"), members, family.num_outputs)
            )
    padded_sizes = PaddedSizes(*np.max(fold_sizes, 0).tolist())

    models: dict[int, Model] = {}
    for fold_index in order:
        table = create_source(folds[fold_index])
        table = TableSource(
            table.reader, dataclasses.replace(table.source, padded_sizes=padded_sizes)
        )
        model = models[fold_index] = fit_model(table, family=family, **options)
        if model.summary["interrupted"]:
            raise KeyboardInterrupt
        batch_size = model.summary["recipe"]["batch_size"]
        options = options | {"members": members, "batch_size": batch_size, "network": model.network}
    return [models[fold_index] for fold_index in range(len(folds))]


def _score_folds(
    rows: Rows, folds: list[Fold], models: list[Any], predictions: list[FoldPredictions]
) -> CrossValidation:
    test_rows = np.concatenate([fold.test for fold in folds])
    order = np.argsort(test_rows)
    fold_indices = np.repeat(range(len(folds)), [len(fold.test) for fold in folds])[order]
    dist, baseline = jax.tree.map(
        lambda *raw: jax.device_put(np.concatenate(raw)[order]), *predictions
    )
    tested = rows.replace_inputs(None).take(test_rows[order])
    compute_scores = create_scorer(dist, tested.y)
    fold_scores = [compute_scores(tested.weights * (fold_indices == i)) for i in range(len(folds))]
    overall = compute_scores(tested.weights)
    return CrossValidation(
        overall,
        _compute_standard_errors(overall, fold_scores),
        fold_scores,
        dist,
        baseline,
        test_rows[order],
        tested.y,
        tested.weights,
        folds,
        models,
    )


def _compute_standard_errors(overall: Scores, fold_scores: list[Scores]) -> Scores:
    """A fold that lacks a score, as one with a single class lacks an AUC, is left out of it."""
    errors: Scores = {}
    for name, value in overall.items():
        values = [
            scores[name] for scores in fold_scores if name in scores and scores.get("rows", 1)
        ]
        if isinstance(value, dict):
            errors[name] = _compute_standard_errors(value, values)
        elif name not in NON_MEAN_KEYS:
            is_defined = len(values) > 1 and np.isfinite(values).all()
            errors[name] = (
                float(np.std(values, ddof=1) / len(values) ** 0.5) if is_defined else np.nan
            )
    return errors
