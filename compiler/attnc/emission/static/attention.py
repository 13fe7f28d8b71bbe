"""The external and maskless forms under a static schedule.

Where the graph may branch, an If on the step's length holds the write as well as the read, so that
one token needs no transposes and none of a long step's work. Under graph capture both phases run,
and the one that is not wanted is kept tiny.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from attnc.emission.forms.base import FixedForm, Pair, Projections, Written
from attnc.emission.graph import Value
from attnc.emission.kernel import Attended, KernelEmitter
from attnc.emission.sharing import first_case, nothing
from attnc.emission.static.views import Views
from attnc.emission.step import Step
from attnc.ir.attention import Layer
from attnc.lowering.schedule import Kernel


class StaticAttention(FixedForm):
    """Q, K and V arrive token by token, as [rows, size, heads * head_dim]."""

    views: Views

    def measure(self, buffer: Value) -> None:
        self.views = Views(self.path, self.step, self.planned, buffer)

    def attend(self, layer: Layer, projections: Projections) -> Value:
        b, (query, new) = self.b, self._rotated(projections)
        before, lends = self.open(layer), self.lends_tables(layer)

        def one_token() -> list[Value]:
            result, present = self.decode(layer, query, new, before.buffers)
            return [result, *present, *(nothing(b, self.stored) for _ in present if lends)]

        def several() -> list[Value]:
            result, written = self._several(query, new, before)
            return [result, *written.buffers, *(written.tables if lends else ())]

        if self.schedule.dispatch == "branch":
            then, otherwise = b.body("decode", one_token), b.body("prefill", several)
            result, *rest = b.several(
                "If",
                len(then.outputs),
                self.step.is_single(),
                then_branch=then,
                else_branch=otherwise,
            )
            attended, count = Attended(result), len(before.buffers)
            present, own = tuple(rest[:count]), tuple(rest[count:])
        else:
            present, own = self._write_several(self.step, new, before.buffers)
            attended = self._without_branches(
                query, present or before.buffers, own or before.tables
            )
        self.close(layer, Written(present, own))
        return self.finish(layer, attended)

    def several(self, projections: Projections, before: Written) -> tuple[Value, Written]:
        return self._several(*self._rotated(projections), before)

    def _several(self, query: Value, new: Pair, before: Written) -> tuple[Value, Written]:
        step = self.step.in_branch()
        present, own = self._write_several(step, new, before.buffers)
        result = self._prefill(step, query, present or before.buffers, own or before.tables)
        return result, Written(present, own)

    def decode(self, layer: Layer, query: Value, new: Pair, cache: Pair) -> tuple[Value, Pair]:
        """The result of a step of one token, and the buffers if it has written them."""
        b = self.b
        present = tuple(
            b("TensorScatter", old, self._one_by_head(rows), self.views.next_slot(), axis=2)
            for old, rows in zip(cache, new, strict=False)
        )
        read = partial(self._read_one, self.step.in_branch(), query, present or cache)
        cases = [(self.views.condition(k), k.name, partial(read, k)) for k in self.schedule.decode]
        return first_case(b, cases), present

    def _prefill(self, step: Step, query: Value, cache: Pair, tables: Pair) -> Value:
        def read(kernel: Kernel) -> Value:
            return self._read_several(step.in_branch(), query, cache, tables, kernel).result

        cases = [(self.views.condition(k), k.name, partial(read, k)) for k in self.schedule.prefill]
        return first_case(self.b, cases)

    def _without_branches(self, query: Value, cache: Pair, tables: Pair) -> Attended:
        b, step, group = self.b, self.step, self.group
        (several,), (one,) = self.schedule.prefill, self.schedule.decode
        if self.schedule.dispatch == "none":
            return self._read_several(step, query, cache, tables, several)
        with b.scope("prefill"):
            long = self._read_several(step, query, cache, tables, several).result
        with b.scope("decode"):
            short = self._read_one(step, b("Slice", query, [0], [1], [1]), cache, one)
            short = b("Reshape", short, [0, 1, group.heads, group.head_dim])
        return Attended(b("Where", step.is_single_on_device(), short, long))

    def _write_several(self, step: Step, new: Pair, cache: Pair) -> tuple[Pair, Pair]:
        """The written buffers and, for a ring, tables of its old rows and the new ones."""
        b, present, tables = self.b, [], []
        for old, rows in zip(cache, new, strict=False):
            if not self.is_ring:
                present.append(b("TensorScatter", old, self._by_head(rows), step.start, axis=2))
                continue
            before = self._flat(old)
            if self.schedule.dispatch == "select":
                before = b(
                    "Slice", before, [0], b("Mul", b("Shape", before, end=1), step.several())
                )
            tables.append(b("Concat", before, self._flat(rows), axis=0))
            # Taking the update from the table also makes the write in place wait for that read.
            update = self.views.ring_update()
            taken = b("Gather", tables[-1], update["rows"])
            present.append(b("TensorScatter", old, taken, update["first"], axis=2))
        return tuple(present), tuple(tables)

    def _read_one(self, step: Step, query: Value, cache: Pair, kernel: Kernel) -> Value:
        emitter = self.emitter(kernel, single=True)
        key, value = self._keys(step.in_branch() if kernel.when else step, emitter, cache)
        mask, nonpad = self.views.mask(emitter), self.views.filled()
        return emitter(self._one_by_head(query), key, value, mask, nonpad=nonpad).result

    def _read_several(
        self, step: Step, query: Value, cache: Pair, tables: Pair, kernel: Kernel
    ) -> Attended:
        emitter = self.emitter(kernel)
        mask = self.views.mask(emitter)
        if kernel.keys == "tiles":
            return Attended(
                self._read_tiles(emitter, query, tables or tuple(map(self._flat, cache)))
            )
        key, value = self._keys(step, emitter, cache)
        nonpad = step.end()
        if self.schedule.dispatch == "select":
            nonpad = step.end_within(self.views.keys_read(step, kernel))
        return emitter(self._by_head(query), key, value, mask, nonpad=nonpad, causal=not mask)

    def _read_tiles(self, emitter: KernelEmitter, query: Value, tables: Pair) -> Value:
        b, shared, mask = self.b, self.views.of(emitter), self.views.mask(emitter)
        assert mask
        queries = self._flat(query)

        def attend(own: Callable[[Value], Value]) -> Value:
            keys = own(shared["keys"])
            taken = [b("Gather", table, keys) for table in tables]
            part = replace(mask, value=own(mask.value), seen=mask.seen and own(mask.seen))
            query = b("Gather", queries, own(shared["queries"]))
            return replace(emitter, transposes=False)(query, taken[0], taken[-1], part).result

        def tile(index: Value, going: Value) -> list[Value]:
            at = b("Unsqueeze", index, [0])
            return [b("Identity", going), attend(lambda whole: b("Gather", whole, at))]

        if emitter.kernel.looped:
            body = b.body("tile", tile, [Value("index", "i64", ()), Value("going", "bool", ())])
            count = b("Squeeze", b("Shape", shared["keys"], end=1))
            result = b("Loop", count, b.const(True, "bool"), body=body)
        else:
            result = attend(lambda whole: whole)
        return b("Gather", self._flat(result), shared["results"])

    def _keys(self, step: Step, emitter: KernelEmitter, cache: Pair) -> Pair:
        if emitter.kernel.keys != "all":
            stop = self.views.keys_read(step, emitter.kernel)
            cache = tuple(self.b("Slice", part, [0], stop, [2]) for part in cache)
        return cache[0], cache[-1]

    def _rotated(self, given: Projections) -> tuple[Value, Pair]:
        b, group = self.b, self.group

        def by_token(rows: Value, heads: int, rotate: bool = True) -> Value:
            x = b("Reshape", rows, self.step.row_shape(heads * group.head_dim))
            return self.context.rope.rotate(x, group, heads) if rotate else x

        query = by_token(given.query, group.heads)
        if not (given.key and given.value):
            return query, ()
        key = by_token(given.key, group.kv_heads)
        return query, self.as_stored((key, by_token(given.value, group.kv_heads, rotate=False)))

    def _one_by_head(self, x: Value) -> Value:
        return self.b("Reshape", x, [0, -1, 1, self.group.head_dim])

    def _by_head(self, x: Value) -> Value:
        b = self.b
        return b("Transpose", b("Reshape", x, [0, 0, -1, self.group.head_dim]), perm=[0, 2, 1, 3])

    def _flat(self, x: Value) -> Value:
        return self.b("Reshape", x, [-1, self.group.head_dim])
