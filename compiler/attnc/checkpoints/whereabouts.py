"""Where local checkpoints and adapters lie. A model folder names no path, so the user's cache does.

Two of them may have the same tensors and differ in a window, a template or a LoRA's alpha.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

from attnc.checkpoints import memo
from attnc.checkpoints.fingerprint import file_digest
from attnc.checkpoints.hub import SMALL_FILES

_MOST_PLACES = 8


def configs_digest(folder: Path) -> str:
    """Of the configs and the tokenizer."""
    files = [
        (name, file_digest(folder / name)) for name in SMALL_FILES if (folder / name).is_file()
    ]
    return hashlib.sha256(repr(files).encode()).hexdigest()


def remember(tensors: str, configs: str, folder: Path) -> None:
    """`tensors` and `configs` are digests."""
    others = [str(place) for place in recall(tensors, configs) if place != folder]
    memo.remember(_key(tensors, configs), [str(folder), *others][:_MOST_PLACES])


def recall(tensors: str, configs: str | None) -> list[Path]:
    """The latest first. Each may have changed since."""
    return [Path(place) for place in memo.recall(_key(tensors, configs)) or ()]


def _key(tensors: str, configs: str | None) -> str:
    return f"places of {tensors} with {configs}"
