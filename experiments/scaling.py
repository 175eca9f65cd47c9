"""Time and peak memory as the data grows, through the command line and through `fit`.

python -m experiments.scaling [tables] [repeats] [streaming] [calls] [families]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np

from experiments.markdown import print_table

CONFIGS = Path(__file__).parents[1] / "configs"


def write_table(path, rows):
    """Eight numbers, a category and a target, sorted by the first so that shuffling matters."""
    numbers = ", ".join(f"round(random(), 4) AS x{i}" for i in range(1, 8))
    query = f"""SELECT *, round(sin(6 * x0) + x1 * x2
            + (0.1 + x3 / 4) * (random() + random() + random() - 1.5), 4) AS y
        FROM (SELECT range / {rows} AS x0, {numbers}, 'k' || (hash(range) % 5) AS kind
            FROM range({rows}))"""
    duckdb.sql(f"SELECT setseed(0); COPY ({query}) TO '{path}'")
    return path


def command(*arguments, cache=None):
    """Seconds, peak megabytes and standard output of one `jaxnll` command, compiling included."""
    start, line = time.perf_counter(), [sys.executable, "-m", "jaxnll", *map(str, arguments)]
    setting = {"XDG_CACHE_HOME": str(cache)} if cache else {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, text=True, env=os.environ | setting
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, line)
    return {"seconds": time.perf_counter() - start, "peak MB": usage.ru_maxrss // 1024}, output


def tables(folder):
    for rows in (1_000, 1_000_000):
        path, run = write_table(folder / f"{rows}.csv", rows), folder / f"run{rows}"
        commands = {
            "fit": [path, "--target=y", "--family=normal", "--out", run],
            "predict": [run, path, "--out", run / "out.csv"],
            "evaluate": [run, path],
            "explain": [run, path],
        }
        for name, arguments in commands.items():
            yield {"command": name, "rows": rows} | command(name, *arguments)[0]


def repeats(folder):
    """Each command with an empty cache and again, and then on another table of the same width."""
    seconds = {}
    for number, (label, rows) in enumerate({"first": 6001, "again": 6001, "other": 7207}.items()):
        path, run = folder / f"{rows}.csv", folder / f"run{number}"
        if not path.exists():
            write_table(path, rows)
        commands = {
            "fit wind": [CONFIGS / "wind.toml", "--out", folder / f"wind{number}"],
            "fit": [path, "--target=y", "--out", run],
            "predict": [run, path, "--out", run / "out.csv"],
            "evaluate": [run, path],
        }
        for name, arguments in commands.items():
            usage = command(name.split()[0], *arguments, cache=folder / "cache")[0]
            seconds.setdefault(name, {})[label] = usage["seconds"]
    return [{"command": name} | times for name, times in seconds.items()]


def streaming(folder):
    """The same 3,000 steps of 512 rows. Training time includes compiling and the first pass."""
    for rows, stream in ((1_000_000, "false"), (1_000_000, "true"), (10_000_000, "true")):
        path = write_table(folder / f"{rows}.parquet", rows)
        changes = (
            f"data.stream={stream}",
            "training.steps=3000",
            "training.patience=0",
            "split.test=0.01",
        )
        options = "--target=y", "--family=normal", "--json", "--out", folder / f"{rows}{stream}"
        usage, output = command("fit", path, *options, *(f"--set={change}" for change in changes))
        metrics = json.loads(output)
        speed = 3000 * 512 / metrics["training"]["seconds"]
        yield {
            "rows": rows,
            "streamed": stream,
            **usage,
            "training rows per second": speed,
            "test NLL": metrics["test"]["nll"],
        }


def calls(folder):
    """Each call's first time, so with compiling. Questions go to 100,000 predictions at most."""
    import jax

    import jaxnll as jn

    seconds, key = {}, jax.random.key(0)
    for rows in (100, 1_000_000):
        random = np.random.default_rng(0)
        x = random.normal(size=(rows, 8))
        y = x[:, 0] + np.sin(x[:, 1]) + random.standard_t(5, rows)

        def timed(name, function, *arguments, rows=rows, **options):
            start = time.perf_counter()
            result = jax.block_until_ready(function(*arguments, **options))
            seconds.setdefault(name, {})[f"{rows:,} rows"] = time.perf_counter() - start
            return result

        model = timed("fit", jn.fit, x, y, jn.StudentT())
        timed("fit_linear", jn.fit_linear, x, y, jn.Normal(), shared="scale")
        timed("save", model.save, folder / f"{rows}.safetensors")
        timed("load", jn.load, folder / f"{rows}.safetensors")
        timed("uncertainty", model.uncertainty, x)
        dist, x, y = timed("predict", model.predict, x)[:100_000], x[:100_000], y[:100_000]
        questions = {"nll": [y], "cdf": [y], "crps": [y], "interval": [], "sample": [key]}
        for name, arguments in (questions | {"mean": [], "variance": [], "mode": []}).items():
            timed(f"dist.{name}", getattr(dist, name), *arguments)
        timed("entropy, 100 draws", jn.entropy, dist, key=key, samples=100)
        timed("kl, 100 draws", jn.kl, dist, model.baseline(), key=key, samples=100)
        timed("evaluate", jn.evaluate, dist, y)
        timed("conformal interval", timed("conformal", jn.conformal, model, x, y).interval, x)
        timed("explain", jn.explain, model, x, y)
        timed("cross_validate, quick", jn.cross_validate, x, y, jn.StudentT(), quick=True)
    return [{"call": name} | times for name, times in seconds.items()]


def families(folder):
    """The CPU seconds of a default fit to 5,000 rows drawn from each family, with compiling."""
    import jax

    import jaxnll as jn

    random, seconds = np.random.default_rng(0), []
    x = random.normal(size=(5000, 8))
    for family in (
        jn.Normal(),
        jn.StudentT(),
        jn.Tweedie(),
        jn.Mixture(jn.Gamma(), 3),
        jn.Spline(bins=10),
        jn.Discretized(jn.Spline(bins=10), low=0),
        jn.Discretized(jn.StudentT()),
        jn.Censored(jn.Weibull()),
        jn.Censored(jn.StudentT()),
        jn.Truncated(jn.StudentT(), low=0),
    ):
        raw = 1 + 0.4 * np.tanh(x @ random.normal(size=(8, family.num_outputs)) / 2)
        y = np.array(family(raw).sample(jax.random.key(0)))
        if family.target.kind == "range":
            y[::3, 1] = np.inf
        jax.clear_caches()
        start = time.process_time()
        jn.fit(x, y, family)
        seconds.append(time.process_time() - start)
        yield {
            "family": family,
            "CPU seconds": seconds[-1],
            "over Normal": seconds[-1] / seconds[0],
        }


if __name__ == "__main__":
    sections = {f.__name__: f for f in (tables, repeats, streaming, calls, families)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    # A command's peak memory starts at its parent's, so those that fit in this process come last.
    for section in sorted(parser.parse_args().sections or sections, key=list(sections).index):
        print(f"\n## {section}\n")
        with tempfile.TemporaryDirectory() as scratch:
            print_table(sections[section](Path(scratch)))
