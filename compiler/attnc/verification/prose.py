"""Ordinary English as tokens. Quantisation errors measured on random tokens say little."""

from __future__ import annotations

from pathlib import Path

from attnc.diagnostics import AttncError
from attnc.prompts.encoder import Encoder

PROSE = Path(__file__).with_suffix(".txt")


def prose(folder: Path) -> tuple[int, ...]:
    """Empty if the folder has no tokenizer that can be read."""
    try:
        return tuple(Encoder(folder).ids(PROSE.read_text(encoding="utf-8")))
    except AttncError:
        return ()
