"""The macros and tables that a rewritten template begins with."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from attnc.prompts.printer import Printer, quoted, tag
from attnc.prompts.templates import environment

_NAME = re.compile(r"attnc_\w+")
# The controls, spaces and format characters that Python's `repr` escapes, below its planes of
# private and unassigned ones.
_ESCAPED = (
    *(range(0x01, 0x09), range(0x0B, 0x0D), range(0x0E, 0x20), range(0x7F, 0xA1), [0xAD, 0x61C]),
    *(range(0x2000, 0x2010), range(0x2028, 0x2030), range(0x205F, 0x2070), [0x3000, 0xFEFF]),
)


def helpers_of(body: str) -> list[str]:
    """The definitions that the template needs, and those that they need."""
    known = _definitions()
    needed: set[str] = set()
    pending = [body]
    while pending:
        found = {*_NAME.findall(pending.pop())} & known.keys() - needed
        needed |= found
        pending += (known[name] for name in found)
    return [text for name, text in known.items() if name in needed]


@cache
def _definitions() -> dict[str, str]:
    escapes = (f"{chr(code)},{ascii(chr(code))[2:-1]}" for codes in _ESCAPED for code in codes)
    tables = {"unprintable": " ".join(escapes), "compositions": _read("compositions.txt").strip()}
    texts = [tag(f"set attnc_{name} = {quoted(table)}") for name, table in tables.items()]
    source = re.sub(r"(?m)^ +|\n", "", _read("helpers.jinja"))
    texts += ("\n".join(Printer().statement(node)) for node in environment().parse(source).body)
    return {_NAME.findall(text)[0]: text for text in texts}


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
