"""Digests that tell whether a data file must be written again."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from attnc._version import __version__
from attnc.checkpoints import memo
from attnc.checkpoints.tensors import Tensors
from attnc.diagnostics import Span
from attnc.lowering import hadamard
from attnc.lowering.storage import Storage

_WORTH_REMEMBERING = 1 << 25
# On a file system with a coarse clock, a write this soon after another may leave the same time.
_SETTLED_NS = 2 * 10**9


def fingerprint(tensors: Tensors, storage: Storage) -> str:
    """Of all that decides the data file's bytes."""
    return digest_of(tensors, [storage.items, storage.offsets])


def digest_of(tensors: Tensors, layout: object) -> str:
    """Of the sources, of what is to be made of them, and of the code that makes it.

    Every field counts, so a new one can cause a needless write, but never a stale file.
    """
    files: dict[Path, str] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Path):  # by content, so that a checkpoint may move
            return files.get(value) or files.setdefault(value, file_digest(value))
        if isinstance(value, Span):
            return None
        if isinstance(value, Mapping):
            return list(value.items())
        return [getattr(value, field.name) for field in dataclasses.fields(value)]

    # Two installs from git have one version and may round differently.
    modules = *sorted(Path(__file__).parent.rglob("*.py")), Path(hadamard.__file__)
    code = [path.read_text("utf-8") for path in modules]
    sources = dataclasses.replace(tensors, notes=())
    recipe = json.dumps([__version__, code, sources, layout], default=plain)
    return hashlib.sha256(recipe.encode()).hexdigest()


def file_digest(path: Path) -> str:
    """The file's SHA-256. A large file is read again only when it may have changed."""
    real = path.resolve()
    if real.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", real.name):
        return real.name  # the hub cache names a large file by its SHA-256
    now, stat = time.time_ns(), real.stat()
    if known := memo.recall(_key(real, stat)):
        return known[0]
    with real.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size >= _WORTH_REMEMBERING and now - stat.st_ctime_ns > _SETTLED_NS:
        memo.remember(_key(real, stat), [digest])
    return digest


def backdate(path: Path) -> None:
    """Make any later write to a new file change its time, however coarse the clock."""
    with suppress(OSError):
        os.utime(path, ns=(then := time.time_ns() - 2 * _SETTLED_NS, then))


def remember_digest(path: Path, digest: str) -> None:
    """Of a file that was backdated, and has since been at most moved or linked."""
    stat = (real := path.resolve()).stat()
    if stat.st_size >= _WORTH_REMEMBERING and time.time_ns() - stat.st_mtime_ns > _SETTLED_NS:
        # After a power cut, a file that had not reached the disk would pass for whole.
        with suppress(OSError), real.open("r+b") as file:
            os.fsync(file.fileno())
            memo.remember(_key(real, stat), [digest])


def _key(real: Path, stat: os.stat_result) -> str:
    return repr((real, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
