"""A digest of everything that decides the data file's bytes."""

from __future__ import annotations

import hashlib
import re
import time
from pathlib import Path

from attnc._version import __version__
from attnc.checkpoints import memo
from attnc.checkpoints.tensors import Tensors
from attnc.planning.storage import Storage

_WORTH_REMEMBERING = 1 << 25
# On a file system with a coarse clock, a write this soon after another may leave the same time.
_SETTLED_NS = 2 * 10**9


def fingerprint(tensors: Tensors, storage: Storage) -> str:
    files = {file: _digest(file) for file in {entry.file for entry in tensors.entries.values()}}
    sources = [(name, entry.name, files[entry.file]) for name, entry in tensors.entries.items()]
    recipe = (__version__, sources, storage.items, storage.offsets)
    return hashlib.sha256(repr(recipe).encode()).hexdigest()


def _digest(path: Path) -> str:
    """The file's SHA-256. A large file is read again only when it may have changed."""
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", real.name):
        return real.name  # the hub cache names a large file by its SHA-256
    now, stat = time.time_ns(), real.stat()
    key = repr((real, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    if known := memo.recall(key):
        return known[0]
    with real.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size >= _WORTH_REMEMBERING and now - stat.st_ctime_ns > _SETTLED_NS:
        memo.remember(key, [digest])
    return digest
