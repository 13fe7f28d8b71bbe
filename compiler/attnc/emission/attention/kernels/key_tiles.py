"""One query's matrix-vector products, a tile of slots at a time.

MatMul works through its batch in order. With the tiles before the query heads in that order, all
heads but the first find a tile in the core's cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from attnc.emission.graph import Builder, Value
from attnc.emission.step import Step

_SWAP = [0, 1, 3, 2, 4, 5]  # the tiles and the query heads of a KV head


@dataclass(frozen=True)
class KeyTiles:
    """The shapes that cut K or V, and the softmax's weights, into tiles."""

    b: Builder
    of_cache: Value
    of_weights: Value

    @staticmethod
    def of(step: Step, slots: Value, tile: int, head_dim: int) -> KeyTiles:
        """A buffer that tiles do not divide is one tile."""
        b = step.b
        with b.scope("/key_tiles"):
            size = b("Where", b("Equal", b("Mod", slots, tile), 0), [tile], slots)
            of_cache = b("Concat", [0, 0, -1, 1], size, [head_dim], axis=0)
            return KeyTiles(b, of_cache, b("Concat", [0, 0, 0, -1], size, [1], axis=0))

    def scores(self, query: Value, key: Value) -> Value:
        b = self.b
        tiles = b("MatMul", b("Reshape", key, self.of_cache), b("Unsqueeze", query, [2, 5]))
        return b("Reshape", b("Transpose", tiles, perm=_SWAP), [0, 0, 0, -1])

    def mix(self, weights: Value, value: Value) -> Value:
        b = self.b
        flipped = b("Transpose", b("Reshape", value, self.of_cache), perm=[0, 1, 2, 3, 5, 4])
        vectors = b("Transpose", b("Reshape", weights, self.of_weights), perm=_SWAP)
        return b("ReduceSum", b("MatMul", flipped, vectors), [2], keepdims=0)
