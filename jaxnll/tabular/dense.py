"""Numbers and codes as one dense matrix, with an indicator for each category and missing value."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from jaxnll.networks.input_layer import Constants, InputLayer, add_jitter
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.inputs import FIRST_LEVEL, MISSING, Inputs

MAX_CATEGORY_COUNT, MAX_TERM_COUNT = 1_000, 10_000
NO_CODE = -1


class Term(NamedTuple):
    """One column of the matrix.

    Attributes:
        column: The table's column that it comes from.
        source: Its index among the numbers, their `missing` flags and the codes, concatenated.
        code: The value there that it indicates, or `NO_CODE` for a number.
        row_count: The training rows in which an indicator is 1.
    """

    name: str
    column: str
    source: int
    code: int = NO_CODE
    row_count: int = 0


def list_terms(encoder: Encoder) -> list[Term]:
    """The columns of a table's matrix, in order."""
    number_count, statistics = encoder.shape[0], encoder.statistics
    terms: list[Term] = []
    number_index = text_index = 0
    for column in encoder.columns or ():
        name, flag_name = column.name, f"{column.name} missing"
        if len(column.levels) > MAX_CATEGORY_COUNT:
            raise ValueError(
                f"Column {name!r} has {len(column.levels):,} categories, and the limit for "
                f"indicators is {MAX_CATEGORY_COUNT:,}. Leave it out, or group its rare values."
            )
        if column.kind == "text":
            source, counts = 2 * number_count + text_index, statistics.code_counts[text_index]
            levels = enumerate(column.levels, FIRST_LEVEL)
            terms += [Term(f"{name}={level}", name, source, c, counts[c]) for c, level in levels]
            flag = Term(flag_name, name, source, MISSING, counts[MISSING])
            text_index += 1
        else:
            terms += [Term(n, name, i) for i, n in enumerate(column.number_names, number_index)]
            missing_count = statistics.missing_counts[number_index]
            flag = Term(flag_name, name, number_count + number_index, 1, missing_count)
            number_index += len(column.number_names)
        terms += [flag] if column.has_missing else []
    if len(terms) > MAX_TERM_COUNT:
        raise ValueError(
            f"The columns encode to {len(terms):,} inputs, and the limit is {MAX_TERM_COUNT:,}. "
            "Leave out the columns with the most categories."
        )
    return terms


@dataclass(frozen=True)
class DenseInputLayer(InputLayer):
    """For any network but the default: a table as one matrix, and an array as it is."""

    def count_inputs(self, encoder: Encoder) -> int:
        return math.prod(encoder.shape) if encoder.columns is None else len(list_terms(encoder))

    def fit_constants(self, encoder: Encoder, sample: Inputs) -> Constants:
        if encoder.columns is None:
            return {}
        terms = list_terms(encoder)
        source, code, row_count = np.array([term[2:] for term in terms], np.int32).T
        fraction = row_count / encoder.statistics.row_count
        # A date's trend stops where training did: a network cannot extrapolate it.
        dates = {column.name for column in encoder.columns if column.kind == "date"}
        is_trend = np.array([term.name == term.column and term.name in dates for term in terms])
        limits = np.full((2, len(terms)), [[-np.inf], [np.inf]])
        limits[:, is_trend] = encoder.scale_extremes()[:, source[is_trend]]
        # An indicator that never varied in training is multiplied by 0, as such a number is.
        scale = np.where(code == NO_CODE, 1, 2 * ((fraction > 0) & (fraction < 1)))
        floats = {"centre": fraction, "scale": scale, "low": limits[0], "high": limits[1]}
        return {"source": source, "code": code} | {k: v.astype("f4") for k, v in floats.items()}

    def expand(
        self, constants: Constants, x: Inputs, jitter: ArrayLike | None, key: PRNGKeyArray | None
    ) -> Float[Array, "rows ..."]:
        values = jnp.asarray(x.numbers)
        if constants:
            row = {name: jnp.asarray(array)[None] for name, array in constants.items()}
            sources = jnp.concatenate(jax.tree.leaves(x), axis=1, dtype=values.dtype)
            values = jnp.take(sources, constants["source"], axis=1, mode="clip")
            values = jnp.where(row["code"] == NO_CODE, values, values == row["code"])
            values = (clip_inclusive(values, row["low"], row["high"]) - row["centre"]) * row[
                "scale"
            ]
        return add_jitter(values, jitter, key)


def clip_inclusive(values: Array, low: Array, high: Array) -> Array:
    """As `jnp.clip`, but with the whole gradient at the limits."""
    return jnp.where(values < low, low, jnp.where(values > high, high, values))
