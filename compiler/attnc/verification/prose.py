"""Ordinary English as tokens. Quantisation errors measured on random tokens say little."""

from __future__ import annotations

from pathlib import Path

from attnc.diagnostics import AttncError
from attnc.runtime.chat.text import tokenizer_of
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import reporting


def prose(session: GenaiSession) -> tuple[int, ...]:
    """Empty if the folder has no tokenizer that genai can use."""
    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    try:
        with reporting("the tokenizer failed"):
            return tuple(tokenizer_of(session).encode(text).tolist())
    except AttncError:
        return ()
