"""Lets a command that is told to stop remove its temporary files first."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_REQUESTS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def unwinding() -> Iterator[None]:
    """A polite kill unwinds the block as Ctrl-C does, and then ends the process as it would have.

    A program that handles or ignores the signal itself is left alone.
    """
    main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _REQUESTS if main and signal.getsignal(n) == signal.SIG_DFL]
    arrived: list[int] = []

    def stop(number: int, _: object) -> None:
        arrived.append(number)
        if len(arrived) == 1:  # a second must not cut the cleaning short
            raise SystemExit(128 + number)

    try:
        for number in numbers:
            signal.signal(number, stop)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if arrived:
            signal.raise_signal(arrived[0])
