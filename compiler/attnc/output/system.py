"""What atomic output needs from the operating system: a lock, a swap, and a pause for signals."""

from __future__ import annotations

import ctypes
import errno
import hashlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAY_SWAP = sys.platform != "win32"

_AT_FDCWD = -100
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and wait until no other process holds it."""
    descriptor = _lock(folder)
    if descriptor is None:
        from filelock import FileLock

        name = hashlib.sha256(os.fsencode(folder)).hexdigest()
        with FileLock(Path(tempfile.gettempdir()) / f"attnc-{name}.lock"):
            folder.mkdir(parents=True, exist_ok=True)
            yield
        return
    try:
        yield
    finally:
        os.close(descriptor)


def _lock(folder: Path) -> int | None:
    """Locks the folder itself, which leaves no file behind. None where that cannot be done."""
    if sys.platform == "win32":
        return None
    import fcntl

    while True:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            os.close(descriptor)
            return None
        with suppress(FileNotFoundError):  # the holder may have swapped or removed the folder
            if os.path.samestat(os.fstat(descriptor), folder.stat()):
                return descriptor
        os.close(descriptor)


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
