"""ONNX Runtime's CUDA provider."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.backends.backend import Backend, Preference
from attnc.backends.cuda_kernels import against_gqa, predict, predict_gqa
from attnc.backends.cuda_memory import scratch
from attnc.backends.kernels import FLASH, Call
from attnc.targets.target import Target


def _prefer(target: Target, call: Call) -> Preference:
    if call.heads == call.kv_heads or predict(target, call).kernel == FLASH:
        reason = "the mask is causal, so the kernel needs none"
        return Preference("maskless", reason, "it has nothing to add for a causal mask")
    return Preference(
        "external",
        "without Flash, a short step is faster with folded heads and a mask",
        "it cannot reach Flash here, and its heads cannot be folded",
    )


def _limits(target: Target, fixed: bool) -> Iterator[str]:
    yield (
        "CUDA does not check indices. A left-padded mask, a split block, a negative id or a length "
        "beyond the capacity is an error only in a step of several tokens, and not at all under "
        "graph capture, with explicit inputs or in the internal form."
    )
    yield "Kernel choices on CUDA are traced over a stand-in for the GPU, not measured on one."
    if fixed:
        multiple = CUDA.key_alignment
        yield f"A max_length that is no multiple of {multiple} leaves masked layers unfused."
    if not target.supports("large_head_mixed"):
        yield (
            "On this release, one process cannot run both an internal and a fixed-buffer model "
            "whose heads are larger than 128."
        )


CUDA = Backend(
    provider="cuda",
    label="CUDA",
    execution_provider="CUDAExecutionProvider",
    control_flow=True,
    separate_device=True,
    readback_waits=True,
    checks_indices=False,
    offsets_in_32_bits=True,
    packs_floats=False,
    capture_option="enable_cuda_graph",
    # A masked node reaches the memory-efficient kernel at 4, and its aligned variant at 8.
    key_alignment=8,
    quantised_in_f32=False,
    costly_blocks=False,
    costly_launches=True,
    gqa_slack=0,  # the kernel allows none
    gqa_counts_pads_with_bias=False,
    gqa_counting_slows_decode=True,  # it rules out XQA
    gqa_bias_with_sinks=False,
    gqa_int8_prefill=True,
    # In ORT's arena, which grows by doubling, the weights would reserve up to twice their size.
    session_options={"session.use_device_allocator_for_initializers": "1"},
    # TF32 would round f32 products. The kernels are Flash, memory-efficient and unfused: cuDNN's
    # builds and keeps a plan for each new max_length, batch and thread.
    provider_options={"use_tf32": "0", "sdpa_kernel": str(1 | 2 | 16)},
    rules=(
        "fused_projections",
        "last_query",
        "fused_experts",
        "fp4_experts",
        "weight_only_gemm",
        "fused_convolution",
        "host_embedding",
        "no_memory_pattern",
        "lean_step",
        "narrow_norms",
        "joint_norms",
        "folded_heads",
        "window_tiles",
        "causal_prefill",
        "unfolded_prefill",
        "unmasked_decode",
        "product_decode",
        "tiles_by_token",
        "live_sinks",
        "gqa_decode",
        "gqa_prefill",
        "gqa_reader",
        "gqa_window_prefill",
        "skip_norms",
        "fused_clips",
    ),
    gaps={},
    prefer=_prefer,
    predict=predict,
    predict_gqa=predict_gqa,
    against_gqa=against_gqa,
    scratch=scratch,
    limits=_limits,
)
