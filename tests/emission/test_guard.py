"""The guard on the installed release. tests/releases has it on those that it stops."""

import pytest

from attnc.commands.plan import plan
from attnc.emission.graphs import build
from attnc.emission.guard import CHECKS
from attnc.runtime.libraries import onnxruntime
from attnc.targets.target import bare_release
from tests.releases.jobs import run_guard
from tests.support.guarded import guarded_model


@pytest.mark.parametrize("capability", CHECKS)
def test_it_is_folded_away(capability):
    target, _ = bare_release("cpu", onnxruntime().__version__)
    assert run_guard(guarded_model(capability, "1.28", target)) == ["Abs", "Neg"]


def guard_nodes(spec, **options):
    graph = build(plan(spec, **options))["model.onnx"]
    return [node.name for node in graph.nodes if node.name.startswith("/release_guard/")]


def test_it_is_four_nodes_that_name_the_release_needed_and_not_the_pin(handmade):
    nodes = guard_nodes(handmade.spec, form="maskless")
    assert len(nodes) == 4 and "needs ONNX Runtime 1.28 or later" in nodes[-1]


def test_a_graph_that_no_release_gets_wrong_has_none(handmade):
    assert guard_nodes(handmade.spec, form="internal") == []
