"""Rounds blocks of weights to 4 or 8 bits, with no calibration data."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def quantise(
    rows: Floats, bits: int, block: int, scale_type: np.dtype[Any], importance: Floats | None
) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[np.uint8]]:
    """Packed codes, scales and packed zero points. A weight is `(code - zero) * scale`."""
    count, top = len(rows), 2**bits - 1
    x = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(count, -1, block)
    low, high = np.minimum(x.min(2), 0), np.maximum(x.max(2), 0)
    scales = np.maximum((high - low) / top, 1e-7).astype(scale_type)
    step = scales.astype(np.float32)
    zeros = np.clip(np.rint(-low / step), 0, top)
    codes = np.clip(np.rint(x / step[..., None]) + zeros[..., None], 0, top)
    return _packed(codes.reshape(count, -1), bits), scales, _packed(zeros, bits)


def _packed(codes: Floats, bits: int) -> NDArray[np.uint8]:
    """Two 4-bit codes share a byte, the first in its low half."""
    whole = codes.astype(np.uint8)
    if bits == 8:
        return whole
    whole = np.pad(whole, ((0, 0), (0, whole.shape[1] % 2)))
    return (whole[:, ::2] | whole[:, 1::2] << 4).astype(np.uint8)
