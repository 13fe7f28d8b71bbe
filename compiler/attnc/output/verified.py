"""Keeps what `verify` measured with the folder: in its manifest, and in its card."""

from __future__ import annotations

import hashlib
from pathlib import Path

from attnc import manifest
from attnc.checkpoints.licence import CARD
from attnc.output.card import with_accuracy
from attnc.output.folder import claim
from attnc.output.publishing import manifest_file
from attnc.output.system import uninterrupted
from attnc.textfiles import replace_file


def record(path: Path, described: manifest.Manifest, found: manifest.Verified) -> bool:
    """Whether it wrote. It leaves alone a folder that has changed since it was `described`, a card
    that the user has edited, and files that are links, as in a hub's cache."""
    card, file = path / CARD, path / manifest.FILE
    if card.is_symlink() or file.is_symlink() or not card.is_file():
        return False
    with claim(path) as folder, uninterrupted():
        if folder.previous != described or CARD not in folder.owned:
            return False
        new: manifest.Manifest = {**described, "verified": found}
        text = with_accuracy(card.read_bytes(), new)
        new["published"] = described["published"] | {CARD: hashlib.sha256(text).hexdigest()}
        replace_file(card, text)
        replace_file(file, manifest_file(new))
    return True


def still_holds(previous: manifest.Manifest, described: manifest.Manifest) -> bool:
    """Whether a compile leaves the model that was measured as it was."""
    keys = ("graphs", "data_sha256", "contract")
    return "verified" in previous and all(previous.get(key) == described.get(key) for key in keys)
