"""Any family's targets as a few plain numbers per row, which can be averaged."""

import jax
import numpy as np
from jaxtyping import Float

from jaxnll.families.arrays import HostTargets
from jaxnll.families.base import Family

MAX_RESPONSE_COUNT = 4


def compute_responses(family: Family, y: HostTargets) -> Float[np.ndarray, "rows responses"]:
    """Centred, with a mean square of 1 over all columns. A missing target is 0."""
    parts = jax.tree.leaves(family.map_factors(_encode_factor, None, y))
    responses = np.hstack(parts)[:, :MAX_RESPONSE_COUNT]
    is_observed = ~np.isnan(responses)
    mean = np.nansum(responses, 0) / np.maximum(is_observed.sum(0), 1)
    responses = np.where(is_observed, responses - mean, 0)
    return responses / (responses.std() or 1)


def _encode_factor(family: Family, _: None, y: np.ndarray) -> np.ndarray:
    target, values = family.target, y.reshape(len(y), -1)[:, :MAX_RESPONSE_COUNT]
    if target.kind == "angle":
        return np.hstack([np.cos(values), np.sin(values)])
    if target.kind == "ranking" or (y.ndim == 1 and not target.ordered):
        return _encode_classes(values[:, 0], int(target.support.high) + 1)
    return np.apply_along_axis(_compute_rank_logits, 0, values)


def _encode_classes(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Indicators of the commonest classes, but never of all: the last follows from the others."""
    counts = np.array([(labels == label).sum() for label in range(min(class_count, 100))])
    common = np.argsort(-counts, stable=True)[: min(class_count - 1, MAX_RESPONSE_COUNT)]
    # A Bernoulli's target may be a proportion.
    return np.maximum(1 - np.abs(labels[:, None] - common), 0)


def _compute_rank_logits(values: np.ndarray) -> np.ndarray:
    """A scale on which no tail or outlier dominates a mean."""
    ordered = np.sort(values[~np.isnan(values)])
    rank = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2
    level = np.clip(rank / max(len(ordered), 1), 0.005, 0.995)
    return np.where(np.isnan(values), np.nan, np.log(level / (1 - level)) / 2)
