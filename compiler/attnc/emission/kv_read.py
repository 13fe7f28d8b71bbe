"""How some queries read a fixed buffer."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.emission.blocks import BlockIds
from attnc.emission.buffers import Bounds, View
from attnc.emission.graph import Value
from attnc.emission.kernel import Attended, KernelEmitter
from attnc.emission.masks import Mask, build_mask


@dataclass(frozen=True)
class KVRead:
    """With no mask, a query sees every key below `nonpad` that is not ahead of it."""

    mask: Mask | None
    nonpad: Value
    bounds: Bounds | None

    @staticmethod
    def of(view: View, kernel: KernelEmitter, blocks: BlockIds, shared: bool = True) -> KVRead:
        mask = build_mask(blocks, kernel.planned, view.grid, kernel.layout(shared))
        return KVRead(mask, view.nonpad, view.bounds)

    def attend(self, kernel: KernelEmitter, query: Value, cache: tuple[Value, ...]) -> Attended:
        if self.bounds:
            cache = tuple(kernel.b("Slice", part, *self.bounds, [2]) for part in cache)
        key, value = cache[0], cache[-1]  # a latent is both
        causal = self.mask is None and not kernel.single
        return kernel(query, key, value, self.mask, nonpad=self.nonpad, causal=causal)
