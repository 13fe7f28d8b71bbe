"""A model folder while one compile holds it: what attnc owns there, and how that is replaced."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from attnc import manifest
from attnc.checkpoints.disk import require_space
from attnc.checkpoints.fingerprint import backdate, file_digest
from attnc.diagnostics import AttncError, error
from attnc.output.standin import NEW, remove_stale, stand_in
from attnc.output.system import locked, uninterrupted

STAGE = ".attnc-staging"


@dataclass(frozen=True)
class Data:
    """The data file, which is written only if the folder does not hold it already.

    `write` gives its SHA-256.
    """

    name: str
    fingerprint: str
    size: int
    write: Callable[[Path], str]


@dataclass(frozen=True)
class Folder:
    """`previous` is the manifest that the folder holds now, if any.

    `inputs` are the files that the compile reads. They are the user's, whoever wrote them.
    """

    path: Path
    previous: manifest.Manifest | None
    inputs: frozenset[Path]

    @cached_property
    def owned(self) -> set[str]:
        """A published file, such as the model card, becomes the user's once they edit it."""
        if not self.previous:
            return set()
        names = {name for name in self.previous["files"] if not self._behind_a_link(name)}
        names = {name for name in names if self.path / name not in self.inputs}
        edited = {
            name
            for name, digest in self.previous.get("published", {}).items()
            if name in names and (self.path / name).is_file()
            if hashlib.sha256((self.path / name).read_bytes()).hexdigest() != digest
        }
        return {manifest.FILE, *names} - edited

    def lends(self, name: str, content: bytes) -> bool:
        """Whether someone else's file, such as the checkpoint's own, already has this content."""
        return name not in self.owned and _holds(self.path / name, content)

    def is_free(self, name: str) -> bool:
        path = self.path / name
        taken = os.path.lexists(path) and (name not in self.owned or path.is_dir())
        return not taken and not self._behind_a_link(name)

    def require_free(self, names: Iterable[str]) -> None:
        for name in names:
            if not self.is_free(name):
                raise error(
                    f"{self._behind_a_link(name) or self.path / name} is in the way, "
                    "and attnc did not write it",
                    hint="move it, or choose another folder with `-o`",
                )

    def provide(self, data: Data) -> str:
        """Keep the data file if it is right, or write one for `update`. Returns its SHA-256."""
        if self.previous and (weights := self.previous["weights"]):
            path, digest = self.path / data.name, self.previous.get("data_sha256")
            alike = weights["fingerprint"] == data.fingerprint and path.is_file()
            if digest and alike and file_digest(path) == digest:
                return digest
        hint = "free some space, or choose a folder on another disk with `-o`"
        require_space(self.path, data.size, "the data file", hint)
        digest = data.write(staged := self._staged(data.name))
        backdate(staged)
        return digest

    def update(self, files: Mapping[str, bytes], data: Data | None) -> tuple[str, ...]:
        """Make `files`, and perhaps the data file, all that attnc has here. Returns what is new."""
        names = {*files, *([data.name] if data else [])}
        self.require_free(sorted(names))
        changed = {name for name, content in files.items() if not _holds(self.path / name, content)}
        staged = {data.name} if data and (self.path / STAGE / NEW / data.name).exists() else set()
        if not changed and not staged:
            return ()
        written = {manifest.FILE, *changed, *staged}
        # No graph stays in place, even an unchanged one, so that none loads during the change.
        moved = written | set(filter(_is_graph, files))
        for name in moved - staged:
            self._staged(name).write_bytes(files[name])
        self._commit(moved, self.owned - (names - moved))
        return tuple(sorted(written))

    def _staged(self, name: str) -> Path:
        path = self.path / STAGE / NEW / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _behind_a_link(self, name: str) -> Path | None:
        """Whatever stands in place of one of the name's folders: a link, or a file."""
        folders = (self.path / parent for parent in Path(name).parents[:-1])
        return next((f for f in folders if f.is_symlink() or f.is_file()), None)

    def _commit(self, new: set[str], old: set[str]) -> None:
        """Move the staged files in, while a stand-in shows the finished folder."""
        with uninterrupted():
            with stand_in(self.path, self.path / STAGE, {*old, STAGE}) as folder:
                failure = _move_in(folder, new, old)
            parents = {parent for name in new | old for parent in Path(name).parents[:-1]}
            for parent in sorted(parents, reverse=True):
                with suppress(OSError):  # unless it is empty
                    (self.path / parent).rmdir()
        if failure:
            raise failure


def _move_in(folder: Path, new: set[str], old: set[str]) -> OSError | None:
    """Replace the old files, or else put them all back and return why.

    They are moved aside and not deleted, which Windows refuses for a model that is loaded. Should
    the process be killed, the order keeps a mixed model from loading: graphs leave first and arrive
    last. And the manifest lists attnc's files at every moment.
    """
    stage, undo = folder / STAGE, list[Callable[[], object]]()

    def move(source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        undo.append(lambda: target.replace(source))

    try:
        # A new name, since what an earlier compile moved aside may still be in use.
        aside, described = Path(tempfile.mkdtemp(dir=stage)), folder / manifest.FILE
        for name in sorted(old - {manifest.FILE}, key=lambda name: (not _is_graph(name), name)):
            if os.path.lexists(folder / name) and not (folder / name).is_dir():
                move(folder / name, aside / name)
        if manifest.FILE in old:
            shutil.copyfile(described, aside / manifest.FILE)
        move(stage / NEW / manifest.FILE, described)
        if manifest.FILE in old:
            undo[-1] = lambda: (aside / manifest.FILE).replace(described)
        for name in sorted(new - {manifest.FILE}, key=lambda name: (_is_graph(name), name)):
            move(stage / NEW / name, folder / name)
    except OSError as failure:
        for step in reversed(undo):
            step()
        return failure
    return None


def _is_graph(name: str) -> bool:
    return name.endswith(".onnx")


@contextmanager
def claim(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Folder]:
    """Hold the folder against other compiles. If it is new and stays empty, it is removed again."""
    path = Path(os.path.realpath(path))
    if os.path.lexists(path) and not path.is_dir():
        raise error(f"{path} is not a folder", hint="`-o` names the folder that holds the model")
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        with locked(path):
            try:
                remove_stale(path, STAGE)  # which knows its links by the staged files
                shutil.rmtree(path / STAGE, ignore_errors=True)
                yield Folder(path, _previous(path), frozenset(file.resolve() for file in inputs))
            finally:
                with uninterrupted():
                    shutil.rmtree(path / STAGE, ignore_errors=True)
    finally:
        with suppress(OSError):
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
