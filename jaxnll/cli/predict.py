"""`jaxnll predict`: a saved run's predictions as CSV."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TextIO

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxnll.cli.fitting import count_unexpected_values
from jaxnll.cli.reading import open_data, read_features
from jaxnll.cli.saved_run import SavedRun
from jaxnll.data.files.arrays import AnyTable
from jaxnll.data.identifiers import is_named_id
from jaxnll.data.kinds import Columns
from jaxnll.data.labels import normalize_text
from jaxnll.data.target_columns import TargetColumns
from jaxnll.data.targets import takes_classes
from jaxnll.evaluation.conformity import conformal_interval
from jaxnll.evaluation.scores import compute_class_probs
from jaxnll.families.distribution import Distribution
from jaxnll.inference.chunked import evaluate_in_chunks
from jaxnll.inference.ensembles import mix_ensemble
from jaxnll.inference.row_scores import get_marginals

CHUNK_VALUE_COUNT = 2**20
# These parameters would fill dozens of columns, and say less than the quantiles do.
OMITTED_PARAMETERS = ("widths", "heights")


def _get_conformity_scores(run: SavedRun) -> dict[str, list[float]]:
    """The saved scores of each target that has quantiles, or an error if one has none."""
    saved = run.model.extras.get("conformity", {})
    families = {name: spec.parsed for name, spec in run.config.targets.items() if spec.parsed}
    numbers = [name for name, family in families.items() if not takes_classes(family)]
    for name in numbers or families:
        if name not in numbers or not families[name].target.is_scalar:
            raise ValueError(
                f"Conformal intervals need a target of single, uncensored numbers, and {name!r} "
                f"has the family {families[name]}. Leave out --conformal."
            )
        if name not in saved:
            raise ValueError(
                "This run kept no test rows to calibrate conformal intervals on. Fit it again, "
                "with some test rows or with --folds."
            )
    return saved


def _list_copied_columns(run: SavedRun, table: AnyTable) -> list[str]:
    """The columns that identify the rows."""
    data, split = run.config.data, run.config.split
    ids = [name for name, kind in run.kinds.items() if is_named_id(name) and kind != "array"]
    names = (*(data.ids or ()), *ids, split.time, split.group)
    present = set(map(normalize_text, table.names))
    return [name for name in names if name and normalize_text(name) in present]


def predict_file(
    run: SavedRun, levels: list[float], conformal: bool, keep: list[str], file: TextIO
) -> tuple[int, list[str]]:
    """Write a row of predictions for each row of the file. Returns the row count, and notes."""
    model, targets, data = run.model, run.targets, run.config.data
    writer = csv.writer(file, lineterminator="\n")
    unexpected: defaultdict[type, Counter[str]] = defaultdict(Counter)
    conformity = _get_conformity_scores(run) if conformal else {}
    width = max(len(run.kinds), model.members * model.family.num_outputs)
    with open_data(data, run.conventions) as table:
        notes = table.list_notes(run.kinds)
        if conformal and (run.config.split.refit or run.config.split.folds):
            notes.append(
                "The conformal intervals were calibrated on the models that were tested, so for "
                "this one, fitted to all rows, their level is approximate."
            )
        copied = dict.fromkeys([*_list_copied_columns(run, table), *keep], "verbatim")
        for index, chunk in enumerate(
            table.list_chunks(2 ** int(np.log2(CHUNK_VALUE_COUNT // width + 1)))
        ):
            x = read_features(table, run.kinds, chunk)
            known = targets.encode_known(
                table.read(targets.known_kinds, chunk), table.get_first_row(chunk)
            )
            columns = list(table.read(copied, chunk).items())
            mixture, parameters = _compute_mixture_and_parameters(
                model.predict_members(x, known=known)
            )
            for name, dist in targets.split_prediction(mixture).items():
                spec = targets.specs[name]
                columns += _compute_prediction_columns(
                    name, spec, dist, levels, conformity.get(name)
                ).items()
                if not takes_classes(dist.family):
                    columns += _build_parameter_columns(
                        name, spec, targets.split(parameters)[name]
                    ).items()
            if not index:
                writer.writerow(escape_csv_formula(name) for name, _ in columns)
            writer.writerows(zip(*(format_cells(values) for _, values in columns), strict=True))
            for warning, counts in count_unexpected_values(model, x).items():
                unexpected[warning].update(counts)
    return table.row_count, [
        *notes,
        *(str(warning(counts)) for warning, counts in unexpected.items()),
    ]


def escape_csv_formula(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    is_formula = text.startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[-+]?[\d.]+", text)
    return f"'{text}" if is_formula else text


def format_cells(values: np.ndarray) -> Iterable[str]:
    """CSV cells, in which numbers have exactly their float32 digits."""
    if values.dtype.kind == "O":
        return map(escape_csv_formula, values)
    numbers = values.astype(np.float32)
    cells = numbers.astype(np.dtypes.StringDType())
    # NumPy's shortest form would write 1700001024 as 1.700001e+09.
    is_integer = (numbers == np.floor(numbers)) & (np.abs(numbers) < 1e16)
    cells[is_integer] = numbers[is_integer].astype(np.int64)
    return cells.tolist()


def _compute_quantile_at_first_level(dist: Distribution, levels: Array) -> Array:
    return dist.quantile(levels[0])


def _compute_quantile(
    dist: Distribution, level: float, scores: list[float] | None = None
) -> np.ndarray:
    """With conformity scores, the matching end of a central conformal interval."""
    if scores is None or level == 0.5:
        return evaluate_in_chunks(
            _compute_quantile_at_first_level, dist, np.full(dist.shape, level)
        )
    low, high = conformal_interval(dist, scores, round(abs(2 * level - 1), 12))
    return low if level < 0.5 else high


def _compute_prediction_columns(
    name: str,
    spec: TargetColumns,
    dist: Distribution,
    levels: list[float],
    scores: list[float] | None,
) -> Columns:
    kind, offers = dist.family.target.kind, dist.family.offers
    labels = np.array([*(spec.classes or ()), ""], object)
    if kind == "ranking":
        ranks = enumerate(evaluate_in_chunks(Distribution.mode, dist).T, 1)
        return {f"{name}_place_{rank}": labels[items] for rank, items in ranks}
    results = {}
    if kind == "class":
        probs = compute_class_probs(evaluate_in_chunks(get_marginals, dist))
        results = {"predicted": labels[probs.argmax(-1)]} if spec.classes else {}
        results |= {
            f"p_{label}": probs[..., i]
            for i, label in enumerate(spec.classes or range(probs.shape[-1]))
        }
    else:
        if "mean" in offers:
            results["mean"] = evaluate_in_chunks(Distribution.mean, dist)
        if "cdf" in offers:
            results["median"] = _compute_quantile(dist, 0.5)
            results |= {
                f"q{100 * level:g}": _compute_quantile(dist, level, scores) for level in levels
            }
    if spec.degrees:
        results = {key: np.degrees(value) % 360 for key, value in results.items()}
    # An output of several columns gets each one's results under that column's name.
    prefixes = spec.columns if any(value.ndim > 1 for value in results.values()) else [name]
    if spec.shape:
        prefixes = ["_".join([name, *map(str, index)]) for index in np.ndindex(*spec.shape)]
    return {
        f"{prefix}_{key}": value.reshape(len(value), -1)[:, i]
        for i, prefix in enumerate(prefixes)
        for key, value in results.items()
    }


def _summarize_members(by_row: Distribution) -> tuple[Distribution, PyTree[Array]]:
    members = jax.tree.map(lambda raw: raw.swapaxes(0, 1), by_row)
    typical = members.raw.mean(0)
    if any(output.parameter == "weights" for output in members.family.outputs):
        # Members number a mixture's components differently, so their average describes none.
        nearest = ((members.raw - typical[None]) ** 2).sum(-1, keepdims=True).argmin(0)
        typical = jnp.take_along_axis(members.raw, nearest[None], 0)[0]
    return mix_ensemble(members), Distribution(members.family, typical).params


def _compute_mixture_and_parameters(
    members: Distribution,
) -> tuple[Distribution, PyTree[np.ndarray]]:
    """The ensemble's prediction, and the parameters of a typical member."""
    by_row = jax.tree.map(lambda raw: np.asarray(raw).swapaxes(0, 1), members)
    return evaluate_in_chunks(_summarize_members, by_row)


def _build_parameter_columns(
    name: str, spec: TargetColumns, parameters: PyTree[np.ndarray]
) -> Columns:
    columns = {}
    for path, values in jax.tree.leaves_with_path(parameters):
        key = jax.tree_util.keystr(path, simple=True, separator="_")
        if key.endswith(OMITTED_PARAMETERS):
            continue
        values = np.degrees(values) % 360 if spec.degrees and key.endswith("loc") else values
        for index in np.ndindex(values.shape[1:]):
            columns["_".join([name, "param", key, *map(str, index)])] = values[:, *index]
    return columns
