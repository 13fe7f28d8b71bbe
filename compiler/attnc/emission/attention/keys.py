"""The keys that a kernel is given, with the mask over them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from attnc.emission.attention.blocks import BlockIds
from attnc.emission.attention.bounds import Bounds, Span
from attnc.emission.attention.caches.buffers import Cache, GroupPart, Pair
from attnc.emission.attention.caches.ring import Ring
from attnc.emission.attention.caches.table import Table
from attnc.emission.attention.masks import Grid, Layout, Mask, build_mask, layout_for
from attnc.emission.attention.tiles.batch import BatchTiles
from attnc.emission.graph import Element, Value
from attnc.emission.sharing import counting, once, only_if
from attnc.ir import masks
from attnc.lowering.attention.schedule import Kernel, When
from attnc.lowering.step_limits import mask_rows, pair_elements

# Tests of the step, each with the answer that it must give.
Tests = tuple[tuple[When, bool], ...]


@dataclass(frozen=True)
class Read:
    """With no mask, a query sees every key below `nonpad` that is not ahead of it."""

    keys: Pair
    mask: Mask | None
    nonpad: Value | None


class Keys(GroupPart):
    """Masks and indices are built once for all layers, and only in the steps that pass `tests`."""

    @once
    def passes(self, tests: Tests) -> Value | None:
        b, bounds = self.b, self.step.shared(Bounds, self.group)
        answers = [bounds.holds(t) if holds else b("Not", bounds.holds(t)) for t, holds in tests]
        return functools.reduce(lambda x, y: b("And", x, y), answers) if answers else None

    def read(self, kernel: Kernel, tests: Tests, cache: Cache) -> Read:
        """For all the step's queries, or for each row's last."""
        shared, step = self.shared(kernel, tests), self.step
        mask = Mask(shared["mask"], shared.get("seen"), self._layout(kernel)) if shared else None
        if "rows" in shared:
            return Read(self._rows(cache, shared["rows"]), mask, None)
        if self.planned.update == "append":
            return Read(cache.buffers, mask, None)
        # One token's counts are worth sharing, unless a branch would then find them on a device.
        local = step if kernel.single and not step.readback_waits else step.here()
        bounds = local.shared(Bounds, self.group)
        span = bounds.of(kernel.keys, single=kernel.single)
        keys = self._slice(cache, span)
        counts = step if kernel.single else local
        return Read(keys, mask, counts.shared(Keys, self.group).nonpad(kernel))

    def read_tile(
        self, kernel: Kernel, tests: Tests, first: Value, stop: Value, cache: Cache
    ) -> Read:
        """For the queries in the step columns from `first` up to `stop`."""
        b, step, bounds = self.b, self.step, self.step.shared(Bounds, self.group)
        kinds = masks.blocks_of(self.group.mask)
        start, high = step.shared(BlockIds).extent(kinds, first, stop) if kinds else (None, stop)
        queries, low = b("Slice", step.positions(), first, stop, [1]), bounds.reach(first, start)
        if self.planned.update == "ring":
            whole, kept = self._window_if(tests), self.planned.facts.kept
            low, high = (b("Add", column, whole["origin"]) for column in (low, high))
            own = counting(b, b("Max", low, kept), high)
            own = b("Concat", list(range(kept)), own, axis=0) if kept else own
            taken = [b("Gather", whole[name], own, axis=-1) for name in ("keys", "valid", "rows")]
            grid, keys, nonpad = (
                Grid(queries, taken[0], taken[1]),
                self._rows(cache, taken[2]),
                None,
            )
        else:
            span = bounds.of_columns(low, high)
            grid, keys = Grid(queries, self._slots(span)), self._slice(cache, span)
            nonpad = b("Sub", b("Add", step.start, high), span[0])
        return Read(keys, self.mask(kernel, grid, shared=False) if kernel.masked else None, nonpad)

    @once
    def shared(self, kernel: Kernel, tests: Tests) -> Mapping[str, Value]:
        """A masked kernel's `mask`, and the table's `rows` if its keys come from there."""
        if not kernel.masked:
            return {}

        def build() -> dict[str, tuple[Value, Element]]:
            keys = self.step.here().shared(Keys, self.group)
            grid, indices = keys._grid(kernel)
            mask = keys.mask(kernel, grid)
            named: dict[str, tuple[Value, Element]] = {"mask": (mask.value, mask.layout.element)}
            if mask.seen:
                named["seen"] = mask.seen, "bool"
            return named | {name: (value, "i64") for name, value in indices.items()}

        return only_if(self.b, self.passes(tests), build)

    @once
    def nonpad(self, kernel: Kernel) -> Value:
        """How many of the keys that the kernel is given hold a token, or a pad of this step."""
        step = self.step
        if self.planned.update == "ring":
            return step.shared(Ring, self.group).filled()
        # The kernel puts the last query at nonpad - 1, so the count includes this step's pads.
        count = step.length() if kernel.single else step.end()
        span = step.shared(Bounds, self.group).of(kernel.keys, single=kernel.single)
        if span and self.selects and not kernel.single:
            return step.end_within(span[1])
        windowed = kernel.keys != "prefix" and self.planned.facts.reach < step.plan.capacity
        return self.b("Sub", count, span[0]) if span and windowed else count

    @once
    def excess(self, kernel: Kernel) -> Value | None:
        """A check for a kernel that reads every slot, since the step's own count the live keys."""
        b, step = self.b, self.step
        every = kernel.keys == "all" and self.planned.update == "scatter" and not kernel.single
        if not (every and step.plan.backend.offsets_in_32_bits):
            return None
        pairs = b("Mul", b("Mul", step.batch(), step.size), step.shared(Bounds, self.group).slots())
        return step.require_mask(pairs, pair_elements(self.planned, kernel))

    def mask(self, kernel: Kernel, grid: Grid, *, shared: bool = True) -> Mask:
        layout, blocks = self._layout(kernel, shared), self.step.shared(BlockIds)
        return build_mask(self.b, self.group, self.planned.facts, grid, layout, blocks)

    def _layout(self, kernel: Kernel, shared: bool = True) -> Layout:
        dtype = self.step.plan.target.dtype
        return layout_for(kernel, self.group, dtype, shared=shared, sinks=self.planned.sinks)

    def _grid(self, kernel: Kernel) -> tuple[Grid, dict[str, Value]]:
        """The positions of the queries and the keys, and any indices that gather them."""
        b, step, bounds = self.b, self.step, self.step.shared(Bounds, self.group)
        if self.planned.update == "append":
            # Even a causal group needs a mask: the cache keeps a padded batch's pads, as holes.
            keys = b("Sub", b("CumSum", step.mask, 1), 1)
            return Grid(step.positions(), keys, valid=b("Less", 0, step.mask)), {}
        if kernel.keys == "tiles":
            tiles = BatchTiles(step.shared(Table, self.group), kernel)
            return tiles.grid(step.require_mask(tiles.pairs(), mask_rows(self.planned, kernel)))
        if kernel.single:
            slots = self._slots(bounds.of(kernel.keys, single=True))
            last = step.per_row(step.last_position())
            if self.planned.update != "ring":
                return Grid(last, slots, b("LessOrEqual", slots, last)), {}
            ring = step.shared(Ring, self.group)
            valid = b("Less", slots, step.per_row(ring.filled()))
            return Grid(last, ring.held(slots, last), valid), {}
        if self.planned.update == "ring":
            keys, valid, rows, _ = (value for value, _ in self._window().values())
            return Grid(step.positions(), keys, valid), {"rows": rows}
        span = bounds.of(kernel.keys, single=False)
        if excess := self.excess(kernel):
            span = b.const([0]), b("Add", bounds.slots(), excess)
        slots = self._slots(span)
        return Grid(step.positions(), slots, b("Less", slots, step.per_row(step.end()))), {}

    def _window(self) -> dict[str, tuple[Value, Element]]:
        """The ring's keys that the step can see, in order. Its first token is at `origin`."""
        b, step, facts = self.b, self.step, self.planned.facts
        table = step.shared(Table, self.group)
        back = b("Min", b("ReduceMax", step.start), facts.window - 1)
        keys, valid = table.window(counting(b, b("Neg", back), step.size))
        return {
            "keys": (b("Squeeze", keys, [1]), "i64"),
            "valid": (b("Squeeze", valid, [1]), "bool"),
            "rows": (table.rows(keys), "i64"),
            "origin": (b("Add", back, facts.kept), "i64"),
        }

    @once
    def _window_if(self, tests: Tests) -> Mapping[str, Value]:
        return only_if(
            self.b, self.passes(tests), lambda: self.step.here().shared(Keys, self.group)._window()
        )

    def _slots(self, span: Span | None) -> Value:
        low, high = span or (0, self.step.shared(Bounds, self.group).slots())
        return self.b("Unsqueeze", counting(self.b, low, high), [0])

    def _slice(self, cache: Cache, span: Span | None) -> Pair:
        return tuple(self.b("Slice", x, *span, [2]) if span else x for x in cache.buffers)

    def _rows(self, cache: Cache, rows: Value) -> Pair:
        tables = cache.tables or map(self.step.shared(Table, self.group).flat, cache.buffers)
        return tuple(self.b("Gather", table, rows) for table in tables)
