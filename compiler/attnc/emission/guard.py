"""A check, on constants alone, that stops a release which would compute the graph wrongly.

It runs one tiny attention whose result is 0 where the kernel is right and more where it is not, and
uses that as an index into a list of one. A good release folds all of it away when it loads the
model. A bad one raises an index error that quotes the node's name, and the name is the message.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from attnc.emission.graph import Builder, Element, Value

if TYPE_CHECKING:
    from attnc.planning.plan import Plan


def release_guard(b: Builder, plan: Plan) -> Value | None:
    """An int64 scalar 0 for the step to depend on, or None if no release is silently wrong."""
    capability = plan.target.newest_silent(plan.relies_on)
    if capability is None:
        return None
    needed, _ = plan.target.oldest_for(plan.relies_on)
    return guard(b, capability, needed)


def guard(b: Builder, capability: str, release: str) -> Value:
    with b.scope("/release_guard"):
        index = b("ReduceSum", b.cast(WITNESSES[capability](b), "i64"), keepdims=0)
        message = f"this model needs ONNX Runtime {release} or later, for {capability}"
        return b("Gather", [0], index, name=message)


def _keys(b: Builder, *values: float, element: Element = "f32") -> Value:
    """One head of width 1."""
    return b.const([[[[float(value)] for value in values]]], element)


def _causal_alignment(b: Builder) -> Value:
    # The first of two queries should see two of the three keys, whose values cancel.
    given = _keys(b, 0, 0), _keys(b, 0, 0, 0), _keys(b, 3, -3, 0)
    return b("Attention", *given, None, None, None, [3], is_causal=1)


def _empty_row(b: Builder) -> Value:
    zero = _keys(b, 0)
    return b("IsNaN", b("Attention", zero, zero, zero, _keys(b, -math.inf)))


def _nonpad(b: Builder) -> Value:
    return b("Attention", _keys(b, 0), _keys(b, 0, 0), _keys(b, 0, 3), None, None, None, [1])


def _softcap_order(b: Builder) -> Value:
    hide_second = b.const([[True, False]], "bool")
    return b("Attention", _keys(b, 0), _keys(b, 0, 0), _keys(b, 0, 5), hide_second, softcap=1.0)


def _half_overflow(b: Builder) -> Value:
    # 300 * 300 overflows f16 only if the scale comes too late.
    large, values = _keys(b, 300, element="f16"), _keys(b, 0, element="f16")
    return b("IsNaN", b("Attention", large, large, values, scale=0.01))


def _window_edge(b: Builder) -> Value:
    zeros = b.const([[[0.0] * 8] * 2], "f32")
    values = b.const([[[3.0] * 8, [0.0] * 8]], "f32")
    lengths = b.const([1], "i32"), b.const(2, "i32")
    attended, *_ = b.several(
        "GroupQueryAttention",
        3,
        *(zeros, zeros, values, None, None, *lengths),
        domain="com.microsoft",
        num_heads=1,
        kv_num_heads=1,
        local_window_size=1,
    )
    return attended


# ORT folds constants with its CPU kernels on every provider, so a witness tells releases apart.
# Faults that one release fixed together share a witness.
WITNESSES: Mapping[str, Callable[[Builder], Value]] = {
    "attention_dtype": _half_overflow,
    "nonpad": _nonpad,
    "causal_nonpad": _causal_alignment,
    "masked_row_zero": _empty_row,
    "softcap_mask": _softcap_order,
    "scores_raw": _softcap_order,
    "scores_capped": _softcap_order,
    "scores_masked": _softcap_order,
    "scores_softmax": _softcap_order,
    "gqa_window": _window_edge,
}
