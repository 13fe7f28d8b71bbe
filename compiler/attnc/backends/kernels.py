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


@dataclass(frozen=True)
class Prediction:
    kernel: str
    reason: str
