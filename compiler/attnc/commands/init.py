"""`attnc init`: a spec from a checkpoint's `config.json`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from attnc.diagnostics import AttncError, Diagnostic, error
from attnc.ir.model import Checkpoint
from attnc.options import StrPath
from attnc.resources import SPECS, is_ready_spec
from attnc.textfiles import read_text

_CONFIG = "config.json"


def init(
    checkpoint: StrPath,
    out: StrPath | None = None,
    *,
    revision: str | None = None,
    ignore_keys: Sequence[str] = (),
    on_warning: Callable[[Diagnostic], object] | None = None,
    family: StrPath | None = None,
    base: StrPath | None = None,
) -> Path:
    """Write a spec for a checkpoint's folder or hub id, and return its path.

    `out` defaults to the checkpoint's name with `.kv`, in the current folder, and must not exist.
    `family` is a `.kv` file that reads the config in place of the stdlib. A key of the config that
    may change the logits and that the family lacks raises `AttncError`, unless `ignore_keys` has
    its dotted name. Other unknown keys are listed in the spec, and `on_warning` hears of them. A
    PEFT adapter gives the spec of its base, with the adapter merged in. `base` replaces the one
    that the adapter names. The name of a ready spec gives a copy of it.

    >>> attnc.init("OWNER/NAME", "model.kv")
    """
    from attnc.checkpoints import peft
    from attnc.checkpoints.shards import other_format
    from attnc.frontend.families.draft import draft

    if is_ready_spec(Path(checkpoint)) and not Path(checkpoint).is_dir():
        unused = {"revision": revision, "ignore-key": ignore_keys, "family": family, "base": base}
        if flag := next((name for name, value in unused.items() if value), None):
            raise error(f"`--{flag}` is for a checkpoint, and `{checkpoint}` is a ready spec")
        spec = Path(checkpoint if out is None else out)
        _create(spec, read_text(SPECS / checkpoint))
        return spec
    config = _CONFIG
    if (file := Path(checkpoint)).suffix == ".json" and file.is_file():
        checkpoint, config = file.parent, file.name
    spec = Path(f"{_absolute(checkpoint).name}.kv" if out is None else out)
    if os.path.lexists(spec):
        raise _exists(spec)

    folder, weights, revision = _origin(checkpoint, revision, spec)
    adapter, notes = {}, []
    if peft.is_adapter(folder) and (config == peft.CONFIG or not (folder / config).is_file()):
        adapter, config = {"adapter": weights, "adapter_revision": revision}, _CONFIG
        checkpoint, revision = _base_of(folder) if base is None else (base, None)
        notes = [f"`{checkpoint}` is the adapter's base; `--base DIR|ID` names another"]
    elif base is not None:
        raise error(f"`--base` is for an adapter, and `{checkpoint}` has no {peft.CONFIG}")
    with _noting(notes):
        if adapter:
            folder, weights, revision = _origin(checkpoint, revision, spec)
        if not (folder / config).is_file():
            hint = other_format(file.name for file in folder.iterdir())
            hint = hint or "name the folder that holds config.json and the safetensors files"
            raise error(f"`{checkpoint}` has no {_CONFIG}", hint=hint)
        ignore_keys, quant = _quantisation(folder / config, checkpoint, ignore_keys)
        written = draft(
            folder / config,
            weights,
            revision,
            family=None if family is None else Path(family),
            folder=spec.parent,
            ignore=ignore_keys,
            adapter=adapter,
            quant=quant,
        )
    _create(spec, written.text)
    if on_warning:
        for diagnostic in written.warnings:
            on_warning(diagnostic)
    return spec


def _quantisation(
    config: Path, checkpoint: StrPath, ignored: Sequence[str]
) -> tuple[Sequence[str], str | None]:
    """The keys to ignore, with any that are left over beside float tensors, and the `quant`.

    8-bit and 4-bit floats have no kernel, and would be several times as large in the dtype.
    """
    from attnc.checkpoints.formats import registry
    from attnc.checkpoints.formats.scheme import scheme_of

    scheme = scheme_of(config)
    if not scheme or scheme.keys[0] in ignored:
        return ignored, None
    doubt = [f"if its tensors are floats after all, pass `--ignore-key {scheme.keys[0]}`"]
    with suppress(AttncError):  # the weights need not be here yet
        if not registry.is_quantised(_tensor_types(config.parent, checkpoint)):
            return [*ignored, *scheme.keys], None
        doubt = []
    with _noting(doubt):
        bits = registry.check(scheme)
    return ignored, None if bits or scheme.method == "mxfp4" else "int8"


def _tensor_types(folder: Path, checkpoint: StrPath) -> dict[str, str]:
    from attnc.checkpoints import hub
    from attnc.checkpoints.shards import read_entries

    try:
        return {name: entry.dtype for name, entry in read_entries(folder).items()}
    except AttncError:
        if _absolute(checkpoint).is_dir():
            raise
        return hub.tensor_types(os.fspath(checkpoint), folder.name)


def _origin(checkpoint: StrPath, revision: str | None, spec: Path) -> tuple[Path, str, str | None]:
    """The folder of a checkpoint's small files, and its location and revision for the spec."""
    from attnc.checkpoints import locate

    source = Checkpoint(os.fspath(checkpoint), revision, Path.cwd(), None)
    if local := locate.local_folder(source):
        return local, _relative(_absolute(checkpoint), spec), revision
    # The snapshot that was read, even if the branch has moved since.
    folder = locate.locate(source, weights=False)
    return folder, source.location, folder.name


def _base_of(adapter: Path) -> tuple[StrPath, str | None]:
    """PEFT records a path as the training script had it, so it is also tried above the adapter."""
    from attnc.checkpoints import peft

    name, revision = peft.base_of(adapter)
    if name is None:
        message = f"{adapter / peft.CONFIG} does not name the adapter's base"
        raise error(message, hint="name it with `--base DIR|ID`")
    places = (start / name for start in (Path(), *adapter.parents))
    return next((p for p in places if os.path.isfile(p / _CONFIG)), name), revision  # noqa: PTH113


@contextmanager
def _noting(notes: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except AttncError as refusal:
        noted = (replace(d, notes=(*d.notes, *notes)) for d in refusal.diagnostics)
        raise AttncError(*noted) from None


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
        with _noting(["this is the spec that config.json leads to; it was not kept"]):
            load(spec, {})
        kept = True
    except OSError as problem:
        raise _unwritable(spec, problem) from None
    finally:
        if not kept:
            spec.unlink(missing_ok=True)


def _exists(spec: Path) -> AttncError:
    return error(f"`{spec}` already exists", hint="name a new file with `-o`, or remove that one")


def _unwritable(spec: Path, problem: OSError) -> AttncError:
    return error(f"cannot write `{spec}`: {problem.strerror}")
