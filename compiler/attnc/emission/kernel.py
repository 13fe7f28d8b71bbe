"""One attention computation: the Attention operator, or plain operators that equal it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from attnc.emission.graph import Builder, Value
from attnc.emission.key_tiles import KeyTiles
from attnc.emission.masks import Layout, Mask
from attnc.emission.sinks import Sinks
from attnc.lowering.schedule import SINK_CHANNELS, GroupPlan, Kernel
from attnc.options import SCORES, DType


@dataclass(frozen=True)
class Attended:
    """`result` holds [rows, queries, heads, head_dim] in that order, whatever its shape."""

    result: Value
    scores: Value | None = None
    present: tuple[Value, ...] = ()


@dataclass(frozen=True)
class KernelEmitter:
    """Q, K and V are [rows, heads, length, head_dim]. With `single`, a row has one query."""

    b: Builder
    planned: GroupPlan = field(compare=False)
    dtype: DType
    kernel: Kernel
    single: bool = False
    sinks: Sinks | None = field(default=None, compare=False)
    transposes: bool = True  # or else the result of several queries stays in the order of Q
    key_tiles: KeyTiles | None = field(default=None, compare=False)

    @property
    def plain(self) -> bool:
        return self.kernel.operator == "MatMul"

    @property
    def folded(self) -> bool:
        return self.kernel.folded

    def layout(self, shared: bool = True) -> Layout:
        """A shared mask is additive, which spares every node that reads it a conversion."""
        if self.plain:
            return Layout("f32", self.folded, broadcasts=self.single)
        return Layout(self.dtype if shared or self.planned.group.bias else "bool", self.folded)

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
        b, group = self.b, self.planned.group
        present: tuple[Value, ...] = ()
        if self.planned.int8:
            key, value = b.cast(key, self.dtype), b.cast(value, self.dtype)
        if past and (self.plain or self.sinks or self.planned.uses("concat_past")):
            key, value = present = tuple(
                b("Concat", old, new, axis=2) for old, new in zip(past, (key, value), strict=True)
            )
            past = ()
        if self.kernel.expanded:
            key, value = map(self._for_each_head, (key, value))
        if self.plain:
            assert mask, "plain operators have no rule of their own"
            result, scores = self._plain(query, key, value, mask)
        elif self.sinks:
            result, scores = (
                self._with_sinks(self.sinks, query, key, value, mask, nonpad, causal),
                None,
            )
        else:
            query = self._fold(query, group.head_dim)
            result, scores, grown = self._operator(query, key, value, mask, nonpad, past, causal)
            present = present or grown
        if scores and self.folded:
            shape = b("Concat", [0, group.heads, -1], b("Shape", scores, start=3), axis=0)
            scores = b("Reshape", scores, shape)
        if self.transposes and not self.single:
            if self.folded:
                result = b("Reshape", result, [0, group.heads, -1, group.head_dim])
            result = b("Transpose", result, perm=[0, 2, 1, 3])
        return Attended(result, scores, present)

    def _fold(self, query: Value, width: int) -> Value:
        shape = [0, self.planned.group.kv_heads, -1, width]
        return self.b("Reshape", query, shape) if self.folded else query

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
        b, size, masked = self.b, self.planned.group.head_dim, mask is not None
        query = self._fold(sinks.query(query, self.dtype), size + SINK_CHANNELS)
        key, value = sinks.cache(key, value, self.dtype, masked)
        mask = mask and replace(mask, value=sinks.mask(mask.value, mask.element))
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
        b, group = self.b, self.planned.group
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
        )
        scores = self._widen(rest.pop()) if group.scores else None
        if mask and mask.seen and self.planned.uses("zero_empty_rows"):
            result = b("Where", mask.seen, result, b.const(0.0, self.dtype))
        return result, scores, tuple(rest[:2]) if past else ()

    def _plain(
        self, query: Value, key: Value, value: Value, mask: Mask
    ) -> tuple[Value, Value | None]:
        b, group = self.b, self.planned.group
        unfolded = query
        query, key = self._widen(self._fold(query, group.head_dim)), self._widen(key)
        if group.scale != 1:
            query = b("Mul", query, b.const(float(group.scale), "f32"))
        capped = raw = self._scores(query, key)
        if group.softcap:
            cap = b.const(float(group.softcap), "f32")
            capped = b("Mul", b("Tanh", b("Div", raw, cap)), cap)
        masked = b("Add", capped, mask.value)
        if self.sinks:
            joined = b("Concat", masked, self.sinks.column(unfolded, masked), axis=3)
            weights = b("Slice", b("Softmax", joined, axis=-1), [0], [-1], [3])
        else:
            weights = b("Softmax", masked, axis=-1)
        if mask.seen:
            weights = b("Where", mask.seen, weights, b.const(0.0, "f32"))
        result = self._mix(weights, self._widen(value))
        stages = dict(zip(SCORES, (raw, capped, masked, weights), strict=True))
        scores = stages[group.scores] if group.scores else None
        return result if self.dtype == "f32" else b.cast(result, self.dtype), scores

    def _scores(self, query: Value, key: Value) -> Value:
        b = self.b
        if self.key_tiles:
            return self.key_tiles.scores(query, key)
        if self.kernel.products == "vectors":
            return b("Squeeze", self._times_vectors(b("Unsqueeze", key, [2]), query), [4])
        if self.kernel.products == "keys_first":
            return self._flip(b("MatMul", key, self._flip(query)))
        return b("MatMul", query, self._flip(key))

    def _mix(self, weights: Value, value: Value) -> Value:
        b = self.b
        if self.key_tiles:
            return self.key_tiles.mix(weights, value)
        if self.kernel.products != "vectors":
            return b("MatMul", weights, value)
        flipped = b("Transpose", b("Unsqueeze", value, [2]), perm=[0, 1, 2, 4, 3])
        return self._times_vectors(flipped, weights)

    def _times_vectors(self, matrices: Value, vectors: Value) -> Value:
        """The vectors are the second operand, or ORT would join them into one packed product."""
        return self.b("MatMul", matrices, self.b("Unsqueeze", vectors, [4]))

    def _for_each_head(self, x: Value) -> Value:
        b, group = self.b, self.planned.group
        copies = b("Expand", b("Unsqueeze", x, [2]), [group.heads // group.kv_heads, 1, 1])
        return b("Reshape", copies, [0, group.heads, -1, group.head_dim])

    def _flip(self, x: Value) -> Value:
        return self.b("Transpose", x, perm=[0, 1, 3, 2])

    def _widen(self, x: Value) -> Value:
        return x if self.dtype == "f32" else self.b.cast(x, "f32")
