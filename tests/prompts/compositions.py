"""Writes `prompts/compositions.txt` from the normaliser that transformers uses.

Run `python tests/prompts/compositions.py`. `attnc_compose` in `helpers.jinja` gives the layout.
"""

import sys
import unicodedata
from itertools import groupby
from pathlib import Path

from tokenizers import normalizers

import attnc.prompts

NFC, NFD = normalizers.NFC().normalize_str, normalizers.NFD().normalize_str
FINALS = [chr(code) for code in range(0x11A8, 0x11C3)]


def combining_class(mark):
    """The library has an older Unicode than Python, and does not move the marks that it lacks."""
    pairs = (mark + "\u0334", "\u0345" + mark)
    return unicodedata.combining(mark) * any(NFD(pair) != pair for pair in pairs)


def entries():
    every = [c for c in map(chr, range(sys.maxunicode)) if unicodedata.category(c)[0] != "C"]
    composite = {c: NFD(c) for c in every if NFD(c) != c and NFD(c)[-1] not in FINALS}
    kept = {c: parts for c, parts in composite.items() if NFC(c) == c}
    marks = {mark for parts in kept.values() for mark in parts[1:]}
    letters = sorted({*kept, *(parts[0] for parts in kept.values())})
    for c in every:
        if c in FINALS:
            yield [c, str(-1 - FINALS.index(c))]
        elif c in composite and c not in kept:
            yield [c, "0", "", NFC(c)]
        elif c in marks:
            pairs = [(a, NFC(a + c)) for a in letters if NFC(a + c) != a + c]
            yield [c, str(combining_class(c)), *(text for pair in pairs for text in pair)]
        elif unicodedata.combining(c) and combining_class(c):
            yield [c, str(combining_class(c))]


if __name__ == "__main__":
    groups = groupby(entries(), lambda entry: entry[0].encode()[:-1])
    text = "".join(" ".join(map(",".join, group)) + "\n" for _, group in groups)
    Path(attnc.prompts.__file__).with_name("compositions.txt").write_text(text, encoding="utf-8")
