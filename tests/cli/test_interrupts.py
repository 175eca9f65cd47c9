import signal
import time
from contextlib import suppress

import pytest

from jaxnll.cli.interrupts import propagate_interrupts
from jaxnll.training.signals import exit_on_termination


def test_sigint_propagates_from_a_destructor():
    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    steps = 0
    with pytest.raises(KeyboardInterrupt), propagate_interrupts():
        Interrupted()
        while (steps := steps + 1) < 3000:
            time.sleep(0.01)
    assert steps < 3000


def test_sigint_propagates_when_a_library_catches_it():
    with pytest.raises(KeyboardInterrupt), propagate_interrupts(), suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_sigterm_propagates_when_a_library_catches_it():
    previous = signal.signal(signal.SIGTERM, exit_on_termination)
    try:
        with pytest.raises(SystemExit, match="143"), propagate_interrupts(), suppress(SystemExit):
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
