"""Attention sinks: for each head, a logit that takes its share of the softmax and adds no value."""

from __future__ import annotations

import math
from dataclasses import dataclass

from attnc.emission.graph import Builder, Element, Value
from attnc.ir.attention import Group
from attnc.lowering.attention.schedule import SINK_CHANNELS

# As many as keep a masked node's keys aligned. All but the first are hidden.
_MASKED_KEYS = 8


@dataclass(frozen=True)
class Sinks:
    """The Attention operator has no sinks, so it gets one more key, with a value of zeros.

    Each head gains channels. In them the query holds the logit, that key 1, and every other key 0.
    """

    b: Builder
    group: Group
    logits: Value  # [heads], in f32

    def each(self, query: Value) -> Value:
        """A logit for each query, which is not folded."""
        return _spread(self.b, self.b("Reshape", self.logits, [-1, 1, 1]), query, 1)

    def query(self, query: Value, element: Element) -> Value:
        b = self.b
        first = [1 / self.group.scale] + [0.0] * (SINK_CHANNELS - 1)
        channels = b("Mul", b("Reshape", self.logits, [-1, 1, 1]), b.const(first, "f32"))
        channels = channels if element == "f32" else b.cast(channels, element)
        return b("Concat", query, _spread(b, channels, query, SINK_CHANNELS), axis=3)

    def cache(self, key: Value, value: Value, element: Element, masked: bool) -> list[Value]:
        b, size = self.b, self.group.head_dim
        zeros = _spread(b, b.const(0.0, element), key, SINK_CHANNELS)
        rows = [self.keys(masked), size + SINK_CHANNELS]
        shape = b("Concat", b("Shape", key, end=2), rows, axis=0)
        sink = [float(channel == size) for channel in range(size + SINK_CHANNELS)]
        return [
            b(
                "Concat",
                b("Expand", b.const(row, element), shape),
                b("Concat", x, zeros, axis=3),
                axis=2,
            )
            for x, row in ((key, sink), (value, [0.0]))
        ]

    def mask(self, mask: Value, element: Element) -> Value:
        shown, hidden = (True, False) if element == "bool" else (0.0, -math.inf)
        columns = self.b.const([shown] + [hidden] * (_MASKED_KEYS - 1), element)
        return self.b("Concat", _spread(self.b, columns, mask, _MASKED_KEYS), mask, axis=3)

    @staticmethod
    def keys(masked: bool) -> int:
        """How many keys go in front."""
        return _MASKED_KEYS if masked else 1


def _spread(b: Builder, x: Value, like: Value, width: int) -> Value:
    return b("Expand", x, b("Concat", b("Shape", like, end=3), [width], axis=0))
