"""The driver's key and value buffers: fixed ones written in place, or ones that grow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from attnc.manifest import CacheEntry, Contract, least_allocation
from attnc.options import Provider
from attnc.runtime.binding import Buffer
from attnc.runtime.session import Array

_CUDA_ALIGNMENT = 16  # the fused kernels refuse a mask whose key length is not aligned


def present_name(past: str) -> str:
    return past.replace("past_key_values", "present", 1)


def _entries(contract: Contract) -> Iterator[tuple[str, CacheEntry]]:
    for cache in contract["caches"]:
        for part in ("key", "value"):
            yield f"past_key_values.{cache['layer']}.{part}", cache


def _right_padded(counts: Sequence[int]) -> Array:
    return (np.arange(max(counts)) < np.array(counts)[:, None]).astype(np.int64)


class FixedCaches:
    """Each buffer is both a graph input and its output. They start as zeros, since a NaN in a
    hidden slot would reach the result."""

    def __init__(
        self,
        contract: Contract,
        shapes: Mapping[str, Sequence[Any]],
        batch: int,
        max_length: int,
        device: Provider,
    ) -> None:
        max_length = max(max_length, least_allocation(contract))
        if device == "cuda":
            max_length += -max_length % _CUDA_ALIGNMENT
        self.past: dict[str, Buffer] = {}
        for name, cache in _entries(contract):
            declared = shapes[name][2]
            slots = declared if isinstance(declared, int) else min(cache["slots"], max_length)
            shape = (batch, cache["kv_heads"], slots, cache["head_dim"])
            self.past[name] = Buffer.zeros(shape, contract["dtype"], device)

    def mask(self, lengths: Sequence[int], counts: Sequence[int]) -> Array:
        return np.hstack([_right_padded(lengths), _right_padded(counts)])

    def present(self, width: int) -> dict[str, Buffer]:
        return self.past

    def keep(self, present: dict[str, Buffer], mask: Array) -> None:
        """The step has already written into the buffers."""

    def cut(self, lengths: Sequence[int]) -> None:
        """Slots beyond a row's length are never read, so they can stay as they are."""


class GrowingCaches:
    """Each step makes longer buffers. A slot is a column of the mask, padding included."""

    def __init__(self, contract: Contract, batch: int, device: Provider) -> None:
        self._mask: Array = np.zeros((batch, 0), np.int64)
        self.past = {
            name: Buffer.zeros(
                (batch, cache["kv_heads"], 0, cache["head_dim"]), contract["dtype"], device
            )
            for name, cache in _entries(contract)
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
