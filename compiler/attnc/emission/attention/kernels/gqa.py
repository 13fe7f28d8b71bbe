"""Contrib GroupQueryAttention nodes, with the operands and counts that they take."""

from __future__ import annotations

import math
from collections.abc import Sequence

from attnc.emission.attention.caches.buffers import Buffers, Cache, GroupPart
from attnc.emission.attention.heads import Heads
from attnc.emission.attention.kernels.standard import Attended
from attnc.emission.attention.keys import Keys
from attnc.emission.attention.masks import Grid
from attnc.emission.graph import Value
from attnc.emission.ops import rope as ropes
from attnc.emission.sharing import counting, once
from attnc.ir.attention import Rotation
from attnc.lowering.attention.schedule import GqaKernel

# The default, spelt out. Only a release that can omit the present outputs knows the attribute, so
# an older one refuses the model, where it would crash.
_READ_ONLY = {"q_norm_epsilon": 1e-6}


class Gqa(GroupPart):
    def __call__(
        self, kernel: GqaKernel, heads: Sequence[Heads], cache: Cache, sinks: Value | None
    ) -> Attended:
        """`heads` are Q, K and V, or all three packed, and rotated unless the node does that."""
        b, step, dtype = self.b, self.step, self.step.plan.target.dtype
        query, *new = (x.by_token() for x in heads)
        buffers = cache.buffers
        if kernel.keys == "sliced":
            # A float copy of an int8 cache. The node sees the step rounded, as later steps will.
            live = (b("Slice", part, [0], self._total(kernel), [2]) for part in buffers)
            buffers = tuple(b.cast(x, dtype) for x in live)
            new = [b.cast(x, dtype) for x in new]
        elif not kernel.writes:
            width = self.group.kv_heads * self.group.head_dim
            new = [b("Slice", query, [0, 0], [0, width], [1, 2])] * 2
        # A branch works out its own counts, which then cost a step of one token nothing.
        own = step if kernel.single else step.here()
        counts = own.shared(Gqa, self.group).counts(kernel)
        rows, *present = self._node(kernel, [query, *new], buffers, counts, sinks)
        if kernel.shifts and kernel.counts_pads:  # the results of pads are not written
            rows = b("Where", b("Unsqueeze", own.is_real(), [2]), rows, b.const(0.0, dtype))
        return Attended(rows, present=tuple(present))

    @once
    def counts(self, kernel: GqaKernel) -> tuple[Value, Value | None]:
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
        counts: tuple[Value, Value | None],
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
            self._scalar(self._total(kernel)),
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
