"""The row-wise operations of a tensor program as ONNX nodes, on [tokens, width] values."""

from __future__ import annotations

from collections.abc import Sequence

from attnc.emission.graph import Builder, Element, Value
from attnc.emission.weights import Weights
from attnc.ir import program as p
from attnc.planning.plan import Plan

_ELEMENTWISE = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}
_F16_NORMAL = (2.0**-14, 65504.0)


class TensorEmitter:
    def __init__(self, b: Builder, plan: Plan) -> None:
        self.b = b
        self.weights = Weights(b, plan.storage)
        self._dtype = plan.target.dtype
        self._casts: dict[tuple[Value, Element], Value] = {}

    def element(self, tensor: p.Tensor) -> Element:
        if isinstance(tensor.op, p.Input):
            return "f32" if tensor.width else "i64"
        return "f32" if tensor.in_f32 else self._dtype

    def convert(self, value: Value, tensor: p.Tensor, element: Element) -> Value:
        """The tensor's value in another type. Consumers share one Cast, so they can be fused."""
        if self.element(tensor) == element:
            return value
        if (value, element) not in self._casts:
            self._casts[value, element] = self.b.cast(value, element)
        return self._casts[value, element]

    def emit(self, tensor: p.Tensor, inputs: Sequence[Value | None]) -> Value:
        """`inputs` has None in the place of a constant."""
        b, op, element = self.b, tensor.op, self.element(tensor)
        pairs = list(zip(tensor.inputs, inputs, strict=True))
        if isinstance(op, p.Lookup):
            assert inputs[0]
            return self.weights.lookup(tensor, inputs[0])
        if isinstance(op, p.Norm):
            return self._norm(tensor, op, self._operand(*pairs[0], "f32"))
        if isinstance(op, p.Elementwise):
            return self._elementwise(op, pairs, element)
        operands = [self._operand(source, value, element) for source, value in pairs]
        match op:
            case p.Linear():
                return self.weights.linear(tensor, operands[0])
            case p.Slice(start):
                return b("Slice", operands[0], [start], [start + tensor.width], [1])
            case p.Activation("silu"):
                return b("Mul", operands[0], b("Sigmoid", operands[0]))
            case p.Activation("gelu_tanh"):
                return b("Gelu", operands[0], approximate="tanh")
            case p.Activation(name):
                return b(name.title(), operands[0])
        raise AssertionError(f"{op} is not row-wise")

    def run(self, tensors: Sequence[p.Tensor], inputs: dict[str, Value]) -> Value:
        """Emit tensors among which none attends, and give the last one's value."""
        values: dict[p.Tensor, Value] = {}
        for tensor in tensors:
            if isinstance(tensor.op, p.Input):
                values[tensor] = inputs[tensor.op.name]
            elif not isinstance(tensor.op, p.Constant):
                with self.b.scope(scope_of(tensor)):
                    values[tensor] = self.emit(tensor, [values.get(x) for x in tensor.inputs])
        return values[tensors[-1]]

    def _elementwise(
        self, op: p.Elementwise, pairs: Sequence[tuple[p.Tensor, Value | None]], element: Element
    ) -> Value:
        left, right = (_number(source) for source, _ in pairs)
        # ORT would remove a step that does nothing, and can break its own fusions in doing so.
        neutral = 0 if op.operator in "+-" else 1
        if right == neutral or (left == neutral and op.operator in "+*"):
            return self._operand(*pairs[0 if right == neutral else 1], element)
        number = abs(left or right or 1)
        fits = element != "f16" or _F16_NORMAL[0] <= number <= _F16_NORMAL[1]
        operands = (self._operand(*pair, element if fits else "f32") for pair in pairs)
        result = self.b(_ELEMENTWISE[op.operator], *operands)
        return result if fits else self.b.cast(result, element)

    def _operand(self, source: p.Tensor, value: Value | None, element: Element) -> Value:
        if value:
            return self.convert(value, source, element)
        assert isinstance(source.op, p.Constant)
        if isinstance(source.op.value, p.Weight):
            return self.weights.vector(source.op.value, element)
        return self.b.const(float(source.op.value), element)

    def _norm(self, tensor: p.Tensor, op: p.Norm, x: Value) -> Value:
        # Always in f32: the square of an ordinary activation overflows f16.
        b, element = self.b, self.element(tensor)
        if op.weight:
            scale = self.weights.vector(op.weight, "f32", op.offset)
        else:
            scale = b("Expand", b.const(1.0, "f32"), [op.per])
        if op.per != tensor.width:
            x = b("Reshape", x, [-1, op.per])
        if op.kind == "rms":
            x = b("RMSNormalization", x, scale, axis=-1, epsilon=float(op.eps))
        else:
            bias = self.weights.vector(op.bias, "f32") if op.bias else None
            x = b("LayerNormalization", x, scale, bias, axis=-1, epsilon=float(op.eps))
        x = x if element == "f32" else b.cast(x, element)
        return x if op.per == tensor.width else b("Reshape", x, [-1, tensor.width])


def _number(tensor: p.Tensor) -> float | None:
    op = tensor.op
    return op.value if isinstance(op, p.Constant) and not isinstance(op.value, p.Weight) else None


def scope_of(tensor: p.Tensor) -> str:
    """`model.layers.3.mlp` as `/model/layers.3/mlp`."""
    path = "".join(f".{part}" if part.isdigit() else f"/{part}" for part in tensor.path.split("."))
    return "/" + path.strip("/")
