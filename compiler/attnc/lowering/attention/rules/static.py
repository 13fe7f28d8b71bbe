"""Rules for a static schedule, whose kernels may go by a step's shapes and not by its data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from attnc.backends.kernels import EFFICIENT, FLASH
from attnc.ir import masks
from attnc.lowering.attention.prediction import predict
from attnc.lowering.attention.schedule import GroupPlan, Kernel, When
from attnc.lowering.rules import Rule
from attnc.planning.decisions import Obstacle
from attnc.planning.request import Request

_SMALLEST_TILE = 32  # queries; the kernel works on this many at once
_FEW_QUERIES = 32
# Slicing reads the live keys, writes them and reads them again.
_SLICE_BELOW = Fraction(1, 3)


def _static(planned: GroupPlan) -> bool:
    return planned.schedule.static


def _external(planned: GroupPlan) -> bool:
    return planned.schedule.static and planned.form == "external"


def is_exact(planned: GroupPlan) -> bool:
    """Whether a ring holds just the keys that its last query reaches."""
    return planned.slots == planned.facts.kept + planned.facts.window


def _unusual(planned: GroupPlan) -> Iterator[Obstacle]:
    yield planned.group.scores, "the group gives its scores"
    yield planned.plain, "plain operators stand in for Attention"


def _flash(request: Request, planned: GroupPlan) -> bool:
    return (
        predict(request, planned, Kernel("", "Attention", masked=False), single=False).kernel
        == FLASH
    )


def _tile(request: Request, planned: GroupPlan) -> GroupPlan:
    tile = max(planned.facts.window // 2, _SMALLEST_TILE)
    return planned.changed("prefill", name="tiles", keys="tiles", tile=tile)


def _against_tiles(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    yield planned.group.scores, "the group gives its scores"
    unbounded = planned.update != "ring" and 2 * planned.facts.window > request.capacity
    yield unbounded, "the mask reaches back through most of the capacity"
    if any(isinstance(kind, masks.Runs) for kind in masks.blocks_of(planned.group.mask)):
        blocked, why = request.no_branches
        yield blocked, f"a tile must hold the step's longest block, and {why}"


def _against_causal(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    yield from _unusual(planned)
    yield planned.group.bias or not planned.facts.causal, "the mask is not plainly causal"


def _unfold(request: Request, planned: GroupPlan) -> GroupPlan:
    (kernel,), group = planned.schedule.prefill, planned.group
    # The memory-efficient kernel would copy K and V itself, but cannot past 65,535 keys.
    long = replace(kernel, name="long", folded=False, expanded=group.heads != group.kv_heads)
    if kernel.keys == "all":
        long = replace(long, keys="prefix")
    if not (request.may_branch and long.expanded and planned.form == "external"):
        return planned.scheduled(prefill=(long,))
    short = replace(long, name="short", folded=True, masked=True, expanded=False)
    return planned.scheduled(prefill=(replace(long, when=When(queries_above=_FEW_QUERIES)), short))


def _against_unfolding(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    yield from _unusual(planned)
    (kernel,) = planned.schedule.prefill
    yield kernel.tile, "each tile has a mask of the window's size"
    yield not kernel.masked and _flash(request, planned), "Flash reads K and V as they are"


def _unmask_decode(request: Request, planned: GroupPlan) -> GroupPlan:
    (masked,) = planned.schedule.decode
    folded = masked.folded and not _flash(request, planned)
    return planned.changed("decode", masked=False, folded=folded)


def _against_unmasked(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    facts = planned.facts
    yield from _unusual(planned)
    yield planned.group.bias, "the group has a bias"
    if planned.update != "ring":
        yield not facts.fills_all, "the mask hides some earlier keys"
        return
    yield not facts.fills_window, "the mask hides some keys within its window"
    alignment = request.backend.key_alignment
    yield not is_exact(planned), f"the ring is not exactly the window ({alignment}-aligned)"


def _on_few_blocks(request: Request, planned: GroupPlan, kernel: Kernel) -> bool:
    """Whether the memory-efficient kernel would run it, on a block for each head."""
    return predict(request, planned, kernel, single=True).kernel == EFFICIENT


def _use_products(request: Request, planned: GroupPlan) -> GroupPlan:
    def changed(kernel: Kernel) -> Kernel:
        return replace(kernel, unfused=True) if _on_few_blocks(request, planned, kernel) else kernel

    decode = tuple(map(changed, planned.schedule.decode))
    knows_length = request.may_branch and request.io == "genai"
    if knows_length and planned.update != "ring":
        # The products cover every slot that they are given, filled or not.
        when = When(length_below=_SLICE_BELOW)
        decode = (replace(decode[0], name="sliced", keys="prefix", when=when), *decode)
    long, *short = planned.schedule.prefill
    return planned.scheduled(decode=decode, prefill=(long, *map(changed, short)))


def _against_products(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    yield from _unusual(planned)
    few = any(_on_few_blocks(request, planned, kernel) for kernel in planned.schedule.decode)
    yield not few, "the kernel divides the keys among thread blocks itself"


def _slice_for_sinks(request: Request, planned: GroupPlan) -> GroupPlan:
    def sliced(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
        return tuple(replace(k, keys="prefix") if k.keys == "all" else k for k in kernels)

    # The last decode kernel is the one that would take a buffer in place.
    decode, prefill = planned.schedule.decode[-1:], planned.schedule.prefill
    return planned.scheduled(decode=sliced(decode), prefill=sliced(prefill))


def _against_by_token(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    yield planned.plain, "plain operators stand in for Attention"
    yield planned.sinks, "sinks widen each head"
    yield planned.uses("zero_empty_rows"), "a Where gives zeros to a query that sees no key"


def settle_phases(request: Request, planned: GroupPlan) -> GroupPlan:
    """Without branches, one node serves both phases if they have the same kernel."""
    one, several = planned.schedule.decode[0], planned.schedule.prefill[0]
    same = replace(one, name=several.name, single=False, products=several.products) == several
    return planned.scheduled(phased=not planned.group.scores and (request.may_branch or not same))


RULES: tuple[Rule[GroupPlan], ...] = (
    Rule(
        "window_tiles",
        "a long step goes in tiles, each over just the keys it can see",
        _tile,
        phase="prefill",
        match=_external,
        obstacles=_against_tiles,
    ),
    Rule(
        "causal_prefill",
        "several queries use `is_causal` and build no mask",
        lambda _, p: p.changed("prefill", masked=False, folded=False),
        phase="prefill",
        match=_external,
        obstacles=_against_causal,
        requires=("causal_nonpad",),
    ),
    Rule(
        "unfolded_prefill",
        "a long step copies the live K and V for each head, which takes less than a folded mask",
        _unfold,
        phase="prefill",
        match=_static,
        obstacles=_against_unfolding,
    ),
    Rule(
        "unmasked_decode",
        "every filled slot is visible to one query, so it needs no mask",
        _unmask_decode,
        phase="decode",
        match=_external,
        obstacles=_against_unmasked,
    ),
    Rule(
        "product_decode",
        "cuBLAS spreads one query over the device, where the fused kernel has a block a head",
        _use_products,
        phase="decode",
        match=_static,
        obstacles=_against_products,
        requires=("scores_raw",),
    ),
    Rule(
        "tiles_by_token",
        "tiles are gathered token by token, so the kernel transposes nothing",
        lambda _, p: p.changed("prefill", by_token=True),
        phase="prefill",
        match=lambda p: p.schedule.prefill[0].keys == "tiles",
        obstacles=_against_by_token,
    ),
    Rule(
        "live_sinks",
        "sinks need a copy of K and V, so only the filled part is copied",
        _slice_for_sinks,
        match=lambda p: p.schedule.static and p.sinks and p.update != "ring",
        obstacles=lambda request, p: [
            (p.group.scores, "the group gives its scores"),
            (request.io == "explicit", "no input's shape bounds the length"),
            (request.needs("graph_capture"), "under capture, the mask is as long as the buffer"),
        ],
    ),
)
