"""What atomic output needs from the operating system: a lock, a swap, and a pause for signals."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = ".attnc-lock"
MAY_SWAP = sys.platform != "win32"

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and wait until no other process holds it.

    The lock lies in the folder, so that it holds for other users and containers too.
    """
    from filelock import FileLock  # slow to import

    with FileLock(folder / LOCK):
        try:
            yield
        finally:
            with uninterrupted(), suppress(OSError):  # on Windows, filelock removes it
                (folder / LOCK).unlink()


def exchange(one: Path, other: Path) -> None:
    """Swap two folders in one step, or raise OSError."""
    library = ctypes.CDLL(None, use_errno=True)
    a, b = os.fsencode(one), os.fsencode(other)
    if rename := getattr(library, "renameat2", None):
        failed = rename(_AT_FDCWD, a, _AT_FDCWD, b, _SWAP)
    elif rename := getattr(library, "renamex_np", None):
        failed = rename(a, b, _SWAP)
    else:
        raise OSError(errno.ENOSYS, "this system cannot swap folders")
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(one))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and a polite kill until the block is done."""
    main = threading.current_thread() is threading.main_thread()
    numbers = [
        n for n in (signal.SIGINT, signal.SIGTERM) if main and signal.getsignal(n) is not None
    ]
    held: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: held.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arrived in held:
            signal.raise_signal(arrived)
