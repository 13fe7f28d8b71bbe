"""The maskless form: Attention(is_causal=1, nonpad_kv_seqlen) on TensorScatter caches."""

from __future__ import annotations

from attnc.emission.forms.base import CacheForm, Context, Projections
from attnc.emission.graph import Value
from attnc.ir.attention import Layer
from attnc.lowering.plan import GroupPlan


class Maskless(CacheForm):
    def __init__(self, context: Context, planned: GroupPlan) -> None:
        super().__init__(context, planned)
        self._readable: dict[int, tuple[Value, ...]] = {}

    def attend(self, layer: Layer, projections: Projections) -> Value:
        b, buffer, single = self.b, self.context.linear, projections.last_only
        (kernel,) = self.schedule.decode if single else self.schedule.prefill
        query, new = self.split_heads(projections)
        if layer.lender is None:
            past = self.declare_past(layer, buffer.axis)
            buffer.resemble(past[0])
            cache = self.write(buffer, past, new).present
            self.declare_present(layer, cache, buffer.axis)
            if kernel.keys == "sliced":
                cache = tuple(b("Slice", part, [0], buffer.furthest_end(), [2]) for part in cache)
            self._readable[layer.index] = cache
        cache = self._readable[layer.index if layer.lender is None else layer.lender]
        key, value = cache[0], cache[-1]  # a latent is both
        # The kernel puts the last query at nonpad - 1, so the count includes this step's pads.
        nonpad = self.step.length() if single else self.step.end()
        attended = self.emitter(kernel, single)(query, key, value, None, nonpad=nonpad, causal=True)
        return self.finish(layer, attended)
