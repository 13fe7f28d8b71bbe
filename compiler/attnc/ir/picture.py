"""A small text picture of a mask."""

from __future__ import annotations

import numpy as np

from attnc.ir import masks as m
from attnc.ir.intervals import Array, Rows, truth

_CELLS = 12
_SAMPLES = 8  # along each side of a cell


def picture(mask: m.Predicate, reach: int, capacity: int) -> list[str]:
    """A caption, then a row for each range of queries, with keys from left to right."""
    prefixes = [kind.length for kind in m.blocks_of(mask) if isinstance(kind, m.Prefix)]
    extent = min(capacity, max(_CELLS, 3 * reach, *(2 * length for length in prefixes)))
    cell = -(-extent // _CELLS)
    cells = extent // cell
    within = np.unique(np.linspace(0, cell - 1, _SAMPLES).round())
    positions = (np.arange(cells)[:, None] * cell + within).ravel()
    q, k = positions[:, None], positions[None, :]

    start, end = cells // 2 * cell, (cells // 2 + 3) * cell
    inside = (start <= q) & (q < end) & (start <= k) & (k < end)
    runs: dict[m.Blocks, Array] = {b: inside for b in m.blocks_of(mask) if isinstance(b, m.Runs)}
    visible, _ = truth(mask, Rows((q, q), (k, k), np.zeros(1), runs))
    grid = np.broadcast_to(visible, inside.shape).reshape(cells, within.size, cells, within.size)
    marks = np.where(grid.all((1, 3)), "#", np.where(grid.any((1, 3)), "+", "."))

    caption = f"queries down, keys across, {cell} to a cell: # visible, + partly, . hidden"
    if runs:
        caption += f"; with a block at {start} to {end - 1}"
    if m.varies_by_head(mask):
        caption += "; head 0"
    return [caption, *(f"{i * cell:>7}  {' '.join(row)}" for i, row in enumerate(marks))]
