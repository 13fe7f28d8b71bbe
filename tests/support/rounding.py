"""Runs f16 and bf16 graphs with real rounding.

The CPU provider widens f16 between nodes, which hides overflow, and has no bf16 kernels. So a graph
is rewritten to compute in f32 and to round each 16-bit result. That is a device whose kernels
accumulate in f32: what happens inside one node is not rounded.
"""

import itertools
import shutil

import onnx
from onnx import TensorProto, helper

NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NOT_FLOAT = {"Shape", "Size", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}


def rounding_copy(folder):
    """A copy of a model folder, beside it, that the CPU provider runs with real rounding."""
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-rounding"))
    for file in copy.glob("*.onnx"):
        onnx.checker.check_model(file, full_check=True)
        model = onnx.load(file, load_external_data=False)
        _Rewriter().rewrite(model.graph, top=True)
        file.write_bytes(model.SerializeToString())
    return copy


class _Rewriter:
    """Each 16-bit value gets an f32 twin, which its readers take instead."""

    def __init__(self):
        self.narrow = {}  # the twin's name -> the type that it was rounded to
        self.twins = {}
        self.numbers = itertools.count()

    def rewrite(self, graph, top=False):
        """Returns the 16-bit type of each output, or None."""
        nodes = []
        for tensor in graph.initializer:
            if tensor.data_type in NARROW:
                nodes.append(self._widen(tensor.name, tensor.data_type))
        for value in graph.input:
            if (element := value.type.tensor_type.elem_type) in NARROW:
                assert top, "a loop carries a 16-bit value"
                nodes.append(self._widen(value.name, element))
        for node in graph.node:
            nodes += self._rounded(node)
        kinds = [self.narrow.get(self.twins.get(value.name)) for value in graph.output]
        for value, kind in zip(graph.output, kinds, strict=True):
            if kind and not top:
                value.name = self.twins[value.name]
                value.ClearField("type")
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
        return kinds

    def _rounded(self, node):
        node.input[:] = [self.twins.get(name, name) for name in node.input]
        bodies = [self.rewrite(a.g) for a in node.attribute if a.HasField("g")]
        if node.op_type == "Cast":
            to = node.attribute[0].i
            return [node, self._widen(node.output[0], to)] if to in NARROW else [node]
        if bodies:
            kinds = bodies[0][node.op_type == "Loop" :]
        else:
            found = [self.narrow[name] for name in node.input if name in self.narrow]
            kinds = [found[0] if found and node.op_type not in _NOT_FLOAT else None]
            kinds *= len(node.output)
        after = []
        for index, (name, kind) in enumerate(zip(node.output, kinds, strict=True)):
            if name and kind:
                node.output[index] = exact = f"exact_{next(self.numbers)}"
                after += [
                    helper.make_node("Cast", [exact], [name], to=kind),
                    self._widen(name, kind),
                ]
        return [node, *after]

    def _widen(self, name, kind):
        twin = self.twins[name] = f"rounded_{next(self.numbers)}"
        self.narrow[twin] = kind
        return helper.make_node("Cast", [name], [twin], to=TensorProto.FLOAT)
