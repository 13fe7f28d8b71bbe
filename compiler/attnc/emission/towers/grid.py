"""Where the rows of one image lie, and what follows from that: squares of them, and RoPE."""

from __future__ import annotations

from attnc.emission.graph import Builder, Element, Value
from attnc.emission.ops import rope
from attnc.emission.sharing import Shared, counting, once
from attnc.ir.attention import Rotation


def divided(b: Builder, x: Value, by: Value | int) -> tuple[Value, Value]:
    """The quotient and the remainder. On a device, Mod would wait to check its divisor."""
    quotient = b("Div", x, by)
    return quotient, b("Sub", x, b("Mul", quotient, by))


class Grid(Shared):
    """`x` and `y` have a coordinate for each row. The rows fill a rectangle, in any order."""

    def __init__(self, b: Builder, x: Value, y: Value) -> None:
        super().__init__(b, "/grid", b.current)
        self.x, self.y = x, y

    @once
    def count(self) -> Value:
        return self.b("Shape", self.x)

    @once
    def places(self) -> Value:
        return counting(self.b, 0, self.count())

    @once
    def tiles(self, most: int) -> tuple[Value, Value]:
        """The number and the size of equal tiles that cover the rows."""
        b = self.b
        count = b("Div", b("Add", self.count(), most - 1), most)
        return count, b("Div", b("Add", self.count(), b("Sub", count, 1)), count)

    def clipped(self, first: Value, size: Value) -> Value:
        """`size` indices from `first` on, which stay at the last row once they reach it."""
        b = self.b
        return b("Min", counting(b, first, b("Add", first, size)), self._last())

    @once
    def _last(self) -> Value:
        return self.b("Gather", self.places(), -1)

    @once
    def extent(self, coordinate: Value) -> Value:
        return self.b("Add", self.b("ReduceMax", coordinate), 1)

    @once
    def in_squares(self, side: int) -> Value:
        """The rows' indices, square by square."""
        b = self.b

        def counted(y: Value, x: Value, across: Value | int) -> Value:
            return b("Add", b("Mul", y, across), x)

        across = b("Div", self.extent(self.x), side)
        (row, down), (column, along) = divided(b, self.y, side), divided(b, self.x, side)
        wanted = counted(counted(row, column, across), counted(down, along, side), side * side)
        return b("ScatterElements", self.places(), wanted, self.places())

    @once
    def merged(self, side: int) -> Grid:
        """The grid of the squares."""
        b = self.b
        across = b("Div", self.extent(self.x), side)
        places = counting(b, 0, b("Div", self.count(), side * side))
        y, x = divided(b, places, across)
        return Grid(b, x, y)

    @once
    def angles(self, rotation: Rotation, element: Element) -> tuple[Value, Value]:
        """Cosines and sines, with a row for each part of each row's heads."""
        b = self.b
        axes = (b("Unsqueeze", axis, [1]) for axis in (self.places(), self.y, self.x))
        tables = rope.tables_by_axis(b, rotation, b("Concat", *axes, axis=1), element)
        shape = [1, -1, len(rotation.frequencies) // rotation.parts]
        cosines, sines = (b("Reshape", table, shape) for table in tables)
        return cosines, sines
