"""Whether indices that a decoder computes stay inside their table, by trying every input.

No runtime can be left to find out: a negative index wraps, and CUDA gives zeros past the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnc.ir.indices import Indices, WithoutMedia
from attnc.ir.program import Activation, Constant, Elementwise, Input, Lookup, Op, Program, Tensor
from attnc.ir.runs import Numbers

_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide},
    **{"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    **{"min": np.minimum, "max": np.maximum, "floor": np.floor, "abs": np.abs},
}
_BLOCK = 1 << 16  # inputs tried at once


@dataclass(frozen=True)
class ComputedLookup:
    """`steps` give the index. `source` is the one input that they read, if they can be tried."""

    tensor: Tensor
    steps: tuple[Tensor, ...]
    source: str | None
    table: str
    rows: int

    def first_fault(self, count: int) -> tuple[int, str] | None:
        """The first input below `count` whose index is wrong, and a phrase that says how."""
        for start in range(0, count, _BLOCK):
            inputs = np.arange(start, min(start + _BLOCK, count))
            meant, rounded = (self._indices(inputs, kind) for kind in (np.float64, np.float32))
            valid = (meant >= 0) & (meant < self.rows) & (meant == np.floor(meant))
            for at in np.flatnonzero(~valid | (meant != rounded))[:1]:
                row = f"row {meant[at]:.12g} of `{self.table}`"
                how = "which f32 arithmetic misses" if valid[at] else f"which has {self.rows} rows"
                return int(inputs[at]), f"{row}, {how}"
        return None

    def _indices(self, inputs: NDArray[Any], kind: type[np.floating[Any]]) -> NDArray[Any]:
        values: dict[Tensor, Any] = {}
        for step in self.steps:
            operands = [values[x] for x in step.inputs]
            if name := _function(step.op):
                with np.errstate(all="ignore"):
                    value = _FUNCTIONS[name](*operands)
            elif isinstance(step.op, Constant):
                value = step.op.value
            else:
                value = operands[0] if operands else inputs
            values[step] = np.asarray(value, kind)
        return np.asarray(values[self.steps[-1]])


def computed_lookups(program: Program) -> Iterator[ComputedLookup]:
    for tensor in program.tensors:
        if isinstance(tensor.op, Lookup) and isinstance(tensor.inputs[0].op, Indices):
            steps, table = tuple(program.ancestors(tensor.inputs[0])), tensor.op.table
            sources = {step.op.name for step in steps if isinstance(step.op, Input)}
            known = len(sources) == 1 and all(_can_be_tried(step.op) for step in steps)
            rows = prod(table.shape) // tensor.width
            yield ComputedLookup(tensor, steps, sources.pop() if known else None, table.name, rows)


def _function(op: Op) -> str | None:
    if isinstance(op, Activation):
        return op.name
    return op.operator if isinstance(op, Elementwise) else None


def _can_be_tried(op: Op) -> bool:
    plain = isinstance(op, Input | Numbers | Indices | WithoutMedia | Constant)
    return (plain and not op.weights) or _function(op) in _FUNCTIONS
