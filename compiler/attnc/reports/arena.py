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
    on_stream: bool = False


class Arena:
    """Best fit with coalescing, in regions that double in size and are never given back.

    A chunk that a run has used belongs to its stream, and merges with no unused one until it ends.
    """

    def __init__(self) -> None:
        self.reserved = 0
        self._regions: list[list[Chunk]] = []
        self._next_region = _FIRST_REGION

    def allocate(self, size: int, *, on_stream: bool = True) -> Chunk:
        size += -size % _ALIGNMENT
        free = (chunk for region in self._regions for chunk in region if chunk.free)
        fits = (c for c in free if c.bytes >= size and (on_stream or not c.on_stream))
        chunk = min(fits, key=lambda chunk: chunk.bytes, default=None) or self._extend(size)
        if (rest := chunk.bytes - size) >= min(size, _MOST_WASTED):
            left = Chunk(chunk.region, rest, on_stream=chunk.on_stream)
            chunk.region.insert(chunk.region.index(chunk) + 1, left)
            chunk.bytes = size
        chunk.free, chunk.on_stream = False, on_stream
        return chunk

    def release(self, chunk: Chunk) -> None:
        index, chunk.free = chunk.region.index(chunk), True
        for other in chunk.region[max(index - 1, 0) : index + 2]:
            if other.free and other.on_stream == chunk.on_stream and other is not chunk:
                chunk.bytes += other.bytes
                chunk.region.remove(other)

    def end_run(self) -> None:
        for region in self._regions:
            region[:] = [Chunk(region, sum(chunk.bytes for chunk in region))]

    def _extend(self, size: int) -> Chunk:
        was_enough = size <= self._next_region
        while size > self._next_region:
            self._next_region *= 2
        region: list[Chunk] = []
        region.append(Chunk(region, self._next_region))
        self._regions.insert(0, region)  # a tie goes to the lowest address, and they descend
        self.reserved += self._next_region
        if was_enough:
            self._next_region = min(2 * self._next_region, _LARGEST_UNASKED_REGION)
        return region[0]
