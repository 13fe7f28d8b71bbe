"""Which nodes of a CUDA graph have no CUDA kernel."""

from attnc.emission.graph import ONNX_TYPE
from attnc.emission.graphs import build
from attnc.targets import table

ELEMENTS = {number: element for element, number in ONNX_TYPE.items()}
GIVES = dict.fromkeys(["Less", "LessOrEqual", "Greater", "Equal", "IsNaN"], "bool")
GIVES |= dict.fromkeys(["Shape", "Size", "NonZero", "ArgMax"], "i64")


def on_the_host(planned):
    """Each (operator, element) with no kernel. A node on constants alone is folded at load."""
    kernels = {
        (name, element)
        for row in table.CUDA_OPERATORS
        if planned.target.supports(row.needs)
        for name in row.names
        for element in row.types
    }
    found, elements, varying = set(), {}, set()

    def visit(graph):
        varying.update(graph.inputs)
        for node in graph.nodes:
            if node.op == "If":
                for branch in node.attributes.values():
                    visit(branch)
                for output, inner in zip(node.outputs, branch.outputs, strict=True):
                    elements[output] = elements.get(inner) or inner.element
                varying.update(node.outputs)
                continue
            given = [value and (elements.get(value) or value.element) for value in node.inputs]
            data = given[1 if node.op == "Where" else 0]
            result = ELEMENTS[node.attributes["to"]] if node.op == "Cast" else data
            result = given[2] if node.op == "GatherBlockQuantized" else GIVES.get(node.op, result)
            elements.update(dict.fromkeys(node.outputs, result))
            if varying.intersection(node.inputs):
                varying.update(filter(None, node.outputs))
                found.add((node.op, data))

    for graph in build(planned).values():
        visit(graph)
    return found - kernels
