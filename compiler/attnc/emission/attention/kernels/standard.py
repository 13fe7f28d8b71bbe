"""One attention computation: the Attention operator, or plain operators that equal it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from attnc.emission.attention.kernels.key_tiles import KeyTiles
from attnc.emission.attention.kernels.products import Products
from attnc.emission.attention.masks import Mask
from attnc.emission.attention.sinks import Sinks
from attnc.emission.graph import Builder, Value
from attnc.ir.attention import Group
from attnc.lowering.attention.schedule import SINK_CHANNELS, Kernel
from attnc.options import SCORES, DType


@dataclass(frozen=True)
class Attended:
    """`result` holds [rows, queries, heads, head_dim] in that order, whatever its shape."""

    result: Value
    scores: Value | None = None
    present: tuple[Value, ...] = ()


@dataclass(frozen=True)
class KernelEmitter:
    """Q, K and V are [rows, heads, length, head_dim], or by token [rows, length, heads, head_dim].

    Tiles are expanded as they are gathered, and by token folded too.
    """

    b: Builder
    group: Group
    dtype: DType
    kernel: Kernel
    sinks: Sinks | None = None
    transposes: bool = True  # or else the result stays in the order of Q
    key_tiles: KeyTiles | None = None

    def __call__(
        self,
        query: Value,
        key: Value,
        value: Value,
        mask: Mask | None,
        *,
        nonpad: Value | None = None,
        past: tuple[Value, ...] = (),
        causal: bool = False,
    ) -> Attended:
        b, group = self.b, self.group
        present: tuple[Value, ...] = ()
        if self.kernel.by_token:
            of_query, of_keys = ([0, 0, count * group.head_dim] for count in self._heads().values())
            query = b("Reshape", query, of_query)
            key, value = (b("Reshape", x, of_keys) for x in (key, value))
        if self.kernel.expanded and self.kernel.keys != "tiles":
            key, value = map(self._for_each_head, (key, value))
        if self.kernel.operator == "MatMul":
            assert mask, "plain operators have no rule of their own"
            sinks = self.sinks.each(query) if self.sinks else None
            query, key, value = map(self._widen, (self._fold(query, group.head_dim), key, value))
            products = Products(b, group, self.kernel, self.key_tiles)
            result, scores = products(query, key, value, mask, sinks)
            result = result if self.dtype == "f32" else b.cast(result, self.dtype)
        elif self.sinks:
            result, scores = (
                self._with_sinks(self.sinks, query, key, value, mask, nonpad, causal),
                None,
            )
        else:
            query = self._fold(query, group.head_dim)
            result, scores, present = self._operator(query, key, value, mask, nonpad, past, causal)
        if scores and self.kernel.folded:
            shape = b("Concat", [0, group.heads, -1], b("Shape", scores, start=3), axis=0)
            scores = b("Reshape", scores, shape)
        if self.transposes:
            if self.kernel.folded:
                result = b("Reshape", result, [0, group.heads, -1, group.head_dim])
            result = b("Transpose", result, perm=[0, 2, 1, 3])
        return Attended(result, scores, present)

    def _heads(self) -> dict[str, Any]:
        """As the operator sees them."""
        group, kernel = self.group, self.kernel
        return {
            "q_num_heads": group.kv_heads if kernel.folded else group.heads,
            "kv_num_heads": group.heads if kernel.expanded else group.kv_heads,
        }

    def _fold(self, query: Value, width: int) -> Value:
        shape = [0, self.group.kv_heads, -1, width]
        return (
            self.b("Reshape", query, shape)
            if self.kernel.folded and not self.kernel.by_token
            else query
        )

    def _with_sinks(
        self,
        sinks: Sinks,
        query: Value,
        key: Value,
        value: Value,
        mask: Mask | None,
        nonpad: Value | None,
        causal: bool,
    ) -> Value:
        b, size, masked = self.b, self.group.head_dim, mask is not None
        query = self._fold(sinks.query(query, self.dtype), size + SINK_CHANNELS)
        key, value = sinks.cache(key, value, self.dtype, masked)
        mask = mask and replace(mask, value=sinks.mask(mask.value, mask.layout.element))
        nonpad = nonpad and b("Add", nonpad, sinks.keys(masked))
        result, _, _ = self._operator(query, key, value, mask, nonpad, (), causal)
        return b("Slice", result, [0], [size], [3])

    def _operator(
        self,
        query: Value,
        key: Value,
        value: Value,
        mask: Mask | None,
        nonpad: Value | None,
        past: tuple[Value, ...],
        causal: bool,
    ) -> tuple[Value, Value | None, tuple[Value, ...]]:
        b, group = self.b, self.group
        result, *rest = b.several(
            "Attention",
            4 if group.scores or self.kernel.unfused else 3 if past else 1,
            query,
            key,
            value,
            mask.value if mask else None,
            *(past or (None, None)),
            # The kernel would write the lowest float, not -inf, over the scores that it hides.
            None if group.scores else nonpad,
            skip=() if past else (1, 2),
            is_causal=1 if causal else None,
            scale=float(group.scale),
            softcap=float(group.softcap) if group.softcap else None,
            qk_matmul_output_mode=SCORES.index(group.scores) if group.scores else None,
            **(self._heads() if self.kernel.by_token else {}),
        )
        scores = self._widen(rest.pop()) if group.scores else None
        if mask and mask.seen and self.kernel.zeroes_empty_rows:
            result = b("Where", mask.seen, result, b.const(0.0, self.dtype))
        return result, scores, tuple(rest[:2]) if past else ()

    def _for_each_head(self, x: Value) -> Value:
        b, group = self.b, self.group
        copies = b("Expand", b("Unsqueeze", x, [2]), [group.heads // group.kv_heads, 1, 1])
        return b("Reshape", copies, [0, group.heads, -1, group.head_dim])

    def _widen(self, x: Value) -> Value:
        return x if self.dtype == "f32" else self.b.cast(x, "f32")
