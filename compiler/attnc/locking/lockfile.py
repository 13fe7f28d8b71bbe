"""`SPEC.lock` on disk."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from attnc.diagnostics import AttncError, error
from attnc.ir import canonical
from attnc.locking.record import Record
from attnc.textfiles import read_json, read_text, replace_file

FORMAT = 1
SUFFIX = ".lock"

# Found by pattern, so that a lock with merge conflicts in it is still known as attnc's.
_MARK = re.compile(r'^\W*"attnc_lock": *([0-9]{1,9})\b', re.MULTILINE)


@dataclass(frozen=True)
class Lock:
    """Only `targets` can be stale. The version and the spec's digest then tell why.

    `canonical_form` is the version of the digests. attnc 0.1.0 used form 1 and did not state it.
    `integers` describes each quantised checkpoint.
    """

    attnc: str
    canonical_form: int | None
    spec: str
    targets: Mapping[str, Record]
    integers: Record | None = None


def path_for(spec: Path) -> Path:
    return spec.with_name(spec.name + SUFFIX)


def read(spec: Path) -> Lock:
    path, again = path_for(spec), f"run `attnc lock {spec}` and commit the result"
    if not os.path.lexists(path):
        raise error(f"{spec} has no lock file", hint=again)
    require_replaceable(path)
    try:
        data = read_json(path)
    except AttncError:
        data = {}
    lock = Lock(*(data.get(field.name) for field in fields(Lock)))  # type: ignore[arg-type]
    if not (isinstance(lock.attnc, str) and isinstance(lock.targets, dict)):
        raise error(f"{path} is damaged, perhaps by a merge", hint=again)
    if lock.canonical_form not in (None, canonical.FORM):
        raise error(f"{path} has the digests of a newer attnc", hint="upgrade attnc")
    return lock


def write(spec: Path, lock: Lock) -> Path:
    path = path_for(spec)
    require_replaceable(path)
    stated = {key: value for key, value in vars(lock).items() if value is not None}
    text = json.dumps({"attnc_lock": FORMAT, **stated}, indent=2) + "\n"
    # A checkout may have changed the line ends, and that is no reason to touch the file.
    if not path.exists() or read_text(path) != text:
        replace_file(path, text.encode())
    return path


def require_replaceable(path: Path) -> None:
    """Refuse a file that attnc did not write, or that a later attnc wrote in a later format."""
    if not os.path.lexists(path):
        return
    try:
        text = read_text(path) if path.is_file() else None
    except AttncError:
        text = None
    mark = _MARK.search(text or "")
    if not mark and text != "":
        raise error(f"{path} is not an attnc lock file", hint="move it away, or rename the spec")
    if mark and int(mark[1]) > FORMAT:
        message = f"{path} is in lock format {mark[1]}, from a newer attnc"
        raise error(message, hint=f"upgrade attnc; this one knows format {FORMAT}")
