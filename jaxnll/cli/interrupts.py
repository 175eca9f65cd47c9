"""Reliable propagation of Ctrl-C and SIGTERM.

Python discards an exception that is raised in a destructor or a garbage-collector callback, and
JAX has such a callback. DuckDB converts it to one of its own errors.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """After SIGINT or SIGTERM, the block raises that handler's exception, even if it was caught."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {
        int(number): handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if callable(handler := signal.getsignal(number))
    }
    previous_hook = sys.unraisablehook
    received: list[int] = []
    timers: list[threading.Timer] = []

    def record_signal(number: int, frame: FrameType | None) -> None:
        received.append(number)
        handlers[number](number, frame)

    def resend_signal(dropped: sys.UnraisableHookArgs) -> None:
        if not received or dropped.exc_type not in (KeyboardInterrupt, SystemExit):
            previous_hook(dropped)
            return
        # Raised from within this hook, the exception would be dropped again.
        timers.append(threading.Timer(0.05, signal.raise_signal, received[-1:]))
        timers[-1].start()

    for number in handlers:
        signal.signal(number, record_signal)
    sys.unraisablehook = resend_signal
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        sys.unraisablehook = previous_hook
        if received:
            handlers[received[0]](received[0], None)
