"""The `jaxnll` command. Results go to standard output, and progress to standard error.

Each command imports what it needs, so that --help and usage errors return quickly.
"""

import atexit
import gc
import signal
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxnll.checks import Json, Keywords
from jaxnll.cli.cache import enable_compilation_cache, repair_compilation_cache
from jaxnll.cli.interrupts import propagate_interrupts
from jaxnll.cli.terminal import (
    TableRows,
    build_importance_rows,
    build_score_rows,
    format_unseen_categories,
    log_message,
    log_messages,
    print_table,
)
from jaxnll.training.signals import defer_termination, exit_on_termination
from jaxnll.warnings import MissingValueWarning, OutOfRangeWarning, UnseenCategoryWarning

if TYPE_CHECKING:
    from jaxnll.cli.config import Config

app = typer.Typer(
    help="Fit a probability distribution to a table's target, by maximum likelihood.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


SourceArgument = Annotated[
    Path, typer.Argument(help="A .toml config, or a CSV, Excel, Parquet or .npz file.")
]
RunDirectoryArgument = Annotated[
    Path, typer.Argument(help="The output directory of `jaxnll fit`, or its model file.")
]
TablePathArgument = Annotated[
    Path, typer.Argument(help="A CSV, Excel, Parquet or .npz file, or a loader as module:name.")
]
ImportFromOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIRECTORY", help="Import and run the code that the run names, from here."
    ),
]
AsJsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a config key.")
]
TargetNamesOption = Annotated[
    list[str] | None, typer.Option("--target", help="The column to predict; repeat it for several.")
]
WeightsOption = Annotated[str | None, typer.Option(help="The column of row weights.")]
ExposureOption = Annotated[
    str | None, typer.Option(help="The column that a count's mean is proportional to.")
]
EventOption = Annotated[
    str | None,
    typer.Option(help="The column that is 1 where the event was seen, 0 where censored."),
]
DegreesOption = Annotated[
    bool, typer.Option("--degrees", help="The target is an angle in degrees.")
]
IgnoreOption = Annotated[
    list[str] | None, typer.Option(help="A column to leave out; repeat it for several.")
]
CategoricalOption = Annotated[
    list[str] | None, typer.Option(help="A column whose numbers are labels.")
]
TimeOption = Annotated[str | None, typer.Option(help="Test on the last rows by this column.")]
GroupOption = Annotated[
    str | None, typer.Option(help="Test on whole groups of this column; with --time, the series.")
]
FoldsOption = Annotated[int | None, typer.Option(min=2, help="Cross-validate, in this many folds.")]
DecimalOption = Annotated[str | None, typer.Option(help='The decimal mark, "." or ",".')]
DateFormatOption = Annotated[
    str | None, typer.Option(help="How dates are written, such as %d/%m/%Y.")
]
EncodingOption = Annotated[
    str | None, typer.Option(help="A text file's encoding, such as windows-1252 or utf-16.")
]
TimeZoneOption = Annotated[
    str | None, typer.Option(help="The zone whose clock times follow, such as Europe/Vienna.")
]
QuickOption = Annotated[bool, typer.Option("--quick", help="A smaller ensemble, and fewer steps.")]

_CONFIG_KEYS = {
    "data": ("weights", "ignore", "categorical", "decimal", "date_format", "encoding", "time_zone"),
    "split": ("time", "group", "folds", "refit"),
    "training": ("quick",),
}


def _collect_overrides(options: Keywords) -> Json:
    from jaxnll.cli.config import parse_overrides

    from_options = {
        f"{section}.{key}": options[key]
        for section, keys in _CONFIG_KEYS.items()
        for key in keys
        if options.get(key)
    }
    return from_options | parse_overrides(options.get("overrides") or ())


def _load_config(source: Path, options: Keywords) -> Config:
    from jaxnll.cli.config import build_config, read_config

    names = options["target"] or []
    per_target = {
        key: options[key] for key in ("family", "exposure", "event", "degrees") if options.get(key)
    }
    if source.suffix.lower() == ".toml":
        if names or per_target:
            raise ValueError(
                "A config names its own targets. Change one with --set targets.NAME.family=gamma."
            )
        return read_config(source, _collect_overrides(options))
    if not names:
        raise ValueError(
            f"No target is given. Name the column of {source} to predict with --target."
        )
    targets = {name: dict(per_target) for name in names}
    return build_config(
        {"data": {"path": source}, "targets": targets, "import_from": "."},
        _collect_overrides(options),
    )


def _print_result(result: object, as_json: bool, *tables: TableRows) -> None:
    if as_json:
        from jaxnll.cli.metrics import to_json

        print(to_json(result))
        return
    for index, rows in enumerate(tables):
        print(end="\n" * bool(index))
        print_table(rows)


def _print_metrics(metrics: Json, as_json: bool) -> None:
    _print_result(metrics, as_json, build_score_rows(metrics))
    log_messages(format_unseen_categories(metrics.get("unseen_categories", {})))
    log_messages(metrics.get("remarks", ()))


@app.command()
def fit(
    source: SourceArgument,
    target: TargetNamesOption = None,
    family: Annotated[
        str | None, typer.Option(help='Such as "gamma"; by default it follows from the values.')
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The output directory; by default a new one in runs/.")
    ] = None,
    overrides: OverridesOption = None,
    weights: WeightsOption = None,
    exposure: ExposureOption = None,
    event: EventOption = None,
    degrees: DegreesOption = False,
    ignore: IgnoreOption = None,
    categorical: CategoricalOption = None,
    time: TimeOption = None,
    group: GroupOption = None,
    folds: FoldsOption = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="After testing, save a model fitted to all rows.")
    ] = False,
    decimal: DecimalOption = None,
    date_format: DateFormatOption = None,
    encoding: EncodingOption = None,
    time_zone: TimeZoneOption = None,
    quick: QuickOption = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in --out.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the checkpoint in --out.")
    ] = False,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other hosts that run this command.")
    ] = False,
    as_json: AsJsonOption = False,
) -> None:
    """Fit a model, test it, and write an output directory with its report."""
    config = _load_config(source, locals())
    if out is None and (resume or overwrite or distributed):
        raise ValueError("--resume, --overwrite and --distributed require --out.")
    if distributed:
        from jaxnll.training.sharding import initialize_distributed

        initialize_distributed()
    from jaxnll.cli.output_directory import (
        REPORT_FILE,
        SWEEP_FILE,
        create_output_directory,
        lock_output_directory,
    )
    from jaxnll.cli.recovery import report_models_on_failure
    from jaxnll.cli.run import execute_run
    from jaxnll.cli.sweep import build_sweep_tables, execute_sweep

    path = out or create_output_directory(Path("runs", Path(source.name.removesuffix(".gz")).stem))
    with (
        # A host that exited alone would leave the others waiting, with no checkpoint.
        defer_termination() if distributed else nullcontext(),
        lock_output_directory(path, overwrite=overwrite, resume=resume) as output,
        report_models_on_failure(output),
    ):
        if config.sweep:
            if rows := execute_sweep(config, output):
                _print_result(rows, as_json, *build_sweep_tables(config, rows))
                log_message(f"Wrote {path / SWEEP_FILE}")
        elif metrics := execute_run(config, output):
            _print_metrics(metrics, as_json)
            training = metrics["training"]
            subset = "all" if training.get("all_rows") else "the training"
            if training.get("all_rows") and "test" in metrics:
                log_message("The scores are those of other fits, which left the tested rows out.")
            log_message(
                f"Fitted to {subset} rows in {training['seconds']:.1f} s. The report is "
                f"{path / REPORT_FILE}"
            )
            if training["interrupted"]:
                raise KeyboardInterrupt


@app.command()
def predict(
    directory: RunDirectoryArgument,
    table: TablePathArgument,
    out: Annotated[
        Path | None, typer.Option(help="The CSV file to write; by default, standard output.")
    ] = None,
    quantile: Annotated[
        list[float] | None,
        typer.Option(
            min=0, max=1, help="A level; repeat it for several. By default 0.05 and 0.95."
        ),
    ] = None,
    conformal: Annotated[
        bool, typer.Option("--conformal", help="Calibrate the quantiles on the run's test rows.")
    ] = False,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy, besides the ids.")
    ] = None,
    decimal: DecimalOption = None,
    date_format: DateFormatOption = None,
    encoding: EncodingOption = None,
    import_from: ImportFromOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
) -> None:
    """Write predictions for each row of a table, in its order."""
    overrides = _collect_overrides(locals())
    from jaxnll.cli.predict import predict_file
    from jaxnll.cli.saved_run import open_run
    from jaxnll.files import replace_atomically

    levels = quantile or [0.05, 0.95]
    write = partial(
        predict_file,
        open_run(directory, table, overrides, import_from),
        levels,
        conformal,
        keep or [],
    )
    if out is None:
        log_messages(write(sys.stdout)[1])
        return
    is_input = out.exists() and table.exists() and out.samefile(table)
    if is_input or (out.exists() and not overwrite):
        hint = "" if is_input else ", or pass --overwrite"
        raise FileExistsError(f"{out} exists. Choose another --out{hint}.")
    with (
        replace_atomically(out) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        row_count, notes = write(file)
    log_messages([*notes, f"Wrote {row_count:,} rows to {out}"])


@app.command()
def evaluate(
    directory: RunDirectoryArgument,
    table: TablePathArgument,
    decimal: DecimalOption = None,
    date_format: DateFormatOption = None,
    encoding: EncodingOption = None,
    import_from: ImportFromOption = None,
    as_json: AsJsonOption = False,
) -> None:
    """Score a saved model on a table that has the targets."""
    overrides = _collect_overrides(locals())
    from jaxnll.cli.saved_run import evaluate_rows, open_run, read_labelled_rows

    run = open_run(directory, table, overrides, import_from)
    rows, notes = read_labelled_rows(run)
    log_messages(notes)
    _print_metrics(evaluate_rows(run, rows), as_json)


@app.command()
def explain(
    directory: RunDirectoryArgument,
    table: TablePathArgument,
    decimal: DecimalOption = None,
    date_format: DateFormatOption = None,
    encoding: EncodingOption = None,
    import_from: ImportFromOption = None,
    as_json: AsJsonOption = False,
) -> None:
    """Rank the columns by how much the NLL on a table rises when each is shuffled."""
    overrides = _collect_overrides(locals())
    from jaxnll.cli.fitting import count_unexpected_values
    from jaxnll.cli.metrics import list_leak_remarks, summarize_importance
    from jaxnll.cli.reading import to_fit_arguments
    from jaxnll.cli.saved_run import open_run, read_labelled_rows
    from jaxnll.evaluation import explanation

    run = open_run(directory, table, overrides, import_from)
    rows, notes = read_labelled_rows(run)
    unseen_counts = count_unexpected_values(run.model, rows.x).get(UnseenCategoryWarning, {})
    log_messages(notes + format_unseen_categories(unseen_counts))
    explained = explanation.explain(run.model, **to_fit_arguments(rows))
    result = {"importance": summarize_importance(explained), "leaks": explained.leaks}
    _print_result(result, as_json, build_importance_rows(summarize_importance(explained)))
    log_messages(list_leak_remarks(explained))


@app.command()
def compare(
    source: SourceArgument,
    target: TargetNamesOption = None,
    families: Annotated[
        list[str] | None,
        typer.Option("--family", help="Repeat it for each; by default, all that suit."),
    ] = None,
    overrides: OverridesOption = None,
    weights: WeightsOption = None,
    exposure: ExposureOption = None,
    event: EventOption = None,
    degrees: DegreesOption = False,
    ignore: IgnoreOption = None,
    categorical: CategoricalOption = None,
    time: TimeOption = None,
    group: GroupOption = None,
    folds: FoldsOption = None,
    decimal: DecimalOption = None,
    date_format: DateFormatOption = None,
    encoding: EncodingOption = None,
    time_zone: TimeZoneOption = None,
    quick: QuickOption = False,
    as_json: AsJsonOption = False,
) -> None:
    """Fit the families that suit a target on the same rows, and rank them by held-out NLL."""
    config = _load_config(source, locals())
    from jaxnll.cli.compare import compare_families

    rows = compare_families(config, families or [])
    _print_result(rows, as_json, rows)


@app.command("families")
def list_families(as_json: AsJsonOption = False) -> None:
    """List the families, their raw outputs and what they can predict."""
    from jaxnll.cli.family_table import build_family_table

    rows = build_family_table()
    _print_result(rows, as_json, rows)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. Invalid input gives one error message and exit status 2."""
    if arguments is None:
        enable_compilation_cache()
        signal.signal(signal.SIGTERM, exit_on_termination)
        # Imports and tracing allocate many small objects, which trigger frequent collections.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)  # Skips the final collection at exit.
    try:
        with warnings.catch_warnings(), propagate_interrupts():
            warnings.showwarning = lambda message, *_, **__: log_message(str(message))
            warnings.simplefilter("default", UserWarning)
            # The commands report these once, as totals.
            for category in (UnseenCategoryWarning, MissingValueWarning, OutOfRangeWarning):
                warnings.simplefilter("ignore", category)
            with repair_compilation_cache():
                app(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError, FloatingPointError) as error:
        log_message(f"Error: {error}")
        sys.exit(2)
