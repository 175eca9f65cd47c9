"""Deferring SIGTERM, so that a fit can save a checkpoint before the process exits."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

_termination_pending = threading.Event()
is_termination_pending = _termination_pending.is_set


def exit_on_termination(number: int = signal.SIGTERM, frame: FrameType | None = None) -> NoReturn:
    """Raise `SystemExit` with the status that a shell reports for the signal: 143 for SIGTERM."""
    sys.exit(128 + number)


def _record_termination(number: int, frame: FrameType | None) -> None:
    _termination_pending.set()


@contextmanager
def defer_termination() -> Iterator[None]:
    """Record SIGTERM for `is_termination_pending`, and act on it when the outermost block ends.

    The previous handler then runs, and the process exits. This also replaces the native handler of
    JAX's preemption service, which would otherwise consume the signal.
    """
    previous = signal.getsignal(signal.SIGTERM)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or previous in (None, signal.SIG_IGN, _record_termination):
        yield
        return
    signal.signal(signal.SIGTERM, _record_termination)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        was_pending = is_termination_pending()
        _termination_pending.clear()
        if was_pending and callable(previous):
            previous(signal.SIGTERM, None)
    if was_pending:
        exit_on_termination()
