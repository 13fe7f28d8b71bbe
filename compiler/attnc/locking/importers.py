"""Which specs a changed file bears on, for a hook that is handed any `.kv` or lock file."""

from __future__ import annotations

from pathlib import Path

from attnc.diagnostics import AttncError
from attnc.frontend.modules import File, read_files
from attnc.locking.lockfile import SUFFIX


def specs_behind(path: Path) -> list[Path]:
    """A lock's spec, the specs that import a module, or else the path itself."""
    if path.name.endswith(f".kv{SUFFIX}"):
        return [path.with_suffix("")]
    own = _files(path)
    if not own or _is_spec(own):
        return [path]
    # An import reaches only down from the importer's folder.
    here = Path.cwd()
    above = [folder for folder in path.parent.parents if folder.resolve().is_relative_to(here)]
    candidates = (spec for folder in (path.parent, *above) for spec in sorted(folder.glob("*.kv")))
    return [spec for spec in candidates if _imports(spec, path)] or [path]


def _imports(spec: Path, module: Path) -> bool:
    files = _files(spec)
    names = (Path(file.name) for file in files if not file.in_stdlib)
    return _is_spec(files) and any(name.resolve() == module.resolve() for name in names)


def _is_spec(files: tuple[File, ...]) -> bool:
    return bool(files and files[-1].module.blocks("model"))


def _files(path: Path) -> tuple[File, ...]:
    try:
        return read_files(path, readers=True)
    except AttncError:  # checking the file itself reports this
        return ()
