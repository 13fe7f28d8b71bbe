"""The schedule of the gqa form, in which GroupQueryAttention does everything."""

from __future__ import annotations

from dataclasses import replace

from attnc.ir.attention import Group
from attnc.lowering.schedule import GqaKernel, Schedule
from attnc.planning.caches import CachePlan
from attnc.planning.forms import gqa_takes_bias
from attnc.planning.request import Request

_FUSED_ROPE_MULTIPLE = 16  # of the head's size, and of its rotated part
_LARGEST_ROPE_TABLE = 1 << 24  # numbers


def fuses_rope(request: Request, group: Group) -> bool:
    """Whether the node can rotate Q and K itself, from tables with a row for every position."""
    if not group.rope or request.io == "explicit":
        return False
    pairs = len(group.rope.frequencies)
    fits = not (group.head_dim % _FUSED_ROPE_MULTIPLE or 2 * pairs % _FUSED_ROPE_MULTIPLE)
    return fits and pairs * request.capacity <= _LARGEST_ROPE_TABLE


def gqa_schedule(request: Request, cache: CachePlan) -> Schedule:
    group, facts, backend = cache.group, cache.facts, request.backend
    biased, ring = gqa_takes_bias(group, facts), cache.update == "ring"
    untried = biased and not backend.gqa_counts_pads_with_bias
    several = GqaKernel(
        "prefill",
        "GroupQueryAttention",
        masked=biased,
        rotates=fuses_rope(request, group),
        counts_pads=request.target.supports("gqa_padded_steps")
        and not (facts.looks_ahead or untried),
        causal=not facts.looks_ahead,
        window=facts.reach if ring or (not biased and facts.reach < request.capacity) else None,
        shifts=ring,
    )
    if several.counts_pads and backend.gqa_counting_slows_decode and request.may_branch:
        one = replace(several, name="decode", single=True, counts_pads=False)
        return Schedule((one,), (several,), "branch")
    return Schedule((several,), (several,))
