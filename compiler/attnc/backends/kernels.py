"""The attention kernels of ONNX Runtime, and what decides between them."""

from __future__ import annotations

from dataclasses import dataclass

CPU, CUDNN, FLASH, EFFICIENT, UNFUSED = "cpu", "cuDNN", "Flash", "memory-efficient", "unfused"
XQA = "XQA"

WIDEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class Call:
    """One node as emitted, after any folding. `aligned` is about the number of keys."""

    heads: int
    kv_heads: int
    head_dim: int
    single_query: bool
    mask: bool
    nonpad: bool
    past: bool
    aligned: bool
    softcap: bool
    scores: bool
    # These are GroupQueryAttention's alone.
    counts_pads: bool = False
    windowed: bool = False
    int8: bool = False
    writes: bool = True


@dataclass(frozen=True)
class GqaUse:
    """What GroupQueryAttention would be given to do. `sharing` query heads have one KV head."""

    single_query: bool
    sharing: int
    head_dim: int
    windowed: bool
    softcap: bool
    sinks: bool
    int8: bool
    writes: bool
    biased: bool


@dataclass(frozen=True)
class Prediction:
    kernel: str
    reason: str
