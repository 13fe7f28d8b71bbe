"""How one query for each row reads a fixed buffer. The best way depends on how full it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from attnc.emission.blocks import BlockIds
from attnc.emission.buffers import Bounds, Buffer, RingBuffer
from attnc.emission.graph import Value
from attnc.emission.kernel import Kernel
from attnc.emission.kv_read import KVRead
from attnc.emission.masks import Mask
from attnc.emission.sharing import Case, Shared, counting, once
from attnc.planning.tuning import few_keys

# A slice costs a copy, so from this share of the buffer on it is faster to read all of it in place.
_SLICE_BELOW = (3, 4)
# Gather copies this many slots at a time. One at a time, wide heads take a third longer.
_RUN = 16


class OneQuery(Shared):
    def __init__(self, path: str, kernel: Kernel, buffer: Buffer, blocks: BlockIds) -> None:
        super().__init__(kernel.b, path)
        self._kernel = kernel
        self._buffer = buffer
        self._blocks = blocks
        self._uses = kernel.planned.uses

    def attend(self, query: Value, cache: tuple[Value, ...]) -> Value:
        """The way that is right however full the buffer is."""
        if self._uses("unmasked_decode"):
            assert isinstance(self._buffer, RingBuffer)
            reading = KVRead(None, self._buffer.filled(), None)
            return reading.attend(replace(self._kernel, fold=False), query, cache).result
        reading = self._reading()
        if self._uses("gathered_prefix"):
            reading, cache = replace(reading, bounds=None), tuple(map(self._gathered, cache))
        return reading.attend(self._kernel, query, cache).result

    def cases(
        self,
        query: Value,
        cache: tuple[Value, ...],
        when: Value | None,
        finish: Callable[[Value], Value],
    ) -> list[Case]:
        """Branches, the cheapest first, that between them cover every step where `when` holds."""

        def small() -> Value:
            kernel = replace(self._kernel, plain=False)
            return finish(self._operator_reading().attend(kernel, query, cache).result)

        def in_place() -> Value:
            kernel = replace(self._kernel, in_place=True)
            whole = replace(self._reading(), bounds=None)
            return finish(whole.attend(kernel, query, cache).result)

        def sliced() -> Value:
            return finish(self.attend(query, cache))

        cases: list[Case] = []
        if self._uses("small_decode"):
            cases.append((self._both(when, self._few()), "decode_small", small))
        if not self._uses("in_place_when_full"):
            return [*cases, (when, "decode", sliced)]
        cases.append((self._both(when, self._sparse()), "decode", sliced))
        return [*cases, (when, "decode_in_place", in_place)]

    @once
    def _live(self) -> Bounds:
        return self._buffer.live(self._kernel.planned.facts.reach)

    @once
    def _live_count(self) -> Value:
        low, high = self._live()
        return self.b("Sub", high, low)

    @once
    def _sparse(self) -> Value:
        b, (part, whole) = self.b, _SLICE_BELOW
        return b("Less", b("Mul", self._live_count(), whole), b("Mul", self._buffer.slots(), part))

    @once
    def _few(self) -> Value:
        few = self.b("Less", self._live_count(), few_keys(self._kernel.planned.group))
        return self.b("And", few, self._sparse()) if self._uses("in_place_when_full") else few

    @once
    def _both(self, first: Value | None, second: Value) -> Value:
        return self.b("And", first, second) if first else second

    @once
    def _run_length(self) -> Value:
        b = self.b
        return b("Where", b("Equal", b("Mod", self._buffer.slots(), _RUN), 0), [_RUN], 1)

    @once
    def _bounds(self) -> Bounds:
        """The slots to copy. The mask hides any that are not live."""
        b, (low, high) = self.b, self._live()
        if self._uses("gathered_prefix"):
            run = self._run_length()
            low = b("Sub", low, b("Mod", low, run))
            high = b("Add", high, b("Mod", b("Neg", high), run))
        if self._uses("in_place_when_full"):
            sparse = self._sparse()
            return b("Where", sparse, low, 0), b("Where", sparse, high, self._buffer.slots())
        return low, high

    @once
    def _runs(self) -> tuple[Value, Value]:
        """The shape of a buffer cut into runs, and the runs within the bounds."""
        b, run = self.b, self._run_length()
        low, high = (b("Div", bound, run) for bound in self._bounds())
        shape = b("Concat", [0, 0, -1], run, [self._kernel.planned.group.head_dim], axis=0)
        return shape, counting(b, low, high)

    def _gathered(self, part: Value) -> Value:
        b, (shape, runs) = self.b, self._runs()
        taken = b("Gather", b("Reshape", part, shape), runs, axis=2)
        return b("Reshape", taken, [0, 0, -1, self._kernel.planned.group.head_dim])

    @once
    def _reading(self) -> KVRead:
        bounds = self._bounds() if self._uses("live_prefix") else None
        return KVRead.of(self._buffer.last_view(bounds), self._kernel, self._blocks)

    @once
    def _operator_reading(self) -> KVRead:
        """The same, with the mask's row repeated for each folded head, as Attention demands."""
        reading, group = self._reading(), self._kernel.planned.group
        assert reading.mask
        rows = group.heads // group.kv_heads
        return replace(reading, mask=Mask(self.b("Expand", reading.mask.value, [rows, 1]), None))
