"""A checkpoint's licence: its files, and what its model card declares."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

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
    from huggingface_hub import metadata_load

    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        found = metadata_load(folder / CARD) or {}
        return {key: found[key] for key in _KEYS if found.get(key) and _is_text(found[key])}
    return {}


def _is_text(value: object) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
