"""Joins neighbouring instructions into one."""

from __future__ import annotations

from dataclasses import replace

from attnc.ir import program as p
from attnc.lowering.program import LinearAdd, LoweredModel, PackedAttend
from attnc.lowering.rules import Rule
from attnc.lowering.storage import Dense
from attnc.planning.request import Request


def pack_attention(request: Request, lowered: LoweredModel) -> LoweredModel:
    """Hands attention the product that holds exactly Q, K and V in that order, where one does."""
    packed = {}
    # Parting heads on a device takes several copies from the host, and parting columns none.
    groups = {
        g.group
        for g in lowered.groups
        if g.form == "gqa"
        or (g.schedule.contrib and g.schedule.contrib.decode)
        or not (g.schedule.static or request.backend.costly_launches)
    }
    for tensor, instruction in lowered.instructions.items():
        if isinstance(instruction.op, p.Attend) and instruction.op.layer.group in groups:
            query = tensor.inputs[0]
            product = lowered.storage.products.get(query)
            whole = product and len(tensor.inputs) > 1 and product.members == tensor.inputs
            if whole and not (query.in_f32 or instruction.last_only):
                op = PackedAttend(instruction.op, query)
                packed[tensor] = replace(instruction, op=op, inputs=query.inputs)
    return lowered.with_instructions(packed)


def _fuse_residuals(request: Request, lowered: LoweredModel) -> LoweredModel:
    fused = {}
    for tensor in lowered.model.decoder.tensors:
        instruction = lowered.instructions[tensor]
        if instruction.op == p.Elementwise("+") and _has_room(lowered, tensor):
            base, linear = tensor.inputs
            inputs = linear.inputs[0], base
            fused[tensor] = replace(instruction, op=LinearAdd(linear), inputs=inputs)
    return lowered.with_instructions(fused)


def _has_room(lowered: LoweredModel, total: p.Tensor) -> bool:
    """Whether the sum's second term is a Gemm that can take the first in place of a bias."""
    base, linear = total.inputs
    product, instructions = lowered.storage.products.get(linear), lowered.instructions
    return (
        product is not None
        and isinstance(product.matrix, Dense)
        and (product.bias, product.members, lowered.readers[linear]) == (None, (linear,), 1)
        and base.width == linear.width
        and base.in_f32 == linear.in_f32 == total.in_f32
        and base.has_rows
        and instructions[total].last_only == instructions[linear].last_only
    )


FUSED_RESIDUALS: Rule[LoweredModel] = Rule(
    "fused_residuals", "a product adds its residual itself", _fuse_residuals
)
