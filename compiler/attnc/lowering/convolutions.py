"""Makes a convolution, and the SiLU that follows it, one contrib node."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attnc.ir import program as p
from attnc.ir.recurrent import Convolve
from attnc.lowering.program import Copy, Instruction, LoweredModel
from attnc.lowering.rules import Rule
from attnc.planning.decisions import lacks, without_contrib
from attnc.planning.request import Request

_CAPABILITY = "causal_conv"


@dataclass(frozen=True)
class FusedConvolve(Convolve):
    silu: bool


def _fuse(request: Request, lowered: LoweredModel) -> LoweredModel:
    instructions = lowered.instructions
    silus = {
        i.inputs[0]: i
        for i in instructions.values()
        if i.op == p.Activation("silu") and lowered.readers[i.inputs[0]] == 1
    }
    fused: dict[p.Tensor, Instruction] = {}
    for tensor, instruction in instructions.items():
        if isinstance(op := instruction.op, Convolve):
            silu = silus.get(tensor)
            if silu and silu.compute == instruction.compute:
                fused[silu.tensor] = replace(silu, op=Copy())
            both = FusedConvolve(op.layer, op.weight, op.bias, bool(silu and silu.tensor in fused))
            fused[tensor] = replace(instruction, op=both)
    return replace(lowered.with_instructions(fused), relies_on=(*lowered.relies_on, _CAPABILITY))


FUSED_CONVOLUTION: Rule[LoweredModel] = Rule(
    "fused_convolution",
    "a convolution's taps and its activation are one launch",
    _fuse,
    match=lambda m: any(isinstance(i.op, Convolve) for i in m.instructions.values()),
    obstacles=lambda request, _: [*lacks(request, _CAPABILITY), without_contrib(request)],
)
