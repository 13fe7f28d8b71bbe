"""The checkpoint and the spec that a model folder came from."""

from __future__ import annotations

from pathlib import Path
from typing import cast

from attnc import manifest
from attnc.checkpoints import memo
from attnc.checkpoints.locate import locate
from attnc.commands.typechecks import checked_options
from attnc.diagnostics import error
from attnc.frontend.load import load
from attnc.ir.model import Checkpoint, Model
from attnc.options import Options, StrPath

_MOST_PLACES = 8


def remember_checkpoint(weights: manifest.Weights, folder: Path) -> None:
    """A model folder names no path of this machine, so the user's cache keeps it instead."""
    others = [place for place in _places(weights) if place != str(folder)]
    memo.remember(_key(weights), [str(folder), *others][:_MOST_PLACES])


def checkpoint_of(folder: Path, described: manifest.Manifest, given: StrPath | None) -> Path:
    """`given` is the user's `--weights`, if any."""
    weights = described["weights"]
    assert weights
    if given:
        return locate(Checkpoint(str(given), None, Path.cwd(), None))
    if weights["revision"]:
        return locate(Checkpoint(weights["location"], weights["revision"], Path.cwd(), None))
    for place in (*_places(weights), weights["location"]):
        if Path(place).is_dir():
            return locate(Checkpoint(place, None, Path.cwd(), None))
    raise error(
        f"{folder} was compiled from the local checkpoint {weights['location']}, which is not here",
        hint="name the checkpoint with `--weights DIR|ID`",
    )


def model_of(folder: Path, described: manifest.Manifest) -> Model | None:
    """What the folder's own copy of its spec says. Folders of format 1 have none."""
    source = described.get("spec")
    if not source or not (folder / source["file"]).is_file():
        return None
    options = {
        name: value for name, value in source["options"].items() if name in manifest.SPEC_OPTIONS
    }
    return load(folder / source["file"], cast(Options, checked_options(options))).model


def _places(weights: manifest.Weights) -> list[str]:
    return memo.recall(_key(weights)) or []


def _key(weights: manifest.Weights) -> str:
    return f"checkpoint of {weights['fingerprint']}"
