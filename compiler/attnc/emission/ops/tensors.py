"""The row-wise operations of a tensor program as ONNX nodes, on [tokens, width] values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from attnc.emission.graph import Builder, Element, Inline, Shape, Value
from attnc.emission.ops import experts, rope, runs
from attnc.emission.ops.weights import Weights
from attnc.ir import program as p
from attnc.ir.adapters import LowRank
from attnc.ir.attention import Rotation
from attnc.ir.experts import Experts
from attnc.ir.head_linear import HeadLinear
from attnc.ir.indices import Indices, WithoutMedia
from attnc.ir.runs import Rotate
from attnc.lowering.experts import FusedExperts
from attnc.lowering.plan import Plan
from attnc.lowering.program import Copy, Instruction
from attnc.lowering.skip_norms import NormOfSkip, SkipNorm
from attnc.lowering.towers import Clip

_ELEMENTWISE = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "min": "Min", "max": "Max"}
_COMPARISONS = {"<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}


class TensorEmitter:
    def __init__(self, b: Builder, plan: Plan) -> None:
        self.b = b
        self.weights = Weights(b, plan.storage)
        self._instructions = plan.instructions
        self.placeholders = [encoder.token for encoder in plan.model.encoders]
        self.norms_of_sums: dict[Value, Value] = {}
        self._casts: dict[tuple[Value, Element], Value] = {}
        self._optional: dict[str, Value] = {}
        self._angles: dict[tuple[Rotation, Value, Element], tuple[Value, Value]] = {}

    def convert(self, value: Value, tensor: p.Tensor, element: Element) -> Value:
        """The tensor's value in another type. Consumers share one Cast, so they can be fused."""
        if self._instructions[tensor].element in (element, "i64"):
            return value
        if (value, element) not in self._casts:
            self._casts[value, element] = self.b.cast(value, element)
        return self._casts[value, element]

    def emit(self, instruction: Instruction, inputs: Sequence[Value | None]) -> Value:
        """`inputs` has None in the place of a constant."""
        operands = [
            self._operand(
                source, value, "f32" if at in instruction.f32_inputs else instruction.compute
            )
            for at, (source, value) in enumerate(zip(instruction.inputs, inputs, strict=True))
        ]
        op = instruction.op
        if on_runs := runs.EMITTERS.get(type(op)):
            return self.narrowed(instruction, on_runs(self.b, instruction, op, *operands))
        return _EMITTERS[type(op)](self, instruction, op, *operands)

    def run(self, tensors: Sequence[p.Tensor], inputs: dict[str, Value]) -> Value:
        """Emit tensors among which none attends, and give the last one's value."""
        values: dict[p.Tensor, Value] = {}
        for tensor in tensors:
            if isinstance(tensor.op, p.Input):
                values[tensor] = inputs[tensor.op.name]
            elif not isinstance(tensor.op, p.Constant):
                instruction = self._instructions[tensor]
                with self.b.scope(scope_of(tensor)):
                    operands = [values.get(x) for x in instruction.inputs]
                    values[tensor] = self.emit(instruction, operands)
        return values[tensors[-1]]

    def optional_input(self, name: str, element: Element, shape: Shape) -> Value:
        """An input that has no elements unless the caller gives it."""
        if name not in self._optional:
            value = self._optional[name] = self.b.input(name, element, shape)
            self.b.graph.inline.append(Inline(value, []))
        return self._optional[name]

    def narrowed(self, instruction: Instruction, result: Value) -> Value:
        """A result that was computed in the instruction's `compute`, as its `element`."""
        same = instruction.compute == instruction.element
        return result if same else self.b.cast(result, instruction.element)

    def angles(self, rotation: Rotation, positions: Value, element: Element) -> tuple[Value, Value]:
        """A rotation's tables for the tokens as one sequence. All layers share them."""
        key = rotation, positions, element
        if key not in self._angles:
            with self.b.scope("/rotate"):
                row = self.b("Unsqueeze", positions, [0])
                self._angles[key] = rope.tables(self.b, rotation, row, element)
        return self._angles[key]

    def joint_norm(
        self, x: Value, members: Sequence[p.Tensor], norms: Sequence[p.Norm], element: Element
    ) -> Value:
        """One RMS norm over the heads of linears that lie side by side in `x`."""
        b, per = self.b, norms[0].per

        def scales() -> Value:
            vector, one = self.weights.vector, b.const(1.0, "f32")
            own = (vector(n.weight, "f32", n.offset) if n.weight else one for n in norms)
            each = (  # CUDA misreads a scale that has fewer axes than its input
                b("Expand", scale, [1, member.width // per, per])
                for scale, member in zip(own, members, strict=True)
            )
            joined = b("Concat", *each, axis=1)
            return joined if element == "f32" else b.cast(joined, element)

        width = sum(member.width for member in members)
        scale = b.folded(tuple(members), f"{scope_of(members[0])}/scales", scales)
        heads = b("Reshape", x, [-1, width // per, per])
        heads = b("RMSNormalization", heads, scale, axis=-1, epsilon=float(norms[0].eps))
        return b("Reshape", heads, [-1, width])

    def _operand(self, source: p.Tensor, value: Value | None, element: Element) -> Value:
        if value:
            return self.convert(value, source, element)
        assert isinstance(source.op, p.Constant)
        if isinstance(source.op.value, p.Weight):
            return self.weights.vector(source.op.value, element)
        return self.b.const(float(source.op.value), element)


def _activation(e: TensorEmitter, i: Instruction, op: p.Activation, x: Value) -> Value:
    if op.name == "silu":
        return e.b("Mul", x, e.b("Sigmoid", x))
    if op.name == "gelu_tanh":
        return e.b("Gelu", x, approximate="tanh")
    return e.narrowed(i, e.b(op.name.title(), x))


def _elementwise(e: TensorEmitter, i: Instruction, op: p.Elementwise, x: Value, y: Value) -> Value:
    if op.operator in _COMPARISONS:
        return e.b.cast(e.b(_COMPARISONS[op.operator], x, y), i.element)
    return e.narrowed(i, e.b(_ELEMENTWISE[op.operator], x, y))


def _without_media(e: TensorEmitter, i: Instruction, op: WithoutMedia, tokens: Value) -> Value:
    for placeholder in e.placeholders:
        tokens = e.b("Where", e.b("Equal", tokens, placeholder), op.token, tokens)
    return tokens


def _rotate(e: TensorEmitter, i: Instruction, op: Rotate, x: Value, positions: Value) -> Value:
    b, angles = e.b, e.angles(op.rotation, positions, i.compute)
    x = rope.rotated(
        b, b("Unsqueeze", x, [0]), angles, op.rotation, i.tensor.width // op.per, op.per
    )
    return b("Squeeze", x, [0])


def _experts(e: TensorEmitter, i: Instruction, op: Experts | FusedExperts, *inputs: Value) -> Value:
    with e.b.scope("experts"):
        if isinstance(op, FusedExperts):
            return e.narrowed(i, experts.fused_form(e.b, e.weights, i, op, *inputs))
        return e.narrowed(i, experts.split_form(e.b, e.weights, e.run, i, op, *inputs))


def _head_linear(e: TensorEmitter, i: Instruction, op: HeadLinear, x: Value) -> Value:
    """ONNX Runtime folds the weight's slice into a constant as it loads the graph."""
    b, columns = e.b, op.weight.shape[1]
    stacked = b("Reshape", e.weights.vector(op.weight, i.compute), [op.heads, -1, columns])
    own = b("Slice", stacked, [op.start], [op.start + op.rows], [1])
    matrices = own if op.transposed else b("Transpose", own, perm=[0, 2, 1])
    x = b("Reshape", x, [-1, op.heads, op.rows if op.transposed else columns])
    products = b("MatMul", b("Transpose", x, perm=[1, 0, 2]), matrices)
    return b("Reshape", b("Transpose", products, perm=[1, 0, 2]), [-1, i.tensor.width])


def _low_rank(e: TensorEmitter, i: Instruction, op: LowRank, x: Value) -> Value:
    rank = f"{op.module}.rank"
    shapes: tuple[Shape, Shape] = (i.inputs[0].width, rank), (rank, i.tensor.width)
    for name, shape in zip(op.factors, shapes, strict=True):
        x = e.b("MatMul", x, e.optional_input(name, i.compute, shape), name=name.rpartition(".")[2])
    return x


def _norm(e: TensorEmitter, i: Instruction, op: p.Norm, x: Value) -> Value:
    b, width = e.b, i.tensor.width
    heads = width // op.per, 1, op.per  # as attention wants those of one token
    if op.weight:
        scale = e.weights.vector(op.weight, i.compute, op.offset)
    else:
        scale = b("Expand", b.const(1.0, i.compute), [op.per])
    if op.per != width:
        x = b("Reshape", x, [0 if i.tensor.has_rows else -1, *heads])
    if op.kind == "rms":
        x = b("RMSNormalization", x, scale, axis=-1, epsilon=float(op.eps))
    else:
        bias = e.weights.vector(op.bias, i.compute) if op.bias else None
        x = b("LayerNormalization", x, scale, bias, axis=-1, epsilon=float(op.eps))
    x = e.narrowed(i, x)
    if op.per == width:
        return x
    x.shape = (None, *heads)
    return b("Reshape", x, [-1, width])


def _skip_norm(e: TensorEmitter, i: Instruction, op: SkipNorm, x: Value, skip: Value) -> Value:
    assert op.norm.weight
    results = e.b.several(
        "SkipSimplifiedLayerNormalization",
        4 if op.gives_sum else 1,
        x,
        skip,
        e.weights.vector(op.norm.weight, i.compute, op.norm.offset),
        domain="com.microsoft",
        skip=(1, 2),
        epsilon=float(op.norm.eps),
    )
    e.norms_of_sums[results[-1]] = results[0]
    return results[-1]  # without the sum, only the norm reads this


# Each takes the emitter, the instruction, its operation, and its operands as `compute`.
_EMITTERS: Mapping[type, Callable[..., Value]] = {
    Clip: lambda e, i, op, x, low, high: e.b("Clip", x, low, high),
    Copy: lambda e, i, op, x: x,
    Experts: _experts,
    FusedExperts: _experts,
    HeadLinear: _head_linear,
    Indices: lambda e, i, op, x: e.b("Reshape", x, [-1]),
    LowRank: _low_rank,
    NormOfSkip: lambda e, i, op, total: e.narrowed(i, e.norms_of_sums[total]),
    SkipNorm: _skip_norm,
    WithoutMedia: _without_media,
    p.Activation: _activation,
    p.Elementwise: _elementwise,
    p.Linear: lambda e, i, op, x: e.weights.linear(i.tensor, x),
    p.Lookup: lambda e, i, op, indices: e.narrowed(
        i, e.weights.lookup(i.tensor, indices, i.compute)
    ),
    p.Norm: _norm,
    Rotate: _rotate,
}


def scope_of(tensor: p.Tensor) -> str:
    """`model.layers.3.mlp` as `/model/layers.3/mlp`."""
    path = "".join(f".{part}" if part.isdigit() else f"/{part}" for part in tensor.path.split("."))
    return "/" + path.strip("/")
