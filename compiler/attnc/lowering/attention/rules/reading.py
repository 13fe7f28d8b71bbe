"""Rules that change how both phases read a cache."""

from __future__ import annotations

from attnc.lowering.attention.schedule import GroupPlan
from attnc.lowering.rules import Rule
from attnc.planning.request import Request


def _read_live(request: Request, planned: GroupPlan) -> GroupPlan:
    return planned.changed("decode", keys="sliced").changed("prefill", keys="sliced")


RULES: tuple[Rule[GroupPlan], ...] = (
    Rule(
        "folded_heads",
        "query heads become rows, so K and V are read once for each KV head",
        lambda _, p: p.changed("decode", folded=True).changed("prefill", folded=True),
        obstacles=lambda _, p: [
            (p.group.heads == p.group.kv_heads, "each query head has its own KV head"),
            (p.form == "maskless", "`is_causal` needs one row for each query"),
        ],
    ),
    Rule(
        "live_prefix",
        "attention reads only the filled part of the buffer",
        _read_live,
        match=lambda p: p.update != "append" and not p.schedule.static,
        obstacles=lambda _, p: [(p.group.scores, "the group gives its scores")],
    ),
)
