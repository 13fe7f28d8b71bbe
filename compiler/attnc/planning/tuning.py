"""The optimisations. Each is a named decision with a reason, and `--without` switches it off."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from attnc.diagnostics import did_you_mean, error
from attnc.ir import masks
from attnc.ir.attention import Group
from attnc.ir.proofs import MaskFacts
from attnc.options import Form
from attnc.planning.forms import gqa_takes_bias
from attnc.planning.kernels import reaches_fused_unfolded
from attnc.planning.plan import Decision
from attnc.planning.request import Request, aligned
from attnc.targets.kernels import KEY_ALIGNMENT

TILE = 128  # queries
_MOST_PASSES = 3  # over one KV head; more cost more than packing it once

_BENEFITS = {
    "fused_projections": "linears that share an input are one product, where that saves work",
    "fused_residuals": "a product adds its residual itself",
    "no_memory_pattern": "shapes change on every step, so ORT is told not to plan memory for each",
    "last_query": "layers after the last cache write attend for the last token only",
    "ring": "the mask reaches back a bounded way, so the cache keeps only that much",
    "folded_heads": "query heads become rows, so K and V are read once for each KV head",
    "live_prefix": "attention reads only the filled part of the buffer",
    "gathered_prefix": "for one query, Gather copies that part on every thread; Slice uses one",
    "in_place_when_full": "a buffer that is mostly in use is read in place, not sliced",
    "plain_decode": "one query attends faster through MatMul and Softmax",
    "vector_products": "each query head is a matrix-vector product, which repacks neither K nor V",
    "small_decode": "over few keys, one Attention node costs less than those operators",
    "query_tiles": f"long steps go {TILE} queries at a time, each over just the keys it can see",
    "causal_tiles": "the tiles of a causal mask use `is_causal` and build no mask",
    "unmasked_decode": "every slot of the ring is visible to one query, so it needs no mask",
}
NAMES = tuple(_BENEFITS)

# (whether it applies, what to say if it does)
Obstacle = tuple[object, str]


def few_keys(group: Group) -> int:
    """Below this many keys, the overhead of a node outweighs its share of one query's work."""
    return (1 << 17) // (group.kv_heads * group.head_dim)


def switched_off(names: Iterable[str]) -> frozenset[str]:
    spelt = [name.strip().replace("-", "_") for item in names for name in item.split(",")]
    for name in spelt:
        if name not in NAMES:
            hint = did_you_mean(name, NAMES) or f"write one of {', '.join(NAMES)}"
            raise error(f"unknown optimisation `{name}`", hint=hint)
    return frozenset(spelt)


def decide(request: Request, name: str, *obstacles: Obstacle) -> Decision:
    """On, unless an obstacle applies or the user switched it off."""
    reasons = [reason for applies, reason in obstacles if applies]
    if name in request.without:
        reasons.append("switched off with --without")
    return Decision(name, not reasons, reasons[0] if reasons else _BENEFITS[name])


def decide_rings(
    request: Request, facts: Mapping[Group, MaskFacts], forms: Mapping[Group, Form]
) -> tuple[dict[Group, Decision], int]:
    """Which groups keep a ring, and its slots: genai allocates one length for all of them."""
    decisions = {g: _decide_ring(request, g, facts[g], forms[g]) for g in facts}
    reaches = {facts[group].reach for group, decision in decisions.items() if decision.on}
    if "gqa" in forms.values() and request.cuda and len(reaches) > 1:
        unequal = Decision("ring", False, "CUDA needs each buffer to equal its window")
        return dict.fromkeys(decisions, unequal), request.capacity
    return decisions, _slots(
        request, max(reaches, default=request.capacity), next(iter(forms.values()))
    )


def tune_group(
    request: Request,
    group: Group,
    facts: MaskFacts,
    form: Form,
    ring_slots: int | None,
    plain: bool,
) -> list[Decision]:
    """Every decision but the ring. `plain` says that a workaround has replaced Attention."""
    if form == "gqa":
        return []
    target = request.target
    scores = (group.scores, "the group gives its scores")
    capture = (request.needs("graph_capture"), "the spec needs `graph_capture`")
    fold = decide(
        request,
        "folded_heads",
        (group.heads == group.kv_heads, "each query head has its own KV head"),
        (form == "maskless", "`is_causal` needs one row for each query"),
    )
    if form == "internal":
        return [fold]
    if request.cuda:
        unmasked = decide(
            request,
            "unmasked_decode",
            (ring_slots is None, "the group has no ring"),
            (group.bias or not facts.fills_reach, "a bias is present, or the mask is not a window"),
            (
                ring_slots != facts.reach,
                f"the ring is not exactly the window ({KEY_ALIGNMENT}-aligned)",
            ),
            (plain or not reaches_fused_unfolded(target, group), "it would not reach Flash"),
        )
        return [fold, unmasked]
    live = decide(request, "live_prefix", scores)
    if form == "maskless":
        return [fold, live]
    plain_decode = decide(
        request,
        "plain_decode",
        scores,
        capture,
        (not fold.on and group.heads != group.kv_heads, "MatMul needs folded heads"),
        (target.dtype != "f32", f"the CPU has no fast MatMul in {target.dtype}"),
    )
    tiles = decide(request, "query_tiles", scores, capture)
    no_slice = (not live.on, "there is no slice to avoid")
    return [
        fold,
        live,
        decide(request, "gathered_prefix", no_slice),
        decide(request, "in_place_when_full", no_slice, capture),
        plain_decode,
        decide(
            request,
            "vector_products",
            (not plain_decode.on, "it needs `plain_decode`"),
            (group.heads > _MOST_PASSES * group.kv_heads, "too many heads share a KV head"),
        ),
        decide(
            request,
            "small_decode",
            (not (plain_decode.on and live.on), "it needs `plain_decode` and `live_prefix`"),
            (plain or not facts.sees_self, "the group's decode needs plain operators"),
            (few_keys(group) < 256, "the heads are large enough to hide a node's overhead"),
        ),
        tiles,
        decide(
            request,
            "causal_tiles",
            (not tiles.on, "there are no tiles"),
            (group.bias or not facts.causal, "the mask is not plainly causal"),
            (plain, "plain operators stand in for Attention"),
            *_lacks(request, ["causal_nonpad"]),
        ),
    ]


def _decide_ring(request: Request, group: Group, facts: MaskFacts, form: Form) -> Decision:
    names = ["genai_short_buffers"] if request.io == "genai" else []
    if gqa := form == "gqa":
        biased = ["gqa_window_cache_bias"] if gqa_takes_bias(group, facts) else []
        names = ["gqa_window_cache", *biased, *names]
    return decide(
        request,
        "ring",
        (facts.reach >= request.capacity, "the mask reaches back through the whole capacity"),
        (_slots(request, facts.reach, form) >= request.capacity, "it would save nothing"),
        (form == "internal", "the internal cache grows"),
        (request.needs("rewind"), "the spec needs `rewind`"),
        (group.scores, "the group gives its scores"),
        (gqa and request.borrows(group), "GroupQueryAttention cannot lend a short cache"),
        (gqa and masks.blocks_of(group.mask), "a block rules out GroupQueryAttention's own window"),
        *_lacks(request, names),
    )


def _slots(request: Request, reach: int, form: Form) -> int:
    if form == "gqa":
        # The CPU kernel shifts its rows to evict; slack makes that rare. CUDA's allows none.
        return reach if request.cuda else reach + 16
    # genai reads a ring's length as a window plus a slack, each at least 1.
    return aligned(reach) if request.cuda else max(reach, 2)


def _lacks(request: Request, names: Sequence[str]) -> list[Obstacle]:
    return [(True, request.target.lack(n)) for n in names if not request.target.supports(n)]
