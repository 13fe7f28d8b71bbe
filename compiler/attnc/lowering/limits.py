"""What a planned model can and cannot do, in words for the summary and `attnc.json`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from attnc.backends.registry import BACKENDS
from attnc.diagnostics import Diagnostic, error, warning
from attnc.ir import masks
from attnc.lowering.attention.schedule import GqaKernel, GroupPlan
from attnc.lowering.length import LengthPlan
from attnc.lowering.recurrent import ruled_out
from attnc.options import Need
from attnc.planning.request import Request


class Usual(str):
    """A limit that comes with the graph's interface, and so says nothing of one model."""


def abilities(request: Request, groups: Sequence[GroupPlan]) -> dict[Need, str | None]:
    grows = any(planned.update == "append" for planned in groups)
    capture = None
    if not request.backend.capture_option:
        labels = (each.label for each in BACKENDS.values() if each.capture_option)
        capture = f"it is a {' or '.join(labels)} feature"
    elif grows:
        capture = "a growing cache changes shape on every step"
    elif any(planned.form == "gqa" for planned in groups):
        capture = "the gqa form is not laid out for it"
    elif not request.target.supports("graph_capture"):
        capture = request.target.lack("graph_capture")
    elif any(planned.group.scores for planned in groups):
        capture = "genai allocates score outputs anew on every step"
    elif request.spec.model.switchable:
        capture = "a replayed token would miss an adapter that is switched on later"
    rewind = None
    if any(planned.uses("ring") for planned in groups):
        rewind = "a ring forgets what has left its window"
    elif grows:
        rewind = request.against_growing_rewind
    return {
        "beams": None if grows else "genai's beam search cannot use fixed buffers",
        "rewind": rewind,
        "graph_capture": capture,
        **ruled_out(request),
    }


def known_limits(
    request: Request, groups: Sequence[GroupPlan], length: LengthPlan
) -> Iterator[str]:
    """Mistakes of a caller that the graph cannot turn into errors."""
    fixed = all(planned.update != "append" for planned in groups)
    genai = request.io == "genai"
    if fixed:
        yield Usual(
            "Caches must start finite (zeroed), with each output bound to its input's buffer."
        )
    if genai:
        closed = "right" if request.needs("engine") else "an error"
        yield Usual(
            "The step is the last columns of attention_mask, and earlier padding stays where it "
            f"was. A mask whose gaps were closed up is {closed} only in a step of one token."
        )
    if fixed and genai:
        yield Usual(
            "In any step but the first, the longest row must fill the step: columns of zeros at "
            "the end of attention_mask are taken for unused capacity."
        )
    if not genai:
        yield "position_ids feed RoPE and position tables only. Masks count from write_indices."
    yield from _unchecked(request, groups, length)
    if any(planned.form == "gqa" and planned.uses("ring") for planned in groups):
        yield "GroupQueryAttention fails if max_length is shorter than its window."
    if any(
        isinstance(kernel, GqaKernel) and (request.borrows(p.group) or not kernel.counts_pads)
        for p in groups
        for kernel in p.schedule.prefill
    ):
        yield (
            "GroupQueryAttention here fails on a batch's later step of several tokens, and before "
            "ORT 1.32 on a padded batch with a ring."
        )
    if any(planned.int8 for planned in groups):
        yield (
            "The int8 cache clips keys and values beyond the range that calibration saw. "
            "Calibrate on text like the model's own, and check it with `attnc verify`."
        )
    if any(isinstance(kind, masks.Runs) for kind in request.spec.model.blocks):
        yield (
            "A block's tokens must arrive in one step. A one-token step is a block of its own, "
            "so a block fed token by token is not noticed. Leave genai's chunk_size unset."
        )
    yield from request.backend.limits(request.target, fixed)


def _unchecked(request: Request, groups: Sequence[GroupPlan], length: LengthPlan) -> Iterator[str]:
    """What the length that the graph keeps would refuse, where it keeps none or reads it late."""
    recurrent = request.spec.model.replaced_states
    if recurrent:
        yield Usual("Recurrent and convolution states must start as zeros.")
    if length.record and length.defers:
        yield Usual(
            "Only a step of several tokens checks that it follows the last one. A skipped token "
            "or a rewind too far goes unnoticed if the next step has one token."
        )
    grows = any(planned.update == "append" for planned in groups)
    if grows and request.io == "genai" and not request.against_growing_rewind:
        yield Usual("genai corrupts a growing cache that is rewound twice with no step between.")
    if length.on:
        return
    if request.io == "genai":
        yield (
            "The graph does not check that a step follows the last one. In genai, call "
            "get_logits() before appending if, and only if, no stop token ended the reply."
        )
    if recurrent or any(planned.uses("ring") for planned in groups):
        yield (
            "The graph cannot tell that a rewind needs what a wrapped ring or a recurrent state "
            "has dropped. Start again with new states."
        )


def check_capture(request: Request, abilities: Mapping[Need, str | None]) -> list[Diagnostic]:
    obstacle, span = abilities["graph_capture"], request.spec.spans.get("needs")
    if not obstacle or not request.needs("graph_capture"):
        return []
    if request.backend.capture_option:
        raise error(f"the spec needs `graph_capture`, but {obstacle}", span)
    label = request.backend.label
    return [
        warning(
            f"`graph_capture` keeps If and Loop out of this {label} graph, which makes it slower",
            span,
            "write `needs = if supports(graph_capture) then [graph_capture] else []`",
        )
    ]
