"""The adapters that a `model` block names, with the options that override them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from attnc.diagnostics import error
from attnc.frontend.blocks.fields import Fields
from attnc.frontend.kinds import PLACE, TEXT, is_place, kind, list_of
from attnc.ir.model import Checkpoint
from attnc.options import Options

Switchable = tuple[tuple[str, Checkpoint], ...]

_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)  # it becomes a file's name
_ENTRIES = list_of(
    'a list of names and places like [["sql", "./sql-lora"]]',
    kind(
        "a name, a folder or hub id, and perhaps a revision",
        lambda v: isinstance(v, tuple) and len(v) in (2, 3) and all(map(is_place, v)),
    ),
)


def read_adapters(
    fields: Fields, folder: Path, options: Options
) -> tuple[Checkpoint | None, Switchable]:
    """The adapter to merge, and those to switch between."""
    location, revision = fields.get("adapter", PLACE), fields.get("adapter_revision", TEXT)
    if revision is not None and "adapter" not in fields.spans:
        message = "`adapter_revision` needs `adapter`"
        fields.errors.append(error(message, fields.spans["adapter_revision"]))
    merged = Checkpoint(location, revision, folder, fields.spans["adapter"]) if location else None
    if (override := options.get("adapter")) is not None:
        chosen = os.fspath(override)
        merged = Checkpoint(chosen, revision if chosen == location else None, Path.cwd(), None)

    entries = fields.get("switchable_adapters", _ENTRIES) or ()
    span = fields.spans.get("switchable_adapters")
    switchable = tuple(
        (name, Checkpoint(place, pin[0] if pin else None, folder, span))
        for name, place, *pin in entries
    )
    if (given := options.get("switchable_adapters")) is not None:
        switchable = tuple(
            (name, Checkpoint(os.fspath(place), None, Path.cwd(), None))
            for name, place in given.items()
        )
    with fields.gathering():
        _check_names(switchable)
        if merged and switchable:
            message = "a model has a merged adapter or switchable ones, not both"
            raise error(message, merged.span or switchable[0][1].span)
    return merged, switchable


def _check_names(adapters: Iterable[tuple[str, Checkpoint]]) -> None:
    seen = set()
    for name, source in adapters:
        if not _NAME.fullmatch(name):
            hint = "use up to 64 letters, digits, `_`, `-` and `.`"
            raise error(f"`{name}` cannot name an adapter", source.span, hint)
        if name.lower() in seen:  # some file systems ignore case
            raise error(f"two adapters are named `{name}`", source.span, "rename one")
        seen.add(name.lower())
