"""The kernel that ONNX Runtime is expected to run for a node."""

from __future__ import annotations

from dataclasses import replace

from attnc.backends.kernels import Prediction
from attnc.lowering.attention.schedule import SINK_CHANNELS, GqaKernel, GroupPlan, Kernel
from attnc.planning.forms import maskless_call
from attnc.planning.request import Request


def predict(request: Request, planned: GroupPlan, kernel: Kernel, *, single: bool) -> Prediction:
    """`single` says whether each row has one query."""
    group, backend, grows = planned.group, request.backend, planned.update == "append"
    if kernel.operator == "MatMul":
        return Prediction("MatMul", "plain operators stand in for Attention")
    widened = planned.sinks and kernel.operator == "Attention"
    call = replace(
        maskless_call(group),
        heads=group.kv_heads if kernel.folded else group.heads,
        kv_heads=group.heads if kernel.expanded else group.kv_heads,
        head_dim=group.head_dim + (SINK_CHANNELS if widened else 0),
        single_query=single and not kernel.folded,
        mask=kernel.masked,
        nonpad=not (grows or group.scores or kernel.keys == "tiles"),
        past=grows and not widened,
        aligned=not grows,
        scores=bool(group.scores or kernel.unfused),
    )
    if isinstance(kernel, GqaKernel):
        windowed = kernel.window is not None
        call = replace(
            call,
            counts_pads=kernel.counts_pads,
            windowed=windowed,
            int8=kernel.int8,
            writes=kernel.writes,
        )
        return backend.predict_gqa(request.target, call)
    found = backend.predict(request.target, call)
    return (
        replace(found, reason="two cuBLAS products use the whole device")
        if kernel.unfused
        else found
    )
