"""No node of a CUDA graph lacks a CUDA kernel for the type of its data."""

import pytest

from attnc.commands.plan import plan
from attnc.emission.graph import ONNX_TYPE
from attnc.emission.graphs import build
from attnc.resources import SPECS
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


@pytest.mark.parametrize(
    "spec, options",
    [
        ("gemma4", {"dtype": "f16"}),
        ("gemma4", {"dtype": "bf16"}),
        ("gemma4", {"dtype": "bf16", "quant": "int4", "io": "explicit"}),
        ("gemma4", {"dtype": "f16", "form": "gqa"}),
        ("gemma4-e2b", {"dtype": "bf16", "form": "internal"}),
        ("gemma3", {"dtype": "bf16", "logits": "all"}),
        ("gpt2", {"dtype": "bf16"}),
        ("smollm2", {"dtype": "f16"}),
        ("smollm2", {"dtype": "f32", "ort": "1.27"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value.values()),
)
def test_every_node_has_a_kernel(spec, options):
    assert on_the_host(plan(SPECS / f"{spec}.kv", provider="cuda", **options)) == set()


@pytest.mark.parametrize("form", ["auto", "external"])
def test_a_plan_that_leaves_the_device_says_so(form):
    planned = plan(SPECS / "smollm2.kv", provider="cuda", dtype="f16", ort="1.26", form=form)
    operators = {name for name, _ in on_the_host(planned)}
    assert operators == {"Sin", "Cos", "ReduceMin"} if form == "auto" else "Reshape" in operators
    assert any("run on the CPU" in warning.message for warning in planned.warnings)
