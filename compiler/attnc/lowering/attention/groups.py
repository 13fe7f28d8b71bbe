"""Gives each attention group its kernels: a correct schedule, which the backend's rules improve."""

from __future__ import annotations

from dataclasses import replace

from attnc.lowering.attention.presets import preset
from attnc.lowering.attention.rules import contrib, decode, prefill, reading, static
from attnc.lowering.attention.schedule import GqaKernel, GroupPlan
from attnc.lowering.rules import apply_rules
from attnc.planning.caches import CachePlan
from attnc.planning.request import Request

RULES = (*reading.RULES, *decode.RULES, *prefill.RULES, *static.RULES, *contrib.RULES)


def lower_attention(request: Request, cache: CachePlan) -> GroupPlan:
    planned = GroupPlan(**vars(cache), schedule=preset(request, cache))
    if cache.form == "gqa":
        counts = any(isinstance(k, GqaKernel) and k.counts_pads for k in planned.schedule.prefill)
        return replace(planned, relies_on=(*cache.relies_on, *["gqa_padded_steps"] * counts))
    planned = apply_rules(request, RULES, planned)
    return static.settle_phases(request, planned) if planned.schedule.static else planned
