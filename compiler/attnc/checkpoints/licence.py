"""A checkpoint's licence: its files, and what its model card declares."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from attnc.diagnostics import AttncError
from attnc.textfiles import read_text

CARD = "README.md"

_FILE = re.compile(r"(licen[cs]e|copying|notice|use_policy)([_-]\w{1,30})?(\.(md|txt|pdf))?", re.I)
_KEYS = ("license", "license_name", "license_link")


def is_licence(name: str) -> bool:
    return bool(_FILE.fullmatch(name))


def licence_files(folder: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(folder.iterdir()) if is_licence(path.name) and path.is_file())
    return {path.name: path.read_bytes() for path in paths}


def declared_licence(folder: Path) -> dict[str, str | list[str]]:
    """The licence's keys in the card's front matter. A card that cannot be read declares none."""
    import yaml

    with suppress(AttncError, yaml.YAMLError, RecursionError):
        if matter := re.match(r"\s*---[ \t]*\n(.*?)\n---", read_text(folder / CARD), re.DOTALL):
            data = yaml.load(matter[1], yaml.BaseLoader)  # every value stays a text
            found = {key: data.get(key) for key in _KEYS if isinstance(data, dict)}
            return {key: value for key, value in found.items() if value and _is_text(value)}
    return {}


def _is_text(value: object) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
