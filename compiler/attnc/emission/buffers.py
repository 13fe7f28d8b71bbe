"""Fixed buffers on the host. Each kind writes a step, and knows each slot's position."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from attnc.emission.graph import Value
from attnc.emission.masks import Grid
from attnc.emission.sharing import Shared, counting, once, require_zero
from attnc.emission.step import Step
from attnc.ir.attention import Group

Bounds = tuple[Value, Value]


@dataclass(frozen=True)
class Cache:
    """K and V after the write. A step of several tokens reads `ordered`, in position order."""

    present: tuple[Value, ...]
    ordered: tuple[Value, ...]


@dataclass(frozen=True)
class View:
    """Some queries and the keys that they read: the slice `bounds`, or else all."""

    grid: Grid
    nonpad: Value
    bounds: Bounds | None


class Buffer(Shared, ABC):
    axis: str

    def __init__(self, step: Step) -> None:
        super().__init__(step.b, f"/{self.axis}")
        self.step = step
        self._example: Value | None = None

    @abstractmethod
    def write(self, past: tuple[Value, ...], new: tuple[Value, ...], group: Group) -> Cache: ...

    @abstractmethod
    def whole_view(self) -> View:
        """Every query of the step, over all of `ordered`."""

    @abstractmethod
    def part_view(self, queries: Value, low: Value | None, high: Value) -> View:
        """Queries over `ordered` from step column `low`, or the very first key, to `high`."""

    @abstractmethod
    def live(self, reach: int) -> Bounds:
        """The slots of `present` that the last query of any row can see."""

    @abstractmethod
    def last_view(self, bounds: Bounds | None) -> View:
        """Each row's last query, over `present`."""

    def resemble(self, buffer: Value) -> None:
        """Take the number of slots from the first buffer that is shown."""
        self._example = self._example or buffer

    @once
    def slots(self) -> Value:
        """Read from a buffer, because genai allocates fewer for a short `max_length`."""
        return self.b("Shape", self._example, start=2, end=3)

    def _slots_in(self, bounds: Bounds | None) -> Value:
        low, high = bounds or (0, self.slots())
        return self.b("Unsqueeze", counting(self.b, low, high), [0])


class LinearBuffer(Buffer):
    """Position p is in slot p."""

    axis = "capacity"

    def write(self, past: tuple[Value, ...], new: tuple[Value, ...], group: Group) -> Cache:
        present = tuple(
            self.b("TensorScatter", old, rows, self.step.start, axis=2)
            for old, rows in zip(past, new, strict=True)
        )
        return Cache(present, present)

    @once
    def furthest_end(self) -> Value:
        return self.b("ReduceMax", self.step.end())

    def whole_view(self) -> View:
        step, keys = self.step, self._slots_in(None)
        valid = self.b("Less", keys, step.per_row(step.end()))
        return View(Grid(step.positions(), keys, valid), step.end(), None)

    def part_view(self, queries: Value, low: Value | None, high: Value) -> View:
        b, start = self.b, self.step.start
        ends = b("Add", start, high)
        first = b("Max", b("Add", b("ReduceMin", start), low), 0) if low else b.const([0])
        bounds = first, b("ReduceMax", ends)
        return View(Grid(queries, self._slots_in(bounds)), b("Sub", ends, first), bounds)

    def live(self, reach: int) -> Bounds:
        b, length = self.b, self.step.length()
        if reach >= self.step.plan.capacity:
            return b.const([0]), b("ReduceMax", length)
        return b("Max", b("Sub", b("ReduceMin", length), reach), 0), b("ReduceMax", length)

    def last_view(self, bounds: Bounds | None) -> View:
        b, step, keys = self.b, self.step, self._slots_in(bounds)
        valid = b("Less", keys, step.per_row(step.length()))
        nonpad = b("Sub", step.length(), bounds[0]) if bounds else step.length()
        return View(Grid(step.per_row(step.last_position()), keys, valid), nonpad, bounds)


class RingBuffer(Buffer):
    """Position p is in slot p modulo the number of slots.

    Writing first would lose keys that a long step's early queries need, and writing pads would
    lose keys that a short row needs. So `ordered` is the old rows and then the new ones, and the
    write takes each row's last real positions from it. A decode step reads no old rows.
    """

    axis = "ring"

    def write(self, past: tuple[Value, ...], new: tuple[Value, ...], group: Group) -> Cache:
        b = self.b
        present, ordered = [], []
        for old, rows in zip(past, new, strict=True):
            ordered.append(b("Concat", self._take(old, self._old_slots(), group), rows, axis=2))
            # Taking the update from `ordered` also makes the write in place wait for that read.
            update = self._take(ordered[-1], self._written_columns(), group)
            first = self._first_written()
            present.append(b("TensorScatter", old, update, first, axis=2, mode="circular"))
        return Cache(tuple(present), tuple(ordered))

    def whole_view(self) -> View:
        b, step = self.b, self.step
        width = b("Add", self._old_count(), step.size)
        nonpad = b("Expand", width, b("Shape", step.ids, end=1))
        return View(self._grid(step.positions(), counting(b, 0, width)), nonpad, None)

    def part_view(self, queries: Value, low: Value | None, high: Value) -> View:
        b, old = self.b, self._old_count()
        first = b("Max", b("Add", old, low), 0) if low else b.const([0])
        stop = b("Add", old, high)
        nonpad = b("Expand", b("Sub", stop, first), b("Shape", self.step.ids, end=1))
        return View(self._grid(queries, counting(b, first, stop)), nonpad, (first, stop))

    def live(self, reach: int) -> Bounds:
        return self.b.const([0]), self.b("ReduceMax", self.filled())

    def last_view(self, bounds: Bounds | None) -> View:
        b, last = self.b, self.step.per_row(self.step.last_position())
        age = b("Mod", b("Sub", last, self._slots_in(bounds)), self.slots())
        held = b("Sub", last, age)
        return View(Grid(last, held, b("Less", -1, held)), self.filled(), bounds)

    @once
    def filled(self) -> Value:
        return self.b("Min", self.step.length(), self.slots())

    @once
    def _old_count(self) -> Value:
        b, step = self.b, self.step
        return b("Mul", b("Min", self.slots(), b("ReduceMax", step.start)), step.several())

    @once
    def _origin(self) -> Value:
        """[rows, 1]: the position in the first column of `ordered`, which may be below 0."""
        step = self.step
        return self.b("Sub", step.per_row(step.start), self._old_count())

    @once
    def _old_slots(self) -> Value:
        positions = self.b("Add", self._origin(), counting(self.b, 0, self._old_count()))
        return self.b("Mod", positions, self.slots())

    @once
    def _written_count(self) -> Value:
        return self.b("Min", self.step.size, self.slots())

    @once
    def _first_written(self) -> Value:
        b, step = self.b, self.step
        # A static ring makes its own check, and with kept tokens it reaches back to the start.
        rings = (p for p in step.plan.groups if p.update == "ring" and not p.schedule.static)
        reach = max(p.facts.reach for p in rings)
        short = b("Max", b("Sub", b("Min", step.length(), reach), self.slots()), 0)
        message = (
            f"the length is beyond this ring, which has fewer slots than its window of {reach}"
        )
        first = b("Sub", step.length(), self._written_count())
        return b("Max", first, require_zero(b, short, message))

    @once
    def _written_columns(self) -> Value:
        b = self.b
        first = b("Sub", self.step.per_row(self._first_written()), self._origin())
        return b("Add", first, counting(b, 0, self._written_count()))

    def _grid(self, queries: Value, columns: Value) -> Grid:
        keys = self.b("Add", self._origin(), columns)
        return Grid(queries, keys, self.b("Less", -1, keys))

    def _take(self, source: Value, columns: Value, group: Group) -> Value:
        """For each row, the given columns of every KV head."""
        return self.b("GatherND", source, self._spread(columns, group.kv_heads), batch_dims=2)

    @once
    def _spread(self, columns: Value, heads: int) -> Value:
        return self.b("Expand", self.b("Unsqueeze", columns, [1, 3]), [1, heads, 1, 1])
