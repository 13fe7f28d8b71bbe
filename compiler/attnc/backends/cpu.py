"""ONNX Runtime's CPU provider."""

from __future__ import annotations

from attnc.backends import kernels
from attnc.backends.backend import Backend, Preference

_ONE_KERNEL = kernels.Prediction(kernels.CPU, "the cpu provider has one kernel")
_FOLDING = Preference(
    "external",
    "a mask lets query heads share one read of K and V",
    "on the CPU it reads K and V once for each query head",
)

CPU = Backend(
    provider="cpu",
    label="CPU",
    execution_provider="CPUExecutionProvider",
    control_flow=True,
    separate_device=False,
    capture_option=None,
    key_alignment=1,
    # ORT would cast the scales of an f16 node as it widens it, and then they are not constant.
    quantised_in_f32=True,
    costly_launches=False,
    # The kernel shifts its rows to evict, and slack makes that rare.
    gqa_slack=16,
    gqa_counts_pads_with_bias=True,
    session_options={},
    exact_options={},
    rules=(
        "fused_projections",
        "last_query",
        "fused_residuals",
        "no_memory_pattern",
        "folded_heads",
        "live_prefix",
        "gathered_prefix",
        "in_place_when_full",
        "plain_decode",
        "vector_products",
        "small_decode",
        "query_tiles",
        "causal_tiles",
        "window_tiles",
    ),
    prefer=lambda target, call: _FOLDING,
    predict=lambda target, call: _ONE_KERNEL,
    predict_gqa=lambda target, call: _ONE_KERNEL,
    limits=lambda target, fixed: (),
)
