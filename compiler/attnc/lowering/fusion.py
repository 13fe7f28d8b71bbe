"""Joins neighbouring instructions into one."""

from __future__ import annotations

from dataclasses import replace

from attnc.ir import program as p
from attnc.lowering.program import LoweredModel, PackedAttend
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
