"""The internal form: Attention grows the cache from past to present."""

from __future__ import annotations

from attnc.emission.forms.base import CacheForm, Context, Projections
from attnc.emission.graph import Value
from attnc.emission.kernel import KernelEmitter
from attnc.emission.masks import Grid, Mask, build_mask
from attnc.emission.sharing import once
from attnc.ir.attention import Layer
from attnc.lowering.plan import GroupPlan


class Internal(CacheForm):
    def __init__(self, context: Context, planned: GroupPlan) -> None:
        super().__init__(context, planned)
        self._present: dict[int, tuple[Value, ...]] = {}

    def attend(self, layer: Layer, projections: Projections) -> Value:
        query, new = self.split_heads(projections)
        if layer.lender is not None:
            key, value = self._present[layer.lender]
            return self.finish(layer, self._attention(query, key, value, self._mask()))
        past = self.declare_past(layer, "past")
        attended = self._attention(query, new[0], new[1], self._mask(), past=past)
        self._present[layer.index] = attended.present
        self.declare_present(layer, attended.present, "total")
        return self.finish(layer, attended)

    @property
    def _attention(self) -> KernelEmitter:
        return self.emitter(self.schedule.prefill[0])

    @once
    def _mask(self) -> Mask:
        # Even a causal group needs a mask: the cache keeps a padded batch's pads, as holes.
        b, real = self.b, self.step.mask
        keys = b("Sub", b("CumSum", real, 1), 1)
        grid = Grid(self.step.positions(), keys, valid=b("Less", 0, real))
        return build_mask(self.context.blocks, self.planned, grid, self._attention.layout())
