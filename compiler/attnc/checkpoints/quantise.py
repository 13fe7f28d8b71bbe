"""Rounds blocks of weights to 4 or 8 bits, with no calibration data.

Only elementwise arithmetic in a fixed order is used, so every machine writes the same bytes.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# The grids that are tried, as fractions of the one that just spans a block. At 4 bits it pays to
# clip the extremes for a finer step. At 8 bits the trials only look for luckier roundings.
_SPANS = {4: (1.0, 1.04, 0.96, 0.92, 0.88, 0.84), 8: (1.0, 1.004, 1.008)}
_FITS_IN_CACHE = 1 << 16


def quantise(
    rows: Floats,
    bits: int,
    block: int,
    scale_type: np.dtype[Any],
    gains: Floats | None,
    *,
    symmetric: bool,
) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[np.uint8]]:
    """Packed codes, scales and packed zero points. A weight is `(code - zero) * scale`.

    `gains` are the expected sizes of the inputs that the columns multiply. With `symmetric`, every
    zero point is the middle code, which the operators assume when they are given none.
    """
    count, columns = rows.shape
    padding = -columns % block
    costs = np.pad(_costs(gains, columns), (0, padding))
    step = max(_FITS_IN_CACHE // columns, 1)
    tiled = np.tile(costs, min(step, count)).reshape(-1, block).T.copy()
    pieces = []
    for first in range(0, count, step):
        # One block in each column, so that sums over a block run along whole rows.
        x = np.pad(rows[first : first + step], ((0, 0), (0, padding))).reshape(-1, block).T.copy()
        codes, scales, zeros = _search(x, tiled[:, : x.shape[1]], bits, scale_type, symmetric)
        pieces.append((codes.astype(np.uint8).T, scales, zeros.astype(np.uint8)))
    codes, scales, zeros = (np.concatenate(p).reshape(count, -1) for p in zip(*pieces, strict=True))
    return _packed(codes, bits), scales, _packed(zeros, bits)


def symmetric_values(codes: NDArray[np.uint8], scales: NDArray[Any]) -> Floats:
    """The rows that symmetric 4-bit codes stand for, with their padding."""
    levels = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, -1).astype(np.float32)
    values: Floats = (levels - 8) * scales.astype(np.float32)[..., None]
    return values.reshape(len(codes), -1)


def column_statistics(blocks: Iterable[NDArray[Any]]) -> tuple[Floats, Floats]:
    """Each column's mean, and its deviation as a multiple of the median one.

    A head's input can be huge in a column whose weights barely vary, since that shifts all logits
    alike. Dividing the column by its spread lets the input be multiplied by it, and then the input
    no longer swamps its neighbours when the kernel rounds them to int8 together.
    """
    count, sums = 0, np.zeros((2, 1))
    for block in blocks:
        rows = block.astype(np.float64)
        count, sums = count + len(rows), sums + np.stack([rows.sum(0), np.square(rows).sum(0)])
    mean, square = sums / count
    deviation = np.sqrt(np.maximum(square - np.square(mean), 0))
    spread = np.clip(deviation / (np.median(deviation) or 1), 2**-10, 2**4)
    return mean.astype(np.float32), spread.astype(np.float32)


def _costs(gains: Floats | None, columns: int) -> Floats:
    """What a unit of squared error costs in each column. None is free: gains are only a guess."""
    if gains is None or not 0 < gains.max() < np.inf:
        return np.ones(columns, np.float32)
    costs: Floats = np.maximum(np.square(gains / gains.max()), np.float32(1e-4))
    return costs


def _search(
    x: Floats, costs: Floats, bits: int, scale_type: np.dtype[Any], symmetric: bool
) -> tuple[Any, NDArray[Any], Any]:
    """Rounds to each trial grid, fits the scale to those codes, and keeps the least costly."""
    top = 2**bits - 1
    low, high = np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)
    sign = np.ones_like(low)
    if symmetric:
        # There is one more code below the middle than above, so the larger extreme goes there.
        sign = np.where(high > -low, -sign, sign)
        x, low = x * sign, np.minimum(low, -high)
        high = low * np.float32(2 ** (1 - bits) - 1)
    least = np.float32(2**-24)  # the smallest step that f16 holds
    best: list[Any] = []
    levels, work = np.empty_like(x), np.empty_like(x)
    for span in _SPANS[bits]:
        step = np.maximum(high / top * span - low / top * span, least)
        zero = np.clip(np.rint(top / 2 - (high / 2 + low / 2) / step), 0, top)
        if symmetric:
            zero[:] = 2 ** (bits - 1)
        _round(x, step, zero, top, levels)
        np.multiply(levels, costs, out=work)
        fitted = (work * x).sum(0) / np.maximum((work * levels).sum(0), np.float32(1e-12))
        scale = np.maximum(fitted, least).astype(scale_type).astype(np.float32)
        np.multiply(levels, scale, out=work)
        work -= x
        work *= work
        work *= costs
        trial = [work.sum(0), scale, zero]
        best = (
            [np.where(trial[0] < best[0], *p) for p in zip(trial, best, strict=True)]
            if best
            else trial
        )
    _, scale, zero = best
    _round(x, scale, zero, top, levels)
    return levels + zero, (scale * sign).astype(scale_type), zero


def _round(x: Floats, step: Any, zero: Any, top: int, out: Floats) -> None:
    np.divide(x, step, out=out)
    np.rint(out, out=out)
    np.maximum(out, -zero, out=out)
    np.minimum(out, top - zero, out=out)


def _packed(codes: NDArray[Any], bits: int) -> NDArray[Any]:
    """Two 4-bit codes share a byte, the first in its low half."""
    if bits == 8:
        return codes
    even: NDArray[Any] = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    packed: NDArray[Any] = even[:, ::2] | even[:, 1::2] << 4
    return packed
