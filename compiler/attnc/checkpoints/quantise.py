"""Rounds blocks of weights to 4 or 8 bits.

Only elementwise arithmetic in a fixed order is used, so every machine writes the same bytes. That
rules out `einsum` and BLAS, which fuse a product and a sum on some processors and not on others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# The grids that are tried, as fractions of the one that just spans a block. At 4 bits it pays to
# clip the extremes for a finer step. At 8 bits the trials only look for luckier roundings.
_SPANS = {4: (1.0, 0.94, 1.08), 8: (1.0, 1.004, 1.008)}
_LEAST_STEP = np.float32(2**-24)  # the smallest that f16 holds


class Packed(NamedTuple):
    """Rows as the operators read them. A weight is `(code - zero) * scale`."""

    codes: NDArray[np.uint8]
    scales: NDArray[Any]
    zeros: NDArray[np.uint8]


class _Grid(NamedTuple):
    """The values that each block can hold. A negative step mirrors them."""

    step: Floats
    zero: Floats


def quantise(
    rows: Floats,
    bits: int,
    block: int,
    scale_type: np.dtype[Any],
    gains: Floats | None,
    *,
    symmetric: bool,
    measured: bool = False,
) -> Packed:
    """`gains` are the expected sizes of the inputs that the columns multiply. Unless they were
    `measured`, large weights count for more as well, since they tend to meet large inputs.

    With `symmetric`, every zero point is the middle code, which the operators assume when they are
    given none.
    """
    x = _by_block(rows, block)
    costs = _costs(gains, rows.shape, block)
    if bits == 4 and not measured:
        sizes = np.square(x)
        mean = sizes.mean(0)
        sizes /= np.maximum(mean, np.float32(1e-30))
        sizes += 1
        costs = sizes if costs is None else np.multiply(sizes, costs, out=sizes)
    grid = _best(x, _grids(x, bits, symmetric, _SPANS[bits]), bits, costs)
    return _encode(x, grid, bits, scale_type, len(rows))[0]


def quantise_with_residue(
    rows: Floats, block: int, scale_type: np.dtype[Any], gains: Floats | None
) -> tuple[Packed, Packed]:
    """Symmetric 4-bit rows, and what they leave out, packed the same way."""
    x = _by_block(rows, block)
    grid = _best(x, _grids(x, 4, True, _SPANS[4]), 4, _costs(gains, rows.shape, block))
    first, levels = _encode(x, grid, 4, scale_type, len(rows))
    levels *= first.scales.astype(np.float32).ravel()
    x -= levels
    grid = _best(x, _grids(x, 4, True, _SPANS[4][:1]), 4, None)
    return first, _encode(x, grid, 4, scale_type, len(rows))[0]


def column_statistics(blocks: Iterable[NDArray[Any]]) -> tuple[Floats, Floats]:
    """Each column's mean, and its deviation as a multiple of the median one.

    A head's input can be huge in a column whose weights barely vary, since that shifts all logits
    alike. Dividing the column by its spread lets the input be multiplied by it, and then the input
    no longer swamps its neighbours when the kernel rounds them to int8 together.
    """
    count, sums = 0, np.zeros((2, 1))
    for block in blocks:
        rows = block.astype(np.float64)
        total = rows.sum(0)
        count, sums = count + len(rows), sums + np.stack([total, np.square(rows, out=rows).sum(0)])
    mean, square = sums / count
    deviation = np.sqrt(np.maximum(square - np.square(mean), 0))
    spread = np.clip(deviation / (np.median(deviation) or 1), 2**-10, 2**4)
    return mean.astype(np.float32), spread.astype(np.float32)


def equalising_spread(blocks: Iterable[NDArray[Any]], mean_squares: Floats) -> Floats:
    """What to divide each column by, given the mean squares of its input.

    Small columns grow, and so do those that meet large inputs. Either is then rounded more finely.
    """
    columns = sum(np.square(block, dtype=np.float32).sum(0).astype(np.float64) for block in blocks)
    weights, inputs = (v / (v.mean() or 1) + 1e-4 for v in map(np.asarray, (columns, mean_squares)))
    spread = np.sqrt(np.sqrt(weights / np.sqrt(inputs)))
    return np.asarray(spread / np.median(spread), np.float32)


def _by_block(rows: Floats, block: int) -> Floats:
    """A copy with one block in each column, so that sums over a block run along whole rows."""
    if padding := -rows.shape[1] % block:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    return rows.reshape(-1, block).T.copy()


def _costs(gains: Floats | None, shape: tuple[int, ...], block: int) -> Floats | None:
    """What a unit of squared error costs at each weight. None is free: gains are only a guess."""
    if gains is None or not 0 < gains.max() < np.inf:
        return None
    costs = np.maximum(np.square(gains / gains.max()), np.float32(1e-4))
    return np.tile(_by_block(costs[None], block), shape[0])


def _grids(x: Floats, bits: int, symmetric: bool, spans: Sequence[float]) -> _Grid:
    """A row of grids for each span."""
    top, middle = 2**bits - 1, 2 ** (bits - 1)
    factors = np.array(spans, np.float32)[:, None]
    low, high = np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)
    if symmetric:
        # There is one more code below the middle than above, so the larger extreme goes there.
        step = np.maximum(np.maximum(high, -low) / middle * factors, _LEAST_STEP)
        # Subtracting from 0 gives a tie one sign, whichever zero the processor's minimum chose.
        return _Grid(np.copysign(step, 0 - low - high), np.full_like(step, middle))
    step = np.maximum((high / top - low / top) * factors, _LEAST_STEP)
    return _Grid(step, np.rint(top / 2 - (high / 2 + low / 2) / step).clip(0, top))


def _best(x: Floats, grids: _Grid, bits: int, costs: Floats | None) -> _Grid:
    """Rounds to each grid, fits the step to those codes, and keeps the least costly."""
    if len(grids.step) == 1:
        return _Grid(grids.step[0], grids.zero[0])
    levels, weighted, work = np.empty((3, *x.shape), np.float32)
    products, squares = np.empty((2, *grids.step.shape), np.float32)
    for trial, grid in enumerate(map(_Grid, *grids)):
        _round(x, grid, bits, levels)
        counted = levels if costs is None else np.multiply(levels, costs, out=weighted)
        np.multiply(counted, x, out=work).sum(0, out=products[trial])
        np.multiply(counted, levels, out=work).sum(0, out=squares[trial])
    steps = products / np.maximum(squares, np.float32(1e-12))
    # With a least-squares step, the error is the block's own sum of squares less this.
    best = (steps * products).argmax(0) * x.shape[1] + np.arange(x.shape[1])
    step = np.maximum(np.abs(steps.take(best)), _LEAST_STEP)
    return _Grid(np.copysign(step, grids.step[0]), grids.zero.take(best))


def _encode(
    x: Floats, grid: _Grid, bits: int, scale_type: np.dtype[Any], count: int
) -> tuple[Packed, Floats]:
    """The packed rows, and each weight's code less its zero point."""
    scales = grid.step.astype(scale_type)
    levels = _round(x, _Grid(scales.astype(np.float32), grid.zero), bits, np.empty_like(x))
    zeros = grid.zero.astype(np.uint8)
    # Unsigned bytes wrap, so a negative level plus its zero point is its code.
    codes = _packed(levels.astype(np.int16).astype(np.uint8) + zeros, bits).T.reshape(count, -1)
    zeros = np.ascontiguousarray(_packed(zeros.reshape(count, -1).T, bits).T)
    return Packed(codes, scales.reshape(count, -1), zeros), levels


def _round(x: Floats, grid: _Grid, bits: int, out: Floats) -> Floats:
    np.divide(x, grid.step, out=out)
    np.rint(out, out=out)
    np.maximum(out, -grid.zero, out=out)
    np.minimum(out, 2**bits - 1 - grid.zero, out=out)
    return out


def _packed(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Two 4-bit codes of a column share a byte, the first in its low half."""
    if bits == 8:
        return codes
    packed = codes[::2].copy()
    packed[: len(codes) // 2] += codes[1::2] * np.uint8(16)
    return packed
