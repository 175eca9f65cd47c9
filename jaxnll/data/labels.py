"""Labels: their spellings, their levels and their integer codes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jaxnll.data.kinds import get_kind, is_missing

# How text files spell a missing value. Among labels, "none" or "-" can be a real one.
MISSING_LABELS = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n")
MISSING_VALUES = (*MISSING_LABELS, "none", "nil", "nat", "missing", "-", "--", "–", "—", "?", ".")
BOOLEANS = {"true": 1, "yes": 1, "false": 0, "no": 0}
# A second spelling of a label is a level from this many rows, or this fraction of the first's.
MIN_VARIANT_ROWS, MIN_VARIANT_FRACTION = 20, 0.25
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def normalize_text(text: str) -> str:
    """A name or label with its spacing, letter case and Unicode form normalised."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def is_number(label: str) -> bool:
    return bool(NUMBER.fullmatch(label))


def format_labels(values: Iterable[object]) -> np.ndarray:
    return np.array([format_label(value) for value in values], object)


def format_label(value: object) -> str:
    """A whole number loses its ".0", so that a code is one label however it was stored."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def as_text(values: np.ndarray) -> np.ndarray:
    """Labels for any column."""
    if get_kind(values) == "text":
        return values
    distinct, index = np.unique(values, return_inverse=True)
    return np.where(is_missing(values), "", format_labels(distinct)[index])


def parse_number_labels(labels: np.ndarray) -> np.ndarray | None:
    """The numbers that labels spell, with true and false as 1 and 0; None if one is a word."""
    numbers = {"": np.nan}
    for label in set(labels.ravel()) - {""}:
        if not (is_number(label) or label.lower() in BOOLEANS):
            return None
        numbers[label] = float(BOOLEANS.get(label.lower(), label))
    return np.array([numbers[label] for label in labels.ravel()], float).reshape(labels.shape)


def infer_levels(values: np.ndarray) -> list[str]:
    """The sorted categories of training labels. A rare "graz" among many "Graz" is not one."""
    return infer_levels_from_counts(Counter(values[values != ""]))


def infer_levels_from_counts(counts: Counter[str]) -> list[str]:
    """`infer_levels`, from each label's row count."""
    max_counts: dict[str, int] = {}
    levels = []
    for label, count in counts.most_common():
        key = normalize_text(label)
        if key not in max_counts:
            max_counts[key] = count
        elif key in BOOLEANS or (
            count < MIN_VARIANT_ROWS and count <= MIN_VARIANT_FRACTION * max_counts[key]
        ):
            continue
        levels.append(label)
    return sorted(levels)


def normalize_value(label: str) -> str:
    """What two spellings of a label share: "TRUE", "1" and "01" all give "1"."""
    key = normalize_text(label)
    if key in BOOLEANS:
        return str(BOOLEANS[key])
    return key.lstrip("0") or "0" if key.isdigit() else key


def encode_labels(values: np.ndarray, levels: Sequence[str]) -> np.ndarray:
    """Each value's index in `levels`, or -1. Spelling variants of a level match it."""
    labels = as_text(values).ravel()
    indices = {level: index for index, level in enumerate(levels)}
    for normalize in (normalize_text, normalize_value):
        if unmatched := set(labels).difference(indices, [""]):
            normalized = {normalize(levels[index]): index for index in reversed(range(len(levels)))}
            indices |= {
                label: normalized[key]
                for label in unmatched
                if (key := normalize(label)) in normalized
            }
    codes = np.fromiter((indices.get(label, -1) for label in labels), int, len(labels))
    return codes.reshape(values.shape)


def count_spelling_variants(values: np.ndarray, levels: Sequence[str]) -> int:
    """How many labels count as a level that is spelled in another way."""
    if get_kind(values) != "text" or not len(levels):
        return 0
    codes = encode_labels(values, levels)
    return int(((codes >= 0) & (np.array(levels, object)[codes] != values)).sum())
