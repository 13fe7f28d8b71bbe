"""`python -m tests.bench.gpu` as a user runs it, so that it does not fail on its first day."""

import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import onnx
import pytest
from onnx import helper, numpy_helper

from tests.bench.cuda import builder_folder
from tests.bench.gpu import builder_graph, parity, speed
from tests.bench.gpu.workers import Worker
from tests.releases.installed import environment_of_no_gpu, needs_tracer
from tests.releases.tracing import Step, trace
from tests.support.genai_folder import GenaiFolder
from tests.support.ready import BUILDS

pytestmark = needs_tracer
CASES = {*parity.CASES, *parity.REPLAYS}


def run(folder, *arguments, absent, environment=()):
    """The exit code and the JSON of the command, where the packages in `absent` are."""
    hiding = f"import sys; sys.modules.update(dict.fromkeys({absent!r}))"
    (folder / "sitecustomize.py").write_text(hiding)
    variables = {**os.environ, **dict(environment)}
    paths = filter(None, [str(folder), variables.get("PYTHONPATH")])
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "tests.bench.gpu", "--out", folder / "out.json", *arguments]
    code = subprocess.call(
        [*command, "--minutes", "60"], cwd=Path(__file__).parents[2], env=variables
    )
    data = json.loads((folder / "out.json").read_text())
    assert data["finished"]
    return code, data


def test_parity_holds_on_the_cpu_provider(tmp_path):
    code, data = run(tmp_path, "--cpu", absent=["torch", "transformers", "pytest"])
    assert {result["case"] for result in data["parity"] if result["passed"]} == CASES
    assert code == 0


def test_all_of_it_runs_over_the_stand_in_without_genai(tmp_path):
    absent = ["torch", "transformers", "pytest", "onnxruntime_genai"]
    arguments = "--small", "--dtypes", "bf16"
    code, data = run(tmp_path, *arguments, absent=absent, environment=environment_of_no_gpu())
    # The stand-in computes nothing, and every case must notice.
    assert {result["case"] for result in data["parity"] if not result["passed"]} == CASES
    assert code == 1
    for result in (*data["parity"], *data["times"], *data["kernels"]):
        # Nor does it count an image's patches or a clip's frames, so the graph misses their rows.
        refused = [n for n in result.get("refused", ["all"]) if not re.search("image|audio", n)]
        assert "error" not in result or not refused, result
    assert {(r["model"], r["build"], r["length"]) for r in data["times"] if r["token_ms"]} == {
        (name, build, length)
        for name in builder_graph.NAMES
        for build in (*BUILDS, *speed.PEERS)
        for length in speed.SMALL.lengths
    }
    layers = Counter((r["model"], r["build"]) for r in data["kernels"] for _ in r["layers"])
    assert list(layers.values()) == [2 * speed.SMALL.layers] * 4
    for result in data["kernels"]:
        assert result["ran"] == [result["predicted"]], result


def test_a_crash_a_hang_or_an_error_costs_only_its_own_job():
    with closing(Worker()) as worker:
        for function, argument, seconds, told in (
            (os._exit, 3, 60, "ended with code 3"),
            (time.sleep, 60, 0.1, "stopped after"),
            (int, "x", 60, "invalid literal"),
        ):
            [result] = worker.results(function, [argument], seconds)
            assert told in result["error"]
        assert list(worker.results(iter, [[{"passed": True}]], 60)) == [{"passed": True}]


def described(folder):
    """Each node and weight, with no names: a value is known by all that it is computed from."""
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    graph, nodes = model.graph, Counter()
    weights = {t.name: (t.data_type, *t.dims) for t in graph.initializer}
    known = {"": None, **weights, **{given.name: given.name for given in graph.input}}
    for node in graph.node:
        attributes = sorted((a.name, _plain(a)) for a in node.attribute)
        inputs, used = [known[name] for name in node.input], [*map(bool, node.output)]
        whole = repr((node.domain, node.op_type, attributes, inputs, used))
        known |= {name: hash((whole, at)) for at, name in enumerate(node.output) if name}
        nodes[whole] += 1
    edges = {each.name: (each.type, known[each.name]) for each in (*graph.input, *graph.output)}
    return nodes, Counter(weights.values()), edges, list(model.opset_import), model.ir_version


def _plain(attribute):
    value = helper.get_attribute_value(attribute)
    if attribute.type == attribute.TENSOR:
        return value.data_type, numpy_helper.to_array(value).tolist()
    return value


@pytest.mark.parametrize(("name", "layers"), [("llama3.2", 2), ("gemma4", 6)])
def test_the_peer_is_the_builders_graph_node_for_node(name, layers, tmp_path):
    folders = (
        builder_graph.write(name, tmp_path / name, layers=layers),
        builder_folder(name, layers),
    )
    assert described(folders[0]) == described(folders[1])
    ours, theirs = map(GenaiFolder, folders)
    assert ours.provider_options == theirs.provider_options
    assert all(ours.slots(layer, 8192) == theirs.slots(layer, 8192) for layer in range(layers))
    # ORT fuses by what it knows of shapes, which the builder states and the peer leaves to it.
    ours, theirs = (trace(folder, Step(2000, 1))[0] for folder in folders)
    assert Counter(node.op for node in ours.nodes) == Counter(node.op for node in theirs.nodes)
    assert ours.launches == theirs.launches > 0
