"""Resolving which columns of a table are features, ids and categories."""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np

from jaxnll.cli.config import Config
from jaxnll.cli.targets import RunTargets
from jaxnll.data.columns import find_column
from jaxnll.data.files.arrays import AnyTable
from jaxnll.data.files.table import COLUMNS_PER_QUERY, Chunk
from jaxnll.data.identifiers import find_identifiers, is_code_column, is_named_id
from jaxnll.warnings import IdentifierColumnWarning


def resolve_features(
    table: AnyTable, config: Config, chunk: Chunk | None
) -> tuple[Config, list[str]]:
    """The config with its features, ids and categories inferred from `chunk`, and any notes."""

    def find_columns(names: Iterable[str | None]) -> list[str]:
        return [find_column(name, table.names) for name in names if name]

    data, split, targets, notes = config.data, config.split, RunTargets(config.targets), []
    target_names, ids = find_columns(targets.kinds), find_columns(data.ids or ())
    # Under a split by time a group is a series, which is also a feature.
    series = find_columns([split.group]) if split.time else []
    categorical = list(dict.fromkeys(find_columns(data.categorical) + series))
    if data.features is not None:
        features = find_columns(data.features)
        for name in set(features) & set(target_names) - set(find_columns(targets.known_kinds)):
            raise ValueError(
                f"Column {name!r} is part of a target, so it cannot be a feature. Remove it from "
                "data.features."
            )
    else:
        group = None if series else split.group
        excluded = {*target_names, *ids, *find_columns([*data.ignore, data.weights, group])}
        features = [name for name in table.names if name not in excluded]
        keep, codes = [*categorical, *find_columns([split.time])], list[str]()
        # Arrays of rank 2 or more reach the network as they are, and so do the columns beside them.
        examined = [] if any(map(table.get_shape, features)) else features
        columns = _iterate_columns(table, examined, keep, chunk, codes)
        inferred_ids = find_identifiers(columns, keep, indexes_only=data.ids is not None)
        ids += inferred_ids
        categorical += [name for name in codes if name not in ids]
        features = [name for name in features if name not in ids]
        hint = "To use it, list it in data.features."
        notes = [str(IdentifierColumnWarning([name], hint)) for name in inferred_ids]
    if not features:
        raise ValueError(f"No column of {table.path} is left as a feature. It has {table.names}.")
    changes = {"data.features": features, "data.ids": ids, "data.categorical": categorical}
    return config.apply_overrides(changes), notes


def _iterate_columns(
    table: AnyTable, names: list[str], as_text: list[str], chunk: Chunk | None, codes: list[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each column. Category codes are read as text, and their names appended to `codes`."""
    for batch in batched(names, COLUMNS_PER_QUERY, strict=False):
        kinds = {n: "text" if n in as_text or _is_mixed_id(table, n) else None for n in batch}
        for name, values in table.read(kinds, chunk).items():
            if name not in as_text and (kinds[name] or is_code_column(name, values)):
                codes.append(name)
                # Long ids would merge as floats.
                values = table.read({name: "text"}, chunk)[name]
            yield name, values


def _is_mixed_id(table: AnyTable, name: str) -> bool:
    """Whether a column has ids such as 1041 and C1042, which among numbers would be an error."""
    try:
        table.get_kind(name)
    except ValueError:
        if not is_named_id(name):
            raise
        return True
    return False
