import json

import onnx
import pytest

import attnc
from attnc.runtime.profiling.trace import read_steps
from tests.support.built import command


def profiled(handmade, **options):
    return attnc.profile(attnc.compile(handmade.spec, handmade.out, **options).folder, threads=1)


def calls(profile, phase):
    return {o.operator: o.calls for o in profile.operators if o.phase == phase}


def test_it_counts_what_ran_in_each_phase(handmade):
    profile = profiled(handmade, form="maskless")
    assert (profile.length, profile.tokens) == (56, 8)
    for phase in ("prefill", "decode"):
        assert (calls(profile, phase)["Attention"], calls(profile, phase)["TensorScatter"]) == (
            2,
            4,
        )
    assert not profile.kernels and not profile.transfers


@pytest.mark.parametrize(
    "options, copied",
    [
        ({}, False),
        ({"form": "gqa"}, False),
        ({"io": "explicit"}, False),
        ({"form": "internal"}, True),
        ({"form": "internal", "ort": "1.24", "dtype": "f16"}, True),
    ],
    ids=str,
)
def test_whether_the_cache_is_copied(handmade, options, copied):
    assert profiled(handmade, **options).cache_copied is copied


def test_a_scatter_that_is_not_in_place_is_noticed(handmade):
    file = attnc.compile(handmade.spec, handmade.out, form="maskless").folder / "model.onnx"
    model = onnx.load(file, load_external_data=False)
    index, scatter = next(p for p in enumerate(model.graph.node) if p[1].op_type == "TensorScatter")
    between = onnx.helper.make_node("Max", ["written", "written"], list(scatter.output))
    scatter.output[0] = "written"
    model.graph.node.insert(index + 1, between)
    file.write_bytes(model.SerializeToString())
    profile = attnc.profile(handmade.out)
    assert profile.cache_copied and "not in place" in profile.cache


def test_a_branch_is_not_charged_for_the_nodes_inside_it(tmp_path):
    def event(op, start, duration):
        details = {"op_name": op, "provider": "CPUExecutionProvider"}
        return {
            "cat": "Node",
            "name": "n_kernel_time",
            "ts": start,
            "dur": duration,
            "args": details,
        }

    ended = [event("Add", 0, 5), event("MatMul", 12, 20), event("If", 11, 25), event("If", 10, 30)]
    file = tmp_path / "profile.json"
    file.write_text(json.dumps([*ended, {"cat": "Session", "name": "model_run"}]))
    assert [ran.microseconds for ran in read_steps(file)[0]] == [5, 20, 5, 5]


def test_the_command_prints_a_report_and_leaves_nothing_behind(handmade, capfd, monkeypatch):
    attnc.compile(handmade.spec, handmade.out)
    monkeypatch.chdir(handmade.root)
    before = sorted(handmade.root.rglob("*"))
    status, out, err = command(capfd, "profile", handmade.out, "--length", "9", "--tokens", "2")
    assert (status, err) == (0, "") and sorted(handmade.root.rglob("*")) == before
    assert "prefill of 9 tokens" in out and "cache: written in place" in out


def test_a_prompt_beyond_the_capacity(handmade, refused):
    attnc.compile(handmade.spec, handmade.out)
    with refused():
        attnc.profile(handmade.out, length=60)
