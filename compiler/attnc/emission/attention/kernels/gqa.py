"""Contrib GroupQueryAttention nodes, with the operands and counts that they take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from attnc.emission.attention.caches.buffers import Buffers, Cache, GroupPart
from attnc.emission.attention.caches.table import Table
from attnc.emission.attention.heads import Heads
from attnc.emission.attention.kernels.standard import Attended
from attnc.emission.attention.keys import Keys, Tests
from attnc.emission.attention.masks import Grid
from attnc.emission.graph import Element, Value
from attnc.emission.ops import rope as ropes
from attnc.emission.sharing import after, counting, once, only_if
from attnc.ir.attention import Rotation
from attnc.lowering.attention.schedule import GqaKernel

_Counts = tuple[Value, Value | None]

# The default, spelt out. Only a release that can omit the present outputs knows the attribute, so
# an older one refuses the model, where it would crash.
_READ_ONLY = {"q_norm_epsilon": 1e-6}


class Gqa(GroupPart):
    def __call__(
        self,
        kernel: GqaKernel,
        tests: Tests,
        heads: Sequence[Heads],
        cache: Cache,
        sinks: Value | None,
    ) -> Attended:
        """`heads` are Q, K and V, or all three packed, and rotated unless the node does that."""
        b, step = self.b, self.step
        takes_new = kernel.writes or kernel.keys == "sliced"
        query, *new = (x.by_token() for x in (heads if takes_new else heads[:1]))
        if kernel.keys == "sliced":
            return Attended(self._over_a_copy(kernel, tests, query, new, cache, sinks))
        if not kernel.writes:
            new = [self._no_keys()] * 2
        # A branch works out its own counts, which then cost a step of one token nothing.
        own = step if kernel.single else step.here()
        counts, total = (
            own.shared(Gqa, self.group).counts(kernel),
            self._scalar(self._total(kernel)),
        )
        rows, *present = self._node(kernel, [query, *new], cache.buffers, counts, total, sinks)
        if kernel.shifts and kernel.counts_pads:  # the results of pads are not written
            zero = b.const(0.0, step.plan.target.dtype)
            rows = b("Where", b("Unsqueeze", own.is_real(), [2]), rows, zero)
        return Attended(rows, present=tuple(present))

    def _over_a_copy(
        self,
        kernel: GqaKernel,
        tests: Tests,
        query: Value,
        new: Sequence[Value],
        cache: Cache,
        sinks: Value | None,
    ) -> Value:
        """The node appends the step again, to a ring's last keys in order or to a live prefix."""
        b, step = self.b, self.step.here()
        own = step.shared(Gqa, self.group)
        if self.planned.update == "ring":
            shared, table = self._window(tests), step.shared(Table, self.group)
            past = [b("Gather", each, shared["rows"]) for each in cache.tables]
            new = new or [table.new_rows(each) for each in cache.tables]
            counts: _Counts = shared["last"], shared["new"]
            total = own._scalar(own._window_total())
        else:
            past = [b("Slice", part, [0], self._total(kernel), [2]) for part in cache.buffers]
            counts, total = own.counts(kernel), self._scalar(self._total(kernel))
        if self.planned.int8:  # the node sees the step rounded, as later steps will
            past, new = ([b.cast(x, step.plan.target.dtype) for x in xs] for xs in (past, new))
        rows, *present = self._node(kernel, [query, *new], past, counts, total, sinks)
        if step is not self.step:  # the branch ends here
            return rows
        return after(b, rows, self.group.heads * self.group.head_dim, present)

    @once
    def _no_keys(self) -> Value:
        """K or V for a node that adds nothing to the cache."""
        b, width = self.b, self.group.kv_heads * self.group.head_dim
        shape = b("Concat", self.step.batch(), [0, width], axis=0)
        return b("Expand", b.const(0.0, self.step.plan.target.dtype), shape)

    @once
    def _window_slots(self) -> Value:
        """How many of a ring's keys the copy has room for, on the host."""
        b, step = self.b, self.step
        most = b.const([self.planned.facts.window - 1])
        if total := step.furthest_end():
            most = b("Min", most, b("Sub", total, step.size))
        return b("Max", most, 1)

    @once
    def _window_total(self) -> Value:
        return self.b("Add", self._window_slots(), self.step.size)

    @once
    def _window(self, tests: Tests) -> Mapping[str, Value]:
        """The table's `rows` of the keys before the step, and the node's counts."""
        b = self.b

        def build() -> dict[str, tuple[Value, Element]]:
            step = self.step.here()
            slots, size = step.shared(Gqa, self.group)._window_slots(), step.on_device(step.size)
            held = b("Min", step.start, step.on_device(slots))
            first = b("Unsqueeze", b("Sub", step.start, held), [1, 2])
            rows = step.shared(Table, self.group).rows(b("Add", first, counting(b, 0, slots)))
            end = b("Add", held, size)
            last, new = (b.cast(x, "i32") for x in (b("Sub", end, 1), b("Sub", end, held)))
            return {"rows": (rows, "i64"), "last": (last, "i32"), "new": (new, "i32")}

        return only_if(b, self.step.shared(Keys, self.group).passes(tests), build)

    @once
    def counts(self, kernel: GqaKernel) -> _Counts:
        """Each row's last slot that holds a token, and its new tokens if the kernel counts them."""
        b, step = self.b, self.step
        if kernel.single and kernel.writes:
            # ORT warns at load about a Cast whose input and output are both read in a branch.
            return b.cast(b("Reshape", step.start, [-1]), "i32"), None
        if kernel.single:
            # A wrapped ring is out of order, which softmax ignores.
            return b.cast(b("Sub", step.shared(Keys, self.group).nonpad(kernel), 1), "i32"), None
        # The node leaves a pad's result as it finds it in memory, and a NaN there would spread. So
        # pads count as tokens, as they do in the standard graph, unless they would evict keys.
        new = b("Add", step.last_column(), 1) if kernel.shifts else step.on_device(step.size)
        end = b("Add", step.start, new)
        count = b.cast(b("Sub", end, step.start), "i32") if kernel.counts_pads else None
        return b.cast(b("Sub", end, 1), "i32"), count

    def _node(
        self,
        kernel: GqaKernel,
        operands: Sequence[Value],
        cache: Sequence[Value],
        counts: _Counts,
        total: Value,
        sinks: Value | None,
    ) -> list[Value]:
        """The result in the shape of Q, then the cache after the step unless it is read-only."""
        b, group = self.b, self.group
        rope = group.rope if kernel.rotates else None
        scale = b.const([1.0], "f32") if kernel.int8 else None
        scaling = "PER_TENSOR" if kernel.int8 else None
        if kernel.null_sinks:
            sinks = b.const([-math.inf] * group.heads, "f32")
        return b.several(
            "GroupQueryAttention",
            1 if kernel.read_only else 3,
            *(*operands, None, None)[:3],
            *cache,
            counts[0],
            total,
            *(self._whole_tables(rope) if rope else (None, None)),
            None,  # position_ids
            self._bias(kernel) if kernel.masked else None,
            sinks and b.cast(sinks, self.step.plan.target.dtype),
            scale,
            scale,
            None,  # q_norm_weight
            None,  # k_norm_weight
            counts[1],
            domain="com.microsoft",
            num_heads=group.heads,
            kv_num_heads=group.kv_heads,
            scale=float(group.scale),
            softcap=float(group.softcap) if group.softcap else None,
            do_rotary=1 if rope else None,
            rotary_interleaved=1 if rope and rope.interleaved else None,
            local_window_size=kernel.window,
            sliding_window_cache=1 if kernel.shifts else None,
            causal=None if kernel.causal else 0,
            k_quant_type=scaling,
            v_quant_type=scaling,
            kv_cache_bit_width=8 if kernel.int8 else None,
            **(_READ_ONLY if kernel.read_only else {}),  # type: ignore[arg-type]
        )

    @once
    def _total(self, kernel: GqaKernel) -> Value:
        """One number on the host that no row's length exceeds. A bias has as many keys."""
        step, slots = self.step, self.step.shared(Buffers, self.group).slots()
        if kernel.single and not kernel.writes and (kernel.masked or self.planned.update == "ring"):
            return slots
        total = step.most_keys() if kernel.shifts or kernel.masked else step.furthest_end()
        if total and (kernel.shifts or kernel.masked or not step.readback_waits):
            # Beyond the buffer, this makes the node's present a shape that ORT refuses.
            return total
        # The padding of earlier steps can make the mask longer than the buffer.
        return self.b("Min", *filter(None, (slots, total)), [step.plan.capacity])

    @once
    def _bias(self, kernel: GqaKernel) -> Value:
        b, keys = self.b, self.step.shared(Keys, self.group)
        if kernel.single:
            return keys.shared(kernel, ())["mask"]
        slots = b("Unsqueeze", counting(b, 0, self._total(kernel)), [0])
        return keys.mask(kernel, Grid(self.step.positions(), slots)).value

    def _whole_tables(self, rope: Rotation) -> tuple[Value, Value]:
        """A row for every position."""
        b, plan = self.b, self.step.plan

        def build() -> tuple[Value, Value]:
            positions = counting(b, 0, b.const([plan.capacity]))
            return ropes.tables(b, rope, positions, plan.target.dtype)

        return b.folded(rope, "/rope/whole_tables", build)

    @once
    def _scalar(self, total: Value) -> Value:
        return self.b.cast(self.b("Squeeze", total), "i32")
