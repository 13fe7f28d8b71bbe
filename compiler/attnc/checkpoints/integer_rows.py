"""Rows for the integer product: rotated, and rounded with one scale each.

Only whole numbers are rotated. Their sums are exact in f32, so BLAS gives the same bytes on every
machine.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.quantise import Floats, Packed
from attnc.lowering.hadamard import LARGEST_WEIGHT, hadamard

_EXACT = 2**24  # f32 holds every whole number up to this


def integer_rows(rows: Floats, run: int) -> tuple[NDArray[np.int8], Floats]:
    """The codes, padded to whole runs, and each row's scale."""
    unit = _or_one(np.abs(rows).max(1) / np.float32(_EXACT // run))
    whole = np.pad(np.rint(rows / unit[:, None]), ((0, 0), (0, -rows.shape[1] % run)))
    rotated = (whole.reshape(-1, run) @ np.array(hadamard(run), "f4")).reshape(len(rows), -1)
    steps = _or_one(np.abs(rotated).max(1) / np.float32(LARGEST_WEIGHT))
    return np.rint(rotated / steps[:, None]).astype(np.int8), steps * unit


def row_scales(packed: Packed, bits: int, run: int) -> Floats:
    """The scale that each row of quantised blocks needs, once a step has rotated it."""
    count, blocks = packed.scales.shape
    matrix = np.array(hadamard(run), np.float32)
    # A run in each column, so that its largest value is found along whole rows.
    codes = packed.codes.reshape(-1, run * bits // 8)
    zeros = packed.zeros.reshape(count, -1)
    if bits == 4:
        rotated = matrix[:, ::2] @ (codes & 15).astype(np.float32).T
        rotated += matrix[:, 1::2] @ (codes >> 4).astype(np.float32).T
        zeros = np.stack([zeros & 15, zeros >> 4], -1).reshape(count, -1)[:, :blocks]
    else:
        rotated = matrix @ codes.astype(np.float32).T
    rotated -= np.outer(matrix.sum(1), np.repeat(zeros.ravel(), len(codes) // zeros.size))
    peaks = np.abs(rotated, out=rotated).max(0).reshape(count, blocks, -1).max(2)
    sizes = peaks * np.abs(packed.scales.astype(np.float32))
    return _or_one(sizes.max(1) / np.float32(LARGEST_WEIGHT))


def _or_one(scales: Floats) -> Floats:
    """Any scale serves a row of zeros."""
    return np.where(scales < np.finfo(np.float32).tiny, np.float32(1), scales)
