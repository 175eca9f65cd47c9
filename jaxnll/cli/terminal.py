"""Terminal output. Results go to standard output, and messages to standard error."""

import sys
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from jaxnll.checks import Json
from jaxnll.warnings import UnseenCategoryWarning

# Each row maps column names to values.
TableRows = list[Json]
UNLIMITED_WIDTH = 10_000
_SCORE_LABELS = {
    "crps": "CRPS",
    "coverage_90": "90% covers",
    "accuracy": "accuracy",
    "concordance": "concordance",
}


def _escape_control_characters(text: str) -> str:
    return "".join(
        char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text
    )


def log_message(text: str) -> None:
    print(_escape_control_characters(text), file=sys.stderr)


def log_messages(texts: Iterable[str]) -> None:
    for text in texts:
        log_message(text)


def _format_cell(value: object) -> Text:
    if not isinstance(value, float):
        return Text(_escape_control_characters(str(value)))
    return Text(f"{value:.3g}" if 0 < abs(value) < 1e-3 else f"{value:.4f}")


def print_table(rows: TableRows) -> None:
    """Print a table to standard output, with text aligned left and numbers right."""

    def build_column(name: str) -> Column:
        is_number = any(isinstance(row.get(name), int | float) for row in rows)
        return Column(_format_cell(name), justify="right" if is_number else "left", overflow="fold")

    names = list(dict.fromkeys(name for row in rows for name in row))
    is_terminal = sys.stdout.isatty()
    table = Table(
        *map(build_column, names), box=box.SIMPLE_HEAD if is_terminal else None, pad_edge=False
    )
    for row in rows:
        table.add_row(*(_format_cell(row.get(name, "")) for name in names))
    Console(width=None if is_terminal else UNLIMITED_WIDTH).print(table)


def build_score_rows(metrics: Json) -> TableRows:
    """A row for each target and, if there are several, one for the joint NLL."""

    def build_row(name: str, family: str, scores: Json, baseline: Json) -> Json:
        return {
            "target": name,
            "family": family,
            "test NLL": scores["nll"],
            "±": scores["nll_se"],
            "baseline NLL": baseline["nll"],
            **{label: scores[key] for key, label in _SCORE_LABELS.items() if key in scores},
        }

    families = metrics["families"]
    if "test" not in metrics:
        return [{"target": name, "family": family} for name, family in families.items()]
    test, baseline = metrics["test"], metrics["baseline"]
    rows = [
        build_row(n, f, test["targets"][n], baseline["targets"][n]) for n, f in families.items()
    ]
    for row, name in zip(rows, families, strict=True):
        if last_value := metrics.get("last_value", {}).get(name):
            row["RMSE"] = test["targets"][name].get("rmse", "")
            row["last value's RMSE"] = last_value["rmse"]
    return rows + [build_row("(all)", "", test, baseline)] * (len(rows) > 1)


def build_importance_rows(importance: dict[str, dict[str, float]]) -> TableRows:
    return [
        {
            "column": name,
            "rise in NLL": round(increase["nll"], 4),
            "±": round(increase["nll_se"], 4),
        }
        for name, increase in importance.items()
    ]


def format_unseen_categories(counts: dict[str, int]) -> list[str]:
    """The message for the "unseen_categories" of a run's metrics, if there are any."""
    return [str(UnseenCategoryWarning(counts))] if counts else []
