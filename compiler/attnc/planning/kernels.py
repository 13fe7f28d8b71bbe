"""The kernel that each group's Attention nodes are expected to run on."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from attnc.ir.attention import Group
from attnc.options import Form
from attnc.planning.plan import Phase
from attnc.targets.kernels import FLASH, Call, Prediction, predict, predict_gqa
from attnc.targets.target import Target


def expected_kernels(
    target: Target, group: Group, form: Form, used: Set[str], gqa_bias: bool
) -> dict[Phase, Prediction]:
    """`used` names the group's optimisations and workarounds."""
    if form == "gqa":
        call = replace(_maskless(group), mask=gqa_bias)
        single = replace(call, single_query=True)
        return {"prefill": predict_gqa(target, call), "decode": predict_gqa(target, single)}
    plain = Prediction("MatMul", "plain operators stand in for Attention")
    if "plain_attention" in used:
        return {"prefill": plain, "decode": plain}
    folded = "folded_heads" in used and group.heads != group.kv_heads
    prefill = replace(
        _maskless(group),
        heads=group.kv_heads if folded else group.heads,
        mask=form != "maskless",
        nonpad=form != "internal" and not group.scores,
        past=form == "internal",
        aligned=form != "internal",
    )
    if "unmasked_decode" in used:
        decode = replace(_maskless(group), single_query=True)
    else:
        decode = replace(prefill, single_query=not folded)
    return {
        "prefill": predict(target, prefill),
        "decode": plain if "plain_decode" in used else predict(target, decode),
    }


def reaches_fused_unfolded(target: Target, group: Group) -> bool:
    """Whether, with no mask, the group gets a kernel that folding would not improve on."""
    kernel = predict(target, _maskless(group)).kernel
    return group.heads == group.kv_heads or kernel == FLASH


def _maskless(group: Group) -> Call:
    return Call(
        heads=group.heads,
        kv_heads=group.kv_heads,
        head_dim=group.head_dim,
        single_query=False,
        mask=False,
        nonpad=True,
        past=False,
        aligned=True,
        softcap=group.softcap is not None,
        scores=group.scores is not None,
    )
