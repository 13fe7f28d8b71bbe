"""The settings of a contrib GroupQueryAttention node."""

from __future__ import annotations

from dataclasses import dataclass

from attnc.lowering.schedule import Kernel
from attnc.planning.caches import CachePlan
from attnc.planning.forms import gqa_takes_bias
from attnc.planning.request import Request

_FUSED_ROPE_MULTIPLE = 16  # of the head's size, and of its rotated part


@dataclass(frozen=True)
class GqaKernel(Kernel):
    """A layer that owns its cache `rotates` in the node, and `counts_pads` in each row's step."""

    window: int | None = None
    rotates: bool = False
    counts_pads: bool = False


def gqa_kernel(request: Request, cache: CachePlan) -> GqaKernel:
    group, facts = cache.group, cache.facts
    biased = gqa_takes_bias(group, facts)
    windowed = cache.update == "ring" or (not biased and facts.reach < request.capacity)
    sizes = (group.head_dim, 2 * len(group.rope.frequencies)) if group.rope else ()
    untried = biased and not request.backend.gqa_counts_pads_with_bias
    return GqaKernel(
        "gqa",
        "GroupQueryAttention",
        masked=biased,
        window=facts.reach if windowed else None,
        rotates=bool(sizes) and not any(size % _FUSED_ROPE_MULTIPLE for size in sizes),
        counts_pads=request.target.supports("gqa_padded_steps")
        and not (facts.looks_ahead or untried),
    )
