"""Makes a change of several files in one folder look like a single step.

A sibling folder of hard links, showing the finished state, trades places with the real folder
while that is changed, and then trades back. So the path names a whole model at every moment, even
after a kill, and the folder keeps its identity: a shell that is in it stays in it.
"""

from __future__ import annotations

import glob
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

from attnc import manifest
from attnc.diagnostics import AttncError
from attnc.output.system import LOCK, MAY_SWAP, exchange

NEW = "new"  # the part of the stage that holds the files to move in

_MOST_LINKS = 2000


@contextmanager
def stand_in(folder: Path, stage: Path, leave_out: Collection[str]) -> Iterator[Path]:
    """Yields where the real folder is meanwhile: `folder` itself if no stand-in is possible.

    The finished state is the folder less the paths in `leave_out`, plus the stage's new files.
    """
    with ExitStack() as undo:
        try:
            # Windows could not even remove a link to a loaded model's data file.
            if not MAY_SWAP or len(list(islice(folder.rglob("*"), _MOST_LINKS))) == _MOST_LINKS:
                raise OSError("no swap, or too many files to link")
            twin = Path(tempfile.mkdtemp(prefix=_prefix(folder), dir=folder.parent))
            undo.callback(_remove, twin, folder, stage.name)
            _link(stage / NEW, twin, ())
            # The lock is linked too, so a compile that arrives during the swap still waits.
            _link(folder, twin, {folder / name for name in leave_out})
            exchange(folder, twin)
        except OSError:
            undo.close()
            twin = folder
        # If the change fails, the stand-in stays in place, since it is the one that is whole.
        yield twin
        if twin != folder:
            exchange(folder, twin)
            _rescue(twin, folder)


def remove_stale(folder: Path, stage: str) -> None:
    """Clear away what a killed compile left beside the folder."""
    with suppress(OSError):
        for twin in folder.parent.glob(f"{glob.escape(_prefix(folder))}{'?' * 8}"):
            if not twin.is_symlink():
                _remove(twin, folder, stage)


def _prefix(folder: Path) -> str:
    return f".{folder.name}.attnc-swap-"


def _link(source: Path, twin: Path, leave_out: Collection[Path]) -> None:
    for path in source.iterdir():
        if path in leave_out:
            continue
        if path.is_dir() and not path.is_symlink():
            (twin / path.name).mkdir(exist_ok=True)
            _link(path, twin / path.name, leave_out)
        else:
            os.link(path, twin / path.name, follow_symlinks=False)
    shutil.copymode(source, twin)


def _rescue(twin: Path, folder: Path) -> None:
    """Move over what other programs made in the stand-in while it had the folder's name."""
    with suppress(OSError):
        for path in twin.iterdir():
            if not os.path.lexists(folder / path.name):
                path.rename(folder / path.name)
            elif path.is_dir() and not path.is_symlink():
                _rescue(path, folder / path.name)


def _remove(twin: Path, folder: Path, stage: str) -> None:
    """Removes attnc's own files, and links to files that `folder` holds too. Nothing else."""
    shutil.rmtree(twin / stage, ignore_errors=True)
    with suppress(AttncError, OSError):
        own = set(manifest.read(twin)["files"]) - {manifest.FILE}
        for name in (*own, LOCK, manifest.FILE):
            if (twin / name).parent.resolve().is_relative_to(twin):
                (twin / name).unlink(missing_ok=True)
    _unlink_shared(twin, folder, folder / stage / NEW)


def _unlink_shared(twin: Path, *originals: Path) -> None:
    with suppress(OSError):
        for path in twin.iterdir():
            others = [p for o in originals if os.path.lexists(p := o / path.name)]
            if path.is_dir() and not path.is_symlink():
                _unlink_shared(path, *others)
            elif any(os.path.samestat(path.lstat(), other.lstat()) for other in others):
                path.unlink()
        twin.rmdir()
