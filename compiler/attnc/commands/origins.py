"""The checkpoint and the spec that a model folder came from."""

from __future__ import annotations

from pathlib import Path
from typing import cast

from attnc import manifest
from attnc.checkpoints import whereabouts
from attnc.checkpoints.locate import locate
from attnc.commands.typechecks import checked_options
from attnc.diagnostics import error
from attnc.frontend.load import load
from attnc.ir.model import Checkpoint, Model
from attnc.options import Options, StrPath


def checkpoint_of(folder: Path, described: manifest.Manifest, given: StrPath | None) -> Path:
    """`given` is the user's `--weights`, if any."""
    weights = described["weights"]
    assert weights
    if given:
        return locate(Checkpoint(str(given), None, Path.cwd(), None))
    if weights["revision"]:
        return locate(Checkpoint(weights["location"], weights["revision"], Path.cwd(), None))
    configs, named = weights.get("configs"), Path(weights["location"])
    found = [p for p in (*whereabouts.recall(weights["fingerprint"], configs), named) if p.is_dir()]
    unchanged = [place for place in found if whereabouts.configs_digest(place) == configs]
    # A checkpoint whose config was edited since is still the one to compare with. A copy is not.
    if fitting := unchanged or [place for place in found if place.name == named.name]:
        own = min(fitting, key=lambda place: place.name != named.name)
        return locate(Checkpoint(str(own), None, Path.cwd(), None))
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
