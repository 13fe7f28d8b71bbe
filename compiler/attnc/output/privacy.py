"""Keeps this machine's paths and the user's credentials out of a folder that may be uploaded."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from attnc.textfiles import decode, parse_json

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# transformers saves the arguments that a config or a tokenizer was loaded with.
_LOADER_ARGUMENT = re.compile(
    r"(use_auth_|auth_|access_|hf_|(push_to_)?hub_)?token|\w*(api_key|secret|password)"
    r"|proxies|endpoint|cache_dir|subfolder"
)
_PLACE_KEY = re.compile(r"(\w+_)?(path|file|dir|folder|root)")
_PATH = re.compile(r"(~|\.\.?)?/[^/\s]+/.+|[A-Za-z]:[\\/].+|\\\\.+|\w+://.*@.+")
# These hold the model's own text, which may look like anything.
_VERBATIM = re.compile(r"\w*(_token|_tokens|_tokens_decoder|template|schema)")


def last_name(path: str) -> str:
    return PureWindowsPath(path).name or "."  # which reads both systems' paths


def public_name(location: str, base: Path) -> str:
    """A hub id as it is. A path, which `base` is the start of, as `./` and its last name."""
    on_the_hub = _HUB_ID.fullmatch(location) and not (base / location).exists()
    if on_the_hub or PureWindowsPath(location).parent == PureWindowsPath():
        return location
    return f"./{last_name(location)}"


def public_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, as JSON data in a fixed order."""

    def public(value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return public_name(os.fspath(value), Path.cwd())
        if isinstance(value, Mapping):
            return {key: public(value[key]) for key in sorted(value)}
        return value if isinstance(value, int) else [public(item) for item in value]

    return {name: public(value) for name, value in sorted(options.items()) if value is not None}


def public_config(name: str, content: bytes) -> bytes:
    """A config without where and how it was loaded. If it tells neither, its bytes stay."""
    if not name.endswith("config.json"):
        return content
    config = parse_json(decode(content)[0], name)
    public = _public("", config)
    return content if public == config else (json.dumps(public, indent=2) + "\n").encode()


def _public(key: str, value: Any) -> Any:
    if _VERBATIM.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {k: _public(k, v) for k, v in value.items() if not _is_loader_argument(k, v)}
    if isinstance(value, list):
        return [_public(key, item) for item in value]
    if value and isinstance(value, str) and (_PLACE_KEY.fullmatch(key) or _PATH.fullmatch(value)):
        return last_name(value.rpartition("@")[2])
    return value


def _is_loader_argument(key: str, value: Any) -> bool:
    return isinstance(value, str | dict) and bool(_LOADER_ARGUMENT.fullmatch(key))
