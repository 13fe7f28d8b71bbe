"""Turns the record of a graph into the bytes of an ONNX file."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from attnc._version import __version__
from attnc.emission.graph import ONNX_TYPE, Element, Graph, Inline, Node, Value
from attnc.emission.ops.weights import VIEW
from attnc.lowering.storage import DATA_FILE
from attnc.targets.target import Target


def to_bytes(
    graph: Graph,
    target: Target,
    offsets: Mapping[str, int],
    data_file: str = DATA_FILE,
    batch: str = "batch",
) -> bytes:
    """`offsets` says where each stored value starts in the data file, which need not exist.

    `batch` is the name that the file gives to the batch axis.
    """
    converted = _Converter(offsets, data_file, batch).graph(graph)
    converted.opset_imports[""] = target.opset
    for domain in sorted({node.domain for node in graph.all_nodes()} - {""}):
        converted.opset_imports[domain] = 1
    model = ir.Model(
        converted, ir_version=target.ir_version, producer_name="attnc", producer_version=__version__
    )
    return bytes(ir.to_proto(model).SerializeToString(deterministic=True))


class _Converter:
    """One table of values serves a graph and its bodies, which may read the values around them."""

    def __init__(self, offsets: Mapping[str, int], data_file: str, batch: str) -> None:
        self._data_file = data_file
        self._batch = batch
        self._offsets = offsets
        self._values: dict[Value, ir.Value] = {}

    def graph(self, graph: Graph) -> ir.Graph:
        inputs = [self._define(value) for value in graph.inputs]
        initializers = [self._initializer(constant) for constant in graph.inline]
        initializers += [self._define(value, self._external(value)) for value in graph.stored]
        nodes = [self._node(node) for node in graph.nodes]

        # ONNX wants each output to be the result of a node of that very graph, and listed once.
        own = {value for node in graph.nodes for value in node.outputs}
        outputs = []
        for index, value in enumerate(graph.outputs):
            if value not in own:
                copy = Value(f"{graph.name}/output_{index}", value.element, value.shape)
                nodes.append(self._node(Node(copy.name, "Identity", "", (value,), (copy,), {})))
                value = copy
            own.discard(value)
            outputs.append(self._values[value])
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)

    def _node(self, node: Node) -> ir.Node:
        attributes: dict[str, Any] = {
            name: self.graph(value) if isinstance(value, Graph) else value
            for name, value in node.attributes.items()
        }
        return ir.Node(
            node.domain,
            node.op,
            [self._values[value] if value else None for value in node.inputs],
            ir.convenience.convert_attributes(attributes),
            outputs=[self._define(value) if value else ir.Value(name="") for value in node.outputs],
            name=node.name,
        )

    def _define(self, value: Value, tensor: ir.TensorProtocol | None = None) -> ir.Value:
        defined = self._values[value] = ir.Value(name=value.name, const_value=tensor)
        if tensor is not None:
            defined.dtype, defined.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        elif value.element:
            defined.dtype = _dtype(value.element)
            if value.shape is not None:
                defined.shape = ir.Shape([self._batch if n == "batch" else n for n in value.shape])
        return defined

    def _initializer(self, constant: Inline) -> ir.Value:
        """That of an input is its default, in which each symbolic size is 0."""
        if not (given := self._values.get(constant.value)):
            return self._define(constant.value, _inline(constant))
        shape = [size if isinstance(size, int) else 0 for size in constant.value.shape or ()]
        given.const_value = _inline(Inline(constant.value, np.reshape(constant.data, shape)))
        return given

    def _external(self, value: Value) -> ir.ExternalTensor:
        dtype, shape = _dtype(value.element), ir.Shape(value.shape or ())
        name, _, view = (
            (value.name, "", "") if value.name in self._offsets else value.name.rpartition(VIEW)
        )
        length = math.prod(shape.numpy()) * dtype.bitwidth // 8
        start = self._offsets[name] + (int(view) * length if view.isdigit() else 0)
        return ir.ExternalTensor(
            self._data_file, start, length, dtype, shape=shape, name=value.name
        )


def _inline(constant: Inline) -> ir.Tensor[Any]:
    dtype = _dtype(constant.value.element)
    return ir.Tensor(np.array(constant.data, dtype.numpy()), dtype, name=constant.value.name)


def _dtype(element: Element | None) -> ir.DataType:
    assert element
    return ir.DataType(ONNX_TYPE[element])
