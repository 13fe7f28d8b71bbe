"""The differences between two sets of records, and how they read."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from attnc.reports.summary import size


@dataclass(frozen=True)
class Change:
    """One value that differs. `path` leads to it in the target's entry of the lock file.

    `before` or `after` is None where there is no such value. An empty path is a whole target.
    """

    target: str
    path: tuple[str, ...]
    before: Any
    after: Any


def compare(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[Change, ...]:
    return tuple(Change(path[0], path[1:], a, b) for path, a, b in _differences((), before, after))


def counts_an_operator(change: Change) -> bool:
    return change.path[:1] == ("graphs",) and len(change.path) == 4


def describe(changes: Sequence[Change], *, edited: bool = True) -> list[str]:
    """Unless the spec was `edited`, a new digest shows only that attnc has changed."""
    lines = []
    for target, own in groupby(changes, lambda change: change.target):
        lines.append(f"target {target}")
        for (counts, path), run in groupby(own, _heading):
            alike = list(run)
            text = ", ".join(map(_count, alike)) if counts else _difference(alike[0], edited)
            line = f"{'.'.join(path)}: {text}" if path else text
            wrapped = textwrap.wrap(line, 100, initial_indent="  ", subsequent_indent="      ")
            lines += [part.replace("\N{NO-BREAK SPACE}", " ") for part in wrapped]
    return lines


def _differences(
    path: tuple[str, ...], before: Any, after: Any
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in {**after, **before}:
            yield from _differences((*path, key), before.get(key), after.get(key))
    elif before != after:
        yield path, before, after


def _heading(change: Change) -> tuple[bool, tuple[str, ...]]:
    """Operator counts share one line."""
    counts = counts_an_operator(change)
    return counts, change.path[:-1] if counts else change.path


def _count(change: Change) -> str:
    parts = change.path[-1], _shown(change.before or 0), "->", _shown(change.after or 0)
    return "\N{NO-BREAK SPACE}".join(parts)


def _difference(change: Change, edited: bool) -> str:
    path, before, after = change.path, change.before, change.after
    if isinstance(before, dict) or isinstance(after, dict):
        return "added" if before is None else "removed" if after is None else "replaced"
    if isinstance(before, list) and isinstance(after, list):
        gained = [f"+{_shown(item)}" for item in after if item not in before]
        lost = [f"-{_shown(item)}" for item in before if item not in after]
        return " ".join(gained + lost) or "reordered"
    if path[-2:-1] == ("workarounds",) and None in (before, after):
        return f"retired (was {_shown(before)})" if after is None else f"needs {_shown(after)}"
    if path[:1] == ("abilities",):
        return "gained" if after else "lost"
    if path == ("mathematics",):
        why = "the model computes something else" if edited else "attnc writes it in other terms"
        return f"{_shown(before)} -> {_shown(after)} ({why})"
    whole = isinstance(before, int) and isinstance(after, int) and max(before, after) < 2**63
    if path and path[-1].endswith("_bytes") and whole:
        return f"{before} -> {after} ({size(before)} -> {size(after)})"
    return f"{_shown(before)} -> {_shown(after)}"


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    text = "none" if value is None else str(value)
    return text if text.isprintable() else ascii(text)
