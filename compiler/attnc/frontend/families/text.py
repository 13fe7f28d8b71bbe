"""Values and expressions as text, laid out so that a spec reads as if written by hand."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Sequence

from attnc.options import PROVIDERS
from attnc.targets.table import NEWEST

_WIDTH = 100
# Indent, opening, contents, closing. Comments, and texts of more than a word, are never broken.
_BRACKETED = r'( *)([^(\["#]*[(\[])((?:[^"#]|"\w*")*)([)\]],?)'


def target(quant: str | None) -> str:
    name, packed = PROVIDERS[0], f", quant = {quant}" if quant else ""
    return f'target {name} {{ provider = {name}, ort = "{NEWEST}", dtype = f32{packed} }}'


def literal(value: object) -> str:
    """A value in the language. Text is taken to be code already."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return _shortest(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    return str(value)


def pattern(groups: Sequence[str]) -> str:
    """A short expression for a list of layers."""
    count = len(groups)
    period = next(p for p in range(1, count + 1) if list(groups[p:]) == list(groups[: count - p]))
    if 1 < period < count - 1:
        return f"cycle({_runs(groups[:period])}, {count})"
    return _runs(groups)


def wrap(line: str) -> str:
    """Break a long line that ends in a call or a list, inside the brackets."""
    match = re.fullmatch(_BRACKETED, line)
    items = _items(match[3]) if match and len(line) > _WIDTH else None
    if not match or not items:
        return line
    outer, inner = match[1], match[1] + "  "
    if match[2].endswith("["):
        body = textwrap.wrap(
            ", ".join(items) + ",",
            _WIDTH,
            initial_indent=inner,
            subsequent_indent=inner,
            break_on_hyphens=False,
        )
    else:
        body = [wrap(f"{inner}{item},") for item in items]
    return "\n".join([outer + match[2], *body, outer + match[4]])


def _shortest(number: float) -> str:
    plain = repr(number).removesuffix(".0")
    candidates = (f"{number:.{digits}e}" for digits in range(17))
    exact = next(text for text in candidates if float(text) == number)
    mantissa, exponent = exact.split("e")
    scientific = f"{mantissa}e{int(exponent)}"
    return scientific if "e" in plain or len(scientific) + 1 < len(plain) else plain


def _runs(groups: Sequence[str]) -> str:
    runs = [(name, len(list(same))) for name, same in itertools.groupby(groups)]
    parts: list[str] = []
    for single, some in itertools.groupby(runs, key=lambda run: run[1] == 1):
        if single:
            parts.append(literal([name for name, _ in some]))
        else:
            parts += [f"repeat({name}, {count})" for name, count in some]
    return " + ".join(parts)


def _items(text: str) -> list[str] | None:
    """The text between commas, or None if it does not lie inside one pair of brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if depth < 0:
            return None
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]
