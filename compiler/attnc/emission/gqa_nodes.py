"""Contrib GroupQueryAttention nodes, with the operands and counts that they take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from attnc.emission.forms.base import Context, Projections
from attnc.emission.graph import Value
from attnc.emission.sharing import Shared, once
from attnc.emission.step import Step
from attnc.lowering.schedule import GqaKernel, GroupPlan

# The default, spelt out. Only a release that can omit the present outputs knows the attribute, so
# an older one refuses the model, where it would crash.
_READ_ONLY = {"q_norm_epsilon": 1e-6}


class GqaNodes(Shared):
    def __init__(self, path: str, context: Context, planned: GroupPlan) -> None:
        super().__init__(context.step.b, path)
        self._step, self._rope, self._group = context.step, context.rope, planned.group
        self._dtype = context.step.plan.target.dtype

    def operands(self, kernel: GqaKernel, given: Projections) -> tuple[Value, ...]:
        """Q, then K and V if any, as [rows, size, width] and rotated unless the node does that.

        They stay packed in Q where they can.
        """
        b, group = self.b, self._group

        def by_token(rows: Value, heads: int, rotates: bool = False, last: bool = False) -> Value:
            width = heads * group.head_dim
            x = b("Reshape", rows, [-1, 1, width] if last else self._step.row_shape(width))
            return self._rope.rotate(x, group, heads, last) if rotates else x

        outside = bool(group.rope and not kernel.rotates)
        if given.packed and kernel.writes and not outside:
            return (by_token(given.query, group.heads + 2 * group.kv_heads),)
        given = self.unpacked(given)
        query = by_token(given.query, group.heads, outside, given.last_only)
        if not (given.key and given.value):
            return (query,)
        key = by_token(given.key, group.kv_heads, outside)
        return query, key, by_token(given.value, group.kv_heads)

    def unpacked(self, given: Projections) -> Projections:
        if not given.packed:
            return given
        group = self._group
        widths = [n * group.head_dim for n in (group.heads, group.kv_heads, group.kv_heads)]
        query, key, value = self.b.several("Split", 3, given.query, widths, axis=1)
        return replace(given, query=query, key=key, value=value, packed=False)

    def no_keys(self, query: Value) -> tuple[Value, Value]:
        """K and V for a node that adds nothing to the cache."""
        width = self._group.kv_heads * self._group.head_dim
        empty = self.b("Slice", query, [0, 0], [0, width], [1, 2])
        return empty, empty

    def counts(self, kernel: GqaKernel, step: Step) -> tuple[Value, Value | None]:
        """Each row's last position, and its new tokens if the kernel counts them."""
        if kernel.single:
            return self._start(), None
        # A branch works out its own, which then cost a step of one token nothing.
        return self._counts(kernel, step) if step.home else self._shared_counts(kernel)

    def __call__(
        self,
        kernel: GqaKernel,
        operands: Sequence[Value],
        cache: Sequence[Value],
        counts: tuple[Value, Value | None],
        total: Value,
        *,
        bias: Value | None = None,
        sinks: Value | None = None,
    ) -> list[Value]:
        """The result in the shape of Q, then the cache after the step unless it is read-only.

        `total` is one number on the host that no row's length exceeds.
        """
        b, group = self.b, self._group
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
            self._scalar(total),
            *(self._rope.whole_tables(rope) if rope else (None, None)),
            None,  # position_ids
            bias,
            sinks and b.cast(sinks, self._dtype),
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
    def _start(self) -> Value:
        # ORT warns at load about a Cast whose input and output are both read in a branch.
        return self.b.cast(self.b("Reshape", self._step.start, [-1]), "i32")

    @once
    def _shared_counts(self, kernel: GqaKernel) -> tuple[Value, Value | None]:
        return self._counts(kernel, self._step)

    def _counts(self, kernel: GqaKernel, step: Step) -> tuple[Value, Value | None]:
        b = self.b
        # The node leaves a pad's result as it finds it in memory, and a NaN there would spread. So
        # pads count as tokens, as they do in the standard graph, unless they would evict keys.
        new = b("Add", step.last_column(), 1) if kernel.shifts else step.on_device(step.size)
        end = b("Add", step.start, new)
        count = b.cast(b("Sub", end, step.start), "i32") if kernel.counts_pads else None
        return b.cast(b("Sub", end, 1), "i32"), count

    @once
    def _scalar(self, total: Value) -> Value:
        return self.b.cast(self.b("Squeeze", total), "i32")
