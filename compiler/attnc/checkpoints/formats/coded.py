"""What every format gives: a weight that decodes its rows as they are read."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import Computed
from attnc.checkpoints.shards import BLOCK_ELEMENTS, FETCH_AGAIN, Entry
from attnc.diagnostics import AttncError, error

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Coded(Computed):
    """A matrix, or a stack of them whose parts each have the same first axis, or one of 1.

    A format that is `by_output` is [out, in] whatever the weight was. It is then `flipped` for a
    model that has [in, out].
    """

    flipped: bool = field(default=False, kw_only=True)
    by_output: ClassVar[bool] = False

    @property
    @abstractmethod
    def label(self) -> str:
        """The format, as a user knows it."""

    @abstractmethod
    def decode(self, first: int, last: int) -> Floats:
        """Rows of a matrix, as the format has them."""

    @property
    def size(self) -> tuple[int, int]:
        """The rows and columns that `decode` has."""
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.flipped else (rows, columns)

    @property
    def sources(self) -> tuple[Entry, ...]:
        return tuple(part for _, part in self._parts())

    def for_transposed(self) -> Self:
        if not self.by_output:
            return self
        return replace(self, shape=(*self.shape[:-2], *self.shape[:-3:-1]), flipped=True)

    def scattered(self, transposed: bool) -> bool:
        return transposed != self.flipped

    def slab(self, index: int) -> Self:
        parts: dict[str, Any] = {n: p.slab(index % p.shape[0]) for n, p in self._parts()}
        return replace(self, shape=self.shape[1:], **parts)

    def own_rows(self, first: int, last: int, transposed: bool) -> Floats:
        if len(self.shape) > 2:
            slabs = (self.slab(index).whole() for index in range(first, last))
            return np.stack([slab.ravel() for slab in slabs])
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            if transposed == self.flipped:
                return self.decode(first, last)
            rows, step = self.size[0], max(BLOCK_ELEMENTS // self.size[1], 1)
            result = np.empty((last - first, rows), np.float32)
            for at in range(0, rows, step):
                result[:, at : at + step] = self.decode(at, min(at + step, rows))[:, first:last].T
            return result

    def _parts(self) -> Iterator[tuple[str, Entry]]:
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return ((name, value) for name, value in values if isinstance(value, Entry))


@dataclass(frozen=True)
class Parts:
    """The tensors whose names begin with `stem`. Each leaves `entries` as it is taken."""

    entries: dict[str, Entry]
    stem: str

    def has(self, ending: str) -> bool:
        return self.stem + ending in self.entries

    def take(
        self, ending: str, dtypes: Collection[str], shape: tuple[int | None, ...] | None = None
    ) -> Entry:
        """`None` in a shape is any length."""
        if not self.has(ending):
            raise self.inconsistent(f"it has no `{self.stem}{ending}`")
        entry = self.entries.pop(self.stem + ending)
        if entry.dtype not in dtypes:
            raise self.inconsistent(f"`{entry.name}` is {entry.dtype}, not {' or '.join(dtypes)}")
        if 0 in entry.shape:
            raise self.inconsistent(f"`{entry.name}` is empty")
        if shape is not None:
            self.require(entry, shape)
        return entry

    def require(self, entry: Entry, shape: tuple[int | None, ...]) -> None:
        pairs = zip(shape, entry.shape, strict=False)
        if len(shape) != len(entry.shape) or any(want not in (None, got) for want, got in pairs):
            wanted = ", ".join("any" if length is None else str(length) for length in shape)
            raise self.inconsistent(f"`{entry.name}` is {list(entry.shape)}, not [{wanted}]")

    def inconsistent(self, reason: str) -> AttncError:
        return inconsistent(self.stem, reason)


def inconsistent(name: str, reason: str) -> AttncError:
    message = f"the quantised weight `{name.rstrip('.')}` is inconsistent: {reason}"
    return error(message, hint=f"{FETCH_AGAIN}, with the config.json that was saved beside it")
