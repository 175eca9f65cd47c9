"""Run the experiments on the theory: each prints its numbers, checks its claims and draws a figure.

python -m experiments [TOPIC ...] [--out DIR] [--small]
"""

import argparse
import tomllib
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import matplotlib
from matplotlib.figure import Figure

CONFIGS = Path(__file__).parents[1] / "configs/theory"
TOPICS = sorted(path.stem for path in CONFIGS.glob("*.toml"))
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
    "axes.titlesize": 10,
}


def run(topic, out, small=False):
    settings = tomllib.loads((CONFIGS / f"{topic}.toml").read_text())
    smaller = settings.pop("small", {})
    module = import_module(f"experiments.theory.{topic}")
    print(f"\n{topic}: {module.__doc__}")
    with matplotlib.rc_context(STYLE):
        figure = Figure((10, 3.3), layout="constrained")
        numbers = module.run(SimpleNamespace(**settings | (smaller if small else {})), figure)
        out.mkdir(parents=True, exist_ok=True)
        figure.savefig(out / f"{topic}.png", dpi=100)
    for name, value in numbers.items():
        print(f"  {name}: {value}")
    return numbers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("topics", nargs="*", help=", ".join(TOPICS))
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--small", action="store_true", help="less data and fewer steps")
    options = parser.parse_args()
    for name in options.topics or TOPICS:
        run(name, options.out, options.small)
