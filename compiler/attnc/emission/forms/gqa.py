"""The gqa form: contrib GroupQueryAttention in place, as a baseline for benchmarks."""

from __future__ import annotations

from attnc.emission.forms.base import CacheForm, Context, Projections
from attnc.emission.graph import Value
from attnc.emission.masks import Grid, Layout, build_mask
from attnc.emission.sharing import counting, once
from attnc.ir.attention import Layer
from attnc.lowering.gqa import GqaKernel
from attnc.lowering.plan import GroupPlan

_UNUSED_INPUTS = 4  # from k_scale to k_norm_weight


class Gqa(CacheForm):
    def __init__(self, context: Context, planned: GroupPlan) -> None:
        super().__init__(context, planned)
        self._present: dict[int, tuple[Value, ...]] = {}
        (kernel,) = self.schedule.prefill
        assert isinstance(kernel, GqaKernel)
        self._kernel = kernel

    def attend(self, layer: Layer, projections: Projections) -> Value:
        b, group, facts = self.b, self.group, self.planned.facts
        short = self.planned.update == "ring"
        axis = "ring" if short else "capacity"
        owns = layer.lender is None
        past = (
            self.declare_past(layer, axis) if layer.lender is None else self._present[layer.lender]
        )
        rope = group.rope if owns and self._kernel.rotates else None
        result, *present = b.several(
            "GroupQueryAttention",
            3,
            *self._operands(projections, rotate=rope is None),
            *past,
            *self._lengths(),
            *(self.context.rope.whole_tables(rope) if rope else (None, None)),
            None,
            self._bias() if self._kernel.masked else None,
            projections.sinks and b.cast(projections.sinks, self.dtype),
            *(None,) * _UNUSED_INPUTS,
            self._real_tokens() if owns and self._kernel.counts_pads else None,
            domain="com.microsoft",
            num_heads=group.heads,
            kv_num_heads=group.kv_heads,
            scale=float(group.scale),
            softcap=float(group.softcap) if group.softcap else None,
            do_rotary=1 if rope else None,
            rotary_interleaved=1 if rope and rope.interleaved else None,
            local_window_size=self._kernel.window,
            sliding_window_cache=1 if short else None,
            causal=0 if facts.looks_ahead else None,
        )
        if owns:
            self._present[layer.index] = tuple(present)
            self.declare_present(layer, tuple(present), axis)
        return self.as_rows(result)

    def _operands(self, given: Projections, rotate: bool) -> tuple[Value | None, ...]:
        group = self.group
        if given.packed and not (rotate and group.rope):
            return self._by_row(given.query, group.heads + 2 * group.kv_heads), None, None

        if given.packed:
            widths = [n * group.head_dim for n in (group.heads, group.kv_heads, group.kv_heads)]
            query, key, value = self.b.several("Split", 3, given.query, widths, axis=1)
            given = Projections(query, key, value)

        def prepared(rows: Value, heads: int) -> Value:
            x = self._by_row(rows, heads)
            return self.context.rope.rotate(x, group, heads) if rotate else x

        query = prepared(given.query, group.heads)
        if given.key and given.value:
            key = prepared(given.key, group.kv_heads)
            return query, key, self._by_row(given.value, group.kv_heads)
        nothing = self.b("Slice", query, [0, 0], [0, group.kv_heads * group.head_dim], [1, 2])
        return query, nothing, nothing

    def _by_row(self, rows: Value, heads: int) -> Value:
        return self.b("Reshape", rows, self._row_shape(heads))

    @once
    def _row_shape(self, heads: int) -> Value:
        width = heads * self.group.head_dim
        return self.b("Concat", self.b("Shape", self.step.ids), [width], axis=0)

    @once
    def _total(self) -> Value:
        return self.b("Shape", self.step.mask, start=1)

    @once
    def _lengths(self) -> tuple[Value, Value]:
        b = self.b
        return b.cast(self.step.last_position(), "i32"), b.cast(b("Squeeze", self._total()), "i32")

    @once
    def _real_tokens(self) -> Value:
        return self.b.cast(self.b("Add", self.step.last_column(), 1), "i32")

    @once
    def _bias(self) -> Value:
        b = self.b
        grid = Grid(self.step.positions(), b("Unsqueeze", counting(b, 0, self._total()), [0]))
        return build_mask(self.context.blocks, self.planned, grid, Layout(self.dtype, False)).value
