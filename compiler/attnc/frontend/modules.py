"""A spec's files, and which definition each top-level name means."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from attnc import limits
from attnc.diagnostics import AttncError, Source, did_you_mean, error, raise_together
from attnc.resources import STDLIB, is_ready_spec
from attnc.syntax import tree
from attnc.syntax.parser import parse
from attnc.textfiles import read_text

Definition = tree.Definition | tree.Block

CONFIG_MODULE = "std.config"


@dataclass(frozen=True, eq=False)
class File:
    module: tree.Module = field(repr=False)
    in_stdlib: bool
    imports: tuple[File, ...] = field(repr=False)
    definitions: Mapping[str, Definition] = field(repr=False)

    @property
    def name(self) -> str:
        return self.module.source.name

    def resolve(self, name: str) -> tuple[File, ...]:
        """The file whose definition a name means here. More than one is an ambiguity."""
        if name in self.definitions:
            return (self,)
        if name.startswith("_"):
            return ()
        found = tuple(file for file in self.imports if name in file.definitions)
        return tuple(file for file in found if not file.in_stdlib) or found

    def visible(self) -> set[str]:
        imported = (name for file in self.imports for name in file.definitions)
        return {*self.definitions, *(name for name in imported if not name.startswith("_"))}


def read_source(path: Path, name: str | None = None) -> Source:
    return Source(name or str(path), read_text(path, limits.SPEC_BYTES))


def read_files(path: Path, in_stdlib: bool = False, *, readers: bool = False) -> tuple[File, ...]:
    """The spec and everything that it imports, each file once. The spec is last.

    What follows `reader:` in a file is left out, unless `readers` asks for it.
    """
    if os.path.isfile(path / "config.json"):  # noqa: PTH113
        raise error(f"`{path}` is a checkpoint, not a spec", hint=f"run `attnc init {path}` first")
    if not os.path.lexists(path) and is_ready_spec(path):
        raise error(
            f"`{path}` is one of attnc's ready specs, and there is no copy in this folder",
            hint=f"`attnc init {path}` makes one",
        )
    loader = _Loader(readers)
    loader.read(path, in_stdlib)
    if not readers and stdlib_modules()[CONFIG_MODULE] in loader.files:
        # A file that reads configs with no `reader:` may use the readers of any other.
        return read_files(path, in_stdlib, readers=True)
    raise_together(loader.errors)
    return tuple(loader.files.values())


@cache
def stdlib_modules() -> Mapping[str, Path]:
    return {f"std.{path.stem}": path for path in sorted(STDLIB.glob("*.kv"))}


@cache
def stdlib_exports() -> Mapping[str, str]:
    """The module to import for each name that the stdlib gives to specs."""
    return {
        statement.name.text: module
        for module, path in stdlib_modules().items()
        for statement in parse(read_source(path), reader=False).statements
        if isinstance(statement, tree.Definition) and not statement.name.text.startswith("_")
    }


class _Loader:
    def __init__(self, readers: bool) -> None:
        self._readers = readers
        self.files: dict[Path, File] = {}
        self.errors: list[AttncError] = []
        self._open: dict[Path, str] = {}
        self._seen: set[Path] = set()
        self._imported_size = 0

    def read(self, path: Path, in_stdlib: bool) -> None:
        self._seen.add(path)
        source = read_source(path, f"std/{path.name}" if in_stdlib else None)
        if self._open:
            self._imported_size += len(source.text)
        module = parse(source, self._readers)
        self._open[path] = source.name
        imports = []
        for statement in module.statements:
            if isinstance(statement, tree.Import) and len(self.errors) < limits.MISTAKES:
                try:
                    imports.append(self._import(statement, path.parent))
                except AttncError as mistake:
                    self.errors.append(mistake)
        del self._open[path]
        definitions: dict[str, Definition] = {}
        for statement in module.statements:
            if not isinstance(statement, tree.Import) and defines_a_name(statement):
                definitions.setdefault(statement.name.text, statement)
        found = tuple(dict.fromkeys(file for file in imports if file))
        self.files[path] = File(module, in_stdlib, found, definitions)

    def _import(self, statement: tree.Import, folder: Path) -> File | None:
        # The grammar allows only names here, so no path can climb out of its folder.
        dotted = ".".join(statement.path)
        in_stdlib = statement.path[0] == "std"
        if in_stdlib:
            known = stdlib_modules()
            if dotted not in known:
                near = did_you_mean(dotted, (name for name in known if name[:5] == dotted[:5]))
                listed = near or f"it has {', '.join(known)}"
                raise error(f"the stdlib has no `{dotted}`", statement.span, listed)
            path = known[dotted]
        else:
            path = folder.joinpath(*statement.path).with_suffix(".kv")
            if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a long name)
                meant = f"std.{dotted}" in stdlib_modules()
                hint = f"did you mean `import std.{dotted}`?" if meant else None
                raise error(f"there is no file `{path}` to import", statement.span, hint)
        if path in self._open:
            names = list(self._open.values())[list(self._open).index(path) :]
            raise error(
                f"these files import each other: {' -> '.join([*names, names[0]])}",
                statement.span,
                "move what they share into a file that imports none of them",
            )
        if path not in self._seen:
            if len(self._seen) >= limits.FILES:
                raise error(f"a spec may have at most {limits.FILES} files", statement.span)
            if self._imported_size + path.stat().st_size > limits.SPEC_BYTES:
                most = limits.SPEC_BYTES // 1024
                raise error(f"a spec's imports may hold at most {most} KiB in all", statement.span)
            self.read(path, in_stdlib)
        return self.files.get(path)


def defines_a_name(statement: Definition) -> bool:
    return isinstance(statement, tree.Definition) or statement.keyword == "attention"
