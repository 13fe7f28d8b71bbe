"""The external form: TensorScatter caches, `nonpad_kv_seqlen` and a mask for each group.

A step reads the cache in one of three ways: one query, a few, or tiles of many. An If picks the
way. Without control flow, a ring computes both of its ways and the unused one is tiny.
"""

from __future__ import annotations

from functools import partial

from attnc.emission.buffers import Buffer, Cache
from attnc.emission.forms.base import Context, FixedForm, Projections, Written
from attnc.emission.graph import Element, Value
from attnc.emission.kernel import Attended, KernelEmitter
from attnc.emission.kv_read import KVRead
from attnc.emission.masks import Mask
from attnc.emission.one_query import OneQuery
from attnc.emission.sharing import Case, first_case, once, only_if
from attnc.ir import masks
from attnc.ir.attention import Layer
from attnc.lowering.schedule import GroupPlan, Kernel


class External(FixedForm):
    def __init__(self, context: Context, planned: GroupPlan) -> None:
        super().__init__(context, planned)
        self._buffer: Buffer = context.ring if self.is_ring else context.linear
        self._one = OneQuery(self.path, self._decoding(), self._buffer, context.blocks)
        self._tiled_kernels = self.schedule.prefill[:-1]

    @property
    def _whole(self) -> KernelEmitter:
        return self.emitter(self.schedule.prefill[-1])

    def _decoding(self) -> list[KernelEmitter]:
        return [self.emitter(kernel, single=True) for kernel in self.schedule.decode]

    def measure(self, buffer: Value) -> None:
        self._buffer.resemble(buffer)

    def attend(self, layer: Layer, projections: Projections) -> Value:
        query, cache = self._write(projections, self.open(layer))
        self.close(layer, Written(cache.present, cache.ordered))
        if projections.last_only:
            return self._last(query, cache)
        if self.schedule.dispatch == "select":
            return self._both_ways(query, cache)
        cases = self._prefill_cases(query, cache)
        if self.schedule.dispatch == "branch":
            single, kernels = self.step.is_single(), self._decoding()
            cases[:0] = self._one.cases(kernels, query, cache.present, single, self.as_rows)
        if len(cases) == 1:
            return self.finish(layer, self._several(query, cache))
        return first_case(self.b, cases)

    def several(self, projections: Projections, before: Written) -> tuple[Value, Written]:
        query, cache = self._write(projections, before)
        written = Written(cache.present, cache.ordered)
        if cache.present == before.buffers:
            written = Written(())
        if projections.last_only:
            return self._last(query, cache), written
        return first_case(self.b, self._prefill_cases(query, cache)), written

    def _write(self, projections: Projections, before: Written) -> tuple[Value, Cache]:
        """The rotated query, and the cache that it reads."""
        query, new = self.split_heads(projections)
        if not new:
            return query, Cache(before.buffers, before.tables or before.buffers)
        return query, self.write(self._buffer, before.buffers, new)

    def _last(self, query: Value, cache: Cache) -> Value:
        cases = self._one.cases(self._decoding(), query, cache.present, None, self.as_rows)
        return first_case(self.b, cases)

    def _prefill_cases(self, query: Value, cache: Cache) -> list[Case]:
        def whole() -> Value:
            return self.as_rows(self._several(query, cache).result)

        cases: list[Case] = [
            (self._is_long(kernel), kernel.name, partial(self._tiled, kernel, query, cache))
            for kernel in self._tiled_kernels
        ]
        return [*cases, (None, self._whole.kernel.name, whole)]

    def _several(self, query: Value, cache: Cache) -> Attended:
        return self._step_reading().attend(self._whole, query, cache.ordered)

    def _both_ways(self, query: Value, cache: Cache) -> Value:
        b, group = self.b, self.group
        with b.scope("prefill"):
            several = self._several(query, cache).result
        with b.scope("decode"):
            single = self._one.attend(
                self._decoding()[-1], b("Slice", query, [0], [1], [2]), cache.present
            )
            single = b("Reshape", single, [0, 1, group.heads, group.head_dim])
        return self.as_rows(b("Where", self.step.is_single(), single, several))

    def _is_long(self, kernel: Kernel) -> Value:
        assert kernel.when and kernel.when.queries_above
        return self.context.tiles.needed(kernel.when.queries_above)

    def _tiled(self, tiled: Kernel, query: Value, cache: Cache) -> Value:
        assert tiled.tile
        b, kernel = self.b, self.emitter(tiled)
        blocks = masks.blocks_of(self.group.mask)

        def tile(first: Value, stop: Value) -> Value:
            low, high = self.context.blocks.extent(blocks, first, stop) if blocks else (first, stop)
            queries = b("Slice", self.step.positions(), first, stop, [1])
            view = self._buffer.part_view(queries, self._reach_back(first, low), high)
            if not tiled.masked:
                reading = KVRead(None, view.nonpad, view.bounds)
            else:
                reading = KVRead.of(view, kernel, self.context.blocks, shared=False)
            own = b("Slice", query, first, stop, [2])
            return reading.attend(kernel, own, cache.ordered).result

        return self.context.tiles.run(tile, tiled.tile, self.group.heads * self.group.head_dim)

    def _reach_back(self, first: Value, block_start: Value) -> Value | None:
        """The first step column that the queries from `first` on can see, if there is a bound."""
        reach = self.planned.facts.reach
        if reach >= self.step.plan.capacity:
            return None
        return self.b("Min", self.b("Sub", first, reach - 1), block_start)

    @once
    def _step_reading(self) -> KVRead:
        """The mask of a whole step, left unbuilt in the steps that read another way."""
        b, unused = self.b, []
        if self.schedule.dispatch == "branch":
            unused.append(self.step.is_single())
        unused += map(self._is_long, self._tiled_kernels)
        if not unused:
            return self._whole_step()
        built: list[KVRead] = []

        def build() -> list[tuple[Value, Element]]:
            built.append(reading := self._whole_step())
            assert reading.mask
            counts = [reading.nonpad, *(reading.bounds or ())]
            seen: list[tuple[Value, Element]] = [(s, "bool") for s in [reading.mask.seen] if s]
            mask = reading.mask.value, self._whole.layout().element
            return [mask, *seen, *((count, "i64") for count in counts)]

        needed = b("Not", b("Or", *unused) if len(unused) > 1 else unused[0])
        values = iter(only_if(b, needed, build))
        mask = Mask(
            next(values),
            None if self.planned.facts.sees_self else next(values),
            self._whole.layout().element,
        )
        return KVRead(mask, next(values), (next(values), next(values)) if built[0].bounds else None)

    def _whole_step(self) -> KVRead:
        if self._whole.kernel.keys == "sliced":
            first = self.b.const([0])
            low = self._reach_back(first, first)
            view = self._buffer.part_view(self.step.positions(), low, self.step.size)
        else:
            view = self._buffer.whole_view()
        return KVRead.of(view, self._whole, self.context.blocks)
