"""MXFP4: 4-bit floats, in blocks of 32 that share a power of two."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import like
from attnc.checkpoints.formats.coded import Coded, Floats, Parts
from attnc.checkpoints.formats.scheme import Scheme
from attnc.checkpoints.shards import BYTES, Entry
from attnc.ir.experts import MXFP4_BLOCK

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# The two numbers of each byte. The first is in its low half.
_PAIRS = np.stack([np.tile(VALUES, 16), np.repeat(VALUES, 16)], axis=1)
_EXPONENT_BIAS = 127
_BY_HALVES = np.searchsorted(2 * _MAGNITUDES, np.arange(16)).clip(max=7).astype(np.uint8)


@dataclass(frozen=True)
class Mxfp4(Coded):
    codes: Entry
    exponents: Entry

    by_output = True

    @property
    def label(self) -> str:
        return "MXFP4"

    def decode(self, first: int, last: int) -> Floats:
        return decode(*(part.rows(self.size[0], first, last) for part in self.sources))


def read(parts: Parts, _: Scheme) -> Mxfp4:
    codes = parts.take("_blocks", [BYTES], (None, None, None, MXFP4_BLOCK // 2))
    exponents = parts.take("_scales", [BYTES], codes.shape[:-1])
    shape = (*codes.shape[:2], codes.shape[2] * MXFP4_BLOCK)
    return Mxfp4(*like(codes, shape), codes, exponents)


def decode(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> Floats:
    """Rows of numbers, from rows of packed codes and of their blocks' exponents."""
    return scaled(codes, np.ldexp(np.float32(1), exponents.astype(np.int32) - _EXPONENT_BIAS))


def scaled(codes: NDArray[np.uint8], scales: Floats) -> Floats:
    """Rows of 4-bit floats, each block times its scale."""
    values = _PAIRS.take(codes, axis=0).reshape(*scales.shape, -1)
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


def encode(rows: Floats) -> tuple[NDArray[np.uint8], NDArray[np.uint8]] | None:
    """A code for each value and an exponent for each block, or None if they are not MXFP4's.

    A block whose largest code is below 4 fits just as well once its codes are doubled.
    """
    blocks = rows.reshape(len(rows), -1, MXFP4_BLOCK)
    _, exponents = np.frexp(np.abs(blocks).max(axis=-1))
    exponents = np.maximum(exponents - 3, -_EXPONENT_BIAS)
    halves = np.ldexp(np.abs(blocks), 1 - exponents[..., None])
    codes = _BY_HALVES.take(halves.astype(np.uint8))
    if not np.array_equal(2 * _MAGNITUDES.take(codes), halves):
        return None
    codes |= np.signbit(blocks).view(np.uint8) << 3
    return codes.reshape(len(rows), -1), (exponents + _EXPONENT_BIAS).astype(np.uint8)
