"""Showing a fit's progress on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
from rich.console import Console
from rich.progress import Progress

LOG_INTERVAL_SECONDS = 15.0


@contextmanager
def show_progress(total_steps: int) -> Iterator[Callable[[int, float], None]]:
    """Yield `report_progress(step, nll)`, which moves a bar or, with no terminal, logs lines."""
    console, last_log_time = Console(stderr=True), time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Compiling", total=total_steps)

        def report_progress(step: int, nll: float) -> None:
            nonlocal last_log_time
            bar.update(task, completed=step, description=f"NLL {nll:.4f}")
            is_due = time.monotonic() - last_log_time >= LOG_INTERVAL_SECONDS
            if is_due and not console.is_terminal and jax.process_index() == 0:
                print(
                    f"Step {step:,} of {total_steps:,}: NLL {nll:.4f}", file=sys.stderr, flush=True
                )
                last_log_time = time.monotonic()

        yield report_progress
