"""The ways in which a step's keys and values reach a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attnc.emission.attention.caches.buffers import Cache, GroupPart, Pair
from attnc.emission.attention.caches.ring import Ring
from attnc.emission.attention.caches.table import Table
from attnc.emission.attention.heads import Heads
from attnc.emission.graph import Element, Value
from attnc.emission.sharing import counting, once, only_if
from attnc.lowering.attention.schedule import SINGLE, Write


class Writes(GroupPart):
    def __call__(self, write: Write, before: Cache, new: Sequence[Heads]) -> Cache:
        """The cache that the kernel is given. A latent has one buffer, for both K and V."""
        b, step, past = self.b, self.step, before.buffers
        if write in ("none", "kernel"):
            return before
        new = new[: len(past)]
        if write == "ring" and not new[0].single:
            return self._rewrite_ring(past, new)
        rows = [x.by_head() for x in new]
        if write == "append":
            return Cache(tuple(b("Concat", *both, axis=2) for both in zip(past, rows, strict=True)))
        first = step.shared(Ring, self.group).next_slot() if write == "ring" else step.start
        return Cache(self._scatter(past, rows, first))

    def _rewrite_ring(self, past: Pair, new: Sequence[Heads]) -> Cache:
        """Each slot takes the position that it must hold, so no pad can evict a key."""
        table, update = self.step.here("prefill").shared(Table, self.group), self._ring_update()
        tables = tuple(table.of_ring(old, x.by_token()) for old, x in zip(past, new, strict=True))
        # Taking the update from the table also makes the write in place wait for that read.
        rows = [self.b("Gather", each, update["rows"]) for each in tables]
        return Cache(self._scatter(past, rows, update["first"]), tables)

    def _scatter(self, past: Pair, rows: Sequence[Value], first: Value) -> Pair:
        pairs = zip(past, rows, strict=True)
        return tuple(self.b("TensorScatter", old, new, first, axis=2) for old, new in pairs)

    @once
    def _ring_update(self) -> Mapping[str, Value]:
        """The table's `rows` that replace a ring's slots from `first` on."""
        b = self.b

        def build() -> dict[str, tuple[Value, Element]]:
            step = self.step.here("prefill")
            ring = step.shared(Ring, self.group)
            count = b("Min", *filter(None, (ring.length(), step.furthest_end())))
            first = b("Mul", step.start, 0)
            if self.selects:
                count = b("Max", b("Mul", count, step.several()), 1)
                first = b("Mul", ring.next_slot(), step.on_device(b("Sub", 1, step.several())))
            elif not step.readback_waits:
                # Unless some row wraps, the step's own slots are enough.
                own = ring.slot(step.start)
                fits = b("LessOrEqual", b("Add", b("ReduceMax", own), step.size), ring.length())
                count, first = b("Where", fits, step.size, count), b("Where", fits, own, first)
            first = ring.checked(first)
            slots = b("Add", step.per_row(first), counting(b, 0, count))
            held = b("Unsqueeze", ring.held(slots, step.per_row(step.last_position())), [1])
            rows = step.shared(Table, self.group).rows(held)
            return {"rows": (rows, "i64"), "first": (first, "i64")}

        always = self.selects or self.step.phase
        return only_if(b, None if always else b("Not", self.step.holds(SINGLE)), build)
