"""The first instructions of a model, with the type in which each computes."""

from __future__ import annotations

import math
from dataclasses import replace

from attnc.ir import program as p
from attnc.ir import runs
from attnc.ir.experts import Experts
from attnc.ir.model import Model
from attnc.ir.patches import Merge
from attnc.ir.recurrent import Recur
from attnc.lowering.program import Copy, Instruction, LoweredModel, Number
from attnc.lowering.rules import Rule
from attnc.options import DType
from attnc.planning.request import Request

_F16_NORMAL = (2.0**-14, 65504.0)
# These lose too much in 16 bits, or have no kernel there.
_WIDE_FUNCTIONS = ("softplus", "exp", "log", "sqrt", "floor")


def instructions_of(
    model: Model, dtype: DType, *, wide_experts: bool
) -> dict[p.Tensor, Instruction]:
    """With `wide_experts`, experts compute in f32."""
    tensors = [tensor for program in model.programs for tensor in program.tensors]
    instructions = {tensor: _instruction(tensor, dtype) for tensor in tensors}
    for tensor in tensors:
        if isinstance(tensor.op, Experts):
            instructions |= {step: _instruction(step, dtype) for step in tensor.op.activate.tensors}
            compute = "f32" if wide_experts else instructions[tensor].compute
            instructions[tensor] = replace(instructions[tensor], compute=compute, f32_inputs=(1, 2))
    return instructions


def _instruction(tensor: p.Tensor, dtype: DType) -> Instruction:
    op = tensor.op
    element: Number = "f32" if tensor.in_f32 else dtype
    if not tensor.width:
        return Instruction(tensor, op, tensor.inputs, "i64", "i64")
    if isinstance(op, p.Input):
        element = "f32"
    compute = element
    if isinstance(op, Recur):
        compute = "f32"  # rounding would build up in the state, and the CPU has no other kernel
    elif isinstance(op, Merge):
        compute = "f32" if op.mean else element  # the sum may overflow f16
    elif op.mixes_rows and tensor.inputs:
        compute = dtype  # as caches and the embedding graph's output are
    elif isinstance(op, p.Norm):
        compute = "f32"  # the square of an ordinary activation overflows f16
    elif _is_wide(op):
        compute = "f32"
    elif isinstance(op, p.Elementwise):
        left, right = map(_number, tensor.inputs)
        # ORT would remove a step that does nothing, and can break its own fusions in doing so.
        neutral = {"+": 0, "-": 0, "*": 1, "/": 1}.get(op.operator, math.nan)
        if right == neutral or (left == neutral and op.operator in "+*"):
            kept = tensor.inputs[0 if right == neutral else 1]
            return Instruction(tensor, Copy(), (kept,), element, element)
        if element == "f16" and not _F16_NORMAL[0] <= abs(left or right or 1) <= _F16_NORMAL[1]:
            compute = "f32"
    return Instruction(tensor, op, tensor.inputs, compute, element)


def _narrow_norms(request: Request, lowered: LoweredModel) -> LoweredModel:
    instructions = lowered.instructions
    return lowered.with_instructions(
        {
            tensor: replace(instruction, compute=instruction.element)
            for tensor, instruction in instructions.items()
            if isinstance(instruction.op, p.Norm)
            and instructions[tensor.inputs[0]].element == instruction.element
        }
    )


NARROW_NORMS: Rule[LoweredModel] = Rule(
    "narrow_norms",
    "the norm kernels sum in f32 themselves, so a 16-bit input needs no Cast",
    _narrow_norms,
    obstacles=lambda request, _: [(request.target.dtype == "f32", "the dtype is f32")],
)


def _is_wide(op: p.Op) -> bool:
    if isinstance(op, p.Activation):
        return op.name in _WIDE_FUNCTIONS
    return p.compares(op) or isinstance(
        op, runs.Sum | runs.Max | runs.Min | runs.Softmax | runs.TopK
    )


def _number(tensor: p.Tensor) -> float | None:
    op = tensor.op
    return op.value if isinstance(op, p.Constant) and not isinstance(op.value, p.Weight) else None
