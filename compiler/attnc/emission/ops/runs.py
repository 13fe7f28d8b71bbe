"""The nodes for operations on each run of elements in a row. Values are [tokens, width]."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from attnc.emission.graph import Builder, Value
from attnc.ir import program as p
from attnc.ir import runs
from attnc.lowering.program import Instruction

_REDUCTIONS = {runs.Sum: "ReduceSum", runs.Max: "ReduceMax", runs.Min: "ReduceMin"}


def _each_run(
    b: Builder, i: Instruction, x: Value, per: int, do: Callable[[Value], Value]
) -> Value:
    """`do` gets [runs, per]."""
    source = i.inputs[0]
    if per == source.width and source.has_rows:
        return do(x)
    return b("Reshape", do(b("Reshape", x, [-1, per])), [-1, i.tensor.width])


def _slice(b: Builder, i: Instruction, op: p.Slice, x: Value) -> Value:
    whole = i.inputs[0].width
    per = op.per or whole
    end = op.start + i.tensor.width // (whole // per)
    return _each_run(b, i, x, per, lambda x: b("Slice", x, [op.start], [end], [1]))


def _concat(b: Builder, i: Instruction, op: runs.Concat, *xs: Value) -> Value:
    if op.heads == 1:
        return b("Concat", *xs, axis=-1)
    sizes = (source.width // op.heads for source in i.inputs)
    heads = [b("Reshape", x, [-1, size]) for x, size in zip(xs, sizes, strict=True)]
    return b("Reshape", b("Concat", *heads, axis=-1), [-1, i.tensor.width])


def _spread(b: Builder, i: Instruction, op: runs.Spread, x: Value) -> Value:
    repeated = b("Expand", b("Reshape", x, [-1, 1, op.per]), [1, op.times, 1])
    return b("Reshape", repeated, [-1, i.tensor.width])


def _reduce(b: Builder, i: Instruction, op: runs.Sum | runs.Max | runs.Min, x: Value) -> Value:
    return _each_run(b, i, x, op.per, lambda x: b(_REDUCTIONS[type(op)], x, [1]))


def _softmax(b: Builder, i: Instruction, op: runs.Softmax, x: Value) -> Value:
    return _each_run(b, i, x, op.per, lambda x: b("Softmax", x))


def _top_k(b: Builder, i: Instruction, op: runs.TopK, x: Value) -> Value:
    def marks(x: Value) -> Value:
        _, best = b.several("TopK", 2, x, [op.count])
        return b("ScatterElements", filled(b, x, 0.0), best, filled(b, best, 1.0), axis=1)

    return _each_run(b, i, x, op.per, marks)


def _numbers(b: Builder, i: Instruction, op: runs.Numbers, indices: Value) -> Value:
    return b("Unsqueeze", b.cast(indices, i.compute), [1])


def filled(b: Builder, like: Value, number: float) -> Value:
    """An f32 number in the shape of another value."""
    return b("Expand", b.const(number, "f32"), b("Shape", like))


# Each takes the builder, the instruction, its operation, and its operands as `compute`.
EMITTERS: Mapping[type, Callable[..., Value]] = {
    p.Slice: _slice,
    runs.Concat: _concat,
    runs.Numbers: _numbers,
    runs.Softmax: _softmax,
    runs.Spread: _spread,
    runs.TopK: _top_k,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
