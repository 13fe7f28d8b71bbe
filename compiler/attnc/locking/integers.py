"""What a lock keeps of a quantised checkpoint, so that it can be planned without its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from attnc.ir.kept import BITS, BLOCKS, Kept
from attnc.ir.model import Model
from attnc.locking.record import place
from attnc.options import DTYPES


def origin(model: Model) -> str:
    """The matrices that a merged adapter changes are integers no longer."""
    return " + ".join(place(source) for source in (model.checkpoint, model.adapter) if source)


def recorded(found: Mapping[str, Kept]) -> list[dict[str, Any]]:
    alike = defaultdict(list)
    for name in sorted(found):
        alike[found[name]].append(name)
    return [{**asdict(kept), "weights": names} for kept, names in alike.items()]


def recalled(integers: object, model: Model) -> dict[str, Kept] | None:
    """None if the lock has no sound record of this model's checkpoint."""
    groups = integers.get(origin(model)) if isinstance(integers, dict) else None
    if not isinstance(groups, list):
        return None
    found: dict[str, Kept] = {}
    for group in groups:
        match group:
            case {
                "bits": int(bits),
                "block": int(block),
                "symmetric": bool(symmetric),
                "scales": scales,
                "order": str() | None as order,
                "weights": [*names],
            } if bits in BITS and block in BLOCKS and scales in DTYPES:
                found |= dict.fromkeys(map(str, names), Kept(bits, block, symmetric, scales, order))
            case _:
                return None
    return found
