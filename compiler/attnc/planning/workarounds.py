"""Where a release is wrong and plain operators can make up for it."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.backends.kernels import WIDEST_FLASH_HEAD
from attnc.ir import masks
from attnc.ir.attention import Group
from attnc.ir.proofs import MaskFacts
from attnc.options import Form
from attnc.targets.target import Target

_PLAIN = "MatMul and Softmax in f32 stand in for Attention, with no fused kernel"


@dataclass(frozen=True)
class Workaround:
    """What the graph does because the target lacks `capability`, until the release `retired_in`."""

    name: str
    capability: str
    description: str
    retired_in: str | None


def work_around(
    target: Target, group: Group, facts: MaskFacts, form: Form
) -> tuple[tuple[Workaround, ...], list[str]]:
    """The group's workarounds, and the capabilities that it uses as they are."""
    if form in ("maskless", "gqa"):
        return (), []
    workarounds: list[Workaround] = []
    relied_on: list[str] = []

    def want(capability: str, name: str, description: str) -> None:
        if target.supports(capability):
            relied_on.append(capability)
        else:
            retired_in = target.first_with(capability)
            workarounds.append(Workaround(name, capability, description, retired_in))

    want("attention_dtype", "plain_attention", f"{_PLAIN}: Attention is wrong in {target.dtype}")
    if group.head_dim > WIDEST_FLASH_HEAD and (form == "internal" or group.scores):
        want("large_head_unfused", "plain_attention", f"{_PLAIN}: its scores would overflow")
    if group.softcap:
        want("softcap_mask", "plain_attention", f"{_PLAIN}: the cap would let hidden keys leak")
    if group.scores:
        cost = "the scores are computed in full and take heads x queries x keys of memory"
        want(f"scores_{group.scores}", "plain_attention", f"{_PLAIN}: {cost}")
    if group.scores and not facts.sees_self:
        want("masked_row_zero", "plain_attention", f"{_PLAIN}: an empty row would not score zeros")
    if workarounds:
        return tuple(workarounds), []

    if form == "internal":
        want("empty_past", "concat_past", "a Concat grows the cache, in place of Attention's past")
    if not facts.sees_self:
        want(
            "masked_row_zero", "zero_empty_rows", "a Where gives zeros to a query that sees no key"
        )
    if group.heads != group.kv_heads:
        folded = "query heads are folded into rows, so that the kernel sees as many as KV heads"
        if masks.varies_by_head(group.mask, group.bias):
            want("head_mask_grouped", "folded_heads", folded)
        want("grouped_unfused", "folded_heads", folded)
        if form == "internal":
            want("grouped_mask_past", "folded_heads", folded)
    return tuple(workarounds), relied_on
