"""Rules for a step of several tokens on the host."""

from __future__ import annotations

from dataclasses import replace

from attnc.lowering.attention.schedule import GroupPlan, When
from attnc.lowering.rules import Rule
from attnc.planning.request import Request

TILE = 128  # queries; 96, 192 and 256 time the same


def _add_tiles(request: Request, planned: GroupPlan) -> GroupPlan:
    (whole,) = planned.schedule.prefill
    # A tile has rows enough to pay for each head's read, so folding would only grow its mask.
    folded = whole.folded and whole.operator == "MatMul"
    tiled = replace(whole, name="long", folded=folded, tile=TILE, when=When(queries_above=TILE))
    return planned.scheduled(prefill=(tiled, whole))


def _unmask_tiles(request: Request, planned: GroupPlan) -> GroupPlan:
    tiled, whole = planned.schedule.prefill
    return planned.scheduled(prefill=(replace(tiled, masked=False), whole))


RULES: tuple[Rule[GroupPlan], ...] = (
    Rule(
        "query_tiles",
        f"long steps go {TILE} queries at a time, each over just the keys it can see",
        _add_tiles,
        phase="prefill",
        match=lambda p: p.form == "external" and not p.schedule.static,
        obstacles=lambda request, p: [
            (p.group.scores, "the group gives its scores"),
            request.no_branches,
        ],
    ),
    Rule(
        "causal_tiles",
        "the tiles of a causal mask use `is_causal` and build no mask",
        _unmask_tiles,
        phase="prefill",
        match=lambda p: p.form == "external" and not p.schedule.static,
        obstacles=lambda _, p: [
            (not p.uses("query_tiles"), "there are no tiles"),
            (p.group.bias or not p.facts.causal, "the mask is not plainly causal"),
            (p.plain, "plain operators stand in for Attention"),
        ],
        requires=("causal_nonpad",),
    ),
)
