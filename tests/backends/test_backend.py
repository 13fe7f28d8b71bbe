"""A provider is its record: planning and lowering follow the record, and never the name."""

from dataclasses import replace

import pytest

from attnc.backends.cpu import CPU
from attnc.backends.registry import BACKENDS
from attnc.commands.plan import plan
from attnc.emission import graphs
from attnc.ir.program import Op
from attnc.lowering.pipeline import NAMES
from attnc.resources import SPECS


def operators(monkeypatch, **changes):
    monkeypatch.setitem(BACKENDS, "cpu", replace(CPU, **changes))
    planned = plan(SPECS / "gemma3.kv")
    return planned, {node.op for node in graphs.build(planned)["model.onnx"].all_nodes()}


def test_every_rule_that_a_backend_lists_exists():
    assert {rule for backend in BACKENDS.values() for rule in backend.rules} <= set(NAMES)


def test_a_backend_without_control_flow_gets_none_whatever_its_rules(monkeypatch):
    assert {"If", "Loop"} <= operators(monkeypatch)[1]
    assert not {"If", "Loop"} & operators(monkeypatch, control_flow=False)[1]


def test_a_backend_gets_only_the_rules_that_it_lists(monkeypatch):
    planned, _ = operators(monkeypatch, rules=("folded_heads",), key_alignment=48)
    decisions = [*planned.decisions, *(d for group in planned.groups for d in group.decisions)]
    assert {d.name for d in decisions if d.on} == {"ring", "folded_heads", "length_check"}
    assert [group.slots for group in planned.groups] == [512, 8208]


def test_an_operation_must_declare_its_rows_states_and_weights():
    class Convolution(Op):
        weights = ()

    with pytest.raises(TypeError, match=r"mixes_rows.*states"):
        Convolution()
