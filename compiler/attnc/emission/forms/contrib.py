"""A standard fixed buffer, with GroupQueryAttention in the phases that the plan gives to it.

An If on the step's length holds the write as well as the read. ORT hands a branch the buffers that
the If's outputs are bound to, so both branches write in place.
"""

from __future__ import annotations

from attnc.emission.buffers import Buffer
from attnc.emission.forms.base import CacheForm, Context, FixedForm, Pair, Projections, Written
from attnc.emission.gqa_nodes import GqaNodes
from attnc.emission.graph import Value
from attnc.emission.masks import Layout, build_mask
from attnc.emission.sharing import nothing, once
from attnc.emission.step import Step
from attnc.ir.attention import Layer
from attnc.lowering.schedule import GqaKernel, GroupPlan


class Contrib(CacheForm):
    def __init__(self, context: Context, planned: GroupPlan, standard: FixedForm) -> None:
        super().__init__(context, planned)
        assert planned.schedule.contrib
        self._kernels, self._standard = planned.schedule.contrib, standard
        self._gqa = GqaNodes(self.path, context, planned)
        self._is_ring = standard.is_ring
        self._buffer: Buffer = context.ring if self._is_ring else context.linear

    def attend(self, layer: Layer, projections: Projections) -> Value:
        b, kernels, standard = self.b, self._kernels, self._standard
        owns = layer.lender is None
        one = (kernels.decode if owns else None) or kernels.reader
        several = kernels.prefill if owns and not projections.last_only else None
        if one is None or (one != several and self.schedule.dispatch != "branch"):
            return standard(layer, projections)
        before = standard.open(layer)
        self._buffer.resemble(before.buffers[0])
        if projections.last_only and not owns:
            return self.as_rows(self._read(one, projections, before.buffers)[0])
        lends = standard.lends_tables(layer)

        def one_token() -> list[Value]:
            if one.writes:
                return self._write(one, self.step, projections, before.buffers)
            results = self._read(one, projections, before.buffers)
            return [*results, *(nothing(b, self.stored) for _ in before.buffers if lends)]

        def several_tokens() -> list[Value]:
            if several and several.writes:
                return self._write(several, self.step.in_branch(), projections, before.buffers)
            if several:
                return self._widened(several, projections, before.buffers)
            standard.take_sinks(projections)
            rows, written = standard.several(self._gqa.unpacked(projections), before)
            return [rows, *written.buffers, *(written.tables if lends else ())]

        if one == several:
            rows, *rest = one_token()
        else:
            then, otherwise = b.body("decode", one_token), b.body("prefill", several_tokens)
            count, single = len(then.outputs), self.step.is_single()
            rows, *rest = b.several("If", count, single, then_branch=then, else_branch=otherwise)
        standard.close(layer, Written(tuple(rest[:2]), tuple(rest[2:])))
        return self.as_rows(rows)  # as a branch's output, the Reshape would be a copy

    def _write(self, kernel: GqaKernel, step: Step, given: Projections, past: Pair) -> list[Value]:
        operands, counts = self._gqa.operands(kernel, given), self._gqa.counts(kernel, step)
        return self._gqa(kernel, operands, past, counts, self._total(), sinks=given.sinks)

    def _read(self, kernel: GqaKernel, given: Projections, cache: Pair) -> list[Value]:
        """One query for each row. A layer that owns its cache first writes its one token."""
        b = self.b
        query, *new = self._gqa.operands(kernel, given)
        by_head = (b("Reshape", rows, [0, -1, 1, self.group.head_dim]) for rows in new)
        present = self._scattered(cache, self.as_stored(tuple(by_head)))
        rows, *_ = self._gqa(
            kernel,
            (query, *self._gqa.no_keys(query)),
            present or cache,
            (self._last_slot(), None),
            self._buffer.slots() if kernel.masked else self._total(),
            bias=self._bias() if kernel.masked else None,
            sinks=given.sinks,
        )
        return [rows, *present]

    def _widened(self, kernel: GqaKernel, given: Projections, past: Pair) -> list[Value]:
        """Writes an int8 cache, and attends over a float copy of its live part."""
        b, total = self.b, self._total()
        query, *new = self._gqa.operands(kernel, given)
        stored = self.as_stored(tuple(new))
        by_token = (b("Reshape", rows, [0, 0, -1, self.group.head_dim]) for rows in stored)
        by_head = (b("Transpose", rows, perm=[0, 2, 1, 3]) for rows in by_token)
        present = self._scattered(past, tuple(by_head))
        live = [b.cast(b("Slice", part, [0], total, [2]), self.dtype) for part in present]
        # The node appends the step again, and must see it rounded, as later steps will.
        operands = query, *(b.cast(rows, self.dtype) for rows in stored)
        counts = self._gqa.counts(kernel, self.step.in_branch())
        rows, *_ = self._gqa(kernel, operands, live, counts, total, sinks=given.sinks)
        return [rows, *present]

    def _scattered(self, past: Pair, new: Pair) -> Pair:
        mode = "circular" if self._is_ring else None
        return tuple(
            self.b("TensorScatter", old, rows, self.step.start, axis=2, mode=mode)
            for old, rows in zip(past, new, strict=False)
        )

    @once
    def _total(self) -> Value:
        b, step = self.b, self.step
        if not step.separate_device:
            # Beyond the buffer, this makes the node's present a shape that ORT refuses.
            return self.context.linear.furthest_end()
        # The padding of earlier steps can make the mask longer than the buffer.
        bounds = filter(None, (self._buffer.slots(), step.most_keys()))
        return b("Min", *bounds, [step.plan.capacity])

    @once
    def _last_slot(self) -> Value:
        """The last that holds a token. A wrapped ring is out of order, which softmax ignores."""
        filled = self.context.ring.filled() if self._is_ring else self.step.length()
        return self.b.cast(self.b("Sub", filled, 1), "i32")

    @once
    def _bias(self) -> Value:
        grid, layout = self._buffer.last_view(None).grid, Layout(self.dtype, folded=False)
        return build_mask(self.context.blocks, self.planned, grid, layout).value
