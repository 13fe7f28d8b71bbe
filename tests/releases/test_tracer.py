"""The tracer itself, on graphs whose work is known."""

import json

import numpy as np
import onnx
import pytest

from tests.releases.installed import needs_tracer
from tests.releases.tracing import Step, trace

pytestmark = needs_tracer

GRAPH = """
<ir_version: 10, opset_import: ["": 23]>
g (int64[batch, sequence] input_ids) => (float[batch, 1, 4] logits, float[rows, 1024] extra) {{
  shape = Constant<value = int64[3] {{1, 1, 4}}>()
  width = Constant<value = int64[1] {{1024}}>()
  flat = Constant<value = int64[1] {{-1}}>()
  largest = ReduceMax(input_ids)
  number = Cast<to = 1>(largest)
  logits = Expand(number, shape)
  {}
}}
"""


def folder_of(tmp_path, nodes):
    model = onnx.parser.parse_model(GRAPH.format(nodes))
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": {}}}))
    return tmp_path


def test_a_value_read_back_is_the_one_given_and_costs_a_wait(tmp_path):
    nodes = """count = Reshape(largest, flat)
               size = Concat<axis = 0>(count, width)
               extra = Expand(number, size)"""
    steps = [Step(0, 8, reads=(np.array([rows, 1024]),)) for rows in (100, 300)]
    few, many = trace(folder_of(tmp_path, nodes), *steps)
    assert many.peak - few.peak == 200 * 1024 * 4
    assert few.waits
    assert not few.error and not few.on_cpu


def test_each_launch_is_put_to_its_node(tmp_path):
    nodes = "wide = Expand(number, width) extra = Tanh(wide)"
    [traced] = trace(folder_of(tmp_path, nodes), Step(0, 8))
    [tanh] = [node for node in traced.nodes if node.name == "extra"]
    assert (tanh.launches, tanh.moved, traced.waits) == (1, 2 * 1024 * 4, 0)
    assert traced.launches == sum(node.launches for node in traced.nodes[:-1])


def test_work_on_the_cpu_is_noticed(tmp_path):
    [traced] = trace(
        folder_of(tmp_path, "wide = Expand(number, width) extra = Acosh(wide)"), Step(0, 8)
    )
    assert [node.name for node in traced.on_cpu] == ["extra"]


def test_a_graph_that_cannot_be_captured_is_refused(tmp_path):
    folder = folder_of(tmp_path, "wide = Expand(number, width) extra = Acosh(wide)")
    with pytest.raises(RuntimeError, match="capture"):
        trace(folder, Step(0, 1), capture=True)
