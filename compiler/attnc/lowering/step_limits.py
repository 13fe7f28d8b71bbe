"""The largest step that stays within ONNX Runtime's size caps and its kernels' 32-bit offsets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from attnc.ir import masks
from attnc.lowering.attention.schedule import SINK_CHANNELS, GroupPlan, Kernel
from attnc.lowering.program import LoweredModel
from attnc.options import DTYPE_BYTES
from attnc.planning.request import Request

_LARGEST_OFFSET = 2**31 - 1  # elements
_LARGEST_COPY = 2**32  # bytes, for Tile and Expand


@dataclass(frozen=True)
class StepLimits:
    """Bounds on a step of several tokens, for its whole batch. None is no bound.

    `tokens` bounds batch * step, `keys` batch * length, and `pairs` batch * step * length.
    `mask_elements` bounds one mask, for tiles whose size is known only when the step runs.
    """

    tokens: int | None
    keys: int | None
    pairs: int | None
    mask_elements: int

    def longest(self, capacity: int) -> int:
        """The longest first prompt of one sequence."""
        square = math.isqrt(self.pairs) if self.pairs else None
        return min(filter(None, (capacity, self.tokens, self.keys, square)))

    def described(self, capacity: int) -> Iterator[str]:
        bounds = {
            "batch x step": self.tokens,
            "batch x length": self.keys,
            "batch x step x length": self.pairs,
        }
        if stated := [f"{name} at most {bound:,}" for name, bound in bounds.items() if bound]:
            yield (
                f"The longest prompt in one step is {self.longest(capacity):,} tokens. A step of "
                f"several tokens needs {', and '.join(stated)}; a larger one is an error."
            )


def step_limits(request: Request, lowered: LoweredModel) -> StepLimits:
    elements = min(_LARGEST_OFFSET, _LARGEST_COPY // DTYPE_BYTES[request.target.dtype])
    longs = [(g, g.schedule.prefill[0]) for g in lowered.groups]
    whole = [(g, k) for g, k in longs if not k.tile and k.keys != "tiles"]
    # A ring's step in one tile has a mask of the step's length squared, and a little more.
    tokens = [
        math.isqrt(elements // mask_rows(g, k)) - g.slots
        for g, k in longs
        if k.keys == "tiles" and not k.tile
    ]
    if not request.backend.offsets_in_32_bits:
        # Only the Tile of a folded mask has a cap.
        rows = [mask_rows(g, k) for g, k in whole if k.masked and k.folded]
        pairs = _LARGEST_COPY // 4 // max(rows) if rows else None
        return StepLimits(min(tokens, default=None), None, pairs, elements)
    tokens += [
        elements // (pair_elements(g, k) * _tile_keys(g, k))
        for g, k in longs
        if k.keys == "tiles" and k.tile
    ]
    rows = [pair_elements(g, k) for g, k in whole if k.masked]
    heads = [_copied_width(g, k) for g, k in whole]
    return StepLimits(
        tokens=min([_LARGEST_OFFSET // max(_widths(lowered)), *tokens]),
        keys=elements // max(heads) if heads else None,
        pairs=elements // max(rows) if rows else None,
        mask_elements=elements,
    )


def _tile_keys(planned: GroupPlan, kernel: Kernel) -> int:
    """With room for blocks as long as a tile, and for the last tile's unused queries."""
    return planned.facts.kept + planned.facts.window + 3 * (kernel.tile or 0)


def mask_rows(planned: GroupPlan, kernel: Kernel) -> int:
    """How many elements a mask has for each pair of a query and a key."""
    group = planned.group
    if masks.varies_by_head(group.mask, group.bias):
        return group.heads
    return group.heads // group.kv_heads if kernel.folded else 1


def pair_elements(planned: GroupPlan, kernel: Kernel) -> int:
    """The same for the mask or, where they are a tensor of the graph, the scores."""
    has_scores = kernel.operator == "MatMul" or planned.group.scores
    return planned.group.heads if has_scores else mask_rows(planned, kernel)


def _copied_width(planned: GroupPlan, kernel: Kernel) -> int:
    group = planned.group
    width = group.head_dim + (SINK_CHANNELS if planned.sinks else 0)
    return (group.heads if kernel.expanded else group.kv_heads) * width


def _widths(lowered: LoweredModel) -> Iterator[int]:
    """The numbers that a token has in each of a step's tensors."""
    for tensor in lowered.model.decoder.tensors:
        if not lowered.instructions[tensor].last_only:
            product = lowered.storage.products.get(tensor)
            yield sum(member.width for member in product.members) if product else tensor.width
    # A tile has at most four keys for each query.
    yield from (4 * g.group.kv_heads * g.group.head_dim for g in lowered.groups)
