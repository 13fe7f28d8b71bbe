"""A long step as a Loop over tiles of queries, which keeps its memory linear in its length."""

from __future__ import annotations

from collections.abc import Callable

from attnc.emission.graph import Element, Value
from attnc.emission.sharing import Shared, counting, once, only_if
from attnc.emission.step import Step
from attnc.lowering.attention.schedule import When


class LoopTiles(Shared):
    """Tiles of at most `most` queries.

    A Loop's results must have one shape, so the last tile overlaps the one before it.
    """

    def __init__(self, step: Step, most: int) -> None:
        super().__init__(step.b, "/tiles")
        self._step, self._most = step, most

    def run(self, attend: Callable[[Value, Value], Value], width: int) -> Value:
        """Join the results of `attend(first, stop)` for each tile into [tokens, width]."""
        b = self.b
        count, size, last_first, order = self._layout().values()

        def tile(index: Value, going: Value) -> list[Value]:
            first = b("Min", b("Mul", index, size), last_first)
            return [b("Identity", going), attend(first, b("Add", first, size))]

        body = b.body("tile", tile, [Value("index", "i64", ()), Value("going", "bool", ())])
        results = b("Loop", b("Squeeze", count), b.const(True, "bool"), body=body)
        return b("Gather", b("Reshape", results, [-1, width]), order)

    @once
    def _layout(self) -> dict[str, Value]:
        return only_if(self.b, self._step.holds(When(queries_above=self._most)), self._divide)

    def _divide(self) -> dict[str, tuple[Value, Element]]:
        """The number of tiles, their size, the last one's start, and each token's result row."""
        b, step, most = self.b, self._step, self._most
        count = b("Div", b("Add", step.size, most - 1), most)
        size = b("Div", b("Add", step.size, b("Sub", count, 1)), count)
        last_first = b("Sub", step.size, size)
        tile = b("Div", step.columns, size)
        within = b("Sub", step.columns, b("Min", b("Mul", tile, size), last_first))
        batch = b("Shape", step.ids, end=1)
        rows = b("Unsqueeze", counting(b, 0, batch), [1])
        order = b("Add", b("Mul", b("Add", b("Mul", tile, batch), rows), size), within)
        named = {
            "count": count,
            "size": size,
            "last": last_first,
            "order": b("Reshape", order, [-1]),
        }
        return {name: (value, "i64") for name, value in named.items()}
