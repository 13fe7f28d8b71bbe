"""Formatting specs in place."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from attnc.diagnostics import AttncError, error, raise_together
from attnc.frontend.modules import read_source
from attnc.options import StrPath
from attnc.syntax.layout import formatted
from attnc.textfiles import rewrite_text


def fmt(*paths: StrPath, check: bool = False) -> list[Path]:
    """Format files, and the `.kv` files in folders. Returns those whose layout was not standard.

    With `check`, or if any file does not parse, nothing is written.

    >>> fmt("specs", check=True)
    []
    """
    changes: dict[Path, str] = {}
    errors = []
    for path in dict.fromkeys(file for given in paths for file in _files(Path(given))):
        try:
            source = read_source(path)
            if (text := formatted(source)) != source.text:
                changes[path] = text
        except AttncError as mistake:
            errors.append(mistake)
    raise_together(errors)
    if not check:
        for path, text in changes.items():
            rewrite_text(path, text)
    return list(changes)


def _files(given: Path) -> Iterator[Path]:
    if not given.is_dir():
        yield given
        return
    found = [
        path
        for path in sorted(given.rglob("*.kv"))
        # A hidden folder, such as a virtual environment, holds other people's files.
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(given).parts)
    ]
    if not found:
        raise error(f"`{given}` holds no .kv files")
    yield from found
