"""What the commands that take either a spec or a compiled folder have in common."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from attnc import manifest
from attnc.diagnostics import Diagnostic, error
from attnc.options import Options, StrPath

Progress = Callable[[Diagnostic], None]

_MODEL_FILES = (".onnx", ".data", ".onnx_data")
_GENAI_CONFIG = "genai_config.json"
_DESCRIPTIONS = (manifest.FILE, _GENAI_CONFIG)
_SINGULAR = {"features": "feature", "needs": "need", "switchable_adapters": "switchable_adapter"}


def is_folder(model: StrPath) -> bool:
    path = Path(model)
    if not path.exists():
        raise error(f"`{path}` does not exist", hint="name a .kv spec or a model folder")
    if path.is_file() and (path.suffix.lower() in _MODEL_FILES or path.name in _DESCRIPTIONS):
        hint = f"name the folder that holds it: {path.parent}"
        raise error(f"`{path}` is one file of a model, and not a spec or a folder", hint=hint)
    return path.is_dir()


def is_foreign(folder: Path) -> bool:
    """Whether another exporter wrote it. Raises `AttncError` if no exporter did."""
    if (folder / manifest.FILE).exists():
        return False
    if not (folder / _GENAI_CONFIG).exists():
        hint = manifest.inner_models(folder) or "run `attnc compile`"
        lacks = f"it has no {manifest.FILE} and no {_GENAI_CONFIG}"
        raise error(f"{folder} is not a compiled model: {lacks}", hint=hint)
    return True


def refuse_overrides(folder: StrPath, options: Options, allowed: Collection[str]) -> None:
    """A flag that only planning reads would be silently ignored for a folder."""
    for name, value in options.items():
        if value is not None and name not in allowed:
            flag = f"--{_SINGULAR.get(name, name)}".replace("_", "-")
            raise error(
                f"`{flag}` overrides a spec, and {folder} is already compiled",
                hint="name the spec in place of the folder, or leave the flag out",
            )


def require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise error(f"`{name}` is {count}, and must be 1 or more")


def quiet(diagnostic: Diagnostic) -> None:
    """The default `progress`."""


def note(message: str) -> Diagnostic:
    return Diagnostic(message, level="note")
