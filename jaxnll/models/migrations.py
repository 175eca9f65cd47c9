"""From each released format to the next. They use none of the code that the formats describe."""

import re

import numpy as np

from jaxnll.checks import Json
from jaxnll.models.schema import Arrays

# An MLP's arrays that start at random, and so never end in this many zeros.
RANDOM_ARRAYS, ZERO_COUNT = ("params/network/kernel_", "state/waves/"), 8
CYCLE_DAYS = {"day": 1.0, "week": 7.0, "year": 365.2425}
NO_FORMAT = dict.fromkeys(("decimal", "unit", "date_format", "century_start")) | {
    "time_zone": "UTC"
}


def migrate_format_1(record: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Format 1 had no checksum, and a centre and a scale for each column of the dense matrix."""
    network = {"name": record["network"]}
    if not isinstance(record["network"], str):
        network = {"name": "MLP", "settings": record["network"]}
        for name, array in arrays.items():
            if (
                name.startswith(RANDOM_ARRAYS)
                and array.size
                and not array.ravel()[-ZERO_COUNT:].any()
            ):
                raise ValueError(f"{name} ends in zeros")
    old, row_count = record["encoder"], record["summary"]["rows"]
    encoder, constants = (_migrate_table if old["columns"] else _migrate_array)(old, row_count)
    # Its family's text could hold NumPy numbers, as in Categorical(np.int64(3)).
    family = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", record["family"])
    changes = {"family": family, "network": network, "encoder": encoder, "classes": None}
    return record | changes, arrays | {f"constants/{k}": v for k, v in constants.items()}


def _migrate_array(old: Json, row_count: int) -> tuple[Json, Arrays]:
    unknown = np.full(old["shape"][-1], np.nan)
    census = {"rows": row_count, "low": unknown, "high": unknown, "codes": []}
    census["gaps"] = np.zeros_like(unknown)
    scale = None if old["centre"] is None else old["scale"]
    statistics = {"fill": old["centre"], "centre": old["centre"], "scale": scale, "effects": None}
    return {"columns": None, "shape": old["shape"], "census": census} | statistics, {}


def _migrate_table(old: Json, row_count: int) -> tuple[Json, Arrays]:
    columns = [
        {key: column.get(key, []) for key in ("name", "kind", "gaps", "levels", "cycles")}
        for column in old["columns"]
    ]
    number_count = sum(1 + 2 * len(c["cycles"]) for c in columns if c["kind"] != "text")
    # For each column of the dense matrix: its source, and the code that it indicates or -1.
    terms: list[tuple[int, int]] = []
    fill: list[float] = []
    code_counts: list[np.ndarray] = []
    ranges, is_trend = [], []
    for column, saved in zip(columns, old["columns"], strict=True):
        if column["kind"] == "text":
            source = 2 * number_count + len(code_counts)
            terms += [(source, 2 + level) for level in range(len(column["levels"]))]
            terms += [(source, 0)] * column["gaps"]
            code_counts.append(np.zeros(2 + len(column["levels"]), int))
            continue
        angles = [2 * np.pi * saved["fill"] / CYCLE_DAYS[cycle] for cycle in column["cycles"]]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        terms += [(len(fill) + index, -1) for index in range(1 + len(waves))]
        terms += [(number_count + len(fill), 1)] * column["gaps"]
        fill += [saved["fill"], *waves]
        ranges += [saved.get("range", [np.nan] * 2)] + [[np.nan] * 2] * len(waves)
        is_trend += [column["kind"] == "date"] + [False] * len(waves)

    centre, scale, gaps = np.array(old["centre"]), np.array(old["scale"]), np.zeros(number_count)
    # The centre of an indicator is the fraction of the rows that have it.
    for (source, code), count in zip(terms, np.round(centre * row_count), strict=True):
        if source >= 2 * number_count:
            code_counts[source - 2 * number_count][code] = max(count, code != 0)
        elif source >= number_count:
            gaps[source - number_count] = count
    sources, codes = np.array(terms, np.int32).T
    is_number, extremes = codes == -1, np.reshape(ranges, (-1, 2)).T
    limits = np.full((2, len(terms)), [[-np.inf], [np.inf]])
    trend_limits = np.nan_to_num((extremes - centre[is_number]) * scale[is_number])
    limits[:, is_number] = np.where(is_trend, trend_limits, limits[:, is_number])
    floats = {"low": limits[0], "high": limits[1]}
    floats |= {"centre": np.where(is_number, 0, centre), "scale": np.where(is_number, 1, scale)}
    census = {"rows": row_count, "low": extremes[0], "high": extremes[1], "gaps": gaps}
    encoder = {
        "columns": columns,
        "shape": [number_count],
        "census": census | {"codes": code_counts},
    }
    encoder |= {
        "fill": fill,
        "centre": centre[is_number],
        "scale": scale[is_number],
        "effects": None,
    }
    return encoder, {"source": sources, "code": codes} | {
        k: v.astype("f4") for k, v in floats.items()
    }


def migrate_format_2(record: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Format 2 held the sum of both corrections, and no format for a column: its clock was UTC."""
    summary, encoder, arrays = record["summary"], record["encoder"], dict(arrays)
    arrays["variance_correction"] = arrays.pop("narrowing")
    arrays["mean_correction"] = np.zeros_like(arrays["variance_correction"])
    columns = encoder["columns"] and [
        column | {"format": NO_FORMAT} for column in encoder["columns"]
    ]
    changes = {key: summary["recipe"][key] for key in ("members", "mixed_precision")}
    changes |= {"offset": summary["offset"], "network": record["network"] | {"kind": "module"}}
    changes["encoder"] = encoder | {"kind": "table", "columns": columns}
    return record | changes, arrays


MIGRATIONS = {1: migrate_format_1, 2: migrate_format_2}
