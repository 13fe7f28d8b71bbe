"""A check, on constants alone, that stops a release which would compute the graph wrongly.

One tiny attention gives 1 where the kernel is right and 0 where it is not, and that is the step
of a Slice. A good release folds the constants when it loads the model, and then drops the Slice,
which takes everything. A bad one refuses a step of 0 and quotes the node's name, the message.

The node that fails must not be constant itself: before 1.27, an error while folding has no name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from attnc.emission.graph import Builder, Element, Value
from attnc.lowering.plan import Plan

_TO_THE_END = 2**63 - 1


def release_guard(b: Builder, plan: Plan, value: Value) -> Value:
    """`value`, of rank 1, behind a check if some release would load the graph and be wrong.

    ORT drops the Slice only if `value` is the result of a node, and not an input of the graph.
    """
    capability = plan.target.newest_silent(plan.relies_on)
    if capability is None:
        return value
    needed, _ = plan.target.oldest_for(plan.relies_on)
    return guard(b, capability, needed, value)


def guard(b: Builder, capability: str, release: str, value: Value) -> Value:
    with b.scope("/release_guard"):
        step = b("ReduceSum", b.cast(CHECKS[capability](b), "i64"), [0, 1, 2], keepdims=0)
        message = f"this model needs ONNX Runtime {release} or later, for {capability}"
        return b("Slice", value, [0], [_TO_THE_END], [0], step, name=message)


def _keys(b: Builder, *values: float, element: Element = "f32") -> Value:
    """One head of width 1."""
    return b.const([[[[float(value)] for value in values]]], element)


def _causal_alignment(b: Builder) -> Value:
    # The second of two queries should see the third key.
    given = _keys(b, 0, 0), _keys(b, 0, 0, 0), _keys(b, 0, 0, 4.5)
    return b("Attention", *given, None, None, None, [3], is_causal=1)


def _nonpad(b: Builder) -> Value:
    return b("Attention", _keys(b, 0), _keys(b, 0, 0), _keys(b, 1.5, 0), None, None, None, [1])


def _softcap_order(b: Builder) -> Value:
    given = _keys(b, 0), _keys(b, 0, 0), _keys(b, 1.5, -4)
    return b("Attention", *given, b.const([[True, False]], "bool"), softcap=1.0)


def _empty_row(b: Builder) -> Value:
    zero = _keys(b, 0)
    return b("Equal", b("Attention", zero, zero, zero, _keys(b, -math.inf)), zero)


def _half_overflow(b: Builder) -> Value:
    # 300 * 300 overflows f16, and gives NaN, only if the scale comes too late.
    large = _keys(b, 300, element="f16")
    return b("Not", b("IsNaN", b("Attention", large, large, large, scale=0.01)))


def _finite_empty_row(b: Builder) -> Value:
    # ORT does not fold contrib operators. The release that mended the window also ended this NaN.
    zero = _keys(b, 0)
    return b("Not", b("IsNaN", b("Attention", zero, zero, zero, b.const([[False]], "bool"))))


# Each gives [1, 1, queries, 1]. ORT folds constants with its CPU kernels on any provider, so on
# CUDA a check shows the release, not the kernel. One release mended the softcap and the scores,
# and one the causal alignment and MoE.
CHECKS: Mapping[str, Callable[[Builder], Value]] = {
    "attention_dtype": _half_overflow,
    "nonpad": _nonpad,
    "causal_nonpad": _causal_alignment,
    "masked_row_zero": _empty_row,
    "softcap_mask": _softcap_order,
    "scores_raw": _softcap_order,
    "scores_capped": _softcap_order,
    "scores_masked": _softcap_order,
    "scores_softmax": _softcap_order,
    "gqa_window": _finite_empty_row,
    "skip_norm": _empty_row,
    "moe": _causal_alignment,
}
