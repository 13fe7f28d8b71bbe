"""The SHA-256 of a file that is still being written."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_BLOCK = 1 << 20


class Follower:
    """Reads behind the writer, on a thread of its own, while the bytes are still in memory."""

    def __init__(self, file: BinaryIO, thread: ThreadPoolExecutor) -> None:
        self._file, self._thread, self._hash = file, thread, hashlib.sha256()

    def final_up_to(self, end: int) -> None:
        self._thread.submit(self._read, end)

    def hexdigest(self, size: int) -> str:
        self._thread.submit(self._read, size).result()
        return self._hash.hexdigest()

    def _read(self, end: int) -> None:
        while block := self._file.read(min(_BLOCK, end - self._file.tell())):
            self._hash.update(block)


@contextmanager
def following(path: Path) -> Iterator[Follower]:
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(1) as thread:
        yield Follower(file, thread)
