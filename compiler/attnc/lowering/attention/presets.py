"""Each form's first schedule. It is right on any backend, whose rules then improve it."""

from __future__ import annotations

from dataclasses import replace

from attnc.ir.attention import Group
from attnc.lowering.attention.schedule import GqaKernel, Kernel, Schedule
from attnc.planning.caches import CachePlan
from attnc.planning.forms import gqa_takes_bias
from attnc.planning.request import Request

_FUSED_ROPE_MULTIPLE = 16  # of the head's size, and of its rotated part
_LARGEST_ROPE_TABLE = 1 << 24  # numbers
# ORT's product kernel works on this many columns at once, so as many queries waste none of it.
_KERNEL_COLUMNS = 16


def preset(request: Request, cache: CachePlan) -> Schedule:
    if cache.form == "gqa":
        return _gqa(request, cache)
    sharing, plain = cache.group.heads // cache.group.kv_heads, cache.plain
    several = Kernel(
        "short",
        "MatMul" if plain else "Attention",
        folded=sharing > 1 and (plain or cache.uses("folded_heads")),
        masked=cache.form != "maskless",
        zeroes_empty_rows=cache.uses("zero_empty_rows"),
    )
    one = replace(several, name="decode", single=True)
    if sharing >= _KERNEL_COLUMNS:
        one = replace(one, products="keys_first")
    static = cache.update != "append" and request.backend.readback_waits
    if cache.update != "ring":
        return Schedule((one,), (several,), static=static)
    # One query reads a ring as it lies. Several need its keys in order.
    static = static or not request.may_branch
    several = replace(several, keys="tiles" if static else "sliced")
    return Schedule((one,), (several,), phased=True, static=static)


def fuses_rope(request: Request, group: Group) -> bool:
    """Whether the node can rotate Q and K itself, from tables with a row for every position."""
    if not group.rope or request.io == "explicit":
        return False
    if group.rope.axes and request.spec.model.spatial:  # the node would rotate by slot
        return False
    pairs = len(group.rope.frequencies)
    fits = not (group.head_dim % _FUSED_ROPE_MULTIPLE or 2 * pairs % _FUSED_ROPE_MULTIPLE)
    return fits and pairs * request.capacity <= _LARGEST_ROPE_TABLE


def _gqa(request: Request, cache: CachePlan) -> Schedule:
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
        return Schedule((one,), (several,), phased=True)
    return Schedule((several,), (several,))
