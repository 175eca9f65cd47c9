"""Time jaxnll against its peers, write the tables as Markdown, and draw the chart.

python -m experiments.speed [SECTION ...] [--quick] [--seed 0] [--only Gamma] [--rows 4000]
"""

import argparse
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import jax

from experiments.markdown import print_table
from experiments.speed import libraries, losses
from experiments.speed.bandwidth import time_against_bandwidth
from experiments.speed.predictions import predictions
from experiments.speed.projection import time_projected_loss
from experiments.speed.timing import race, versus


def importing(options):
    commands = {name: [sys.executable, "-c", f"import {name}"] for name in ("jaxnll", "jax")}
    calls = {
        name: partial(subprocess.run, command, check=True) for name, command in commands.items()
    }
    yield versus("import", 1, race(calls, rounds=9))


SECTIONS = {
    "loss": losses.loss_and_gradient,
    "step": losses.training_step,
    "overheads": losses.overheads,
    "compile": losses.compilation,
    "predictions": predictions,
    "bandwidth": time_against_bandwidth,
    "vocabulary": time_projected_loss,
    "import": importing,
}
# Compiling dominates on a GPU or TPU, so by default it runs the sections with the fewest programs.
ACCELERATOR_SECTIONS = ["vocabulary", "bandwidth"]


def draw(rows, path):
    names = list(dict.fromkeys(row["what"] for row in rows))
    figure = libraries.figures.Figure((7.5, 1.4 + 0.26 * len(names)), layout="constrained")
    axes = figure.subplots()
    large = [row for row in rows if row["size"] >= losses.HEADLINE_ROWS]
    for label, marker, shown in [
        ("even size", "o", [row for row in large if row["size"] % 2 == 0]),
        ("odd size", "D", [row for row in large if row["size"] % 2]),
        (f"under {losses.HEADLINE_ROWS:,} rows", "|", [row for row in rows if row not in large]),
    ]:
        places = [names.index(row["what"]) for row in shown]
        if shown:
            axes.scatter([row["speed-up"] for row in shown], places, 26, marker=marker, label=label)
    axes.axvline(1, color="0.4", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(names)), names)
    axes.set(
        xlabel="speed-up of loss and gradient over the fastest peer", ylim=(len(names) - 0.5, -0.5)
    )
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper right", ncols=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def summary(rows):
    for group in losses.GROUPS:
        own = [row for row in rows if row["group"] == group and row["size"] >= losses.HEADLINE_ROWS]
        penalties = [row["over round size"] for row in own if row["size"] % 2]
        if own:
            slowest = min(own, key=lambda row: row["speed-up"])
            yield {
                f"group, {losses.HEADLINE_ROWS:,} rows and up": group,
                "geometric mean speed-up": geometric_mean(row["speed-up"] for row in own),
                "least": slowest["speed-up"],
                "for": slowest["what"],
                "odd over round size": geometric_mean(penalties) if penalties else "",
                "most": max(penalties, default=""),
            }


def write(path, heading, tables):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file, redirect_stdout(file):
        print(heading)
        for name, rows in tables.items():
            print(f"\n## {name}\n")
            print_table(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--quick", action="store_true", help="the loss alone, at two sizes each")
    parser.add_argument("--seed", type=int, default=0, help="picks the sizes")
    parser.add_argument("--only", default="", help="a group, or text in a family's name")
    parser.add_argument("--rows", type=int, nargs="*", help="sizes in place of the random ones")
    parser.add_argument("--output", type=Path, default=Path("results/speed.md"))
    parser.add_argument("--chart", type=Path, default=Path("results/speed.png"))
    options = parser.parse_args()
    heading = (
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, seed {options.seed}. "
        f"Peers not installed: {', '.join(libraries.ABSENT) or 'none'}."
    )
    print(heading)
    tables = {}
    default_sections = SECTIONS if jax.default_backend() == "cpu" else ACCELERATOR_SECTIONS
    for name in options.sections or (["loss"] if options.quick else default_sections):
        print(f"\n## {name}\n")
        tables[name] = print_table(SECTIONS[name](options))
        if name == "loss" and tables[name]:
            print("\n## summary\n")
            tables["summary"] = print_table(summary(tables[name]))
            if libraries.figures:
                draw(tables[name], options.chart)
        write(options.output, heading, tables)
    print(f"\nThe tables are in {options.output}.")


if __name__ == "__main__":
    main()
