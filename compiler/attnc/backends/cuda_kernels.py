"""Which kernel ORT is expected to choose for an attention node, and why.

The rules follow the order in which ORT's CUDA provider tries its kernels, as read in its source.
They assume a GPU of SM 80 or later.
"""

from __future__ import annotations

from collections.abc import Iterator

from attnc.backends.kernels import (
    EFFICIENT,
    FLASH,
    UNFUSED,
    WIDEST_FLASH_HEAD,
    XQA,
    Call,
    GqaUse,
    Prediction,
)
from attnc.targets.target import Target

_WIDEST_EFFICIENT_HEAD = 1024
_WIDE_XQA_HEAD = 512


def predict(target: Target, call: Call) -> Prediction:
    """The kernel for a standard Attention node."""
    if call.scores:
        return Prediction(UNFUSED, "the scores are an output")
    no_flash = _against_flash(target, call)
    if no_flash:
        no_efficient = _against_efficient(target, call)
        reasons = " and ".join(dict.fromkeys(no_flash + no_efficient))
        return Prediction(UNFUSED if no_efficient else EFFICIENT, reasons)
    return Prediction(FLASH, f"no mask, {target.dtype}, and head_dim is {call.head_dim}")


def predict_gqa(target: Target, call: Call) -> Prediction:
    """The kernel for a contrib GroupQueryAttention node. `call.mask` is its bias."""
    if call.mask:
        return Prediction(UNFUSED, "it is given a mask")
    if call.single_query and _reaches_xqa(target, call):
        return Prediction(XQA, "one query, no mask and no softcap")
    if call.head_dim > WIDEST_FLASH_HEAD:
        return Prediction(EFFICIENT, f"head_dim is {call.head_dim}")
    return Prediction(FLASH, "no mask")


def against_gqa(target: Target, use: GqaUse) -> Iterator[str]:
    if use.biased:
        yield "a bias takes it to its unfused kernel"
    if use.int8 and use.single_query and not use.writes:
        yield "it would copy the int8 cache, and then widen it"
    if use.head_dim <= WIDEST_FLASH_HEAD:
        return
    if use.int8:
        yield f"it has no int8 kernel for heads of {use.head_dim}"
    elif not (use.single_query and use.writes):
        yield "it would copy the whole buffer for each head, and fails past 65,535 slots"
    elif use.head_dim != _WIDE_XQA_HEAD or use.softcap:
        yield f"it has no fused kernel for one query with heads of {use.head_dim}"
    elif not target.supports("gqa_large_head_decode"):
        yield target.lack("gqa_large_head_decode")


def _reaches_xqa(target: Target, call: Call) -> bool:
    if call.softcap or call.counts_pads or not call.writes:
        return False
    if call.head_dim == _WIDE_XQA_HEAD:
        return target.supports("gqa_large_head_decode")
    sharing = (4, 8, 16, 32) if call.int8 else (1, 2, 4, 5, 8, 16, 32)
    fits = call.head_dim in (64, 128, 256) and call.heads // call.kv_heads in sharing
    return fits and (target.supports("gqa_xqa") or (call.int8 and not call.windowed))


def _against_flash(target: Target, call: Call) -> list[str]:
    reasons = {
        "it is given a mask": call.mask,
        f"head_dim is {call.head_dim}": call.head_dim > WIDEST_FLASH_HEAD,
        "head_dim is not a multiple of 8": call.head_dim % 8 != 0,
        "the dtype is f32": target.dtype == "f32",
    }
    return [reason for reason, applies in reasons.items() if applies]


def _against_efficient(target: Target, call: Call) -> list[str]:
    reasons = {
        f"head_dim is {call.head_dim}": call.head_dim > _WIDEST_EFFICIENT_HEAD,
        "head_dim is not a multiple of 8": call.head_dim % 8 != 0,
        "heads share keys": target.dtype == "f32" and call.heads != call.kv_heads,
        "the key length is not aligned": call.mask and not call.aligned,
        f"ORT {target.ort} has no memory-efficient kernel with a past": call.past
        and not target.supports("efficient_past"),
    }
    return [reason for reason, applies in reasons.items() if applies]
