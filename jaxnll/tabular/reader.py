"""From a user's table or array, and targets that may be labels, to a source of checked rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxnll.data.columns import check_same_index, find_column, infer_features, is_table
from jaxnll.data.identifiers import split_identifiers
from jaxnll.data.kinds import Columns
from jaxnll.data.targets import Classes, as_numbers, encode_targets, learn_classes
from jaxnll.families.arrays import Data
from jaxnll.families.base import Family
from jaxnll.families.known import Known, merge_offset
from jaxnll.inference.batches import Batches, check_loader, iterate_epoch
from jaxnll.models.standardizer import Standardizer
from jaxnll.tabular.encoder import Encoder
from jaxnll.tabular.inputs import UnscaledInputs, convert_array
from jaxnll.training.rows import Rows, create_rows
from jaxnll.training.sources import Source, create_memory_source, create_streamed_source
from jaxnll.warnings import IdentifierColumnWarning, issue_warning


@dataclass(frozen=True)
class RowReader:
    """What turns a user's data into checked rows."""

    family: Family
    encoder: Any  # An `Encoder`, or for a pytree of arrays a `Standardizer`.
    classes: Classes

    def read_batch(
        self,
        x: Data,
        y: Data,
        weights: Data = None,
        offset: Data = None,
        known: Known | None = None,
        first_row: int = 0,
    ) -> Rows[UnscaledInputs]:
        check_same_index(x=x, y=y, weights=weights, offset=offset, known=known)
        inputs = self.encoder.encode_unscaled(self.encoder.convert_inputs(x))
        return self.attach_targets(inputs, y, weights, merge_offset(known, offset), first_row)

    def attach_targets(
        self,
        inputs: UnscaledInputs,
        y: Data,
        weights: Data,
        known: Known | None,
        first_row: int = 0,
        in_float32: bool = True,
    ) -> Rows[UnscaledInputs]:
        y = encode_targets(y, self.classes, first_row=first_row)
        weights = None if weights is None else as_numbers(weights, "weights")
        known = as_numbers(known, "known") if known else None
        return create_rows(self.family, inputs, y, weights, known, first_row, in_float32)

    def create_source(self, rows: Rows[UnscaledInputs], groups: Data, seed: int) -> TableSource:
        source = create_memory_source(rows, groups, seed, self.encoder.summarize_inputs)
        return TableSource(self, source)


@dataclass(frozen=True)
class TableSource:
    """A source of rows, and how they were read. `fit` takes one as its `x`."""

    reader: RowReader
    source: Source


def is_pytree(x: Data, y: Data) -> bool:
    """Whether `x` holds several arrays, and is neither a table nor a list of rows."""
    if isinstance(x, Mapping):
        return is_table(x) and any(
            isinstance(v, Mapping) or getattr(v, "ndim", 0) > 1 for v in x.values()
        )
    if type(x) not in (list, tuple):
        return not (x is None or hasattr(x, "shape") or jax.tree_util.all_leaves([x]))
    row_count = len(jax.tree.leaves(y, lambda part: not isinstance(part, Mapping))[0])
    is_array = (isinstance(v, Mapping) or getattr(v, "ndim", 0) for v in x)
    return 0 < len(x) != row_count and all(is_array)


def read_rows(
    family: Family,
    x: Data,
    y: Data,
    *,
    weights: Data = None,
    known: Known | None = None,
    classes: Classes = None,
    encoder: Encoder | Standardizer | None = None,
    exact: bool = False,
    keep: Iterable[str] = (),
) -> tuple[RowReader, Rows[UnscaledInputs]]:
    """Rows in memory, and how they were read. The encoding is inferred unless it is given.

    The columns in `keep` are never taken for ids. An `exact` fit uses every column, and scores
    its targets in float64.
    """
    check_same_index(x=x, y=y, weights=weights, known=known)
    columns: Data
    if not (encoder or exact) and is_pytree(x, y):
        encoder = Standardizer.infer(x)
    if encoder:
        columns = encoder.convert_inputs(x)
    else:
        columns, formats = infer_features(x) if is_table(x) else (convert_array(x), {})
        if is_table(x) and not (exact or isinstance(x, dict)):
            columns = _drop_identifiers(columns, keep)
        encoder = Encoder.infer(columns, formats)
    if isinstance(encoder, Encoder):
        encoder.check_spellings(columns)
    reader = RowReader(family, encoder, learn_classes(y, family, classes))
    inputs = encoder.encode_unscaled(columns)
    return reader, reader.attach_targets(inputs, y, weights, known, in_float32=not exact)


def _drop_identifiers(columns: Columns, keep: Iterable[str]) -> Columns:
    features, ids = split_identifiers(columns, [find_column(name, columns) for name in keep])
    if ids:
        issue_warning(IdentifierColumnWarning(ids, "To use every column, pass a dict of columns."))
    return features


def stream_batches(
    family: Family,
    batches: Batches,
    seed: int,
    encoder: Encoder | Standardizer | None = None,
    classes: Classes = None,
) -> TableSource:
    """Read the batches once, to check them and to draw the sample."""
    check_loader(batches)
    if (first := next(iterate_epoch(batches), None)) is None:
        raise ValueError("The source gave no batches.")
    if encoder is None and is_pytree(first["x"], first["y"]):
        encoder = Standardizer.infer(first["x"])
    if encoder is None and is_table(first["x"]):
        raise ValueError(
            "Batches must hold arrays: one batch cannot show all of a table's categories."
        )
    reader = RowReader(family, encoder or Encoder.infer(convert_array(first["x"]), {}), classes)
    source = create_streamed_source(
        batches, reader.read_batch, seed, reader.encoder.summarize_inputs
    )
    return TableSource(reader, source)
