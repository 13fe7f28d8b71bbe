"""The scales of an int8 cache, as factors outside attention.

K and V are divided by their scales before they are cached, and Q and the result are multiplied by
them. So every kernel sees a cache whose scale is 1, which is its fastest, and each channel still
has a scale of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from attnc.ir.attention import Group
from attnc.lowering.plan import CacheScales, Plan
from attnc.options import StrPath
from attnc.resources import SPECS

# A scale's inverse must fit the dtype.
_SMALLEST_IN_F16 = 2.0**-14
_SMALLEST = 2.0**-40


def scales_file(spec: Path, named: StrPath | None) -> Path:
    """Beside the spec, or for one of attnc's ready specs in the current folder."""
    if named is not None:
        return Path(named)
    beside = spec.with_name(f"{spec.stem}.scales.json")
    return Path(beside.name) if spec.resolve().parent == SPECS.resolve() else beside


def with_scales(plan: Plan, scales: Mapping[str, NDArray[np.float64]]) -> Plan:
    """`scales` has [kv_heads, head_dim] for each cache, by the name of its input."""
    floor = _SMALLEST_IN_F16 if plan.target.dtype == "f16" else _SMALLEST
    found = {(s.layer, s.part): scales[s.name] for s in plan.states if s.dtype == "int8"}
    by_layer = {}
    for planned in plan.groups:
        for layer in planned.owners:
            key, value = (np.maximum(found[layer.index, p], floor) for p in ("key", "value"))
            by_layer[layer.index] = CacheScales(
                _paired(key, planned.group).tolist(), value.tolist()
            )
    return replace(plan, cache_scales=by_layer)


def _paired(scales: NDArray[np.float64], group: Group) -> NDArray[np.float64]:
    """Scaling comes before RoPE, which is right only if the channels of a pair scale alike."""
    if not group.rope:
        return scales
    return np.maximum(scales, scales[:, group.rope.partners(group.head_dim)])
