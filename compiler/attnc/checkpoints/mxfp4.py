"""MXFP4: 4-bit floats, in blocks of 32 that share a power of two."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.ir.experts import MXFP4_BLOCK

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# The two numbers of each byte. The first is in its low half.
_PAIRS = np.stack([np.tile(VALUES, 16), np.repeat(VALUES, 16)], axis=1)
_EXPONENT_BIAS = 127


def decode(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Rows of numbers, from rows of packed codes and of their blocks' exponents."""
    with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses what is not finite
        scales = np.ldexp(np.float32(1), exponents.astype(np.int32) - _EXPONENT_BIAS)
        values = _PAIRS.take(codes, axis=0).reshape(*exponents.shape, MXFP4_BLOCK)
        values *= scales[..., None]
    return values.reshape(len(codes), -1)


def as_bytes(rows: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[Any]] | None:
    """Symmetric 8-bit codes and scales for exactly these values, or None if they are not MXFP4's.

    Twice an MXFP4 number is a whole one within 12, so a block needs four bits below its largest.
    """
    blocks = rows.reshape(len(rows), -1, MXFP4_BLOCK)
    _, exponents = np.frexp(np.abs(blocks).max(axis=-1))
    scales = np.ldexp(np.float32(1), exponents - 4)
    levels = blocks / scales[..., None]
    codes = levels.astype(np.int8)
    if not np.array_equal(codes, levels):
        return None
    return (codes.view(np.uint8) ^ np.uint8(128)).reshape(len(rows), -1), scales
