"""Finds a checkpoint's folder: on this disk, in the hub's cache, or by downloading it."""

from __future__ import annotations

import re
from pathlib import Path

from attnc.checkpoints import hub
from attnc.checkpoints.hub import pinned_revision
from attnc.checkpoints.shards import other_format
from attnc.diagnostics import error
from attnc.ir.model import Checkpoint

__all__ = ["local_folder", "locate", "pinned_revision"]

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def locate(checkpoint: Checkpoint, *, weights: bool = True) -> Path:
    """The folder that holds the checkpoint's files. Without `weights`, only the small ones."""
    if folder := local_folder(checkpoint):
        return folder
    if not _HUB_ID.fullmatch(checkpoint.location) or _path(checkpoint).exists():
        raise error(
            f"`{checkpoint.location}` is neither a folder nor a hub id",
            checkpoint.span,
            other_format([checkpoint.location])
            or "name the folder that holds the safetensors files, or an id such as `owner/model`",
            [f"looked for the folder {_path(checkpoint)}"],
        )
    return hub.fetch(checkpoint, weights=weights)


def local_folder(checkpoint: Checkpoint) -> Path | None:
    """The folder that the location names, if any. A repository in a hub cache is its snapshot."""
    folder = _path(checkpoint)
    if not folder.is_dir():
        return None
    if not (folder / "snapshots").is_dir() or (folder / "config.json").exists():
        return folder.resolve()
    # The hub's client reads only a whole cache, and this folder may be mounted under any name.
    revision = checkpoint.revision or "main"
    reference = folder / "refs" / revision
    commit = reference.read_text(errors="replace").strip() if reference.is_file() else revision
    for snapshot in (folder / "snapshots").iterdir():
        if snapshot.name == commit:
            return snapshot.resolve()
    raise error(
        f"the hub cache folder {folder} has no revision `{revision}`",
        checkpoint.span,
        "name one of the folders under its `snapshots`",
    )


def _path(checkpoint: Checkpoint) -> Path:
    location = Path(checkpoint.location)
    return checkpoint.base / (location.expanduser() if location.parts[:1] == ("~",) else location)
