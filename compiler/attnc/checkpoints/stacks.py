"""Reads the experts' weights in whichever layout a checkpoint has them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.checkpoints.computed import Computed, like
from attnc.checkpoints.shards import BLOCK_ELEMENTS, STRIP, Entry
from attnc.ir.experts import Stack
from attnc.ir.program import Weight

Entries = Mapping[str, Entry]


@dataclass(frozen=True)
class Layout(ABC):
    """One way in which a checkpoint can hold a stack."""

    stack: Stack

    @property
    @abstractmethod
    def weights(self) -> tuple[Weight, ...]:
        """The checkpoint's tensors."""

    @property
    def transposed(self) -> bool:
        """Whether its matrices are [in, out]."""
        return False

    @abstractmethod
    def projection(
        self, entries: Entries, expert: int, projection: int, first: int, last: int
    ) -> NDArray[Any]:
        """Rows of one of an expert's [out, in] matrices."""

    def blocks(self, entries: Entries, interleaved: bool) -> Iterator[NDArray[Any]]:
        """Each expert's rows in turn, a bounded number at a time.

        Gate's rows come before up's, or alternate with them if `interleaved`.
        """
        stack, projections = self.stack, range(len(self.stack.each))
        size, step = stack.outputs // len(projections), max(BLOCK_ELEMENTS // stack.inputs, 1)
        strip = step * (STRIP if entries[self.weights[0].name].scattered(self.transposed) else 1)
        for expert in range(stack.count):
            for together in [projections] if interleaved else [[p] for p in projections]:
                for first in range(0, size, strip):
                    last = min(first + strip, size)
                    parts = [self.projection(entries, expert, p, first, last) for p in together]
                    rows = np.stack(parts, axis=1).reshape(-1, parts[0].shape[1])
                    yield from (rows[at : at + step] for at in range(0, len(rows), step))

    def read(self, entries: Entries) -> NDArray[np.float32]:
        """The whole stack, as its own weight would be."""
        stack, at = self.stack, 0
        whole = np.empty((stack.count * stack.outputs, stack.inputs), np.float32)
        for block in self.blocks(entries, stack.interleaved):
            whole[at : at + len(block)] = block
            at += len(block)
        if stack.transposed:
            return whole.reshape(stack.count, stack.outputs, -1).swapaxes(1, 2)
        return whole.reshape(stack.weight.shape)


class Stacked(Layout):
    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.stack.weight,)

    @property
    def transposed(self) -> bool:
        return self.stack.transposed

    def projection(
        self, entries: Entries, expert: int, projection: int, first: int, last: int
    ) -> NDArray[Any]:
        if self.stack.interleaved:
            return self._rows(entries, expert, 2 * first, 2 * last)[projection::2]
        start = projection * self.stack.outputs // 2
        return self._rows(entries, expert, start + first, start + last)

    def _rows(self, entries: Entries, expert: int, first: int, last: int) -> NDArray[Any]:
        own = entries[self.stack.weight.name].slab(expert)
        return own.rows(self.stack.outputs, first, last, self.transposed)


class Flipped(Stacked):
    """Stacked, with the two axes of each matrix the other way round. transformers loads either."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        count, *matrix = self.stack.weight.shape
        return (replace(self.stack.weight, shape=(count, *matrix[::-1])),)

    @property
    def transposed(self) -> bool:
        return not self.stack.transposed


class OneEach(Layout):
    """Always [out, in], with gate and up apart."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        stack = self.stack
        shape = (stack.outputs // len(stack.each), stack.inputs)[: len(stack.weight.shape) - 1]
        return tuple(
            replace(stack.weight, name=f"{before}{expert}{after}", shape=shape)
            for expert in range(stack.count)
            for before, after in stack.each
        )

    def projection(
        self, entries: Entries, expert: int, projection: int, first: int, last: int
    ) -> NDArray[Any]:
        before, after = self.stack.each[projection]
        entry = entries[f"{before}{expert}{after}"]
        return entry.rows(entry.shape[0], first, last)


@dataclass(frozen=True)
class _Projection(Computed):
    """What `OneEach` would have for one expert of a stacked tensor."""

    stacked: Entry
    layout: Layout
    expert: int
    projection: int

    @property
    def sources(self) -> tuple[Entry, ...]:
        return self.stacked.sources

    @property
    def published(self) -> Entry:
        return self.stacked

    def scattered(self, transposed: bool) -> bool:
        return self.stacked.scattered(self.layout.transposed)

    def own_rows(self, first: int, last: int, transposed: bool) -> NDArray[Any]:
        assert not transposed
        entries = {self.layout.stack.weight.name: self.stacked}
        return self.layout.projection(entries, self.expert, self.projection, first, last)


def taken_apart(stacked: Entry, layout: Layout) -> dict[str, Entry]:
    """The entries of `OneEach`."""
    stack = layout.stack
    return {
        weight.name: _Projection(
            *like(stacked, weight.shape), stacked, layout, *divmod(index, len(stack.each))
        )
        for index, weight in enumerate(OneEach(stack).weights)
    }


def layouts(stack: Stack) -> list[Layout]:
    """Those that the stack can have."""
    return [Stacked(stack), OneEach(stack)]


def layouts_in(names: Entries, stacks: Sequence[Stack]) -> list[Layout]:
    """For each of a layer's stacks, the first of which the checkpoint has any tensor.

    Its matrices are flipped together, since a square one cannot show by its shape that it is.
    """
    shapes = {name: names[name].shape for s in stacks if (name := s.weight.name) in names}
    flipped = {s: Flipped(s) for s in stacks if len(s.weight.shape) == 3}
    fit = all(shapes.get(s.weight.name) == x.weights[0].shape for s, x in flipped.items())
    if not fit or all(shapes[s.weight.name] == s.weight.shape for s in flipped):
        flipped = {}

    def first(possible: Sequence[Layout]) -> Layout:
        return next((x for x in possible if any(w.name in names for w in x.weights)), possible[0])

    return [flipped.get(stack) or first(layouts(stack)) for stack in stacks]
