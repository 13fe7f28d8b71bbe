"""An int8 cache: the scales around attention, and the rounding on the way in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from attnc.emission.attention.heads import Projections
from attnc.emission.graph import Builder, Value
from attnc.ir.attention import Layer
from attnc.lowering.plan import Plan
from attnc.options import DType

_Heads = Sequence[Sequence[float]]


class Scaling:
    """One layer's factors. They are ones in a plan with no scales, as for `--no-weights`."""

    def __init__(self, b: Builder, plan: Plan, layer: Layer) -> None:
        group = layer.group
        self._b, self._dtype = b, plan.target.dtype
        self._sharing = group.heads // group.kv_heads
        ones = [[1.0] * group.head_dim] * group.kv_heads
        owner = layer.index if layer.lender is None else layer.lender
        self._key, self._value = plan.cache_scales.get(owner, (ones, ones))

    def inputs(self, given: Projections) -> Projections:
        of_query = self._by_query_head(self._key)
        of_key, of_value = ([1 / x for head in s for x in head] for s in (self._key, self._value))
        factors = of_query + of_key + of_value if given.packed else of_query
        return replace(
            given,
            query=self._times(given.query, factors),
            key=given.key and self._times(given.key, of_key),
            value=given.value and self._times(given.value, of_value),
        )

    def result(self, rows: Value) -> Value:
        return self._times(rows, self._by_query_head(self._value))

    def _by_query_head(self, scales: _Heads) -> list[float]:
        return [x for head in scales for x in [*head] * self._sharing]

    def _times(self, rows: Value, factors: list[float]) -> Value:
        return self._b("Mul", rows, self._b.const(factors, self._dtype), name="cache_scales")


def rounded(b: Builder, rows: Value, dtype: DType) -> Value:
    """Scaled keys or values as int8, saturating."""
    # From f16, the CPU kernel truncates before ORT 1.30. There is none from bf16.
    rows = rows if dtype == "f32" else b.cast(rows, "f32")
    return b("QuantizeLinear", rows, b.const(1.0, "f32"), b.const(0, "int8"))
