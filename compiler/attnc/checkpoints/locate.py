"""Finds a checkpoint's folder: on this disk, in the hub's cache, or by downloading it."""

from __future__ import annotations

from pathlib import Path

from attnc.checkpoints import hub
from attnc.checkpoints.hub import pinned_revision
from attnc.checkpoints.places import HUB_ID, local_folder, path_of
from attnc.checkpoints.shards import other_format
from attnc.diagnostics import error
from attnc.ir.model import Checkpoint

__all__ = ["local_folder", "locate", "pinned_revision"]


def locate(checkpoint: Checkpoint, *, weights: bool = True) -> Path:
    """The folder that holds the checkpoint's files. Without `weights`, only the small ones."""
    if folder := local_folder(checkpoint):
        return folder
    if not HUB_ID.fullmatch(checkpoint.location) or path_of(checkpoint).exists():
        raise error(
            f"`{checkpoint.location}` is neither a folder nor a hub id",
            checkpoint.span,
            other_format([checkpoint.location])
            or "name the folder that holds the safetensors files, or an id such as `owner/model`",
            [f"looked for the folder {path_of(checkpoint)}"],
        )
    return hub.fetch(checkpoint, weights=weights)
