"""How an image encoder attends, and the bounds that it clips to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from attnc.backends.kernels import CUDNN, EFFICIENT, FLASH
from attnc.ir import program as p
from attnc.ir.attention import Group
from attnc.ir.model import Model
from attnc.ir.patches import AttendPatches
from attnc.ir.proofs import UncachedFacts, analyse_uncached, check_range
from attnc.lowering.attention.schedule import Kernel
from attnc.lowering.program import Instruction, LoweredModel
from attnc.lowering.rules import Rule
from attnc.planning.forms import maskless_call
from attnc.planning.request import Request

# The most patches in an image that a mask is proved for. No processor comes near it.
MOST_PATCHES = 1 << 20
_TILE = 256


@dataclass(frozen=True)
class TowerAttention:
    """Without a `tile`, all queries go to one kernel, which must not hold their scores."""

    group: Group
    facts: UncachedFacts
    kernel: Kernel


@dataclass(frozen=True)
class Clip:
    """Its first input, held between the other two, which are single numbers."""


def lower_towers(request: Request, lowered: LoweredModel) -> LoweredModel:
    attending = {t: t.op.group for t in lowered.instructions if isinstance(t.op, AttendPatches)}
    planned = {group: _attention(request, group) for group in dict.fromkeys(attending.values())}
    return lowered.with_instructions(
        {t: replace(lowered.instructions[t], op=planned[g]) for t, g in attending.items()}
    )


def _attention(request: Request, group: Group) -> TowerAttention:
    """Tiles of queries keep a mask, and the scores of a kernel that holds them, linear."""
    if group.bias:
        check_range(group.bias, MOST_PATCHES, group.at("bias"))
    facts = analyse_uncached(group.mask, group.heads, MOST_PATCHES, group.at("mask"))
    masked = bool(group.bias) or not facts.hides_nothing
    call = replace(maskless_call(group), nonpad=False, aligned=False)
    tiled = masked or request.backend.predict(request.target, call).kernel not in (
        FLASH,
        EFFICIENT,
        CUDNN,
    )
    # Not every release gives zeros for a query that sees nothing.
    kernel = Kernel(
        "patches", "Attention", masked=masked, zeroes_empty_rows=True, tile=_TILE if tiled else None
    )
    return TowerAttention(group, facts, kernel)


def against_capture(model: Model) -> str | None:
    if not model.spatial:
        return None
    return "genai allocates three axes of positions anew on every step, unless it is `--text-only`"


def tower_limits(request: Request) -> Iterator[str]:
    if request.spec.model.spatial and request.io == "genai":
        yield (
            "After a rewind to before an image, genai still counts positions as if the image were "
            "there, and the graph cannot tell. Start a new generator instead."
        )


def _clips(lowered: LoweredModel) -> dict[p.Tensor, Instruction]:
    found = {}
    media = lowered.model.media
    for tensor in media.image.program.tensors if media else ():
        if tensor.op == p.Elementwise("min") and tensor.inputs[0].op == p.Elementwise("max"):
            (inner, high), (x, low) = tensor.inputs, tensor.inputs[0].inputs
            single = all(isinstance(t.op, p.Constant) and t.width == 1 for t in (low, high))
            if single and inner.in_f32 == tensor.in_f32:
                own = lowered.instructions[tensor]
                found[tensor] = replace(own, op=Clip(), inputs=(x, low, high))
    return found


FUSED_CLIPS: Rule[LoweredModel] = Rule(
    "fused_clips",
    "an encoder applies a lower and an upper bound in one pass",
    lambda _, lowered: lowered.with_instructions(_clips(lowered)),
    match=lambda lowered: bool(_clips(lowered)),
    obstacles=lambda request, _: [(request.target.dtype == "bf16", "Clip has no bf16 kernel")],
)
