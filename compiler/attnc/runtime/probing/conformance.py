"""ONNX's own node cases. Which should fail follows from what each uses, never from its name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from attnc.backends import kernels
from attnc.backends.registry import BACKENDS
from attnc.options import SCORES, DType
from attnc.runtime.probing import oracle
from attnc.runtime.probing.findings import Finding
from attnc.runtime.probing.models import NodeCase, onnx_cases
from attnc.runtime.probing.runner import attempt
from attnc.targets.table import CAPABILITIES
from attnc.targets.target import Target

_DTYPES: dict[str, DType] = {"float16": "f16", "bfloat16": "bf16"}
# ONNX's relative 1e-3 is one step of f16 and an eighth of a step of bf16, which no kernel that
# rounds in another order can meet. These allow two steps at the cases' magnitude of 1.
_TWO_STEPS = {"f32": 0.0, "f16": 2.0**-9, "bf16": 2.0**-6}


def run_conformance(target: Target) -> Iterator[Finding]:
    for name, case in onnx_cases().items():
        reason = why_it_fails(case, target)
        rounded = replace(case, atol=max(case.atol, _TWO_STEPS[_dtype(case)]))
        result = attempt(rounded, case.opset, target.provider, expanded=_expanded(case, target))
        yield Finding(name, not reason, result.outcome, result.detail, reason)


def expected_failures(target: Target) -> dict[str, str]:
    reasons = {name: why_it_fails(case, target) for name, case in sorted(onnx_cases().items())}
    return {name: reason for name, reason in reasons.items() if reason}


def why_it_fails(case: NodeCase, target: Target) -> str:
    """The first thing that the case uses and the target's own release lacks, or nothing."""
    if case.opset > target.highest_opset:
        return f"ORT {target.ort} cannot load opset {case.opset}"
    target = replace(target, dtype=_dtype(case), opset=case.opset)
    needs = _attention_needs(case, target) if case.op == "Attention" else iter(["tensor_scatter"])
    return next((target.lack(name) for name in needs if not target.expects(name)), "")


def _dtype(case: NodeCase) -> DType:
    first = case.inputs[0]
    return "f32" if first is None else _DTYPES.get(first.dtype.name, "f32")


def _expanded(case: NodeCase, target: Target) -> bool:
    name = "window_attributes"
    return case.opset >= CAPABILITIES[name].opset and target.expects(name)


def _attention_needs(case: NodeCase, target: Target) -> Iterator[str]:
    if _expanded(case, target):
        return  # the function body runs, and has none of the kernel's limits
    given = case.attributes
    if {"left_window_size", "right_window_size"} & set(given):
        yield "window_attributes"
    q, k, v, mask, past, _, nonpad = [*case.inputs, *[None] * 4][:7]
    assert q is not None and k is not None and v is not None
    heads, kv_heads = given.get("q_num_heads", q.shape[1]), given.get("kv_num_heads", k.shape[1])
    grouped = heads != kv_heads
    width = v.shape[-1] // (kv_heads if v.ndim == 3 else 1)
    queries, earlier = q.shape[-2], 0 if past is None else past.shape[2]
    keys = earlier + k.shape[-2]
    hidden = np.isneginf(oracle.bias(queries, keys, earlier, mask, nonpad, given))
    causal, softcap = given.get("is_causal"), given.get("softcap")
    scores = len(case.outputs) > 3 and case.outputs[3] is not None
    call = kernels.Call(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=width,
        single_query=queries == 1,
        mask=mask is not None,
        nonpad=nonpad is not None,
        past=past is not None,
        aligned=keys % 4 == 0,
        softcap=bool(softcap),
        scores=scores,
    )
    kernel = BACKENDS[target.provider].predict(target, call).kernel

    yield "attention"
    if grouped and kernel == kernels.UNFUSED:
        yield "grouped_unfused"
    # Where a dtype has a kernel at all, only these shapes reach its faults on small numbers.
    packed = q.ndim == 3 and grouped and past is None
    if packed or width > 256 or target.first_with("attention_dtype") is None:
        yield "attention_dtype"
    if mask is not None:
        if mask.shape[-1] < keys:
            yield "short_mask"
        if grouped and mask.ndim > 2 and mask.shape[-3] > 1:
            yield "head_mask_grouped"
        if grouped and past is not None:
            yield "grouped_mask_past"
    if nonpad is not None and (nonpad < keys).any():
        yield "nonpad"
    if nonpad is not None and causal and (nonpad != queries).any():
        # The CPU kernel of old ignores is_causal for a lone query, which happens to be right.
        yield "causal_nonpad" if queries > 1 or kernel != kernels.CPU else "nonpad"
    leaks = kernel == kernels.CPU and (mask is not None or hidden.any())
    if softcap and (leaks or (kernel == kernels.UNFUSED and not grouped)):
        yield "softcap_mask"
    if hidden.all(-1).any():
        yield "masked_row_zero"
    if scores:
        mode = given.get("qk_matmul_output_mode", 0)
        name = f"scores_{SCORES[mode]}"
        # Before they were put right, the other modes went wrong only with a softcap or shared keys.
        faulty = softcap or mode == 1 or (grouped and kernel != kernels.CPU)
        if faulty or target.first_with(name) is None:
            yield name
        if mode == 2 and causal:
            yield "scores_causal_infinite"
