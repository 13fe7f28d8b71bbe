"""Lets a compile see that it has nothing to do, without building what it would write.

A receipt lies in the user's cache. It pairs a digest of all that a compile read with one of the
folder that it left, so a change to either side, or a lost receipt, means the whole work again.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import attnc
from attnc import manifest
from attnc.checkpoints import memo
from attnc.checkpoints.fingerprint import file_digest
from attnc.checkpoints.overlay import is_small
from attnc.diagnostics import AttncError, Diagnostic
from attnc.ir.canonical import mathematics
from attnc.lowering.plan import Plan
from attnc.output.folder import STAGE
from attnc.output.publishing import SPEC_FOLDER
from attnc.output.system import LOCK
from attnc.reports.summary import as_data
from attnc.resources import GRAMMAR, STDLIB


@dataclass(frozen=True)
class Outcome:
    """What a compile finds out only by doing the work."""

    kept: Sequence[str]
    warnings: Sequence[Diagnostic]


class Receipt:
    def __init__(self, out: Path, plan: Plan, small: Path, *settings: object) -> None:
        """`small` holds the checkpoint's configs and tokenizer. `settings` count by their repr."""
        self._out, self._spec = out.resolve(), plan.spec.path
        self._key = f"receipt for {self._out}"
        own = Path(attnc.__file__).parent, STDLIB, GRAMMAR
        code = (p for folder in own for p in sorted(folder.rglob("*.*")) if p.suffix != ".pyc")
        self._read = _digest(
            [_stamp(path) for path in code],
            _contents([self._spec, plan.scales_file, *filter(is_small, sorted(small.iterdir()))]),
            mathematics(plan.model),
            as_data(plan),
            Path.cwd(),
            settings,
        )

    def outcome(self) -> Outcome | None:
        """That of the last compile, if this one would only repeat it."""
        found = memo.recall(self._key)
        if (
            not found
            or found[0] != self._read
            or any((self._out / n).exists() for n in (STAGE, LOCK))
        ):
            return None
        kept, warnings = json.loads(found[2])
        if found[1] != self._left(kept):
            return None
        return Outcome(kept, [Diagnostic(**w | {"notes": tuple(w["notes"])}) for w in warnings])

    def issue(self, outcome: Outcome) -> None:
        """Call it while the folder is held. A warning that quotes a file cannot be kept."""
        left = self._left(outcome.kept)
        if left and not any(warning.span for warning in outcome.warnings):
            told = json.dumps([outcome.kept, [asdict(warning) for warning in outcome.warnings]])
            memo.remember(self._key, [self._read, left, told])

    def _left(self, kept: Sequence[str]) -> str | None:
        """The folder, and the spec's imports, which it names by holding their copies."""
        with suppress(AttncError, OSError):
            described = manifest.read(self._out)
            files = described["files"]
            if "spec" in described and described["spec"]["file"] in files:
                copies = (Path(name) for name in files if name.startswith(f"{SPEC_FOLDER}/"))
                imports = (self._spec.parent / name.relative_to(SPEC_FOLDER) for name in copies)
                others = sorted(set(os.listdir(self._out)) - {*files, SPEC_FOLDER, STAGE, LOCK})  # noqa: PTH208
                held = _contents([*(self._out / name for name in (*files, *kept)), *imports])
                return _digest(held, [_stamp(self._out / name) for name in others])
        return None


def _contents(paths: Iterable[Path]) -> list[tuple[str, str | None]]:
    return [(path.name, file_digest(path) if path.is_file() else None) for path in paths]


def _stamp(path: Path) -> tuple[str, int, int]:
    stat = path.lstat()
    return str(path), stat.st_size, stat.st_mtime_ns


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()
