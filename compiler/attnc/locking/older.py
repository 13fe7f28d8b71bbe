"""Reads the present plans as an older attnc would have recorded them.

A lock cannot disagree about what its writer did not know. So a key or an optimisation's name that
is merely new does not make it stale. What the new thing changes in the graph still does.
"""

from __future__ import annotations

from typing import Any

from attnc.locking.lockfile import Lock
from attnc.locking.record import Record

# In these, a key is a name of the user's or of an operator, so a new one is a real difference.
_OPEN = ("quant_overrides", "features", "attention", "workarounds", "graphs")
# A lock with no `canonical_form` is from 0.1.0, which knew these.
_FIRST_OPTIMISATIONS = frozenset(
    {
        "causal_tiles",
        "folded_heads",
        "fused_projections",
        "fused_residuals",
        "gathered_prefix",
        "in_place_when_full",
        "last_query",
        "live_prefix",
        "no_memory_pattern",
        "plain_decode",
        "query_tiles",
        "ring",
        "small_decode",
        "unmasked_decode",
        "vector_products",
    }
)


def as_known_to(lock: Lock, records: dict[str, Record]) -> dict[str, Record]:
    def known(old: Any, new: Any, key: str) -> Any:
        if key == "optimisations" and lock.canonical_form is None:
            return [name for name in new if name in _FIRST_OPTIMISATIONS]
        if key == "attention" and isinstance(old, dict):
            return {name: known(old.get(name), group, "") for name, group in new.items()}
        if key in _OPEN or not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return {name: known(old[name], value, name) for name, value in new.items() if name in old}

    return {name: known(lock.targets.get(name), record, "") for name, record in records.items()}
