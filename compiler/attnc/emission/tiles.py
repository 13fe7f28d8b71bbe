"""A long step as a Loop over tiles of queries, which keeps its memory linear in its length."""

from __future__ import annotations

from collections.abc import Callable

from attnc.emission.graph import Element, Value
from attnc.emission.sharing import Shared, once, only_if
from attnc.emission.step import Step


class Tiles(Shared):
    """A Loop's results must have one shape, so the last tile overlaps the one before it."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.b, "/tiles")
        self._step = step

    @once
    def needed(self, tile: int) -> Value:
        return self.b("Less", tile, self._step.size)

    def run(self, attend: Callable[[Value, Value], Value], most: int, width: int) -> Value:
        """Join the results of `attend(first, stop)` for each tile into [tokens, width]."""
        b = self.b
        count, size, last_first, order = self._layout(most)

        def tile(index: Value, going: Value) -> list[Value]:
            first = b("Min", b("Mul", index, size), last_first)
            return [b("Identity", going), attend(first, b("Add", first, size))]

        body = b.body("tile", tile, [Value("index", "i64", ()), Value("going", "bool", ())])
        results = b("Loop", b("Squeeze", count), b.const(True, "bool"), body=body)
        return b("Gather", b("Reshape", results, [-1, width]), order)

    @once
    def _layout(self, most: int) -> list[Value]:
        return only_if(self.b, self.needed(most), lambda: self._divide(most))

    def _divide(self, most: int) -> list[tuple[Value, Element]]:
        """The number of tiles, their size, the last one's start, and each token's result row."""
        b, step = self.b, self._step
        count = b("Div", b("Add", step.size, most - 1), most)
        size = b("Div", b("Add", step.size, b("Sub", count, 1)), count)
        last_first = b("Sub", step.size, size)
        tile = b("Div", step.columns, size)
        within = b("Sub", step.columns, b("Min", b("Mul", tile, size), last_first))
        batch = b("Shape", step.ids, end=1)
        rows = b("Unsqueeze", b("Range", 0, b("Squeeze", batch), 1), [1])
        order = b("Add", b("Mul", b("Add", b("Mul", tile, batch), rows), size), within)
        return [(value, "i64") for value in (count, size, last_first, b("Reshape", order, [-1]))]
