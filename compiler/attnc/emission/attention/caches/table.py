"""A cache and a step's new keys as one table of rows, from which Gather takes any selection."""

from __future__ import annotations

from attnc.emission.attention.caches.buffers import Buffers, GroupPart
from attnc.emission.attention.caches.ring import Ring
from attnc.emission.graph import Value
from attnc.emission.sharing import counting, once


class Table(GroupPart):
    """A row of the table is one head of one token. The buffer's rows come first.

    A linear buffer is written before it is read, so it is the whole table. A ring is read first,
    since a long step would overwrite keys that its early queries need. The step's own rows follow
    the ring's, token by token.
    """

    def flat(self, x: Value) -> Value:
        return self.b("Reshape", x, [-1, self.group.head_dim])

    def of_ring(self, old: Value, new: Value) -> Value:
        if self.selects or not self.step.readback_waits:
            old = self.b("Slice", old, [0], self._old_slots(), [2])
        return self.b("Concat", self.flat(old), self.flat(new), axis=0)

    def new_rows(self, table: Value) -> Value:
        """The step's own part of a ring's table, as [rows, size, width]."""
        b, step, heads = self.b, self.step, self.group.kv_heads
        first = b("Mul", b("Mul", step.batch(), heads), self._old_slots())
        rows = b("Slice", table, first, b("Shape", table, end=1))
        return b("Reshape", rows, step.row_shape(heads * self.group.head_dim))

    def rows(self, positions: Value, *, expanded: bool = False) -> Value:
        """[batch, n, count] positions to [batch * n, kv_heads, count] rows.

        If `expanded`, they are for each query head. A position that holds no token gives some
        other row, which a mask must hide.
        """
        b, step, heads = self.b, self.step, self.group.kv_heads
        positions = b("Unsqueeze", b("Max", positions, 0), [2])
        row = b("Unsqueeze", counting(b, 0, step.batch()), [1, 2, 3])
        copies, slots = (
            self.group.heads // heads if expanded else 1,
            step.on_device(self._old_slots()),
        )
        head = b.const([[head] for head in range(heads) for _ in range(copies)])
        buffers = b("Mul", b("Add", b("Mul", row, heads), head), slots)
        if self.planned.update != "ring":
            return self._merged(b("Add", buffers, b("Min", positions, b("Sub", slots, 1))))
        old = b("Add", buffers, step.shared(Ring, self.group).slot(positions))
        if self.selects:
            old = b("Mul", old, step.on_device(step.several()))
        before = step.on_device(b("Mul", b("Mul", step.batch(), heads), self._old_slots()))
        size = step.on_device(step.size)
        column = b("Sub", positions, b("Unsqueeze", step.start, [1, 2, 3]))
        token = b("Add", b("Mul", row, size), b("Min", column, b("Sub", size, 1)))
        new = b("Add", b("Add", b("Mul", token, heads), head), before)
        return self._merged(b("Where", b("Less", column, 0), old, new))

    def window(self, columns: Value) -> tuple[Value, Value]:
        """The positions of the kept keys and of [n, count] step columns, and which hold a token.

        Each is [batch, n, kept + count].
        """
        b, step, kept = self.b, self.step, self.planned.facts.kept
        keys = b("Add", b("Unsqueeze", step.start, [1, 2]), columns)
        valid = b("Less", kept - 1, keys)
        if kept:
            shape = b("Concat", b("Shape", keys, end=2), [kept], axis=0)
            first = b("Expand", counting(b, 0, b.const([kept])), shape)
            keys = b("Concat", first, keys, axis=2)
            valid = b("Concat", b("Less", -1, first), valid, axis=2)
        return keys, b("And", valid, b("Less", keys, b("Unsqueeze", step.end(), [1, 2])))

    @once
    def _old_slots(self) -> Value:
        """How many of each buffer's slots the table has, on the host."""
        b, step = self.b, self.step
        slots = step.shared(Buffers, self.group).slots()
        if self.planned.update != "ring":
            return slots
        if self.selects:
            return b("Mul", slots, step.several())
        return slots if step.readback_waits else b("Min", slots, b("ReduceMax", step.start))

    def _merged(self, rows: Value) -> Value:
        b = self.b
        return b("Reshape", rows, b("Concat", [-1], b("Shape", rows, start=2), axis=0))
