import pytest

from attnc.targets.target import resolve
from tests.support.kv import refusals, transcript


def resolved(ort="1.32", **fields):
    defaults = {"provider": "cpu", "genai": None, "opset": None, "dtype": "f32", "quant": "none"}
    return resolve(name="t", ort=ort, quant_overrides=(), spans={}, **defaults | fields)


def target(ort="1.32", **fields):
    return resolved(ort, **fields)[0]


@pytest.mark.parametrize(
    "capability, before, first, fields",
    [
        ("tensor_scatter", "1.24.4", "1.25.0", {}),
        ("nonpad", "1.24", "1.25", {}),
        ("softcap_mask", "1.26", "1.27", {}),
        ("causal_nonpad", "1.27.9", "1.28", {}),
        ("masked_row_zero", "1.27", "1.28", {}),
        ("attention_dtype", "1.24", "1.25", {"dtype": "f16"}),
        ("gqa_window", "1.23", "1.24", {}),
        ("causal_nonpad", "1.27", "1.28", {"provider": "cuda"}),
        ("large_head_mixed", "1.27", "1.28", {"provider": "cuda"}),
        ("device_ops", "1.26", "1.27", {"provider": "cuda"}),
        ("genai_short_buffers", "1.29", "1.30", {}),
    ],
)
def test_both_sides_of_a_boundary(capability, before, first, fields):
    assert not target(before, **fields).supports(capability)
    assert target(first, **fields).supports(capability)
    assert target("1.32", **fields).supports(capability)


def test_a_capability_that_a_later_release_loses_is_not_supported():
    assert target("1.28").expects("fused_opset_25")
    assert not target("1.28").supports("fused_opset_25")


def test_the_opset_and_the_dtype_count():
    assert not target(opset=23).supports("tensor_scatter")
    assert target("1.25", provider="cuda", opset=23).supports("device_ops")
    assert not target(provider="cuda").supports("gqa")
    assert target(provider="cuda", dtype="bf16").supports("gqa")


@pytest.mark.parametrize(
    "ort, genai, opset",
    [
        ("1.23", "0.11.4", 23),
        ("1.23.0", "0.11.4", 23),
        ("1.25.0", "0.12.2", 24),
        ("1.25", "0.13.2", 24),
        ("1.27", "0.14.1", 24),
        ("1.30", "0.17.1", 24),
        ("1.31.1", "0.18.0", 24),
    ],
)
def test_defaults(ort, genai, opset):
    found, warnings = resolved(ort)
    assert (str(found.ort), str(found.genai), found.opset, warnings) == (ort, genai, opset, [])


def test_a_genai_pin_between_known_releases_counts_as_the_earlier():
    assert not target(genai="0.15.0").supports("genai_kv_heads_per_layer")
    assert target(genai="0.15").supports("genai_kv_heads_per_layer")


@pytest.mark.parametrize("pin", ["1.33", "1.100", "2.0"])
def test_a_newer_pin_plans_as_the_newest(pin):
    newer, [warning] = resolved(pin)
    assert "planned as 1.32" in warning.message
    assert newer.supports("causal_nonpad") and newer.genai == target().genai


def test_the_oldest_releases_for_some_capabilities():
    assert target("1.23").oldest_for([]) == ("1.23", "0.11.4")
    assert target().oldest_for([]) == ("1.24", "0.11.4")
    assert target(provider="cuda").oldest_for([]) == ("1.25", "0.11.4")
    assert target().oldest_for(["softcap_mask", "genai_short_buffers"]) == ("1.27", "0.16.0")


def test_only_a_fault_that_an_older_release_would_reach_needs_a_guard():
    assert target().newest_silent(["attention", "tensor_scatter", "gqa_window"]) is None
    assert target(opset=23).newest_silent(["gqa_window"]) == "gqa_window"
    assert target().newest_silent(["nonpad", "causal_nonpad", "softcap_mask"]) == "causal_nonpad"


def test_how_a_lack_reads(snapshot):
    phrases = [
        target("1.27").lack("causal_nonpad"),
        target(opset=23).lack("nonpad"),
        target("1.24", dtype="f16").lack("attention_dtype"),
        target(provider="cuda").lack("gqa"),
        target(provider="cuda").lack("scores_softmax"),
        target().lack("graph_capture"),
        target().lack("fused_opset_25"),
        target("1.27").lack("genai_short_buffers"),
        target(genai="0.14.1").lack("genai_short_buffers"),
    ]
    snapshot("\n".join(phrases))


def test_warnings(snapshot):
    cases = [{"ort": "1.40"}, {"genai": "0.19.0"}, {"ort": "1.27", "genai": "0.16.0"}]
    snapshot(transcript((case, *resolved(**case)[1]) for case in cases))


def test_refusals(tmp_path, snapshot):
    fields = [
        'ort = "1.22"',
        'ort = ">=1.28"',
        'ort = "latest"',
        'ort = "1.32", genai = "0.8.3"',
        'ort = "1.32", opset = 25',
        'ort = "1.32", opset = 22',
        'ort = "1.23", opset = 24',
        'ort = "1.32", dtype = bf16',
        'ort = "1.24", provider = cuda',
    ]
    snapshot(refusals(tmp_path, [f"target cpu {{ {text} }}" for text in fields]))
