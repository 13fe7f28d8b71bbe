"""The masks and indices that a group's layers share, each built only in the steps that use it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from attnc.emission.blocks import BlockIds
from attnc.emission.graph import Element, Value
from attnc.emission.kernel import KernelEmitter
from attnc.emission.masks import Grid, Mask, build_mask
from attnc.emission.ring import Ring
from attnc.emission.sharing import Shared, counting, once, only_if
from attnc.emission.static.rows import CacheRows
from attnc.emission.static.tiles import BatchTiles
from attnc.emission.step import Step
from attnc.lowering.schedule import GroupPlan, Kernel
from attnc.lowering.step_limits import mask_rows, pair_elements

_Named = dict[str, tuple[Value, Element]]


class Views(Shared):
    """`example` is any one of the group's buffers."""

    def __init__(self, path: str, step: Step, planned: GroupPlan, example: Value) -> None:
        super().__init__(step.b, path)
        self._step, self._planned, self._example = step, planned, example
        self._schedule = planned.schedule
        self._is_ring = planned.update == "ring"
        self._idle = planned.schedule.dispatch == "select"

    @once
    def condition(self, kernel: Kernel) -> Value | None:
        """Whether the step is within the kernel's bounds, decided on the host."""
        b, when = self.b, kernel.when
        if when is None:
            return None
        if when.queries_above:
            return b("Less", when.queries_above, self._step.size)
        if when.slots_at_most:
            return b("LessOrEqual", self._slots(), when.slots_at_most)
        total = self._step.most_keys()
        assert when.share_below and total
        part, whole = when.share_below.as_integer_ratio()
        return b("Less", b("Mul", total, whole), b("Mul", self._slots(), part))

    def keys_read(self, step: Step, kernel: Kernel) -> Value:
        """How many slots the kernel reads, from the first. It is a count on the host."""
        b, slots = self.b, self._slots()
        if kernel.keys == "all":
            return slots
        if total := step.most_keys():
            slots = b("Min", slots, step.aligned(total))
        if self._idle:
            fewest = step.plan.backend.key_alignment
            slots = b("Min", slots, b("Max", b("Mul", slots, step.several()), fewest))
        return slots

    @once
    def next_slot(self) -> Value:
        """Where a step of one token is written."""
        ring = self._ring(self._step)
        return ring.slot(self._step.start) if ring else self._step.start

    @once
    def filled(self) -> Value:
        """How many slots hold a token after the step."""
        ring = self._ring(self._step)
        return self.b("Min", self._step.length(), ring.slots) if ring else self._step.length()

    @once
    def ring_update(self) -> Mapping[str, Value]:
        """The table's `rows` that replace a ring's slots from `first` on.

        Several tokens replace them all, which no padding can spoil.
        """

        def build(step: Step) -> _Named:
            b, rows, count = self.b, self._rows(step), self._slots()
            assert rows.ring
            reach = self._planned.facts.kept + self._planned.facts.window
            short = b("Max", b("Sub", b("Min", step.length(), reach), rows.slots), 0)
            message = (
                f"the length is beyond this ring, which has fewer slots than its window of {reach}"
            )
            first = b("Add", b("Mul", step.start, 0), step.require_zero(short, message))
            if self._idle:
                count = b("Max", b("Mul", count, step.several()), 1)
                single = step.on_device(b("Sub", 1, step.several()))
                first = b("Add", first, b("Mul", self.next_slot(), single))
            slots = b("Add", step.per_row(first), counting(b, 0, count))
            held = rows.ring.held(slots, step.per_row(step.last_position()))
            return {"rows": (rows.at(b("Unsqueeze", held, [1])), "i64"), "first": (first, "i64")}

        return self._when(self._phase(single=False), build)

    @once
    def of(self, emitter: KernelEmitter) -> Mapping[str, Value]:
        """A masked kernel's `mask`, and for tiles the `queries`, `keys` and `results` to gather."""

        def build(step: Step) -> _Named:
            blocks, named = BlockIds(step), _Named()
            if emitter.kernel.keys == "tiles":
                tiles = BatchTiles(step, blocks, self._planned, emitter.kernel, self._idle)
                grid, keys = tiles.grid(self._rows(step))
                keys = self.b(
                    "Add",
                    keys,
                    step.on_device(
                        step.require_mask(tiles.pairs(), mask_rows(self._planned, emitter.kernel))
                    ),
                )
                named |= {"queries": (tiles.query_rows(), "i64"), "keys": (keys, "i64")}
                named["results"] = tiles.result_rows(), "i64"
            else:
                grid = self._grid(step, emitter)
            mask = build_mask(blocks, self._planned, grid, emitter.layout())
            named["mask"] = mask.value, emitter.layout().element
            return named | ({"seen": (mask.seen, "bool")} if mask.seen else {})

        return self._when(self._chosen(emitter), build) if emitter.kernel.masked else {}

    def mask(self, emitter: KernelEmitter) -> Mask | None:
        shared = self.of(emitter)
        return (
            Mask(shared["mask"], shared.get("seen"), emitter.layout().element) if shared else None
        )

    def _grid(self, step: Step, emitter: KernelEmitter) -> Grid:
        b = self.b
        count = self.keys_read(step, emitter.kernel)
        if step.separate_device and emitter.kernel.keys == "all" and not emitter.single:
            # The step's own checks count its live keys, and this kernel reads every slot.
            pairs = b("Mul", b("Mul", step.batch(), step.size), count)
            excess = step.require_mask(pairs, pair_elements(self._planned, emitter.kernel))
            count = b("Add", count, excess)
        slots = b("Unsqueeze", counting(b, 0, count), [0])
        if not emitter.single:
            return Grid(step.positions(), slots, b("Less", slots, step.per_row(step.end())))
        last, ring = step.per_row(step.last_position()), self._ring(step)
        return Grid(last, ring.held(slots, last) if ring else slots, b("LessOrEqual", slots, last))

    def _slots(self) -> Value:
        # Not shared: inside a branch, only a shape that is read there stays on the host.
        return self.b("Shape", self._example, start=2, end=3)

    def _ring(self, step: Step) -> Ring | None:
        if not self._is_ring:
            return None
        return Ring(step, step.slots_on_device(self._example), self._planned.facts.kept)

    def _rows(self, step: Step) -> CacheRows:
        buffered = step.on_device(step.several()) if self._idle else None
        slots = step.slots_on_device(self._example)
        return CacheRows(step, self._planned.group.kv_heads, slots, self._ring(step), buffered)

    def _phase(self, single: bool) -> Value | None:
        if self._schedule.dispatch != "branch":
            return None
        return self._step.is_single() if single else self.b("Not", self._step.is_single())

    def _chosen(self, emitter: KernelEmitter) -> Value | None:
        b, chosen = self.b, self._phase(emitter.single)
        for kernel in self._schedule.decode if emitter.single else self._schedule.prefill:
            if fits := self.condition(kernel):
                assert chosen
                chosen = b("And", chosen, fits if kernel == emitter.kernel else b("Not", fits))
            if kernel == emitter.kernel:
                break
        return chosen

    def _when(self, condition: Value | None, build: Callable[[Step], _Named]) -> dict[str, Value]:
        named = _Named()

        def needed() -> list[tuple[Value, Element]]:
            named.update(build(self._step.in_branch()))
            return list(named.values())

        if condition is None:
            return {name: value for name, (value, _) in build(self._step).items()}
        values = only_if(self.b, condition, needed, empty=True)
        return dict(zip(named, values, strict=True))
