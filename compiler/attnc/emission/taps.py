"""A compiled decoder with extra outputs that show what passes between its layers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

# A layer's output enters a norm or a product of the next layer, whatever was fused.
_READERS = ("Gemm", "MatMulNBits", "RMSNormalization", "LayerNormalization")
_ADDS_THEN_READS = ("SkipSimplifiedLayerNormalization", "SkipLayerNormalization")


def with_taps(file: Path, projection: NDArray[Any]) -> tuple[bytes, list[str]]:
    """The graph, and its new outputs' names.

    Each is a value cut into rows of the projection's length, times the projection: a few numbers
    for each token, so that a long step of a large model can show every layer.
    """
    model = onnx.load(file, load_external_data=False)
    graph, width = model.graph, len(projection)
    constants = {"projection": projection, "width": [width], "zero": [0], "all": [-1]}
    for name, data in constants.items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(data), f"/tap/{name}"))
    names = []
    # ORT runs the last output's nodes first, so in this order no value waits long for its tap.
    for terms in reversed(dict.fromkeys(_sources(graph).values())):
        names.append(_tap(graph, terms))
    for node in [node for node in graph.node if node.op_type == "If"]:
        programs = [attribute.g for attribute in node.attribute]
        first, second = map(_sources, programs)
        shared = {(terms, second[path]): None for path, terms in first.items() if path in second}
        for both in reversed(shared):
            for program, terms in zip(programs, both, strict=True):
                program.output.append(_described(_tap(program, terms)))
            names.append(f"/tap/{len(names)}")
            node.output.append(names[-1])
    graph.output.extend(map(_described, names))
    return bytes(model.SerializeToString()), names


def _sources(graph: onnx.GraphProto) -> dict[str, tuple[str, ...]]:
    """The terms of what each reader is given, by the reader's path within its program."""
    return {
        node.name.removeprefix(graph.name): tuple(
            node.input[: 1 if node.op_type in _READERS else 2]
        )
        for node in graph.node
        if node.op_type in (*_READERS, *_ADDS_THEN_READS)
    }


def _tap(graph: onnx.GraphProto, terms: tuple[str, ...]) -> str:
    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"/tap/{graph.name}/{len(graph.node)}"
        graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    flat = add("Reshape", add("Add", *terms) if terms[1:] else terms[0], "/tap/all")
    rows = add("Div", add("Shape", flat), "/tap/width")
    whole = add("Slice", flat, "/tap/zero", add("Mul", rows, "/tap/width"))
    matrix = add("Reshape", whole, add("Concat", rows, "/tap/width", axis=0), allowzero=1)
    return add("MatMul", add("Cast", matrix, to=onnx.TensorProto.FLOAT), "/tap/projection")


def _described(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
