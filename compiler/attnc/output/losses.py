"""What writing into a model folder would take from it. A model gives way only to a whole model."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from attnc import manifest
from attnc.checkpoints.fingerprint import file_digest
from attnc.diagnostics import Diagnostic, error
from attnc.lowering.plan import Plan
from attnc.output.folder import Folder
from attnc.output.privacy import last_name
from attnc.textfiles import replace_file


def refuse_loss(folder: Folder, plan: Plan, *, with_data: bool, finished: bool) -> None:
    """A build that is not `finished` is for attnc's own use, and has no card, spec or licence."""
    if not (previous := folder.previous) or not previous["weights"]:
        return
    # Format 1 does not say which files are for publishing, and wrote only finished folders.
    published = previous.get("published", previous["files"])
    data = manifest.layout_of(previous)["data"]
    held = [name for name in (data, *published) if name in folder.owned]
    if not (held := [name for name in held if (folder.path / name).exists()]):
        return
    if not with_data:
        raise error(
            f"{folder.path} holds a finished model, and `--no-weights` would remove its {held[0]}",
            hint="choose another folder with `-o`, or leave out `--no-weights`",
        )
    if not finished and (published or not _same_precision(previous, plan)):
        raise error(
            f"{folder.path} holds a model that this command's working build would replace",
            hint="name a new folder",
        )


def same_kind(previous: manifest.Manifest, plan: Plan) -> bool:
    """Whether the plan's build can stand in for the folder's, for whoever uses that."""
    if not previous["weights"]:
        return True
    model, old = plan.model, previous["contract"]
    had = [entry["location"] for entry in (previous["weights"], previous.get("adapter")) if entry]
    wanted = [source.location for source in (model.checkpoint, model.adapter) if source]
    return (
        _same_precision(previous, plan)
        and (old["provider"], old["io"]) == (plan.target.provider, plan.io)
        and bool(old["media"]) == bool(model.media)
        and "layout" not in previous
        and [*map(last_name, had)] == [*map(last_name, wanted)]
        and previous.get("switchable_adapters", {}).keys() == dict(model.switchable).keys()
    )


def _same_precision(previous: manifest.Manifest, plan: Plan) -> bool:
    old = previous["contract"]
    return (old["dtype"], old["quant"]) == (plan.target.dtype, plan.target.quant)


def save_edits(folder: Folder, new: Mapping[str, bytes]) -> Iterator[str]:
    """Copy aside each config that the user has edited. The new graph needs its own."""
    for name, digest in (folder.previous.get("configs", {}) if folder.previous else {}).items():
        if name not in folder.owned or not (path := folder.path / name).is_file():
            continue
        if (content := path.read_bytes()) != new.get(name) and file_digest(path) != digest:
            copies = (f"{name}.edited{n or ''}" for n in itertools.count())
            copy = next(c for c in copies if folder.is_free(c) or folder.lends(c, content))
            replace_file(folder.path / copy, content)
            yield copy


def replacement_notes(folder: Folder, plan: Plan, saved: Iterable[str]) -> Iterator[Diagnostic]:
    """Weights take long to write, so a change of their kind is never silent."""
    for copy in saved:
        yield Diagnostic(
            f"replaced a file that you had edited, and kept it as {copy}", level="note"
        )
    if (
        (previous := folder.previous)
        and previous["weights"]
        and not _same_precision(previous, plan)
    ):
        old = previous["contract"]
        was = old["dtype"] if old["quant"] == "none" else old["quant"]
        yield Diagnostic(f"replaced the folder's {was} build", level="note")
