"""A temporary folder that does not outlive a polite kill."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from attnc.signals import unwinding


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with (
        unwinding(),
        TemporaryDirectory(prefix="attnc-", ignore_cleanup_errors=True) as folder,
    ):
        yield Path(folder)
