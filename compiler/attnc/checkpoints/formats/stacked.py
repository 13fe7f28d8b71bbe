"""Experts that compressed-tensors has stacked, whatever the format of each.

Every tensor of a projection gains a first axis. Gate's and up's are then joined along the second.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from attnc.checkpoints.formats.coded import inconsistent
from attnc.checkpoints.shards import Entry

_NAME = re.compile(r"(.*\.experts\.)([a-z]\w*)(\.\w+)")
_JOINED = {"gate_up_proj": ("gate_proj", "up_proj")}


def unstacked(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The tensors as they were before, one for each expert and projection."""
    found: dict[str, Entry] = {}
    for entry in entries.values():
        for each in _apart(entry, entries):
            if found.setdefault(each.name, each) is not each:
                raise inconsistent(each.name, "it is there both alone and in a stack")
    return found


def _apart(entry: Entry, entries: Mapping[str, Entry]) -> Iterator[Entry]:
    match = _NAME.fullmatch(entry.name)
    stem = entry.name.rpartition(".")[0]
    codes = entries.get(f"{stem}.weight_packed") or entries.get(f"{stem}.weight")
    if not (match and codes and len(codes.shape) == 3):
        yield entry
        return
    before, projection, ending = match.groups()
    count, names = codes.shape[0], _JOINED.get(projection, (projection,))
    shape = entry.shape
    if len(shape) < 2 or 0 in shape or shape[0] != count or shape[1] % len(names):
        reason = f"`{entry.name}` is {list(shape)}, which is no stack of {count} experts"
        raise inconsistent(stem, reason)
    slabs = replace(entry, shape=(count * len(names), shape[1] // len(names), *shape[2:]))
    for index in range(slabs.shape[0]):
        expert, name = divmod(index, len(names))
        yield replace(slabs.slab(index), name=f"{before}{expert}.{names[name]}{ending}")
