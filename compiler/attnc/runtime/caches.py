"""The driver's state buffers, allocated from the contract's list of states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from attnc.backends.registry import BACKENDS
from attnc.manifest import Contract, StateEntry, least_allocation
from attnc.options import Provider
from attnc.runtime.binding import Buffer
from attnc.runtime.session import Array


class States:
    """Every state of one batch. `past` has each one's buffer, by the name of its input."""

    def __init__(
        self,
        contract: Contract,
        shapes: Mapping[str, Sequence[Any]],
        batch: int,
        max_length: int,
        device: Provider,
    ) -> None:
        self._outputs = {state["name"]: state["output"] for state in contract["states"]}
        replaced = [state for state in contract["states"] if state["update"] == "replace"]
        slotted = [state for state in contract["states"] if state["update"] != "replace"]
        self._replaced = _ReplacedStates(replaced, batch, device)
        self._caches: _FixedCaches | _GrowingCaches
        if contract["fixed_buffers"]:
            max_length = max(max_length, least_allocation(contract))
            self._caches = _FixedCaches(slotted, shapes, batch, max_length, device)
        else:
            self._caches = _GrowingCaches(slotted, batch, device)
        self._present: dict[str, Buffer] = {}
        # The driver keeps its own count, and the graph takes zeros for none.
        self.blank = {
            s["name"]: Buffer.zeros((batch, *s["shape"]), s["dtype"], device)
            for s in contract.get("length_states", ())
        }

    @property
    def past(self) -> dict[str, Buffer]:
        return self._caches.past | self._replaced.past

    def mask(self, lengths: Sequence[int], counts: Sequence[int]) -> Array:
        """`attention_mask` for rows that hold `lengths` tokens and send `counts` more."""
        return self._caches.mask(lengths, counts)

    def present(self, width: int) -> dict[str, Buffer]:
        """The buffers that a step of `width` tokens writes, by the name of their output."""
        self._present = self._caches.present(width)
        buffers = self._present | self._replaced.spare
        return {self._outputs[name]: buffer for name, buffer in buffers.items()}

    def keep(self, mask: Array) -> None:
        """Adopt what the step wrote."""
        self._caches.keep(self._present, mask)
        self._replaced.keep()

    def cut(self, lengths: Sequence[int]) -> None:
        """Follow a rewind that the sequences' rules have allowed."""
        self._caches.cut(lengths)
        self._replaced.cut(lengths)


def _right_padded(counts: Sequence[int]) -> Array:
    return (np.arange(max(counts)) < np.array(counts)[:, None]).astype(np.int64)


class _ReplacedStates:
    """A step reads one buffer and writes a spare, so a step that fails has changed nothing."""

    def __init__(self, states: Sequence[StateEntry], batch: int, device: Provider) -> None:
        self.past, self.spare = (
            {s["name"]: Buffer.zeros((batch, *s["shape"]), s["dtype"], device) for s in states}
            for _ in range(2)
        )

    def keep(self) -> None:
        self.past, self.spare = self.spare, self.past

    def cut(self, lengths: Sequence[int]) -> None:
        """A row is either kept whole or emptied."""
        if all(lengths):
            return
        for buffer in self.past.values():
            rows = buffer.value.numpy().copy()
            rows[np.array(lengths) == 0] = 0
            buffer.value.update_inplace(rows)


class _FixedCaches:
    """Each buffer is both a graph input and its output. They start as zeros, since a NaN in a
    hidden slot would reach the result."""

    def __init__(
        self,
        states: Sequence[StateEntry],
        shapes: Mapping[str, Sequence[Any]],
        batch: int,
        max_length: int,
        device: Provider,
    ) -> None:
        max_length = BACKENDS[device].aligned(max_length)
        self.past: dict[str, Buffer] = {}
        for state in states:
            (heads, most, width), declared = state["shape"], shapes[state["name"]][2]
            slots = declared if isinstance(declared, int) else min(most, max_length)
            shape = (batch, heads, slots, width)
            self.past[state["name"]] = Buffer.zeros(shape, state["dtype"], device)

    def mask(self, lengths: Sequence[int], counts: Sequence[int]) -> Array:
        return np.hstack([_right_padded(lengths), _right_padded(counts)])

    def present(self, width: int) -> dict[str, Buffer]:
        return self.past

    def keep(self, present: dict[str, Buffer], mask: Array) -> None:
        """The step has already written into the buffers."""

    def cut(self, lengths: Sequence[int]) -> None:
        """Slots beyond a row's length are never read, so they can stay as they are."""


class _GrowingCaches:
    """Each step makes longer buffers. A slot is a column of the mask, padding included."""

    def __init__(self, states: Sequence[StateEntry], batch: int, device: Provider) -> None:
        self._mask: Array = np.zeros((batch, 0), np.int64)
        self.past = {
            s["name"]: Buffer.zeros((batch, s["shape"][0], 0, s["shape"][2]), s["dtype"], device)
            for s in states
        }

    def mask(self, lengths: Sequence[int], counts: Sequence[int]) -> Array:
        return np.hstack([self._mask, _right_padded(counts)])

    def present(self, width: int) -> dict[str, Buffer]:
        slots = self._mask.shape[1] + width
        return {
            name: Buffer.unfilled((*b.shape[:2], slots, b.shape[3]), b.dtype, b.device)
            for name, b in self.past.items()
        }

    def keep(self, present: dict[str, Buffer], mask: Array) -> None:
        self.past, self._mask = present, mask

    def cut(self, lengths: Sequence[int]) -> None:
        if not self._mask.size:
            return
        real_first = np.argsort(1 - self._mask, axis=1, kind="stable")[:, : max(lengths)]
        for name, b in self.past.items():
            kept = np.take_along_axis(b.value.numpy(), real_first[:, None, :, None], axis=2)
            self.past[name] = Buffer.holding(np.ascontiguousarray(kept), b.dtype, b.device)
        self._mask = _right_padded(lengths)
