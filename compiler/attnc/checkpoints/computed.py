"""Tensors whose numbers are worked out from others as they are read."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from attnc.checkpoints.shards import Entry


@dataclass(frozen=True)
class Computed(Entry, ABC):
    """It reads as F32. Its file and offsets are those of its largest source."""

    @abstractmethod
    def own_rows(self, first: int, last: int, transposed: bool) -> NDArray[Any]:
        """A range of the first axis or, if `transposed`, of a matrix's second."""

    def rows(self, count: int, first: int, last: int, transposed: bool = False) -> NDArray[Any]:
        own, total = self.shape[transposed], math.prod(self.shape)
        if count == own:
            return self.own_rows(first, last, transposed)
        # The same numbers, in rows of another width.
        width, columns = total // count, total // own
        start, end = first * width // columns, -(-last * width // columns)
        flat = self.own_rows(start, end, transposed).ravel()[first * width - start * columns :]
        return flat[: (last - first) * width].reshape(-1, width)


def like(source: Entry, shape: tuple[int, ...]) -> tuple[str, Path, str, tuple[int, ...], int, int]:
    """The first fields of a tensor that is computed from `source`."""
    return source.name, source.file, "F32", shape, source.start, source.end
