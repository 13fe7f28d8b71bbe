"""`attnc init`: a spec from a checkpoint's `config.json`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from attnc.diagnostics import AttncError, Diagnostic, error
from attnc.ir.model import Checkpoint
from attnc.options import StrPath

_CONFIG = "config.json"


def init(
    checkpoint: StrPath,
    out: StrPath | None = None,
    *,
    revision: str | None = None,
    template: StrPath | None = None,
    ignore_keys: Sequence[str] = (),
    on_warning: Callable[[Diagnostic], object] | None = None,
    family: StrPath | None = None,
) -> Path:
    """Write a spec for a checkpoint's folder or hub id, and return its path.

    `out` defaults to the checkpoint's name with `.kv`, in the current folder, and must not exist.
    `family` is a `.kv` file, and `template` a Jinja file, that reads the config in place of the
    stdlib. A key of the config that may change the logits and that the family lacks raises
    `AttncError`, unless `ignore_keys` has its dotted name. Other unknown keys are listed in the
    spec, and `on_warning` hears of them.

    >>> attnc.init("OWNER/NAME", "model.kv")
    """
    from attnc.checkpoints import locate
    from attnc.frontend.families.draft import draft

    if template is not None and family is not None:
        raise error("`--family` and `--template` each say how to read the config; pass only one")
    config = _CONFIG
    if (file := Path(checkpoint)).suffix == ".json" and file.is_file():
        checkpoint, config = file.parent, file.name
    source = Checkpoint(os.fspath(checkpoint), revision, Path.cwd(), None)
    local = locate.local_folder(source)
    named = _absolute(checkpoint)
    spec = Path(f"{named.name}.kv" if out is None else out)
    if os.path.lexists(spec):
        raise _exists(spec)

    folder = local or locate.locate(source, weights=False)
    if not (folder / config).is_file():
        hint = "name the folder that holds config.json and the safetensors files"
        raise error(f"`{checkpoint}` has no {_CONFIG}", hint=hint)
    if local:
        weights = _relative(named, spec)
    else:
        # The snapshot that was read, even if the branch has moved since.
        weights, revision = source.location, folder.name
    written = draft(
        folder / config,
        weights,
        revision,
        template=None if template is None else Path(template),
        family=None if family is None else Path(family),
        folder=spec.parent,
        ignore=ignore_keys,
    )
    _create(spec, written.text)
    if on_warning:
        for diagnostic in written.warnings:
            on_warning(diagnostic)
    return spec


def _absolute(checkpoint: StrPath) -> Path:
    """If the folder itself is a symlink, it keeps the name that the user knows it by."""
    path = Path(os.path.expanduser(checkpoint))  # noqa: PTH111 (Path's raises on an unknown user)
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _relative(folder: Path, spec: Path) -> str:
    """It starts with a dot, so that it is never taken for a hub id."""
    try:
        path = Path(os.path.relpath(folder, spec.resolve().parent)).as_posix()
    except ValueError:  # another drive
        return folder.as_posix()
    return path if path.split("/")[0] in (".", "..") else f"./{path}"


def _create(spec: Path, text: str) -> None:
    """Write a new file, and keep it only if it is a valid spec."""
    from attnc.frontend.load import load

    try:
        spec.parent.mkdir(parents=True, exist_ok=True)
        file = spec.open("x", encoding="utf-8", errors="backslashreplace", newline="\n")
    except OSError as problem:
        raise _exists(spec) if os.path.lexists(spec) else _unwritable(spec, problem) from None
    kept = False
    try:
        with file:
            file.write(text)
        load(spec, {})
        kept = True
    except OSError as problem:
        raise _unwritable(spec, problem) from None
    except AttncError as refusal:
        note = "this is the spec that config.json leads to; it was not kept"
        noted = (replace(d, notes=(*d.notes, note)) for d in refusal.diagnostics)
        raise AttncError(*noted) from None
    finally:
        if not kept:
            spec.unlink(missing_ok=True)


def _exists(spec: Path) -> AttncError:
    return error(f"`{spec}` already exists", hint="name a new file with `-o`, or remove that one")


def _unwritable(spec: Path, problem: OSError) -> AttncError:
    return error(f"cannot write `{spec}`: {problem.strerror}")
