"""Remembers answers that are slow to find. Losing one costs time and changes no result."""

from __future__ import annotations

import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path

from attnc.usercache import user_cache


def recall(key: str) -> list[str] | None:
    with suppress(OSError, ValueError, RuntimeError):
        answer = json.loads(_file(key).read_bytes())
        if isinstance(answer, list) and answer and all(isinstance(x, str) for x in answer):
            return answer
    return None


def remember(key: str, answer: list[str]) -> None:
    with suppress(OSError, RuntimeError):  # a home folder may be read-only, or unknown
        file = _file(key)
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(json.dumps(answer).encode())
        Path(draft.name).replace(file)


def _file(key: str) -> Path:
    return user_cache() / hashlib.sha256(key.encode()).hexdigest()
