"""Tells a checkpoint from its fine-tunes, by its numbers alone."""

from __future__ import annotations

import hashlib
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints import memo
from attnc.checkpoints.tensors import Tensors
from attnc.ir.model import Model
from attnc.lowering.storage import Part


def checksum(tensors: Tensors, model: Model) -> str:
    """A copy in other shards, under other names or in a wider type has the same one.

    Each weight counts as the sum of its bits, since that takes a fraction of a hash's time and does
    not depend on the order in which experts are stored.
    """
    parts = (
        Part(weight, weight.shape[0] if weight.shape else 1, stacked=weight.name in tensors.stacks)
        for weight in {weight.name: weight for weight in model.weights}.values()
        if weight.name in tensors.entries or weight.name in tensors.stacks
    )
    sums = sorted(sum(map(_sum_of_bits, tensors.blocks(part))) for part in parts)
    return hashlib.sha256(repr(sums).encode()).hexdigest()


def remembered_checksum(tensors: Tensors, model: Model, fingerprint: str) -> str:
    """A compile that keeps its data file need not read the checkpoint again."""
    key = f"checksum of {fingerprint}"
    if not (known := memo.recall(key)):
        memo.remember(key, known := [checksum(tensors, model)])
    return known[0]


def _sum_of_bits(block: NDArray[Any]) -> int:
    if block.dtype == ml_dtypes.bfloat16:  # the upper half of an f32
        return int(block.view(np.uint16).sum(dtype=np.uint64)) << 16
    return int(block.astype(np.float32, copy=False).view(np.uint32).sum(dtype=np.uint64))
