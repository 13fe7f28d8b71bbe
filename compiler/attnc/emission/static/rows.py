"""A cache and a step's new keys as one table of rows, from which Gather takes any selection."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.emission.graph import Value
from attnc.emission.ring import Ring
from attnc.emission.sharing import counting
from attnc.emission.step import Step


@dataclass(frozen=True)
class CacheRows:
    """A row of the table is one head of one token. The buffer's rows come first.

    A linear buffer is written before it is read, so it is the whole table. A ring is read first,
    and the step's own rows follow it, token by token. `buffered` is 1, or 0 in a step that leaves
    the ring out of the table.
    """

    step: Step
    kv_heads: int
    slots: Value  # on the device
    ring: Ring | None
    buffered: Value | None = None

    def at(self, positions: Value) -> Value:
        """[batch, n, count] positions to [batch * n, kv_heads, count] rows.

        A position that holds no token gives some other row, which a mask must hide.
        """
        b, step, heads = self.step.b, self.step, self.kv_heads
        positions = b("Unsqueeze", b("Max", positions, 0), [2])
        row = b("Unsqueeze", counting(b, 0, step.batch()), [1, 2, 3])
        head = b.const([[head] for head in range(heads)])
        buffers = b("Mul", b("Add", b("Mul", row, heads), head), self.slots)
        if self.ring is None:
            return self._merged(b("Add", buffers, b("Min", positions, b("Sub", self.slots, 1))))
        old = b("Add", buffers, self.ring.slot(positions))
        before = b("Mul", step.on_device(b("Mul", step.batch(), heads)), self.slots)
        if self.buffered:
            old, before = b("Mul", old, self.buffered), b("Mul", before, self.buffered)
        size = step.on_device(step.size)
        column = b("Sub", positions, b("Unsqueeze", step.start, [1, 2, 3]))
        token = b("Add", b("Mul", row, size), b("Min", column, b("Sub", size, 1)))
        new = b("Add", b("Add", b("Mul", token, heads), head), before)
        return self._merged(b("Where", b("Less", column, 0), old, new))

    def _merged(self, rows: Value) -> Value:
        b = self.step.b
        return b("Reshape", rows, b("Concat", [-1], b("Shape", rows, start=2), axis=0))
