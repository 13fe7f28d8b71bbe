"""ONNX Runtime's CUDA provider."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.backends.backend import Backend, Preference
from attnc.backends.cuda_kernels import predict, predict_gqa
from attnc.backends.kernels import FLASH, Call
from attnc.targets.target import Target


def _prefer(target: Target, call: Call) -> Preference:
    if call.heads == call.kv_heads or predict(target, call).kernel == FLASH:
        reason = "the mask is causal, so the kernel needs none"
        return Preference("maskless", reason, "a mask rules out Flash and cuDNN")
    return Preference(
        "external",
        "folded heads reach the memory-efficient kernel with no copy of K and V",
        "it cannot reach Flash here, and its heads cannot be folded",
    )


def _limits(target: Target, fixed: bool) -> Iterator[str]:
    yield (
        "CUDA does not check indices: a length beyond the capacity, a left-padded mask or a "
        "split block is an error only on the CPU provider."
    )
    yield "Kernel choices on CUDA are predicted from ONNX Runtime's source, not measured."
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
    control_flow=False,
    separate_device=True,
    capture_option="enable_cuda_graph",
    # A masked node reaches the memory-efficient kernel at 4, and its aligned variant at 8.
    key_alignment=8,
    row_gather="GatherElements",  # GatherND checks its indices on the host
    quantised_in_f32=False,
    costly_launches=True,
    gqa_slack=0,  # the kernel allows none
    gqa_counts_pads_with_bias=False,
    session_options={},
    exact_options={"use_tf32": "0"},
    rules=("fused_projections", "folded_heads", "unmasked_decode"),
    prefer=_prefer,
    predict=predict,
    predict_gqa=predict_gqa,
    limits=_limits,
)
