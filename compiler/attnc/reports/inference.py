"""What a node gives in one step of known size: shapes from ONNX's own inference.

Shapes follow from counts and positions, so ONNX's reference computes the small tensors too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from attnc.emission.graph import ELEMENTS, ONNX_TYPE, Element, Node, element_bytes

_MOST_COMPUTED = 1 << 21  # elements
_MOST_IN_A_SHAPE = 1024


class UnknownShapeError(Exception):
    """A shape depends on the model's own numbers."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A shape and a type, and the numbers if they are known."""

    shape: tuple[int, ...]
    element: Element
    data: NDArray[Any] | None = None

    @staticmethod
    def of(data: Any, element: Element = "i64") -> Tensor:
        array = np.asarray(data, helper.tensor_dtype_to_np_dtype(ONNX_TYPE[element]))
        return Tensor(array.shape, element, array)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * element_bytes(self.element)


def _width(x: Tensor, width: int) -> Tensor:
    return Tensor((*x.shape[:-1], width), x.element)


def _grouped(a: Mapping[str, Any], q: Tensor, k: Tensor | None, _: Any, *rest: Any) -> list[Tensor]:
    packed = 1 if k else (a["num_heads"] + 2 * a["kv_num_heads"]) / a["num_heads"]
    return [_width(q, round(q.shape[2] / packed)), *rest[:2]]


# The outputs of ORT's own operators, which ONNX has no schema for, from attributes and inputs.
CONTRIB: Mapping[str, Callable[..., list[Tensor]]] = {
    "CausalConvWithState": lambda _, x, weight, bias, state: [x, state],
    "GatherBlockQuantized": lambda a, codes, ids, scales, *_: [
        Tensor((*ids.shape, codes.shape[1] * 8 // a["bits"]), scales.element)
    ],
    "GroupQueryAttention": _grouped,
    "LinearAttention": lambda _, q, k, v, state, *gates: [v, state],
    "MatMulNBits": lambda a, x, *_: [_width(x, a["N"])],
    "MoE": lambda _, x, *weights: [x],
    "QMoE": lambda _, x, *weights: [x],
    "SkipSimplifiedLayerNormalization": lambda _, x, *rest: [x] * 4,
    "SwiGLU": lambda _, both: [_width(both, both.shape[-1] // 2)],
}


class Inference:
    """Layers repeat, so it keeps each answer."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._answers: dict[Hashable, list[Tensor]] = {}

    def outputs(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """One for each of the node's outputs, those that it leaves out included."""
        given = (x if x is None or x.data is not None else (x.shape, x.element) for x in inputs)
        key = (node.op, repr(node.attributes), tuple(map(bool, node.outputs)), *given)
        if key not in self._answers:
            self._answers[key] = self._outputs(node, inputs)[: len(node.outputs)]
        return self._answers[key]

    def _outputs(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        x, *rest = inputs
        assert x
        if node.domain or not onnx.defs.has(node.op, self._opset):
            return [replace(y, data=None) for y in CONTRIB[node.op](node.attributes, *inputs)]
        known = all(y.data is not None for y in rest if y)
        if node.op == "Slice" and not known:  # a check, or at the worst a cut that keeps all
            return [x]
        if node.op == "Split" and not known:  # a router's shares, which are taken to be even
            shape, count, axis = list(x.shape), len(node.outputs), node.attributes.get("axis", 0)
            shape[axis] = -(-shape[axis] // count)
            return [Tensor(tuple(shape), x.element)] * count

        named = {f"x{i}": y for i, y in enumerate(inputs) if y}
        proto = helper.make_node(
            node.op,
            [f"x{i}" if y else "" for i, y in enumerate(inputs)],
            [f"y{i}" for i in range(len(node.outputs))],
            **node.attributes,
        )
        if node.op in ("Shape", "Size"):
            return self._computed(proto, {"x0": np.broadcast_to(False, x.shape)})
        shaped = self._shaped(proto, named)
        if known and x.data is not None and math.prod(shaped[0].shape) <= _MOST_COMPUTED:
            found = self._computed(proto, {name: y.data for name, y in named.items()})
            return [Tensor.of(y.data, like.element) for y, like in zip(found, shaped, strict=True)]
        wanted = (y for y, value in zip(shaped, node.outputs, strict=True) if value)
        if any(size < 0 for y in wanted for size in y.shape):
            raise UnknownShapeError
        return shaped

    def _shaped(self, proto: onnx.NodeProto, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """A size that ONNX cannot tell is -1."""
        types = {
            name: helper.make_tensor_type_proto(ONNX_TYPE[x.element], x.shape)
            for name, x in inputs.items()
        }
        data = {
            name: numpy_helper.from_array(x.data)
            for name, x in inputs.items()
            if x.data is not None and x.data.size <= _MOST_IN_A_SHAPE
        }
        schema = onnx.defs.get_schema(proto.op_type, self._opset)
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        return [_tensor(found[name].tensor_type) for name in proto.output]

    def _computed(self, proto: onnx.NodeProto, data: dict[str, Any]) -> list[Tensor]:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(proto, opsets={"": self._opset}).run(None, data)
        return [Tensor(np.shape(result), "i64", np.asarray(result)) for result in results]


def _tensor(found: onnx.TypeProto.Tensor) -> Tensor:
    sizes = (size.dim_value if size.HasField("dim_value") else -1 for size in found.shape.dim)
    return Tensor(tuple(sizes) if found.HasField("shape") else (-1,), ELEMENTS[found.elem_type])
