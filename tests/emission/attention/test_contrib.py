"""Contrib kernels on the standard caches, against NumPy at real sizes."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnc
from attnc.resources import SPECS
from attnc.runtime.genai_session import GenaiSession
from tests.support.built import built, command
from tests.support.contrib import (
    ALL,
    CUDA,
    DECODE,
    IMAGES,
    READER,
    RING,
    ROOM,
    TURNS,
    rows_with_images,
    rules,
)
from tests.support.graphs import nodes_of
from tests.support.masked import BLOCK, Masked, biases, cacheable, largest_error, text
from tests.support.parity import assert_parity
from tests.support.tiny import tiny

GQA = "GroupQueryAttention"


def graph_of(folder):
    return onnx.load(folder / "model.onnx", load_external_data=False).graph


@pytest.mark.parametrize(
    ("mask", "fields", "options", "expected"),
    [
        ("causal", "", {}, ALL),
        ("causal", "", {"io": "explicit"}, ALL),
        ("causal", "", {"logits": "all"}, ALL),
        ("causal", "", {"ort": "1.25"}, DECODE),
        ("causal", "", {"dtype": "f16"}, DECODE),
        ("causal", "softcap = 2", {}, DECODE),
        ("causal", "bias = alibi(4)", {}, READER),
        (IMAGES, "", {}, DECODE),
        ("causal and window(256)", "", {}, READER),
        ("causal and window(256)", "", {"io": "explicit"}, READER),
        ("causal and window(256)", "", {"without": ["ring"]}, DECODE),
        ("causal and window(256)", "", {"ort": "1.30"}, []),
        (f"window(128) and {IMAGES}", "", {}, READER),
        ("causal and chunked(96)", "", {}, READER),
        ("causal and (first(4) or window(128))", "", {}, []),
        ("causal", "", CUDA, ALL),
        ("causal", "", {**CUDA, "ort": "1.28"}, DECODE),
        ("causal", "", {**CUDA, "io": "explicit"}, ALL),
        ("causal and window(256)", "", {**CUDA, "without": ["ring"]}, ALL),
        (IMAGES, "", CUDA, DECODE),
        ("causal and window(256)", "softcap = 2", CUDA, RING),
        ("causal and window(8)", "", CUDA, RING),
        ("causal and window(8)", "", {**CUDA, "io": "explicit", "logits": "all"}, RING),
        ("causal and window(8)", "", {**CUDA, "without": ["top_branch"]}, RING),
        ("causal and window(5)", "", CUDA, RING),
        ("causal and window(8)", "", {**CUDA, "needs": ["graph_capture"]}, READER),
        ("causal and window(8)", "", {**CUDA, "ort": "1.30"}, []),
        (f"window(8) and {IMAGES}", "", CUDA, RING),
        (f"window(128) and {IMAGES}", "", {**CUDA, "without": ["top_branch"]}, RING),
        ("causal and chunked(96)", "", CUDA, []),
    ],
    ids=str,
)
def test_ragged_turns_give_what_each_row_gives_alone(tmp_path, mask, fields, options, expected):
    model = Masked(tmp_path, mask, fields, ROOM)
    driver = model.driver(batch=2, contrib=True, **options)
    assert rules(tmp_path / "out") == expected
    tolerance = 0.05 if options.get("dtype") == "f16" else 1e-3
    assert largest_error(driver, model.reference, rows_with_images(), TURNS) < tolerance


@pytest.mark.parametrize(
    "group",
    [
        {"rope": "rotary(base = 100, interleaved = true)"},
        {"rope": "rotary(base = 100, fraction = 0.5)", "head_dim": 32},
        {"rope": "rotary(base = 100, fraction = 0.5)"},
        {"rope": "none", "kv_heads": 4},
    ],
    ids=str,
)
def test_each_kind_of_rotation(tmp_path, group):
    model = Masked(tmp_path, **group)
    turns = [(9, 4), (1, 1), (2, 6), (1, 1)]
    driver = model.driver(batch=2, contrib=True)
    assert rules(tmp_path / "out") == ALL
    assert largest_error(driver, model.reference, [text(20, 1), text(20, 2)], turns) < 1e-3


@pytest.mark.parametrize("options", [{}, CUDA], ids=["cpu", "cuda"])
def test_graph_capture_keeps_one_node_for_both_phases(tmp_path, options):
    model = Masked(tmp_path, cache=f"{ROOM}, needs = [graph_capture]")
    driver = model.driver(batch=2, contrib=True, **options)
    operators = {node.op_type for node in nodes_of(graph_of(tmp_path / "out"))}
    assert GQA in operators and not operators & {"If", "Loop"}
    assert largest_error(driver, model.reference, rows_with_images(), TURNS) < 0.05


@pytest.mark.parametrize("mask", ["causal", "causal and window(256)"])
def test_a_short_max_length_works_and_is_not_overrun(tmp_path, mask):
    model = Masked(tmp_path, mask, cache=ROOM)
    folder, row = model.compile(contrib=True), text(41)
    session = GenaiSession(folder, threads=1)
    session.shorten(40)
    assert largest_error(session, model.reference, [row], [(20,), (1,), (17,), (1,)]) < 1e-3

    decoder = attnc.Driver(folder, max_length=40, threads=1)
    binding = decoder.session.io_binding()
    binding.bind_cpu_input("input_ids", np.array([row[40:]]))
    binding.bind_cpu_input("attention_mask", np.ones((1, 41), np.int64))
    binding.bind_output("logits")
    for name, buffer in decoder.caches.items():
        binding.bind_ortvalue_input(name, buffer)
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)
    with pytest.raises(RuntimeError):
        decoder.session.run_with_iobinding(binding)


@pytest.mark.parametrize("options", [{}, CUDA, {"ort": "1.25"}], ids=str)
@pytest.mark.parametrize("name", ["qwen3", "gemma4-e", "gemma4"])
def test_families_match_transformers_in_genai(name, options):
    folder = built(name, capacity=512, contrib=True, **options)
    assert rules(folder)
    tolerance = 0.15 if options == CUDA else 1e-3
    reference = tiny(name)
    assert_parity(
        folder,
        lambda ids, media=None: reference.logits(ids),
        tolerance=tolerance,
        only=["long prompt", "chunks", "long second turn", "padded batch"],
    )


@pytest.mark.parametrize("options", [{}, CUDA], ids=["cpu", "cuda"])
def test_the_inputs_outputs_and_cache_contents_are_the_standard_ones(options):
    folders = [built("gemma4-e", contrib=contrib, **options) for contrib in (False, True)]
    standard, contrib = map(graph_of, folders)
    assert (standard.input, standard.output) == (contrib.input, contrib.output)
    drivers = [attnc.Driver(folder, provider="cpu", threads=1) for folder in folders]
    ids = tiny("gemma4-e").tokens(22)
    for driver in drivers:
        for step in (ids[:19], ids[19:20], ids[20:21], ids[21:]):
            driver.step([step])
    for name, cache in drivers[0].caches.items():
        tolerance = 0.05 if options else 1e-4
        np.testing.assert_allclose(drivers[1].caches[name].numpy(), cache.numpy(), atol=tolerance)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"quant": "int4"}, True),
        ({"cache_dtype": "int8"}, True),
        ({"quant": "int4", "contrib": False}, False),
        ({"quant": "int4", "form": "external"}, False),
        ({"form": "maskless", "contrib": True}, True),
    ],
    ids=str,
)
def test_contrib_is_the_default_only_when_quantised(options, expected):
    data = attnc.explain(SPECS / "smollm2.kv", **options).data
    assert data["target"]["contrib"] is expected
    assert ("gqa" in data["relies_on"]) == (expected and "form" not in options)


@pytest.mark.parametrize(
    ("spec", "options"),
    [("llama3.2", {**CUDA, "contrib": True}), ("gemma3", {"quant": "int4"}), ("gemma4", CUDA)],
    ids=str,
)
def test_the_summary_names_every_contrib_operator(tmp_path, spec, options):
    compiled = attnc.compile(SPECS / f"{spec}.kv", tmp_path, no_weights=True, **options)
    found = {node.op_type for node in nodes_of(graph_of(tmp_path)) if node.domain}
    named = re.search("contrib operators: (.*)", str(compiled))
    assert set(named[1].split(", ") if named else ()) == found
    assert ("--contrib would be faster" in str(compiled)) == (not found)


def test_folded_heads_keep_a_group_where_many_share_a_kv_head():
    local, shared = attnc.explain(SPECS / "gemma4.kv", contrib=True).data["groups"]
    assert local["decisions"]["gqa_reader"]["on"]
    assert not any(d["on"] for name, d in shared["decisions"].items() if name.startswith("gqa"))
    assert "--contrib" not in str(attnc.explain(SPECS / "gemma4-e2b.kv")).split("\n\n")[0]


def test_the_target_field_and_the_flags(tmp_path, capsys):
    spec = Masked(tmp_path).spec
    spec.write_text(spec.read_text().replace('ort = "1.32"', 'ort = "1.32", contrib = true'))
    assert GQA in command(capsys, "explain", spec)[1].split("\n\n")[0]
    assert GQA not in command(capsys, "explain", spec, "--no-contrib")[1].split("\n\n")[0]
    status, _, message = command(capsys, "explain", spec, "--no-contrib", "--form", "gqa")
    assert status == 1 and "`contrib = false`" in message
    with pytest.raises(attnc.AttncError, match="`contrib` must be bool"):
        attnc.explain(spec, contrib="no")


@pytest.mark.parametrize("options", [{"ort": "1.28"}, CUDA], ids=["cpu", "cuda"])
def test_both_branches_write_in_place_and_ort_warns_of_nothing(tmp_path, capfd, options):
    model = Masked(tmp_path, IMAGES)
    session = onnxruntime.SessionOptions()
    session.log_severity_level = 2
    folder = model.compile(contrib=True, **options)
    driver = attnc.Driver(folder, provider="cpu", session_options=session)
    assert largest_error(driver, model.reference, [text(9)], [(5,), (1,), (2,), (1,)]) < 0.05
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("options", [{"contrib": True}, {"form": "gqa"}], ids=str)
@pytest.mark.parametrize("mask", ["causal", "causal and window(256)"])
def test_the_logits_of_pads_are_finite(tmp_path, mask, options):
    """GroupQueryAttention leaves their rows unwritten if it is told that they are pads."""
    driver = Masked(tmp_path, mask, cache=ROOM).driver(batch=2, logits="all", **options)
    rows = rows_with_images()
    driver.step([rows[0][:300], rows[1][:7]])
    padded = driver.output("logits")[1, 7:]
    assert np.isfinite(padded).all()
    driver.reset()
    driver.step([rows[1][:300], rows[1][:7]])
    np.testing.assert_allclose(driver.output("logits")[1, 7:], padded, atol=1e-4)


def test_a_sum_that_only_its_norm_reads_is_not_an_output():
    """ORT never frees an output that nothing reads."""
    nodes = [*nodes_of(graph_of(built("qwen3", contrib=True, **CUDA)))]
    fused = [node for node in nodes if node.op_type == "SkipSimplifiedLayerNormalization"]
    assert sorted(len(node.output) for node in fused) == [1, 1, 4, 4, 4, 4, 4, 4]  # two programs


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        ("causal", {}, DECODE),
        ("causal", CUDA, ALL),
        ("causal and window(128)", {}, READER),
        ("causal and window(8)", CUDA, RING),
    ],
    ids=str,
)
def test_sinks(tmp_path, mask, options, expected):
    model = Masked(tmp_path, mask, cache=ROOM, sinks=', sinks = weight("sinks", [4])')
    driver = model.driver(batch=2, contrib=True, **options)
    assert rules(tmp_path / "out") == expected
    error = largest_error(driver, model.reference, rows_with_images(), TURNS)
    assert error < (0.05 if options else 1e-3)


@settings(max_examples=12)
@given(mask=cacheable, bias=st.none() | biases)
def test_any_mask_and_bias(tmp_path_factory, mask, bias):
    fields = f"bias = {bias}" if bias else ""
    model = Masked(tmp_path_factory.mktemp("mask"), mask, fields)
    rows = [text(30, 1), text(30, 2)]
    rows[0][4:8] = [BLOCK] * 4
    turns = [(10, 3), (1, 1), (2, 9), *[(1, 1)] * 6, (5, 5), (1, 1)]
    assert largest_error(model.driver(batch=2, contrib=True), model.reference, rows, turns) < 1e-3
