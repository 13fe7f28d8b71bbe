"""Where a checkpoint lies on this disk. Planning asks too, so this imports little."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from attnc.diagnostics import error
from attnc.ir.model import Checkpoint

HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def on_this_disk(checkpoint: Checkpoint) -> Path | None:
    """Its own folder, or whatever the hub's cache holds of it."""
    if (folder := local_folder(checkpoint)) or not HUB_ID.fullmatch(checkpoint.location):
        return folder
    name = "--".join(["models", *checkpoint.location.split("/")])
    return local_folder(replace(checkpoint, location=name, base=hub_cache()))


def hub_cache() -> Path:
    """As the hub's client documents it. Planning does not import that."""
    home = os.environ.get("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface")
    return Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE", f"{home}/hub")))  # noqa: PTH111


def local_folder(checkpoint: Checkpoint) -> Path | None:
    """The folder that the location names, if any. A repository in a hub cache is its snapshot."""
    folder = path_of(checkpoint)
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


def path_of(checkpoint: Checkpoint) -> Path:
    location = Path(checkpoint.location)
    return checkpoint.base / (location.expanduser() if location.parts[:1] == ("~",) else location)
