"""How one query for each row reads a fixed buffer. The best way depends on how full it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from attnc.emission.blocks import BlockIds
from attnc.emission.buffers import Bounds, Buffer
from attnc.emission.graph import Value
from attnc.emission.kernel import KernelEmitter
from attnc.emission.key_tiles import KeyTiles
from attnc.emission.kv_read import KVRead
from attnc.emission.sharing import Case, Shared, counting, once

# Gather copies this many slots at a time. One at a time, wide heads take a third longer.
_RUN = 16


class OneQuery(Shared):
    """The kernels share one mask, over the slots that the step's own kernel reads."""

    def __init__(
        self, path: str, kernels: Sequence[KernelEmitter], buffer: Buffer, blocks: BlockIds
    ) -> None:
        super().__init__(buffer.b, path)
        self._usual = kernels[-1]
        self._buffer = buffer
        self._blocks = blocks
        self._planned = self._usual.planned
        self._keys = {each.kernel.keys for each in kernels}
        whens = (each.kernel.when for each in kernels)
        self._share = next((when.share_below for when in whens if when), None)

    def attend(self, emitter: KernelEmitter, query: Value, cache: tuple[Value, ...]) -> Value:
        reading = self._reading()
        if emitter.kernel.keys != "sliced":
            reading = replace(reading, bounds=None)
        if emitter.kernel.keys == "gathered":
            cache = tuple(map(self._gathered, cache))
        if emitter.kernel.key_tile:
            emitter = replace(emitter, key_tiles=self._key_tiles(emitter.kernel.key_tile))
        return reading.attend(emitter, query, cache).result

    def cases(
        self,
        emitters: Sequence[KernelEmitter],
        query: Value,
        cache: tuple[Value, ...],
        when: Value | None,
        finish: Callable[[Value], Value],
    ) -> list[Case]:
        """Branches, the cheapest first, that between them cover every step where `when` holds."""

        def case(emitter: KernelEmitter) -> Case:
            condition = when
            if emitter.kernel.when:
                condition = self._both(when, self._sparse())
            return (
                condition,
                emitter.kernel.name,
                lambda: finish(self.attend(emitter, query, cache)),
            )

        return [case(emitter) for emitter in emitters]

    @once
    def _live(self) -> Bounds:
        return self._buffer.live(self._planned.facts.reach)

    @once
    def _live_count(self) -> Value:
        low, high = self._live()
        return self.b("Sub", high, low)

    @once
    def _sparse(self) -> Value:
        assert self._share
        b, (part, whole) = self.b, self._share.as_integer_ratio()
        return b("Less", b("Mul", self._live_count(), whole), b("Mul", self._buffer.slots(), part))

    @once
    def _both(self, first: Value | None, second: Value) -> Value:
        return self.b("And", first, second) if first else second

    @once
    def _key_tiles(self, tile: int) -> KeyTiles:
        return KeyTiles.of(self.b, self._buffer.slots(), tile, self._planned.group.head_dim)

    @once
    def _run_length(self) -> Value:
        b = self.b
        return b("Where", b("Equal", b("Mod", self._buffer.slots(), _RUN), 0), [_RUN], 1)

    @once
    def _bounds(self) -> Bounds:
        """The slots to copy. The mask hides any that are not live."""
        b, (low, high) = self.b, self._live()
        if "gathered" in self._keys:
            run = self._run_length()
            low = b("Sub", low, b("Mod", low, run))
            high = b("Add", high, b("Mod", b("Neg", high), run))
        if self._share:
            sparse = self._sparse()
            return b("Where", sparse, low, 0), b("Where", sparse, high, self._buffer.slots())
        return low, high

    @once
    def _runs(self) -> tuple[Value, Value]:
        """The shape of a buffer cut into runs, and the runs within the bounds."""
        b, run = self.b, self._run_length()
        low, high = (b("Div", bound, run) for bound in self._bounds())
        shape = b("Concat", [0, 0, -1], run, [self._planned.group.head_dim], axis=0)
        return shape, counting(b, low, high)

    def _gathered(self, part: Value) -> Value:
        b, (shape, runs) = self.b, self._runs()
        taken = b("Gather", b("Reshape", part, shape), runs, axis=2)
        return b("Reshape", taken, [0, 0, -1, self._planned.group.head_dim])

    @once
    def _reading(self) -> KVRead:
        bounds = self._bounds() if self._keys != {"all"} else None
        return KVRead.of(self._buffer.last_view(bounds), self._usual, self._blocks)
