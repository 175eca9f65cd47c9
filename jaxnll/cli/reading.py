"""Reading a table's features and targets as a config describes them."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnll.checks import Keywords
from jaxnll.cli.config import Config, DataSection
from jaxnll.cli.targets import RunTargets
from jaxnll.data.files.arrays import AnyTable, open_batches, read_npz
from jaxnll.data.files.cells import Conventions
from jaxnll.data.files.table import Chunk, Kinds, open_table
from jaxnll.data.kinds import check_rows
from jaxnll.imports import check_signature, import_object, report_user_errors
from jaxnll.training.rows import Rows, check_weights


@contextmanager
def open_data(data: DataSection, conventions: Conventions | None = None) -> Iterator[AnyTable]:
    """The table, .npz file or loader that `data` names."""
    if data.path is None:
        path, arguments = data.loader or "", data.arguments or {}
        check_signature(path, loader := import_object(path), **arguments)
        with report_user_errors(f"data.loader {path!r}"):
            result = loader(**arguments)
        with open_batches(path, result) as arrays:
            yield arrays
    elif data.path.suffix.lower() == ".npz":
        yield read_npz(data.path)
    else:
        with open_table(data.path, conventions or data.conventions) as table:
            yield table


def read_features(table: AnyTable, kinds: Kinds, chunk: Chunk | None) -> PyTree[np.ndarray]:
    """The features by name, with times on their local clock. A single array is not in a dict."""
    x = table.read({name: kind for name, kind in kinds.items() if kind != "date"}, chunk)
    if "array" in kinds.values():
        return x if len(x) > 1 else x.popitem()[1]
    x = {name: x[name] if name in x else table.read_local_times(name, chunk) for name in kinds}
    for name, values in x.items():
        if values.dtype.kind == "f":
            hint = "Replace it, or empty the cell"
            check_rows(name, values, np.isinf(values), table.get_first_row(chunk), hint)
    return x


def read_rows(table: AnyTable, config: Config, kinds: Kinds, chunk: Chunk | None = None) -> Rows:
    """Checked rows, whose `x` is not yet encoded and whose `position` is the row's number."""
    targets, first_row = RunTargets(config.targets), table.get_first_row(chunk)
    columns = table.read(targets.kinds, chunk)
    y = targets.encode_values(columns, first_row)
    position = first_row + np.arange(len(jax.tree.leaves(y)[0]))
    weights = np.ones(len(position))
    if name := config.data.weights:
        weights = table.read({name: "number"}, chunk)[name]
        check_weights(weights, f"The weights in column {name!r}", first_row)
    x = read_features(table, kinds, chunk)
    return Rows(x, y, weights, targets.encode_known(columns, first_row), position=position)


def list_reading_notes(table: AnyTable, config: Config, kinds: Kinds) -> list[str]:
    """What was skipped, merged or found missing among the features and targets."""
    targets = RunTargets(config.targets)
    return table.list_notes({**kinds, **targets.kinds}) + targets.list_notes(table)


def to_fit_arguments(rows: Rows) -> Keywords:
    """The keyword arguments that pass `rows` to `fit`, `cross_validate` or `explain`."""
    return {"x": rows.x, "y": rows.y, "weights": rows.weights, "known": rows.known}
