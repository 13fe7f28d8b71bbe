"""What a planned model can and cannot do, in words for the summary and `attnc.json`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from attnc.ir import masks
from attnc.options import Need
from attnc.planning.forms import gqa_counts_pads
from attnc.planning.plan import GroupPlan
from attnc.planning.request import Request
from attnc.targets.kernels import KEY_ALIGNMENT


def abilities(request: Request, groups: Sequence[GroupPlan]) -> dict[Need, str | None]:
    grows = groups[0].form == "internal"
    capture = None
    if not request.cuda:
        capture = "it is a CUDA feature"
    elif grows:
        capture = "a growing cache changes shape on every step"
    elif groups[0].form == "gqa":
        capture = "the gqa form is not laid out for it"
    elif not request.target.supports("graph_capture"):
        capture = request.target.lack("graph_capture")
    elif any(planned.group.scores for planned in groups):
        capture = "genai allocates score outputs anew on every step"
    rewind = None
    if any(planned.uses("ring") for planned in groups):
        rewind = "a ring forgets what has left its window"
    elif grows and not request.rewinds_growing_cache:
        rewind = "genai cannot rewind a growing cache whose layers differ in shape"
    return {
        "beams": None if grows else "genai's beam search cannot use fixed buffers",
        "rewind": rewind,
        "graph_capture": capture,
    }


def known_limits(request: Request, groups: Sequence[GroupPlan]) -> Iterator[str]:
    """Mistakes of a caller that the graph cannot turn into errors."""
    fixed = groups[0].form != "internal"
    genai = request.io == "genai"
    if fixed:
        yield "Caches must start finite (zeroed), with each output bound to its input's buffer."
    if genai:
        yield (
            "The step is the last columns of attention_mask, and earlier padding stays where it "
            "was. A mask whose gaps were closed up is an error only in a step of one token."
        )
    if fixed and genai:
        yield (
            "In any step but the first, the longest row must fill the step: columns of zeros at "
            "the end of attention_mask are taken for unused capacity."
        )
        yield (
            "In genai, call get_logits() before appending straight after generate_next_token(), "
            "or the last generated token never reaches the cache."
        )
    if not genai:
        yield "position_ids feed RoPE and position tables only. Masks count from write_indices."
    if any(planned.uses("ring") for planned in groups):
        yield (
            "Once a ring has wrapped, a rewind to anywhere but 0 may need keys that it has "
            "dropped, and the graph cannot tell. genai refuses it for a text model, but not for "
            "one with media. `needs = [rewind]` turns rings off."
        )
    if any(planned.form == "gqa" and planned.uses("ring") for planned in groups):
        yield "GroupQueryAttention fails if max_length is shorter than its window."
    if groups[0].form == "gqa" and not all(
        gqa_counts_pads(request.target, p.group, p.facts) and not request.borrows(p.group)
        for p in groups
    ):
        yield (
            "GroupQueryAttention here fails on a batch's later step of several tokens, and before "
            "ORT 1.32 on a padded batch with a ring."
        )
    blocks = masks.blocks_of(*(e for p in groups for e in (p.group.mask, p.group.bias)))
    if any(isinstance(kind, masks.Runs) for kind in blocks):
        yield (
            "A block's tokens must arrive in one step. A one-token step is a block of its own, "
            "so a block fed token by token is not noticed. Leave genai's chunk_size unset."
        )
    if request.cuda:
        yield (
            "CUDA does not check indices: a length beyond the capacity, a left-padded mask or a "
            "split block is an error only on the CPU provider."
        )
        yield "Kernel choices on CUDA are predicted from ONNX Runtime's source, not measured."
    if request.cuda and fixed:
        yield f"A max_length that is no multiple of {KEY_ALIGNMENT} leaves masked layers unfused."
    if request.cuda and not request.target.supports("large_head_mixed"):
        yield (
            "On this release, one process cannot run both an internal and a fixed-buffer model "
            "whose heads are larger than 128."
        )
