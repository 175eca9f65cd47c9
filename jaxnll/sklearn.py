"""scikit-learn estimators around `fit`. They need the `sklearn` extra."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxnll.checks import Keywords
from jaxnll.data.columns import MAX_COLUMN_COUNT, check_same_index, is_table, to_column, to_columns
from jaxnll.data.kinds import is_missing
from jaxnll.data.labels import encode_labels
from jaxnll.data.targets import as_numbers, learn_classes
from jaxnll.evaluation.scores import compute_class_probs
from jaxnll.families.arrays import Data, HostTargets
from jaxnll.families.base import Family
from jaxnll.families.combinators.independent import Independent
from jaxnll.families.combinators.product import Product
from jaxnll.families.distribution import Distribution
from jaxnll.families.distributions.categorical import Categorical
from jaxnll.families.known import nest_known_paths
from jaxnll.networks.base import Network
from jaxnll.networks.mlp import MLP
from jaxnll.tabular.fitting import fit
from jaxnll.tabular.network import TabularNetwork
from jaxnll.training.sources import MIN_ROWS

_PREDICT_REQUEST = {"offset": True, "known": True}
_SCORE_REQUEST = _PREDICT_REQUEST | {"sample_weight": True}


class _Estimator(BaseEstimator):
    # Under metadata routing, these arrive without a call to `set_fit_request` and the like.
    __metadata_request__fit: ClassVar = _SCORE_REQUEST | {"groups": True}
    __metadata_request__predict: ClassVar = _PREDICT_REQUEST
    __metadata_request__score: ClassVar = _SCORE_REQUEST

    def __init__(
        self,
        family: Family | None = None,
        *,
        hidden: Sequence[int] | None = None,
        members: int | None = None,
        steps: int | None = None,
        quick: bool = False,
        settings: Keywords | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.family = family
        self.hidden = hidden
        self.members = members
        self.steps = steps
        self.quick = quick
        self.settings = settings
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        offset: Data = None,
        known: Data = None,
        groups: Data = None,
    ) -> Self:
        """Fit the model, and return the estimator.

        Args:
            X: An array or a frame of shape (rows, features), which may hold text and NaN.
            y: The targets, of shape (rows,) or (rows, targets).
            sample_weight: A weight per row.
            offset: An offset per row, as in `jaxnll.fit`.
            known: The values of `KNOWN` parameters: a dict, or a frame with a column per parameter,
                named "part.parameter" for a `Product`. Cross-validation can split only a frame.
            groups: A label per row; rows that share one are held out together.
        """
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        x = self._convert_inputs(X, reset=True)
        check_same_index(X=X, y=y, sample_weight=sample_weight)
        y, family = self._convert_targets(y)
        if sample_weight is not None:
            self._check_weighted_targets(y, as_numbers(sample_weight, "sample_weight") != 0)
        options: Keywords = {
            "network": self._build_network(),
            "seed": int(check_random_state(self.random_state).randint(2**31)),
            "members": self.members,
            "steps": self.steps,
            "quick": self.quick,
        }
        rows = {"weights": sample_weight, "groups": groups} | _convert_metadata(X, offset, known)
        metadata = {name: values for name, values in rows.items() if values is not None}
        self.model_ = fit(x, y, family, **options | (self.settings or {}) | metadata)
        return self

    def predict_distribution(
        self, X: Data, *, offset: Data = None, known: Data = None
    ) -> Distribution:
        """The predictive `Distribution`, with batch shape (rows,). Arguments are as in `fit`."""
        check_is_fitted(self)
        if self.model_.summary["offset"] and offset is None and known is None:
            raise ValueError(
                "offset is None, but the model was fitted with an offset. Pass offset=, or 0 for "
                "unit exposure. In cross-validation, keep scoring=None and call "
                "sklearn.set_config(enable_metadata_routing=True), so that score receives it."
            )
        x = self._convert_inputs(X, reset=False)
        return self.model_.predict(x, **_convert_metadata(X, offset, known))

    def _check_weighted_targets(self, y: HostTargets, has_weight: np.ndarray) -> None:
        if not has_weight.any():
            raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")

    def _build_network(self) -> Network | None:
        if self.hidden is None:
            return None
        return TabularNetwork(tuple(self.hidden)) if len(self.hidden) else MLP(())

    def _convert_targets(self, y: Data) -> tuple[HostTargets, Family | None]:
        raise NotImplementedError

    def _convert_inputs(self, X: Data, reset: bool) -> Data:
        """`X` as a table, since only a table may hold NaN. An array's columns go by position."""
        if hasattr(X, "toarray"):
            raise TypeError("Sparse input is not supported. Pass X.toarray(), or text as it is.")
        if isinstance(X, Mapping):
            return X
        if is_table(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if hasattr(self, "feature_names_in_"):
                return X
            columns = list(to_columns(X).values())
        else:
            X = validate_data(
                self,
                X,
                reset=reset,
                dtype=None if _contains_text(X) else float,
                ensure_all_finite="allow-nan",
                ensure_min_samples=MIN_ROWS if reset else 1,
                allow_nd=True,
            )
            if X.ndim > 2 or X.shape[1] > MAX_COLUMN_COUNT:
                return X
            columns = list(X.T)
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(len(columns))])
        return dict(zip(names, columns, strict=True))


def _convert_metadata(X: Data, offset: Data, known: Data) -> Keywords:
    """`offset` and `known` as `jaxnll.fit` takes them, with a frame of known values as a dict."""
    check_same_index(X=X, offset=offset, known=known)
    if is_table(known) and not isinstance(known, Mapping):
        known = nest_known_paths(to_columns(known))
    elif isinstance(known, Mapping) and hasattr(X, "shape"):
        for name, values in known.items():
            if np.shape(values)[:1] not in ((), X.shape[:1]):
                raise ValueError(
                    f"known[{name!r}] has shape {np.shape(values)}, but X has {X.shape[0]} rows. "
                    "In cross-validation, pass known as a data frame: scikit-learn cannot split a "
                    "dict into folds."
                )
    return {"offset": offset, "known": known}


def _contains_text(X: Data) -> bool:
    values = np.asarray(X)
    return values.dtype == object and any(isinstance(value, str) for value in values.flat)


class NLLRegressor(RegressorMixin, _Estimator):
    """Predicts the mean of a fitted distribution. The fitted `Model` is `model_`.

    Args:
        family: The target's distribution; by default `fit` chooses. With several targets, a scalar
            family applies to each.
        hidden: The widths of the network's layers; `()` gives a linear model.
        members: The ensemble size, as in `fit`.
        steps: The number of training steps, as in `fit`.
        quick: Train a smaller ensemble for fewer steps.
        settings: Any other arguments of `fit`.
        random_state: The seed, or a `RandomState` to draw it from.
    """

    def _convert_targets(self, y: Data) -> tuple[HostTargets, Family | None]:
        family = self.family
        if family and family.target.parts and is_table(y) and not isinstance(y, Mapping):
            y = to_columns(y)
        y = as_numbers(y)
        if isinstance(y, dict) or y.ndim == 1 or (family and not family.target.is_scalar):
            return y, family
        if y.shape[1:] == (1,):
            return y[:, 0], family
        return y, family and Independent(family, y.shape[1:])

    def predict(self, X: Data, *, offset: Data = None, known: Data = None) -> HostTargets:
        """The means, with shape (rows,) or (rows, targets); for a `Product`, a dict of them."""
        means = self.predict_distribution(X, offset=offset, known=known).mean()
        return jax.tree.map(lambda mean: np.asarray(mean, float), means)

    def score(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        offset: Data = None,
        known: Data = None,
    ) -> float:
        """The R² of `predict`, averaged over the targets. The arguments are as in `fit`."""
        means = self.predict(X, offset=offset, known=known)
        if isinstance(means, dict):
            y = np.column_stack([y[name] for name in means])
            means = np.column_stack(list(means.values()))
        return r2_score(y, means, sample_weight=sample_weight)


class NLLClassifier(ClassifierMixin, _Estimator):
    """A `Categorical` over `classes_`, or another family of classes such as `Ordinal`.

    The arguments are those of `NLLRegressor`. With several targets, `classes_` and the result of
    `predict_proba` are lists, as in scikit-learn's forests.
    """

    __metadata_request__predict_proba: ClassVar = _PREDICT_REQUEST

    def _convert_targets(self, y: Data) -> tuple[HostTargets, Family | None]:
        table = np.asarray(y)
        is_single = table.shape[1:] in ((), (1,))
        if table.ndim == 1:
            columns = [y]
        else:
            columns = [y[name] for name in y.columns] if is_table(y) else list(table.T)
        self._encoders = [_LabelEncoder(column, self.family) for column in columns]
        classes = [encoder.classes for encoder in self._encoders]
        self.classes_ = classes[0] if is_single else classes
        indices = {f"y{i}": encoder.encode(columns[i]) for i, encoder in enumerate(self._encoders)}
        families = {
            f"y{i}": self.family or Categorical(len(labels)) for i, labels in enumerate(classes)
        }
        return (indices["y0"], families["y0"]) if is_single else (indices, Product(**families))

    def _check_weighted_targets(self, y: HostTargets, has_weight: np.ndarray) -> None:
        super()._check_weighted_targets(y, has_weight)
        for indices in jax.tree.leaves(y):
            if indices.shape == has_weight.shape and len(np.unique(indices[has_weight])) < 2:
                raise ValueError("Only one class has nonzero sample_weight, expected two or more.")

    def _predict_probabilities(self, X: Data, **metadata: Data) -> list[np.ndarray]:
        dist = self.predict_distribution(X, **metadata)
        parts = [dist[name] for name in dist.family.target.parts] or [dist]
        probs = [
            compute_class_probs(p)[:, encoder.order]
            for p, encoder in zip(parts, self._encoders, strict=True)
        ]
        return [values / values.sum(-1, keepdims=True) for values in probs]

    def predict_proba(
        self, X: Data, *, offset: Data = None, known: Data = None
    ) -> np.ndarray | list[np.ndarray]:
        """The probability of each of `classes_`, with shape (rows, classes)."""
        probs = self._predict_probabilities(X, offset=offset, known=known)
        return probs if len(probs) > 1 else probs[0]

    def predict(self, X: Data, *, offset: Data = None, known: Data = None) -> np.ndarray:
        """The most probable class label, with shape (rows,) or (rows, targets)."""
        pairs = zip(
            self._predict_probabilities(X, offset=offset, known=known), self._encoders, strict=True
        )
        predicted = [encoder.classes[probs.argmax(-1)] for probs, encoder in pairs]
        return np.stack(predicted, -1) if len(predicted) > 1 else predicted[0]

    def score(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        offset: Data = None,
        known: Data = None,
    ) -> float:
        """The accuracy of `predict`. The arguments are as in `fit`."""
        predicted = self.predict(X, offset=offset, known=known)
        return accuracy_score(y, predicted, sample_weight=sample_weight)


class _LabelEncoder:
    """One target's sorted `classes`, and in `order` the family's index of each."""

    def __init__(self, y: Data, family: Family | None) -> None:
        present = np.asarray(y)[~is_missing(to_column("y", y))]
        if present.dtype.kind == "f" and np.isinf(present).any():
            raise ValueError("y contains inf, which is not a valid class label.")
        present = np.array(present.tolist()) if present.dtype == object else present
        check_classification_targets(present)
        self.classes = np.unique(present)
        if len(self.classes) < 2:
            raise ValueError("y has only one class, and a classifier needs two or more.")
        # Ordinal classes keep the order of their categorical dtype, not the sorted order.
        ordered_classes = learn_classes(y, family) if family and family.target.ordered else None
        self.order = np.arange(len(self.classes))
        if isinstance(ordered_classes, list):
            self.order = encode_labels(to_column("y", self.classes), ordered_classes)

    def encode(self, y: Data) -> np.ndarray:
        missing = is_missing(to_column("y", y))
        present = np.asarray(y)[~missing].astype(self.classes.dtype)
        indices = np.full(len(missing), np.nan)
        indices[~missing] = self.order[np.searchsorted(self.classes, present)]
        return indices
