"""Plain operators in f32 that equal the Attention operator."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.emission.attention.kernels.key_tiles import KeyTiles
from attnc.emission.attention.masks import Mask
from attnc.emission.graph import Builder, Value
from attnc.ir.attention import Group
from attnc.lowering.attention.schedule import Kernel
from attnc.options import SCORES


@dataclass(frozen=True)
class Products:
    b: Builder
    group: Group
    kernel: Kernel
    key_tiles: KeyTiles | None

    def __call__(
        self, query: Value, key: Value, value: Value, mask: Mask, sinks: Value | None
    ) -> tuple[Value, Value | None]:
        """The result, and any scores that the group gives. `sinks` has a logit for each query."""
        b, group = self.b, self.group
        if group.scale != 1:
            query = b("Mul", query, b.const(float(group.scale), "f32"))
        capped = raw = self._scores(query, key)
        if group.softcap:
            cap = b.const(float(group.softcap), "f32")
            capped = b("Mul", b("Tanh", b("Div", raw, cap)), cap)
        masked = b("Add", capped, mask.value)
        if sinks:
            column = b("Reshape", sinks, b("Concat", b("Shape", masked, end=3), [1], axis=0))
            joined = b("Concat", masked, column, axis=3)
            weights = b("Slice", b("Softmax", joined, axis=-1), [0], [-1], [3])
        else:
            weights = b("Softmax", masked, axis=-1)
        if mask.seen:
            weights = b("Where", mask.seen, weights, b.const(0.0, "f32"))
        stages = dict(zip(SCORES, (raw, capped, masked, weights), strict=True))
        return self._mix(weights, value), stages[group.scores] if group.scores else None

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

    def _flip(self, x: Value) -> Value:
        return self.b("Transpose", x, perm=[0, 1, 3, 2])
