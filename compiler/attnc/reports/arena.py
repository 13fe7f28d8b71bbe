"""How much ORT's arena, with its default settings, takes from the device for some allocations."""

from __future__ import annotations

from dataclasses import dataclass

_ALIGNMENT = 256
_FIRST_REGION = 1 << 20
_LARGEST_UNASKED_REGION = 1 << 30
_MOST_WASTED = 128 << 20  # in one chunk


@dataclass(eq=False)
class Chunk:
    region: list[Chunk]
    bytes: int
    free: bool = True


class Arena:
    """Best fit with coalescing, in regions that double in size and are never given back."""

    def __init__(self) -> None:
        self.reserved = 0
        self._regions: list[list[Chunk]] = []
        self._next_region = _FIRST_REGION

    def allocate(self, size: int) -> Chunk:
        size += -size % _ALIGNMENT
        fits = (c for region in self._regions for c in region if c.free and c.bytes >= size)
        chunk = min(fits, key=lambda chunk: chunk.bytes, default=None) or self._extend(size)
        if (rest := chunk.bytes - size) >= min(size, _MOST_WASTED):
            chunk.region.insert(chunk.region.index(chunk) + 1, Chunk(chunk.region, rest))
            chunk.bytes = size
        chunk.free = False
        return chunk

    def release(self, chunk: Chunk) -> None:
        index, chunk.free = chunk.region.index(chunk), True
        for other in chunk.region[max(index - 1, 0) : index + 2]:
            if other.free and other is not chunk:
                chunk.bytes += other.bytes
                chunk.region.remove(other)

    def _extend(self, size: int) -> Chunk:
        was_enough = size <= self._next_region
        while size > self._next_region:
            self._next_region *= 2
        region: list[Chunk] = []
        region.append(Chunk(region, self._next_region))
        self._regions.append(region)
        self.reserved += self._next_region
        if was_enough:
            self._next_region = min(2 * self._next_region, _LARGEST_UNASKED_REGION)
        return region[0]
