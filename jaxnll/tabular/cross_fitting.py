"""Choosing crosses of columns, and fitting their target statistics as random effects."""

import dataclasses
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxnll.families.base import Family
from jaxnll.tabular.encoder import COMMON_LEVEL_COUNT, Encoder
from jaxnll.tabular.inputs import MISSING, Inputs, UnscaledInputs
from jaxnll.tabular.responses import compute_responses
from jaxnll.tabular.target_encoder import (
    CROSS_FIT_FOLD_COUNT,
    Factor,
    FeatureCross,
    TargetEncoder,
    hash_cells,
    stack_inputs,
)
from jaxnll.training.rows import Rows
from jaxnll.training.sources import Source

BIN_COUNT = 32
# The limits on the columns whose main effects are removed, those that are crossed, and the crosses.
MAX_MAIN_EFFECTS, MAX_CROSSED_COLUMNS, MAX_CROSS_COUNT = 32, 14, 8
# The limits on the sample from which crosses are chosen.
MAX_SELECTION_ROWS, MAX_SELECTION_VALUES = 2**17, 2**23
BACKFIT_SWEEP_COUNT = 3
# With fewer rows, a network learns the interactions better by itself.
MIN_CROSS_ROWS = 2000

type Residuals = Float[np.ndarray, "responses rows"]


class Grouping(NamedTuple):
    """Rows by their cell. A cell's mean is shrunk as if it had `prior` more rows, all 0."""

    factors: list[Factor]
    keys: np.ndarray
    cell: np.ndarray
    prior: float = 10.0

    @staticmethod
    def from_factors(factors: list[Factor], matrix: np.ndarray, prior: float = 10.0) -> Grouping:
        return Grouping(
            factors, *np.unique(hash_cells(factors, matrix), return_inverse=True), prior
        )

    def cross_with(self, other: Grouping) -> Grouping:
        """With keys that only serve to choose among crosses."""
        pairs = self.cell * len(other.keys) + other.cell
        return Grouping(self.factors + other.factors, *np.unique(pairs, return_inverse=True))

    def sum_cells(self, values: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(self.cell, row, len(self.keys)) for row in values])

    def fit_prior(self, residuals: Residuals) -> tuple[float, Grouping]:
        """The fraction of variance that it explains, leaving one row out; and it with its prior.

        That prior is the variance within cells over the variance between them.
        """
        row_count, cell_count = len(self.cell), len(self.keys)
        counts, sums = np.bincount(self.cell), self.sum_cells(residuals)
        total, between = (residuals**2).sum(), (sums**2 / counts).sum()
        within = (total - between) / max(row_count - cell_count, 1)
        effect_variance = (between - cell_count * within) / row_count
        if not 1 < cell_count < 0.9 * row_count or effect_variance <= 0:
            return 0.0, self._replace(prior=100.0)
        prior = float(np.clip(within / effect_variance, 0.3, 1000))
        predictions = (sums[:, self.cell] - residuals) / (counts[self.cell] - 1 + prior)
        return 1 - ((residuals - predictions) ** 2).sum() / total, self._replace(prior=prior)


def add_target_statistics(
    family: Family, source: Source, encoder: Encoder
) -> tuple[Source, Encoder]:
    """The source with cross-fitted statistics in its rows, and the encoder with those of all rows.

    An encoder keeps the statistics that it has if they come from more rows. Training never sees
    them, since they may hold these rows' targets.
    """

    def add_effects(rows: Rows[UnscaledInputs]) -> Rows[UnscaledInputs]:
        effects = fitted.encode(encoder.standardize(rows.x), rows.group % CROSS_FIT_FOLD_COUNT)
        return rows._replace(x=rows.x._replace(effects=effects))

    rows = source.common_rows
    fitted = _fit_target_encoder(family, rows.replace_inputs(encoder.standardize(rows.x)), encoder)
    candidates = filter(None, (encoder.target_encoder, fitted.drop_folds()))
    largest = max(candidates, key=lambda candidate: candidate.row_count)
    return source.map_rows(add_effects), dataclasses.replace(encoder, target_encoder=largest)


def _backfit_effects(
    groupings: list[Grouping], responses: Residuals, weights: np.ndarray
) -> tuple[list[np.ndarray], Residuals]:
    """Each grouping's effects by cell, net of the others', and the residuals of them all."""
    residuals = responses.copy()
    effects = [np.zeros((len(responses), len(grouping.keys))) for grouping in groupings]
    sizes = [grouping.sum_cells(weights[None]) for grouping in groupings]
    for _ in range(BACKFIT_SWEEP_COUNT):
        for grouping, effect, size in zip(groupings, effects, sizes, strict=True):
            gradient = grouping.sum_cells(residuals * weights) - grouping.prior * effect
            effect += (update := gradient / (size + grouping.prior))
            residuals -= update[:, grouping.cell]
    return effects, residuals


def _fit_target_encoder(family: Family, rows: Rows[Inputs], encoder: Encoder) -> TargetEncoder:
    """The rows of a group share a fold, so none sees another's target.

    An encoder that has crosses already keeps them.
    """
    matrix, responses = stack_inputs(rows.x), compute_responses(family, rows.y).T
    first_code = matrix.shape[1] - len(encoder.text_columns)
    large_columns = [
        index
        for index, column in enumerate(encoder.text_columns, first_code)
        if len(column.levels) > COMMON_LEVEL_COUNT
    ]
    # Groups are numbered at random, so this is a random sample of whole groups.
    sample_size = min(MAX_SELECTION_ROWS, MAX_SELECTION_VALUES // matrix.shape[1])
    sample = rows.group.argsort(stable=True)[:sample_size]
    selection = _select_groupings(
        matrix[sample], responses[:, sample], first_code, large_columns, encoder.target_encoder
    )
    direct, encoded = (
        [Grouping.from_factors(g.factors, matrix, g.prior) for g in s] for s in selection
    )

    weights = rows.weights / rows.weights.mean()
    main_effects = _backfit_effects(direct + encoded[: len(large_columns)], responses, weights)[0]
    for grouping, effect in zip(direct, main_effects, strict=False):
        responses = responses - effect[:, grouping.cell]
    versions = [
        _compute_statistics(
            encoded, responses, weights * (rows.group % CROSS_FIT_FOLD_COUNT != fold)
        )
        for fold in range(CROSS_FIT_FOLD_COUNT + 1)
    ]
    crosses = [
        FeatureCross(grouping.factors, grouping.keys, np.stack(statistics))
        for grouping, *statistics in zip(encoded, *versions, strict=True)
    ]
    # From a category's indicator and its statistic without one fold, a network could infer that
    # fold's targets, the validation rows' too. So a category has one or the other.
    for column, grouping, cross in zip(large_columns, encoded, crosses, strict=False):
        indicated_codes = [MISSING, *encoder.common_codes[column - first_code]]
        cross.statistics[
            :, np.unique(grouping.cell[np.isin(matrix[:, column], indicated_codes)]), :-1
        ] = 0
    return TargetEncoder(crosses, (len(large_columns) + MAX_CROSS_COUNT, len(responses) + 1))


def _compute_statistics(
    groupings: list[Grouping], responses: Residuals, weights: np.ndarray
) -> list[np.ndarray]:
    effects = _backfit_effects(groupings, responses, weights)[0]
    counts = [grouping.sum_cells((weights > 0)[None]) for grouping in groupings]
    return [
        np.vstack([effect, np.log1p(count)], dtype=np.float32).T
        for effect, count in zip(effects, counts, strict=True)
    ]


def _bin_column(matrix: np.ndarray, column: int) -> Factor:
    values = matrix[~np.isnan(matrix[:, column]), column]
    edges = np.unique(values)
    if len(edges) > BIN_COUNT:
        edges = np.unique(np.quantile(values, np.arange(1, BIN_COUNT) / BIN_COUNT, method="lower"))
    return Factor(column, edges.tolist())


def _select_groupings(
    matrix: np.ndarray,
    responses: Residuals,
    first_code: int,
    large_columns: list[int],
    previous: TargetEncoder | None,
) -> tuple[list[Grouping], list[Grouping]]:
    """The columns that a network learns well by itself, and the groupings that get statistics."""
    factors = [
        _bin_column(matrix, c) if c < first_code else Factor(c) for c in range(matrix.shape[1])
    ]
    singles = [Grouping.from_factors([factor], matrix).fit_prior(responses) for factor in factors]
    strongest = np.argsort([-gain for gain, _ in singles], stable=True).tolist()
    direct = [column for column in strongest if column not in large_columns][:MAX_MAIN_EFFECTS]
    mains, ones = [singles[column][1] for column in (*direct, *large_columns)], np.ones(len(matrix))

    effects, residuals = _backfit_effects(mains, responses, ones)
    scored = [g.fit_prior(residuals + e[:, g.cell]) for g, e in zip(mains, effects, strict=True)]
    mains = [grouping for _, grouping in scored]
    residuals = _backfit_effects(mains, responses, ones)[1]
    if previous is not None:
        kept = [
            Grouping.from_factors(c.factors, matrix) for c in previous.crosses[len(large_columns) :]
        ]
        crosses = [grouping.fit_prior(residuals)[1] for grouping in kept]
    elif len(matrix) < MIN_CROSS_ROWS:
        crosses = []
    else:
        crossed = [g for _, g in sorted(scored, key=lambda pair: -pair[0])[:MAX_CROSSED_COLUMNS]]
        # A number with many repeated values may be a label, as a date or a price can be.
        numbers = [g.factors[0].column for g in crossed if g.factors[0].edges is not None]
        unbinned = [Grouping.from_factors([Factor(column)], matrix) for column in numbers]
        unbinned = [g for g in unbinned if 2 * BIN_COUNT < len(g.keys) < len(matrix) / 4]
        crosses = _select_crosses(unbinned, crossed + unbinned, residuals)
    return mains[: len(direct)], mains[len(direct) :] + crosses


def _select_crosses(
    singles: list[Grouping], factors: list[Grouping], residuals: Residuals
) -> list[Grouping]:
    """A greedy search. Each cross that is selected gives candidates with one factor more."""
    row_count = residuals.shape[1]
    candidates = singles + [a.cross_with(b) for a, b in combinations(factors, 2)]
    selected: list[Grouping] = []
    while candidates and len(selected) < MAX_CROSS_COUNT:
        ranked = sorted((c.fit_prior(residuals) for c in candidates), key=lambda pair: -pair[0])
        gain, best = ranked[0]
        if gain < max(0.002, 12 / row_count):
            break
        selected.append(best)
        residuals = _backfit_effects([best], residuals, np.ones(row_count))[1]
        candidates = [grouping for _, grouping in ranked[1 : 2 * MAX_CROSS_COUNT]]
        candidates += [best.cross_with(f) for f in factors if f.factors[0] not in best.factors]
    return selected
