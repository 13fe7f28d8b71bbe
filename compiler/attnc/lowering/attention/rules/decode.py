"""Rules for a step of one token on the host."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from attnc.lowering.attention.schedule import GroupPlan, When
from attnc.lowering.rules import Rule
from attnc.planning.decisions import Obstacle
from attnc.planning.request import Request

# A slice costs a copy, so from this share of the buffer on it is faster to read all of it in place.
# For buffers of 8192 slots the two cross near 5/8 on one thread, and near 1/2 on two.
_SLICE_BELOW = Fraction(9, 16)
_MOST_PASSES = 3  # over one KV head; more cost more than packing it once

# A KV head of more than this many numbers has left the core's cache by the next pass. Tiles of
# slots then read it in 0.7 of the time.
_CACHED_HEAD, _KEY_TILE = 1 << 19, 256


def _external(planned: GroupPlan) -> bool:
    return planned.form == "external" and not planned.schedule.static


def _no_slice(planned: GroupPlan) -> Obstacle:
    return not planned.uses("live_prefix"), "there is no slice to avoid"


def _read_in_place(request: Request, planned: GroupPlan) -> GroupPlan:
    (copying,) = planned.schedule.decode
    # MatMul repacks its second operand, which doubles the cost of reading a buffer from memory.
    in_place = replace(copying, name="decode_in_place", keys="all", products="keys_first")
    copying = replace(copying, when=When(live_below=_SLICE_BELOW))
    return planned.scheduled(decode=(copying, in_place), phased=True)


def _as_vectors(request: Request, planned: GroupPlan) -> GroupPlan:
    group, planned = planned.group, planned.changed("decode", products="vectors")
    if group.heads == group.kv_heads or (planned.slots or 0) * group.head_dim <= _CACHED_HEAD:
        return planned
    kernels = planned.schedule.decode
    return planned.scheduled(
        decode=tuple(replace(k, key_tile=_KEY_TILE) if k.keys == "all" else k for k in kernels)
    )


def _against_plain(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    group, dtype = planned.group, request.target.dtype
    yield group.scores, "the group gives its scores"
    yield request.no_branches
    unfolded = group.heads != group.kv_heads and not planned.schedule.decode[0].folded
    yield unfolded, "MatMul needs folded heads"
    yield dtype != "f32", f"the {request.backend.label} has no fast MatMul in {dtype}"


# Measured for a windowed layer, and no faster: the Attention operator, a packed Q·Kᵀ, split rows,
# products tiled to the core's cache, block-diagonal views of K, and a Scan or Gather for the copy.
# For many heads on one KV head: Vᵀ·Wᵀ, and tiles of keys.
RULES: tuple[Rule[GroupPlan], ...] = (
    Rule(
        "in_place_when_full",
        "a buffer that is mostly in use is read in place, not sliced",
        _read_in_place,
        phase="decode",
        match=_external,
        obstacles=lambda request, p: [_no_slice(p), request.no_branches],
    ),
    Rule(
        "plain_decode",
        "one query attends faster through MatMul and Softmax",
        lambda _, p: p.changed("decode", operator="MatMul").scheduled(phased=True),
        phase="decode",
        match=_external,
        obstacles=_against_plain,
    ),
    Rule(
        "vector_products",
        "each query head is a matrix-vector product, which repacks neither K nor V",
        _as_vectors,
        phase="decode",
        match=_external,
        obstacles=lambda _, p: [
            (not p.uses("plain_decode"), "it needs `plain_decode`"),
            (p.group.heads > _MOST_PASSES * p.group.kv_heads, "too many heads share a KV head"),
        ],
    ),
)
