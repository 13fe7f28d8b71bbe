"""Adds a LoRA's change to a matrix as its rows are read."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import Computed
from attnc.checkpoints.peft import Factors
from attnc.checkpoints.shards import Entry
from attnc.diagnostics import error

_Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Merged(Computed):
    """A matrix plus a low-rank change, read in f32. It is [in, out] if `flipped`."""

    base: Entry
    factors: Factors
    flipped: bool

    @property
    def sources(self) -> tuple[Entry, ...]:
        return (*self.base.sources, *self.factors.a.sources, *self.factors.b.sources)

    @property
    def published(self) -> Entry:
        return self.base.published

    def scattered(self, transposed: bool) -> bool:
        return self.base.scattered(transposed)

    def own_rows(self, first: int, last: int, transposed: bool) -> NDArray[Any]:
        a, b, by_input = self.factors.a, self.factors.b, self.flipped != transposed
        left = _exact(factor_rows(a if by_input else b, by_input, first, last))
        change = left @ _right(self.factors, by_input)
        change *= self.factors.scale
        change += self.base.rows(self.shape[transposed], first, last, transposed).astype(np.float32)
        with np.errstate(over="ignore"):
            return change.astype(np.float32)


def factor_rows(entry: Entry, is_a: bool, first: int = 0, last: int | None = None) -> _Doubles:
    """A row for each input of A, or for each output of B, as long as the rank."""
    count = entry.shape[is_a]
    rows = entry.rows(count, first, count if last is None else last, is_a).astype(np.float64)
    if not np.isfinite(rows).all():
        raise error(f"`{entry.name}` holds NaN or infinity", hint="the adapter's training diverged")
    return rows


@functools.lru_cache(maxsize=1)
def _right(factors: Factors, by_input: bool) -> _Doubles:
    """The factor that every block of a matrix needs whole."""
    return _exact(factor_rows(factors.b if by_input else factors.a, not by_input)).T


def _exact(rows: _Doubles) -> _Doubles:
    """Rounds each row to about f32's precision, on a grid where a dot product of two is exact.

    So the order in which a machine's BLAS adds does not change the data file.
    """
    bits = (53 - rows.shape[1].bit_length()) // 2
    unit = np.ldexp(1.0, np.frexp(np.abs(rows).max(1, keepdims=True))[1] - bits)
    rounded: _Doubles = np.rint(rows / unit) * unit
    return rounded
