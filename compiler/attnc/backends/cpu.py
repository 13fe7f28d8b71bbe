"""ONNX Runtime's CPU provider."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.backends import kernels
from attnc.backends.backend import Backend, Gap, Preference
from attnc.backends.memory import Scratch
from attnc.targets.target import Target

_ONE_KERNEL = kernels.Prediction(kernels.CPU, "the cpu provider has one kernel")
_FOLDING = Preference(
    "external",
    "a mask lets query heads share one read of K and V",
    "on the CPU it reads K and V once for each query head",
)
# GroupQueryAttention reads K and V once for each query head. Beyond this many, it is faster to copy
# the live part and read it once.
_MOST_SHARING = 6


def _against_gqa(target: Target, use: kernels.GqaUse) -> Iterator[str]:
    if use.single_query:
        if use.sharing > _MOST_SHARING and not use.int8:
            yield f"{use.sharing} heads share a KV head, which folded heads read only once"
    elif use.windowed:
        yield "tiles read only the keys in their window"
    elif use.softcap or use.sinks or target.dtype != "f32":
        yield "with a softcap, sinks or 16 bits, its memory is quadratic in the step"


# Measured, and no faster: ORT's `dynamic_block_base`, fusing every projection, unpacked products
# for the weights, fewer Reshapes, MatMulInteger on an int8 cache, and folded heads inside GQA.
CPU = Backend(
    provider="cpu",
    label="CPU",
    execution_provider="CPUExecutionProvider",
    control_flow=True,
    separate_device=False,
    readback_waits=False,
    checks_indices=True,
    offsets_in_32_bits=False,
    packs_floats=True,
    capture_option=None,
    key_alignment=1,
    # ORT would cast the scales of an f16 node as it widens it, and then they are not constant.
    quantised_in_f32=True,
    # With VNNI, blocks of 128 take 0.7 of the time of blocks of 32. With AVX2 alone, 0.9 to 1.
    costly_blocks=True,
    costly_launches=False,
    # The kernel shifts its rows to evict, and slack makes that rare.
    gqa_slack=16,
    gqa_counts_pads_with_bias=True,
    gqa_counting_slows_decode=False,
    gqa_bias_with_sinks=True,
    gqa_int8_prefill=False,  # it takes three to five times as long
    session_options={},
    provider_options={},
    rules=(
        "fused_projections",
        "fused_clips",
        "last_query",
        "fused_experts",
        "no_memory_pattern",
        "folded_heads",
        "live_prefix",
        "in_place_when_full",
        "plain_decode",
        "vector_products",
        "query_tiles",
        "causal_tiles",
        # The fused norms and activations are slower here than the standard ones.
        "gqa_decode",
        "gqa_prefill",
        "gqa_reader",
        "untiled_int8",
        "window_tiles",
    ),
    gaps={
        "moe_activations": Gap("its MoE has only SwiGLU", "fused_experts"),
        "qmoe_fp4": Gap("its QMoE has no MXFP4", "fp4_experts"),
    },
    prefer=lambda target, call: _FOLDING,
    predict=lambda target, call: _ONE_KERNEL,
    predict_gqa=lambda target, call: _ONE_KERNEL,
    against_gqa=_against_gqa,
    scratch=lambda target, operation: Scratch(),
    limits=lambda target, fixed: (),
)
