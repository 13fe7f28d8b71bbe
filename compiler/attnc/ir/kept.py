"""A checkpoint's own integers, which a build can hold without rounding them again."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.options import DType

BITS = (4, 8)
BLOCKS = (128, 64, 32, 16)  # those that every provider's kernel takes


@dataclass(frozen=True)
class Kept:
    """`block` codes share a scale, whose type in the checkpoint is `scales`.

    With act-order, the columns that share a scale are scattered. They are stored side by side,
    and `order` is a digest of that permutation: only matrices with the same one can be fused.
    """

    bits: int
    block: int
    symmetric: bool
    scales: DType
    order: str | None = None
