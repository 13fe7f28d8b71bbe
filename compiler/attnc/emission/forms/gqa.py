"""The gqa form: contrib GroupQueryAttention in place, as a baseline for benchmarks."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from attnc.emission.forms.base import CacheForm, Context, Pair, Projections
from attnc.emission.gqa_nodes import GqaNodes
from attnc.emission.graph import Value
from attnc.emission.masks import Grid, Layout, build_mask
from attnc.emission.sharing import counting, once
from attnc.ir.attention import Layer
from attnc.lowering.schedule import GqaKernel, GroupPlan, Kernel


class Gqa(CacheForm):
    def __init__(self, context: Context, planned: GroupPlan) -> None:
        super().__init__(context, planned)
        self._present: dict[int, Pair] = {}
        self._gqa = GqaNodes(self.path, context, planned)

    def attend(self, layer: Layer, projections: Projections) -> Value:
        b, (one,), (several,) = self.b, self.schedule.decode, self.schedule.prefill
        if layer.lender is not None:
            assert isinstance(several, GqaKernel)
            reader = replace(several, writes=False, rotates=False, counts_pads=False)
            return self.as_rows(self._node(reader, projections, self._present[layer.lender])[0])
        axis = "ring" if self.planned.update == "ring" else "capacity"
        past = self.declare_past(layer, axis)
        if self.schedule.dispatch == "branch":
            then, otherwise = (
                b.body(kernel.name, partial(self._node, kernel, projections, past, in_branch=True))
                for kernel in (one, several)
            )
            single = self.step.is_single()
            rows, *present = b.several("If", 3, single, then_branch=then, else_branch=otherwise)
        else:
            rows, *present = self._node(several, projections, past)
        self._present[layer.index] = tuple(present)
        self.declare_present(layer, tuple(present), axis)
        return self.as_rows(rows)

    def _node(
        self, kernel: Kernel, given: Projections, cache: Pair, in_branch: bool = False
    ) -> list[Value]:
        assert isinstance(kernel, GqaKernel)
        operands = self._gqa.operands(kernel, given)
        if not kernel.writes:
            operands += self._gqa.no_keys(operands[0])
        b, step = self.b, self.step.in_branch() if in_branch else self.step
        counts, bias = self._gqa.counts(kernel, step), self._bias() if kernel.masked else None
        rows, *present = self._gqa(
            kernel, operands, cache, counts, self._total(), bias=bias, sinks=given.sinks
        )
        if kernel.shifts and kernel.counts_pads:  # the results of pads are not written
            real = b("Unsqueeze", step.is_real(), [2])
            rows = b("Where", real, rows, b.const(0.0, self.dtype))
        return [rows, *present]

    @once
    def _total(self) -> Value:
        return self.b("Shape", self.step.mask, start=1)

    @once
    def _bias(self) -> Value:
        b = self.b
        grid = Grid(self.step.positions(), b("Unsqueeze", counting(b, 0, self._total()), [0]))
        return build_mask(self.context.blocks, self.planned, grid, Layout(self.dtype, False)).value
