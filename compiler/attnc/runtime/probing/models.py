"""Models of one node, for testing a runtime: attnc's own probes, and ONNX's conformance cases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from attnc.targets import table

Array = NDArray[Any]


@dataclass(frozen=True)
class NodeCase:
    """A node, what it is given and what it should give. None is an omitted input or output.

    The inputs at the indices in `constants` are initializers. `in_place` maps an output's index to
    that of the input whose buffer it shares. `opset` is the lowest that the node needs.
    NaN in an output stands for any value.
    """

    op: str
    inputs: Sequence[Array | None]
    outputs: Sequence[Array | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = table.LOWEST_OPSET
    domain: str = ""
    constants: Sequence[int] = ()
    in_place: Mapping[int, int] = field(default_factory=dict)
    rtol: float = 2e-4
    atol: float = 2e-4


@dataclass(frozen=True)
class NodeModel:
    """A case as a model, with its arrays and `in_place` under the graph's names."""

    serialised: bytes
    feeds: Mapping[str, Array]
    expected: Mapping[str, Array]
    in_place: Mapping[str, str]


def model_for(case: NodeCase, opset: int) -> NodeModel:
    """NumPy cannot hand bf16 to ORT, so that crosses the edge as f32."""
    node = helper.make_node(
        case.op,
        ["" if array is None else f"in{i}" for i, array in enumerate(case.inputs)],
        ["" if array is None else f"out{i}" for i, array in enumerate(case.outputs)],
        "probe",
        domain=case.domain,
        **case.attributes,
    )
    nodes, feeds, initializers, expected = [node], {}, [], {}
    for index, (name, array) in enumerate(zip(node.input, case.inputs, strict=True)):
        if array is None:
            continue
        if index in case.constants:
            initializers.append(numpy_helper.from_array(array, name))
        elif array.dtype.name == "bfloat16":
            feeds[f"{name}_f32"] = array.astype(np.float32)
            cast = helper.make_node("Cast", [f"{name}_f32"], [name], to=TensorProto.BFLOAT16)
            nodes.insert(0, cast)
        else:
            feeds[name] = array
    for name, array in zip(node.output, case.outputs, strict=True):
        if array is not None and array.dtype.name == "bfloat16":
            nodes.append(helper.make_node("Cast", [name], [f"{name}_f32"], to=TensorProto.FLOAT))
            expected[f"{name}_f32"] = array.astype(np.float32)
        elif array is not None:
            expected[name] = array
    outputs = [helper.make_tensor_value_info(n, _element(a), None) for n, a in expected.items()]
    inputs = [helper.make_tensor_value_info(n, _element(a), a.shape) for n, a in feeds.items()]
    model = helper.make_model(
        helper.make_graph(nodes, case.op, inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)],
        ir_version=table.IR_VERSIONS.get(opset, max(table.IR_VERSIONS.values())),
    )
    shared = {f"out{o}": f"in{i}" for o, i in case.in_place.items() if f"out{o}" in expected}
    return NodeModel(model.SerializeToString(), feeds, expected, shared)


def operators_in(file: Path) -> list[str]:
    return [node.op_type for node in onnx.load(file, load_external_data=False).graph.node]


def onnx_cases() -> dict[str, NodeCase]:
    """The installed onnx package's Attention and TensorScatter node cases, by name."""
    # Importing a module registers its cases. `collect_testcases` would build every operator's.
    package = "onnx.backend.test.case.node"
    for module in ("attention", "tensorscatter"):
        import_module(f"{package}.{module}")
    return {
        case.name: _from_onnx(case)
        for case in import_module(package)._NodeTestCases
        if [node.op_type for node in case.model.graph.node] in (["Attention"], ["TensorScatter"])
    }


def _from_onnx(case: Any) -> NodeCase:
    node = case.model.graph.node[0]
    inputs, outputs = case.data_sets[0]
    return NodeCase(
        node.op_type,
        _spread(node.input, iter(inputs)),
        _spread(node.output, iter(outputs)),
        {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute},
        opset=case.model.opset_import[0].version,
        rtol=case.rtol,
        atol=case.atol,
    )


def _spread(names: Sequence[str], arrays: Iterator[Array]) -> list[Array | None]:
    return [next(arrays) if name else None for name in names]


def _element(array: Array) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)
