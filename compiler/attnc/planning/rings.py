"""Which groups keep only their window, and in how many slots."""

from __future__ import annotations

from collections.abc import Mapping

from attnc.ir import masks
from attnc.ir.attention import Group
from attnc.ir.proofs import MaskFacts
from attnc.options import Form
from attnc.planning.decisions import Decision, decide, lacks
from attnc.planning.forms import gqa_takes_bias
from attnc.planning.request import Request

RING = "ring"


def decide_rings(
    request: Request, facts: Mapping[Group, MaskFacts], forms: Mapping[Group, Form]
) -> tuple[dict[Group, Decision], int]:
    """Which groups keep a ring, and its slots: genai allocates one length for all of them."""
    decisions = {g: _decide(request, g, facts[g], forms[g]) for g in facts}
    slots = {_slots(request, facts[g], forms[g]) for g, ring in decisions.items() if ring.on}
    if "gqa" in forms.values() and not request.backend.gqa_slack and len(slots) > 1:
        reason = f"{request.backend.label} needs each buffer to equal its window"
        return dict.fromkeys(decisions, Decision(RING, False, reason)), request.capacity
    return decisions, max(slots, default=request.capacity)


def ring_capabilities(group: Group, facts: MaskFacts, form: Form) -> list[str]:
    """What a ring needs of ONNX Runtime, beyond what its form needs."""
    biased = ["gqa_window_cache_bias"] if gqa_takes_bias(group, facts) else []
    return ["gqa_window_cache", *biased] if form == "gqa" else []


def _decide(request: Request, group: Group, facts: MaskFacts, form: Form) -> Decision:
    gqa = form == "gqa"
    return decide(
        request,
        RING,
        "the mask reaches back a bounded way, so the cache keeps only that much",
        (
            _span(facts, form) >= request.capacity,
            "the mask reaches back through the whole capacity",
        ),
        (_slots(request, facts, form) >= request.capacity, "it would save nothing"),
        (form == "internal", "the internal cache grows"),
        (request.needs("rewind"), "the spec needs `rewind`"),
        (request.needs("speculation"), "`speculation` rewinds after each wrong guess"),
        (group.scores, "the group gives its scores"),
        (gqa and request.borrows(group), "GroupQueryAttention cannot lend a short cache"),
        (gqa and masks.blocks_of(group.mask), "a block rules out GroupQueryAttention's own window"),
        *lacks(request, *ring_capabilities(group, facts, form)),
        *(lacks(request, "genai_short_buffers") if request.io == "genai" else ()),
    )


def _slots(request: Request, facts: MaskFacts, form: Form) -> int:
    if form == "gqa":
        return facts.reach + request.backend.gqa_slack
    # genai reads a ring's length as a window plus a slack, each at least 1.
    slots = max(_span(facts, form), 2)
    # Only a masked kernel wants aligned keys, and a ring of exactly the window needs no mask.
    return slots if facts.fills_window else request.backend.aligned(slots)


def _span(facts: MaskFacts, form: Form) -> int:
    """The keys that a query needs. GroupQueryAttention cannot keep the first ones."""
    return facts.reach if form == "gqa" else facts.kept + facts.window
