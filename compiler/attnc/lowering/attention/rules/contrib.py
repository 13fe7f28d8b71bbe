"""Rules that hand a group's steps to contrib GroupQueryAttention, on the standard caches.

The node has two uses. As a writer it rotates, fills a linear buffer and attends, all in one. As a
reader it attends over a cache that is already written, which may be a ring or another layer's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from attnc.backends.kernels import WIDEST_FLASH_HEAD, GqaUse
from attnc.ir import masks
from attnc.lowering.attention.presets import fuses_rope
from attnc.lowering.attention.rules.static import is_exact
from attnc.lowering.attention.schedule import ContribKernels, GqaKernel, GroupPlan, When
from attnc.lowering.rules import Phase, Rule
from attnc.planning.decisions import Obstacle, lacks, without_contrib
from attnc.planning.forms import gqa_cannot_express, gqa_takes_bias
from attnc.planning.request import Request

_WINDOW_NEEDS = ("gqa", "gqa_window", "gqa_padded_steps")


def _kernel(request: Request, planned: GroupPlan) -> GqaKernel:
    """For one token. The node's own window counts back from the end, so it suits no ring."""
    bounded = planned.update != "ring" and planned.facts.reach < request.capacity
    return GqaKernel(
        "decode",
        "GroupQueryAttention",
        masked=False,
        single=True,
        window=planned.facts.reach if bounded else None,
        int8=planned.int8,
    )


def _with(
    request: Request, planned: GroupPlan, needs: Iterable[str], **kernels: GqaKernel
) -> GroupPlan:
    contrib = replace(planned.schedule.contrib or ContribKernels(), **kernels)
    planned = planned.scheduled(
        contrib=contrib, phased=request.may_branch or planned.schedule.phased
    )
    return replace(planned, relies_on=(*planned.relies_on, *needs))


def _one_token_needs_bias(planned: GroupPlan) -> bool:
    """Blocks do not matter, since a step of one token is a block of its own."""
    return bool(planned.group.bias or not planned.facts.fills_reach)


def _needs(request: Request, planned: GroupPlan) -> list[str]:
    used = {
        "gqa": True,
        "gqa_window": _kernel(request, planned).window,
        "gqa_large_head": planned.group.head_dim > WIDEST_FLASH_HEAD,
        "gqa_int8": planned.int8,
    }
    return [name for name, is_used in used.items() if is_used]


def _slower(
    request: Request, planned: GroupPlan, *, single: bool, writes: bool = True, biased: bool = False
) -> Iterator[Obstacle]:
    group = planned.group
    use = GqaUse(
        single_query=single,
        sharing=group.heads // group.kv_heads,
        head_dim=group.head_dim,
        windowed=planned.facts.reach < request.capacity,
        softcap=group.softcap is not None,
        sinks=planned.sinks,
        int8=planned.int8,
        writes=writes,
        biased=biased,
    )
    yield from ((True, reason) for reason in request.backend.against_gqa(request.target, use))


def _against_writing(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    yield planned.update == "ring", "it cannot write a ring"
    yield _one_token_needs_bias(planned), "the group has a bias, or a mask that is not a window"
    yield from _slower(request, planned, single=True)
    yield from lacks(request, *_needs(request, planned))


def _against_prefill(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    yield from _against_writing(request, planned)
    yield gqa_takes_bias(planned.group, planned.facts), "the mask has blocks"
    yield from _slower(request, planned, single=False)
    yield from lacks(request, "gqa_padded_steps")
    yield "gqa_decode" in request.without, "it needs `gqa_decode`"
    if _widens(request, planned):
        yield request.no_branches


def _against_decode(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    yield from _against_writing(request, planned)
    if not request.may_branch and "gqa_decode" not in request.without:
        blocked = any(applies for applies, _ in _against_prefill(request, planned))
        other = blocked or "gqa_prefill" in request.without
        yield other, f"prefill takes another kernel, and {request.no_branches[1]}"


def _widens(request: Request, planned: GroupPlan) -> bool:
    return planned.int8 and not request.backend.gqa_int8_prefill


def _write_one(request: Request, planned: GroupPlan) -> GroupPlan:
    kernel = replace(_kernel(request, planned), rotates=fuses_rope(request, planned.group))
    return _with(request, planned, _needs(request, planned), decode=kernel)


def _write_several(request: Request, planned: GroupPlan) -> GroupPlan:
    one = planned.schedule.contrib and planned.schedule.contrib.decode
    assert one
    several = replace(one, name="prefill", single=False, counts_pads=True)
    if _widens(request, planned):
        several = replace(several, keys="sliced", writes=False, rotates=False, int8=False)
    elif not (request.may_branch and request.backend.gqa_counting_slows_decode):
        one = several
    return _with(request, planned, ["gqa_padded_steps"], decode=one, prefill=several)


def _reader_needs_bias(planned: GroupPlan) -> bool:
    return _one_token_needs_bias(planned) or (planned.update == "ring" and not is_exact(planned))


def _reader_needs(request: Request, planned: GroupPlan) -> list[str]:
    reading = "gqa_shared_kv" if planned.int8 else "gqa_read_only"
    return [*_needs(request, planned), reading, *["gqa_bias"] * _reader_needs_bias(planned)]


def _against_reading(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    ring = planned.update == "ring"
    unread = planned.uses("gqa_decode") and not request.borrows(planned.group)
    yield unread, "`gqa_decode` serves every layer"
    yield ring and planned.facts.kept, "the ring keeps its first tokens"
    # The node insists on copying an int8 cache, which is cheap only for a ring.
    yield planned.int8 and not ring, "it would copy the whole int8 buffer"
    if not ring:  # whose phases have two nodes in any case
        yield request.no_branches
    yield from _slower(
        request, planned, single=True, writes=False, biased=_reader_needs_bias(planned)
    )
    yield from lacks(request, *_reader_needs(request, planned))


def _read_one(request: Request, planned: GroupPlan) -> GroupPlan:
    kernel, masked = _kernel(request, planned), _reader_needs_bias(planned)
    kernel = replace(kernel, masked=masked, writes=False, read_only=not planned.int8)
    return _with(request, planned, _reader_needs(request, planned), reader=kernel)


def _against_window(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
    kinds = masks.blocks_of(planned.group.mask)
    yield planned.facts.kept, "the ring keeps its first tokens"
    yield _one_token_needs_bias(planned), "the group has a bias, or a mask that is not a window"
    yield any(isinstance(kind, masks.Prefix) for kind in kinds), "the mask has a prefix"
    yield request.no_branches
    yield from _slower(request, planned, single=False)
    yield from lacks(request, *_WINDOW_NEEDS)


def _attend_in_window(request: Request, planned: GroupPlan) -> GroupPlan:
    kernel = GqaKernel(
        "window",
        "GroupQueryAttention",
        masked=False,
        keys="sliced",
        writes=False,
        counts_pads=True,
        window=planned.facts.window,
        when=When(without_blocks=True) if masks.blocks_of(planned.group.mask) else None,
    )
    return _with(request, planned, _WINDOW_NEEDS, window=kernel)


def _with_null_sinks(request: Request, planned: GroupPlan) -> GroupPlan:
    contrib = planned.schedule.contrib
    assert contrib
    single = {name: k for name, k in vars(contrib).items() if k and k.single}
    return _with(
        request, planned, (), **{n: replace(k, null_sinks=True) for n, k in single.items()}
    )


def _rule(
    name: str,
    benefit: str,
    rewrite: Callable[[Request, GroupPlan], GroupPlan],
    against: Callable[[Request, GroupPlan], Iterator[Obstacle]],
    phase: Phase,
    match: Callable[[GroupPlan], bool] = lambda planned: planned.update != "append",
) -> Rule[GroupPlan]:
    def obstacles(request: Request, planned: GroupPlan) -> Iterator[Obstacle]:
        yield request.spec.cache.form != "auto", f"the {planned.form} form was asked for"
        if found := gqa_cannot_express(planned.group, planned.facts):
            yield True, found[1]
        yield bool(planned.latents), "it needs a key and a value buffer, and a latent has one"
        yield from against(request, planned)
        yield without_contrib(request)

    return Rule(name, benefit, rewrite, phase, match, obstacles)


RULES: tuple[Rule[GroupPlan], ...] = (
    _rule(
        "gqa_decode",
        "for one token, one GroupQueryAttention node rotates, writes and attends in place",
        _write_one,
        _against_decode,
        "decode",
    ),
    _rule(
        "gqa_prefill",
        "GroupQueryAttention serves several tokens too, with no mask and no tiles",
        _write_several,
        _against_prefill,
        "prefill",
    ),
    _rule(
        "gqa_reader",
        "where the cache is already written, GroupQueryAttention reads just its live part",
        _read_one,
        _against_reading,
        "decode",
    ),
    _rule(
        "gqa_window_prefill",
        "for several tokens of text, GroupQueryAttention's own window replaces a ring's mask",
        _attend_in_window,
        _against_window,
        "prefill",
        lambda planned: planned.update == "ring",
    ),
    # With a float cache it is the other way round.
    Rule(
        "untiled_int8",
        "sinks of no weight take an int8 cache to the untiled kernel, faster for one token",
        _with_null_sinks,
        phase="decode",
        match=lambda p: p.int8 and p.schedule.contrib is not None,
        obstacles=lambda _, p: [
            (p.sinks or p.group.softcap is not None, "sinks or a softcap take it there already")
        ],
    ),
)
