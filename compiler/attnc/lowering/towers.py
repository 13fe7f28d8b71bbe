"""How an image encoder attends, and the bounds that it clips to."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attnc.diagnostics import error
from attnc.ir import program as p
from attnc.ir.attention import Group
from attnc.ir.patches import AttendPatches
from attnc.ir.proofs import check_range, sees_everything
from attnc.lowering.program import Instruction, LoweredModel
from attnc.lowering.rules import Rule
from attnc.planning.request import Request

# The most patches in an image that a mask is proved for. No processor comes near it.
MOST_PATCHES = 1 << 20
_TILE = 256


@dataclass(frozen=True)
class TowerAttention:
    """Without a `tile`, all queries go to one kernel, which must not hold their scores."""

    group: Group
    masked: bool
    tile: int | None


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
    check_range(group.mask, MOST_PATCHES, group.at("mask"))
    masked = bool(group.bias) or not sees_everything(group.mask, group.heads, MOST_PATCHES)
    if masked:
        raise error("an encoder's attention takes no bias, and only `mask = true`", group.span)
    fused = request.backend.separate_device and group.head_dim % 8 == 0
    return TowerAttention(group, masked, None if fused and not masked else _TILE)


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
