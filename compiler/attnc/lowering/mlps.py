"""Finds the dense MLPs in a tensor program."""

from __future__ import annotations

from collections.abc import Iterator

from attnc.ir import program as p
from attnc.ir.adapters import LowRank


def mlps(program: p.Program) -> Iterator[tuple[list[p.Weight], p.Weight]]:
    """The matrices before each MLP's activation, and the one after it."""
    for tensor in program.tensors:
        if isinstance(tensor.op, p.Linear) and (ups := _activated_linears(tensor.inputs[0])):
            yield ups, tensor.op.weight


def _activated_linears(result: p.Tensor) -> list[p.Weight]:
    """The linears that `result` is an activation of, unless anything else goes into it."""
    pending, seen, linears = [result], {result}, []
    while pending:
        tensor = pending.pop()
        if isinstance(tensor.op, p.Linear):
            linears.append(tensor.op.weight)
        elif isinstance(tensor.op, p.Activation | p.Elementwise | p.Slice):
            pending += [x for x in tensor.inputs if x not in seen]
            seen.update(tensor.inputs)
        elif not isinstance(tensor.op, p.Constant | LowRank):
            return []
    return linears if any(isinstance(tensor.op, p.Activation) for tensor in seen) else []
