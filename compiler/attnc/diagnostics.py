"""Errors and warnings as plain data, and how they look to a user."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

_WIDEST_EXCERPT = 160


@dataclass(frozen=True)
class Source:
    """One file's text, with its byte-order mark removed and its line ends made `\\n`."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """The characters `start` to `end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    """One problem: what is wrong, where, and what to do about it. `str()` renders it."""

    message: str
    span: Span | None = None
    hint: str | None = None
    notes: tuple[str, ...] = ()
    level: Literal["error", "warning", "note"] = "error"

    def __str__(self) -> str:
        lines = [f"{self.level}: {self.message}"]
        if self.span:
            lines += _excerpt(self.span)
        lines += [f"  note: {note}" for note in self.notes]
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return _printable("\n".join(lines))


class AttncError(Exception):
    """A refusal that the user can act on. Any other exception is a bug in attnc."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


def error(
    message: str, span: Span | None = None, hint: str | None = None, notes: Iterable[str] = ()
) -> AttncError:
    return AttncError(Diagnostic(message, span, hint, tuple(notes)))


def warning(message: str, span: Span | None = None, hint: str | None = None) -> Diagnostic:
    return Diagnostic(message, span, hint, level="warning")


def raise_together(errors: Iterable[AttncError]) -> None:
    """Raise all the errors as one, each diagnostic once. Does nothing if there are none."""
    diagnostics = dict.fromkeys(d for e in errors for d in e.diagnostics)
    if diagnostics:
        raise AttncError(*diagnostics)


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """A hint that names the nearest known spelling, if one is near."""
    # The true ratio takes quadratic time, so only the likeliest of many candidates get it.
    name = name[:200]
    likely = sorted(known, key=lambda k: (-difflib.SequenceMatcher(a=k, b=name).quick_ratio(), k))
    nearest = difflib.get_close_matches(name, likely[:50], n=1, cutoff=0.65)
    return f"did you mean `{nearest[0]}`?" if nearest else None


def _excerpt(span: Span) -> list[str]:
    first = span.start - span.column + 1
    line = span.source.text[first:].split("\n", 1)[0]
    start, end = span.start - first, span.end - first
    before = line[:start][-_WIDEST_EXCERPT // 2 :]
    marked = line[start:end][:_WIDEST_EXCERPT]
    shown = (before + line[start:])[:_WIDEST_EXCERPT].replace("\t", "    ")
    gutter = " " * len(str(span.line))
    return [
        f"{gutter}--> {span}",
        f"{gutter} |",
        f"{span.line} | {shown}".rstrip(),
        f"{gutter} | {' ' * _width(before)}{'^' * max(_width(marked), 1)}",
    ]


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return (
        len(text) + wide + 3 * text.count("\t") - sum(map(bool, map(unicodedata.combining, text)))
    )


def _printable(text: str) -> str:
    """Messages quote other people's files, whose control characters must not reach a terminal."""
    return "".join(
        "\ufffd" if c != "\n" and unicodedata.category(c) in ("Cc", "Cs") else c for c in text
    )
