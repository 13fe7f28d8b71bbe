"""A model folder while one compile holds it: what attnc owns there, and how that is replaced."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from attnc import manifest
from attnc.checkpoints.disk import require_space
from attnc.checkpoints.fingerprint import file_digest
from attnc.diagnostics import AttncError, error
from attnc.lowering.storage import DATA_FILE
from attnc.output.standin import remove_stale, stand_in
from attnc.output.system import locked, uninterrupted

_STAGE = ".attnc-staging"
_GRAPH = "model.onnx"


@dataclass(frozen=True)
class Data:
    """The data file, which is written only if the folder does not hold it already."""

    fingerprint: str
    size: int
    write: Callable[[Path], None]


@dataclass(frozen=True)
class Folder:
    """`previous` is the manifest that the folder holds now, if any."""

    path: Path
    previous: manifest.Manifest | None

    @property
    def owned(self) -> set[str]:
        return {manifest.FILE, *self.previous["files"]} if self.previous else set()

    def lends(self, name: str, content: bytes) -> bool:
        """Whether someone else's file, such as the checkpoint's own, already has this content."""
        return name not in self.owned and _holds(self.path / name, content)

    def require_free(self, names: Iterable[str]) -> None:
        for name in names:
            path = self.path / name
            if os.path.lexists(path) and (name not in self.owned or path.is_dir()):
                raise error(
                    f"{path} is in the way, and attnc did not write it",
                    hint="move it, or choose another folder with `-o`",
                )

    def provide(self, data: Data) -> str:
        """Keep the data file if it is right, or write one for `update`. Returns its SHA-256."""
        if self.previous and (weights := self.previous["weights"]):
            path, digest = self.path / DATA_FILE, self.previous.get("data_sha256")
            alike = weights["fingerprint"] == data.fingerprint and path.is_file()
            if digest and alike and file_digest(path) == digest:
                return digest
        hint = "free some space, or choose a folder on another disk with `-o`"
        require_space(self.path, data.size, "the data file", hint)
        (self.path / _STAGE).mkdir(exist_ok=True)
        data.write(self.path / _STAGE / DATA_FILE)
        return file_digest(self.path / _STAGE / DATA_FILE)

    def update(self, files: Mapping[str, bytes], with_data: bool) -> tuple[str, ...]:
        """Make `files`, and perhaps the data file, all that attnc has here. Returns what is new."""
        stage = self.path / _STAGE
        names = {*files, *([DATA_FILE] if with_data else [])}
        self.require_free(sorted(names))
        new = {name for name, content in files.items() if not _holds(self.path / name, content)}
        if (stage / DATA_FILE).exists():
            new.add(DATA_FILE)
        if not new:
            return ()
        new.add(manifest.FILE)
        stage.mkdir(exist_ok=True)
        for name in new - {DATA_FILE}:
            (stage / name).write_bytes(files[name])
        self._commit(new, self.owned - (names - new))
        return tuple(sorted(new))

    def _commit(self, new: set[str], old: set[str]) -> None:
        """Move the staged files in, while a stand-in shows the finished folder.

        Where there can be no stand-in, the order still keeps a mixed model from loading: the graph
        leaves first and arrives last. And the manifest lists attnc's files at every moment.
        """
        with uninterrupted(), stand_in(self.path, self.path / _STAGE, {*old, _STAGE}) as folder:
            stage = folder / _STAGE
            if _GRAPH not in new:
                (folder / _GRAPH).replace(stage / _GRAPH)
            for name in sorted(old - {manifest.FILE}, key=lambda name: name != _GRAPH):
                if not (folder / name).is_dir():
                    (folder / name).unlink(missing_ok=True)
            for name in (manifest.FILE, *sorted(new - {manifest.FILE, _GRAPH}), _GRAPH):
                (stage / name).replace(folder / name)


@contextmanager
def claim(path: Path) -> Iterator[Folder]:
    """Hold the folder against other compiles. If it is new and stays empty, it is removed again."""
    path = Path(os.path.realpath(path))
    if os.path.lexists(path) and not path.is_dir():
        raise error(f"{path} is not a folder", hint="`-o` names the folder that holds the model")
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    with locked(path):
        try:
            shutil.rmtree(path / _STAGE, ignore_errors=True)
            remove_stale(path, _STAGE)
            yield Folder(path, _previous(path))
        finally:
            with uninterrupted(), suppress(OSError):
                shutil.rmtree(path / _STAGE, ignore_errors=True)
                for folder in made:
                    folder.rmdir()


def _previous(path: Path) -> manifest.Manifest | None:
    if not (path / manifest.FILE).exists():
        return None
    try:
        return manifest.read(path)
    except AttncError as cause:
        raise error(
            f"cannot tell which files in {path} attnc wrote",
            hint="remove the old model yourself, or choose another folder with `-o`",
            notes=[diagnostic.message for diagnostic in cause.diagnostics],
        ) from None


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
