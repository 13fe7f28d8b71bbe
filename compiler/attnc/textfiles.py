"""Text and JSON files as people really save them."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import webencodings

from attnc import limits
from attnc.diagnostics import Source, Span, error
from attnc.options import StrPath


def read_text(path: StrPath, limit: int = limits.TEXT_FILE_BYTES) -> str:
    """A file's text, without its byte-order mark and with `\\n` for every line end."""
    return read_verbatim(path, limit).replace("\r\n", "\n").replace("\r", "\n")


def read_verbatim(path: StrPath, limit: int = limits.TEXT_FILE_BYTES) -> str:
    """With its own line ends, so that a file in plain UTF-8 encodes to the same bytes."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise error(f"`{path}` does not exist") from None
    except IsADirectoryError:
        raise error(f"`{path}` is a folder, not a file") from None
    except (OSError, ValueError) as problem:
        reason = getattr(problem, "strerror", None) or problem
        raise error(f"cannot read `{path}`: {reason}") from None
    if len(data) > limit:
        raise error(f"`{path}` is larger than the limit of {limit // 1024:,} KiB")
    try:
        text = decode(data)[0]
    except UnicodeDecodeError as problem:
        data = problem.object
        line = data.count(b"\n", 0, problem.start) + 1
        raise error(
            f"`{path}` is not UTF-8 text: line {line} has the byte 0x{data[problem.start]:02x}",
            hint="save the file as UTF-8",
        ) from None
    return text.lstrip("\ufeff")


def decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding, which is UTF-8 unless a byte-order mark says otherwise."""
    text, encoding = webencodings.decode(data, webencodings.UTF8, errors="strict")
    return text, encoding.codec_info.name


def rewrite_text(path: StrPath, text: str) -> None:
    """Replace a user's text file, keeping its CRLFs."""
    crlf = b"\r\n" in Path(path).read_bytes()
    replace_file(path, (text.replace("\n", "\r\n") if crlf else text).encode())


def replace_file(path: StrPath, data: bytes) -> None:
    """Write a file in one step. An existing one keeps its permissions and the links to it."""
    real = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".attnc-", dir=real.parent) as scratch:
            fresh = Path(scratch, real.name)
            with fresh.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if real.exists():
                shutil.copymode(real, fresh)
            fresh.replace(real)
    except OSError as problem:
        raise error(f"cannot write `{path}`: {problem.strerror or problem}") from None


def read_json(path: StrPath) -> dict[str, Any]:
    """The JSON object in a file."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: StrPath) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except json.JSONDecodeError as problem:
        span = Span(Source(str(path), text), problem.pos, problem.pos + 1)
        hint = None
        if text.startswith("version https://git-lfs"):
            hint = "this is a Git LFS pointer; run `git lfs pull`"
        reason = problem.msg[0].lower() + problem.msg[1:].removesuffix(" at")
        raise error(f"`{path}` is not valid JSON: {reason}", span, hint) from None
    except RecursionError:
        raise error(f"`{path}` is nested too deeply") from None
    except ValueError:
        raise error(f"`{path}` holds a number with too many digits") from None
    if not isinstance(data, dict):
        raise error(f"`{path}` must hold a JSON object, `{{...}}`")
    if _too_deep(data):
        raise error(f"`{path}` is nested too deeply")
    return data


def _too_deep(data: dict[str, Any]) -> bool:
    level: list[Any] = [data]
    for _ in range(limits.NESTING):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    return bool(level)
