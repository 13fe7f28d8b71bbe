"""An image encoder's program, on the patches of one image."""

from __future__ import annotations

from attnc.emission.graph import Builder, Value
from attnc.emission.ops.tensors import TensorEmitter, scope_of
from attnc.emission.towers.attention import attend
from attnc.emission.towers.grid import Grid
from attnc.emission.towers.inputs import Patches
from attnc.ir import program as p
from attnc.ir.patches import Extent, Merge
from attnc.lowering.plan import Plan
from attnc.lowering.program import Instruction
from attnc.lowering.towers import TowerAttention


def features(b: Builder, plan: Plan, program: p.Program, image: Patches) -> Value:
    """The program's result, in the target's dtype."""
    emitter, finest = TensorEmitter(b, plan), Grid(b, image.x, image.y)
    given = {"pixels": image.pixels, "patch_x": image.x, "patch_y": image.y}
    values: dict[p.Tensor, Value] = {}
    grids: dict[p.Tensor, Grid] = {}
    for tensor in program.tensors:
        instruction = plan.instructions[tensor]
        grid = grids[tensor] = next((grids[x] for x in tensor.inputs if x.has_rows), finest)
        with b.scope(scope_of(tensor)):
            if isinstance(tensor.op, p.Input):
                values[tensor] = given[tensor.op.name]
            elif tensor.op.mixes_rows:
                operands = (
                    emitter.convert(values[x], x, instruction.compute) for x in tensor.inputs
                )
                values[tensor] = emitter.narrowed(instruction, _mixed(instruction, grid, *operands))
            elif not isinstance(tensor.op, p.Constant):
                values[tensor] = emitter.emit(instruction, [*map(values.get, instruction.inputs)])
            if isinstance(tensor.op, Merge):
                grids[tensor] = grid.merged(tensor.op.side)
    return emitter.convert(values[program.result], program.result, plan.target.dtype)


def _mixed(instruction: Instruction, grid: Grid, *operands: Value) -> Value:
    b, width = grid.b, instruction.tensor.width
    match instruction.op:
        case TowerAttention() as op:
            assert instruction.compute != "i64"
            with b.scope("attend"):
                return attend(b, op, grid, instruction.compute, *operands)
        case Merge(side, mean):
            rows = b("Gather", operands[0], grid.in_squares(side))
            if not mean:
                return b("Reshape", rows, [-1, width])
            total = b("ReduceSum", b("Reshape", rows, [-1, side * side, width]), [1], keepdims=0)
            return b("Div", total, b.const(float(side * side), instruction.compute))
        case Extent():
            return b("Expand", grid.extent(operands[0]), grid.count())
    raise NotImplementedError(instruction.op)
