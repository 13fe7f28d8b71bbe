"""Which slots of a buffer a kernel reads, as counts on the host, and the copy of them."""

from __future__ import annotations

from attnc.emission.attention.blocks import BlockIds
from attnc.emission.attention.caches.buffers import Buffers, GroupPart
from attnc.emission.attention.caches.ring import Ring
from attnc.emission.graph import Value
from attnc.emission.sharing import once
from attnc.ir import masks
from attnc.lowering.attention.schedule import Keys, When

Span = tuple[Value, Value]


class Bounds(GroupPart):
    @once
    def holds(self, when: When) -> Value:
        b = self.b
        if share := when.live_below:
            low, high = self._live()
            used: Value | None = b("Sub", high, low)
        elif share := when.length_below:
            used = self.step.most_keys()
        elif when.without_blocks:
            return self.step.shared(BlockIds).absent(masks.blocks_of(self.group.mask))
        else:
            return self.step.holds(when)
        part, whole = share.as_integer_ratio()
        return b("Less", b("Mul", used, whole), b("Mul", self.slots(), part))

    def slots(self) -> Value:
        return self.step.shared(Buffers, self.group).slots()

    @once
    def of(self, keys: Keys, *, single: bool) -> Span | None:
        """For each row's last query, or for the whole step. None is the whole buffer."""
        b, step = self.b, self.step
        if keys == "prefix":
            stop = self.slots()
            if total := step.most_keys():
                stop = b("Min", stop, step.aligned(total))
            if self.selects and not single:
                fewest = step.plan.backend.key_alignment
                stop = b("Min", stop, b("Max", b("Mul", stop, step.several()), fewest))
            return b.const([0]), stop
        if keys == "sliced":
            return self._live() if single else self.of_columns(self.reach(b.const([0])), step.size)
        return None

    def reach(self, first: Value, block_start: Value | None = None) -> Value | None:
        """The first step column that the queries from `first` on can see, if there is a bound."""
        facts, ring = self.planned.facts, self.planned.update == "ring"
        reach = facts.window if ring else facts.reach
        if reach >= self.step.plan.capacity:
            return None
        low = self.b("Sub", first, reach - 1)
        return self.b("Min", low, block_start) if block_start else low

    def of_columns(self, low: Value | None, high: Value) -> Span:
        """The slots of a linear buffer that hold those step columns, in any row."""
        b, start = self.b, self.step.start
        first = b("Max", b("Add", b("ReduceMin", start), low), 0) if low else b.const([0])
        return first, b("Add", b("ReduceMax", start), high)

    @once
    def _live(self) -> Span:
        """The slots that the last query of any row can see."""
        b, step, reach = self.b, self.step, self.planned.facts.reach
        if self.planned.update == "ring":
            return b.const([0]), b("ReduceMax", step.shared(Ring, self.group).filled())
        high = b("ReduceMax", step.length())
        if reach >= step.plan.capacity:
            return b.const([0]), high
        return b("Max", b("Sub", b("ReduceMin", step.length()), reach), 0), high
