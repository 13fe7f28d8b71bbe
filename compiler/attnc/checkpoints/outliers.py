"""Finds the MLPs that need more bits, from the weights alone."""

from __future__ import annotations

import math

import numpy as np

from attnc.checkpoints import memo
from attnc.checkpoints.fingerprint import digest_of
from attnc.checkpoints.tensors import Tensors
from attnc.ir.program import Weight
from attnc.lowering.storage import Part

_WORTH_REMEMBERING = 1 << 24  # weights


def outliers(tensors: Tensors, parts: list[Part]) -> dict[Weight, float]:
    """Each matrix's largest mean square of a row, as a multiple of the whole matrix's."""
    large = sum(math.prod(part.weight.shape) for part in parts if part.weight) >= _WORTH_REMEMBERING
    key = large and f"outliers {digest_of(tensors, parts)}"
    if not (found := key and memo.recall(key)):
        found = [f"{_strongest_row(tensors, part):.3g}" for part in parts]
        if key:
            memo.remember(key, found)
    return {part.weight: float(n) for part, n in zip(parts, found, strict=True) if part.weight}


def _strongest_row(tensors: Tensors, part: Part) -> float:
    with np.errstate(all="ignore"):  # the writer refuses what is not finite, and says why
        squares = (np.square(block.astype(np.float32)).sum(1) for block in tensors.blocks(part))
        rows = np.concatenate([*squares])
        return float(np.nan_to_num(rows.max() / rows.mean()))
