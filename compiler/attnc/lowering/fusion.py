"""Joins neighbouring instructions into one."""

from __future__ import annotations

from dataclasses import replace

from attnc.ir import program as p
from attnc.lowering.program import Instruction, LoweredModel, PackedAttend
from attnc.lowering.rules import Rule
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


def _with_joint_norms(lowered: LoweredModel) -> dict[p.Tensor, Instruction]:
    """Each layer whose Q, K and V come from one product, and have their heads normed alike."""
    joint = {}
    for tensor, own in lowered.instructions.items():
        if not isinstance(own.op, p.Attend) or len(own.inputs) < 3 or own.last_only:
            continue
        steps = [lowered.instructions[x] for x in own.inputs]
        norms = tuple(step.op for step in steps if isinstance(step.op, p.Norm))
        if len(norms) < len(steps):
            continue
        linears = tuple(step.inputs[0] for step in steps)
        product = lowered.storage.products.get(linears[0])
        kinds = {(norm.kind, norm.per, norm.eps) for norm in norms}
        types = {own.compute, *(n for step in steps for n in (step.compute, step.element))}
        if (
            product
            and product.members == linears
            and kinds == {("rms", own.op.layer.group.head_dim, norms[0].eps)}
            and types == {lowered.instructions[linears[0]].element}
        ):
            op = PackedAttend(own.op, linears[0], norms)
            joint[tensor] = replace(own, op=op, inputs=linears[0].inputs)
    return joint


JOINT_NORMS: Rule[LoweredModel] = Rule(
    "joint_norms",
    "the norms of Q, K and V are one launch, and for one token so are their rotations",
    lambda _, lowered: lowered.with_instructions(_with_joint_norms(lowered)),
    match=lambda lowered: bool(_with_joint_norms(lowered)),
    requires=("norm_broadcast",),
)
