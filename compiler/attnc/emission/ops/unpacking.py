"""Rows of a quantised table by standard operators, for a runtime with no GatherBlockQuantized."""

from __future__ import annotations

from attnc.emission.graph import Builder, Value
from attnc.lowering.storage import Quantised


def unpacked_rows(
    b: Builder, table: Quantised, indices: Value, codes: Value, scales: Value, zeros: Value | None
) -> Value:
    """In f32, as `scales` must be. Each of the three has a row for each row of the table."""
    flat, blocks = b("Reshape", indices, [-1]), table.codes.shape[1]

    def numbers(packed: Value) -> Value:
        """Two 4-bit numbers share a byte, the first in its low half."""
        whole = b.cast(b("Gather", packed, flat), "f32")
        if table.bits == 8:
            return whole
        whole = b("Unsqueeze", whole, [2])
        high = b("Floor", b("Mul", whole, b.const(1 / 16, "f32")))
        low = b("Sub", whole, b("Mul", high, b.const(16.0, "f32")))
        return b("Reshape", b("Concat", low, high, axis=2), [0, -1])

    if zeros:
        middle = b("Unsqueeze", b("Slice", numbers(zeros), [0], [blocks], [1]), [2])
    else:
        middle = b.const(2.0 ** (table.bits - 1), "f32")
    steps = b("Sub", b("Reshape", numbers(codes), [0, blocks, table.block]), middle)
    rows = b("Mul", steps, b("Unsqueeze", b("Gather", scales, flat), [2]))
    return b("Reshape", rows, b("Concat", b("Shape", indices), [blocks * table.block], axis=0))
