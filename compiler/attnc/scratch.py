"""A temporary folder that does not outlive a polite kill."""

from __future__ import annotations

import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn


class _Terminated(BaseException):
    """Unwinds the stack, which SIGTERM by default does not."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """SIGTERM still ends the process, once the folder is gone. A program's own handler stays."""
    main = threading.current_thread() is threading.main_thread()
    ours = main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, _unwind)
    try:
        with tempfile.TemporaryDirectory(prefix="attnc-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    finally:
        if ours and signal.signal(signal.SIGTERM, signal.SIG_DFL) is signal.SIG_IGN:
            signal.raise_signal(signal.SIGTERM)


def _unwind(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut the removal short
    raise _Terminated
