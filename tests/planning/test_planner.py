import json

import pytest

import attnc
from attnc.resources import SPECS
from tests.support import masked
from tests.support.built import command
from tests.support.kv import refusal, transcript

RELEASES = [f"1.{minor}" for minor in range(23, 33)]
WINDOW = "causal and window(8)"


def forms(spec, **options):
    return [group["form"] for group in attnc.explain(spec, **options).data["groups"]]


@pytest.mark.parametrize("ort", RELEASES)
def test_forms_are_allowed_from_the_release_that_gets_them_right(tmp_path, ort):
    spec = masked.write(tmp_path)
    assert forms(spec, ort=ort) == ["internal" if ort < "1.25" else "external"]
    for form, since in {"internal": "1.23", "external": "1.25", "maskless": "1.28"}.items():
        if ort >= since:
            assert forms(spec, ort=ort, form=form) == [form]
        else:
            told = refusal(attnc.explain, spec, ort=ort, form=form)
            assert f"{since} has it" in told and "form works here" in told


@pytest.mark.parametrize(
    ("spec", "options", "expected"),
    [
        ("smollm2.kv", {"ort": "1.26"}, ["internal"]),
        ("smollm2.kv", {"ort": "1.27"}, ["external"]),
        ("smollm2.kv", {"ort": "1.28"}, ["maskless"]),
        ("smollm2.kv", {"dtype": "f32"}, ["external"]),
        ("gemma3.kv", {}, ["external", "maskless"]),
        ("gemma4.kv", {}, ["external", "external"]),
    ],
)
def test_auto_on_cuda(spec, options, expected):
    assert forms(SPECS / spec, **{"provider": "cuda", "dtype": "f16"} | options) == expected


@pytest.mark.parametrize("mask", ["not (k > q)", "causal and window(64)", "causal or prefix(1)"])
def test_a_mask_that_is_causal_by_meaning_may_be_maskless(tmp_path, mask):
    assert forms(masked.write(tmp_path, mask), form="maskless") == ["maskless"]


def test_needs_are_honoured(tmp_path):
    def planned(needs):
        data = attnc.explain(masked.write(tmp_path, WINDOW, cache=f"needs = [{needs}]")).data
        available = {need for need, found in data["abilities"].items() if found["available"]}
        return data["groups"][0]["form"], data["groups"][0]["slots"], available

    assert planned("") == ("external", 8, set())
    assert planned("rewind") == ("external", 8192, {"rewind"})
    assert planned("beams") == ("internal", 8192, {"beams", "rewind"})


def test_a_workaround_names_the_release_that_retires_it(tmp_path):
    spec = masked.write(tmp_path, fields="softcap = 50")
    [workaround] = attnc.explain(spec, ort="1.26").data["groups"][0]["workarounds"]
    assert (workaround["capability"], workaround["retired_in"]) == ("softcap_mask", "1.27")
    assert attnc.explain(spec, ort="1.27").data["groups"][0]["workarounds"] == []


def test_refusals(tmp_path, snapshot):
    cases = [
        ({}, {"form": "maskless", "ort": "1.27"}),
        ({}, {"form": "external", "ort": "1.24"}),
        ({}, {"form": "external", "opset": 23}),
        ({"mask": WINDOW}, {"form": "maskless"}),
        ({"mask": "causal or same_block(image)"}, {"form": "maskless"}),
        ({"fields": "bias = alibi(4)"}, {"form": "maskless"}),
        ({"fields": "scores = raw"}, {"form": "gqa"}),
        ({"mask": "k < q"}, {"form": "gqa"}),
        ({"mask": WINDOW}, {"form": "gqa", "ort": "1.23"}),
        ({"cache": "needs = [beams], form = external"}, {}),
        ({"cache": "needs = [beams, graph_capture]"}, {}),
        ({"cache": "needs = [graph_capture]"}, {"provider": "cuda", "ort": "1.26"}),
        ({}, {"io": "explicit", "form": "internal"}),
        ({}, {"io": "explicit", "ort": "1.24"}),
        ({"mask": "window(8)"}, {}),
        ({"mask": "causal or (k - k) % 7 != 0"}, {"capacity": "128k"}),
        ({"mask": "causal and q * q * q * q * q > k"}, {"capacity": "8k"}),
        ({"mask": " or ".join(["causal", *(f"prefix({n})" for n in range(2, 7))])}, {}),
        ({"mask": "causal or prefix(65)"}, {}),
        ({}, {"capacity": "32768k"}),
        ({}, {"capacity": "lots"}),
        ({}, {"without": ["rings"]}),
        ({}, {"logits": "first"}),
    ]
    snapshot(
        transcript(
            (
                f"{parts} {options}",
                refusal(attnc.explain, masked.write(tmp_path, **parts), **options),
            )
            for parts, options in cases
        )
    )


def test_warnings(tmp_path, snapshot):
    cases = [
        ({}, {"provider": "cuda", "capacity": 100}),
        ({}, {"provider": "cuda", "ort": "1.26", "form": "external"}),
        ({}, {"ort": "1.23"}),
        ({}, {"ort": "1.23", "logits": "last"}),
        ({"cache": "needs = [graph_capture]"}, {}),
        ({"mask": "causal and window(0)"}, {}),
    ]
    pairs = []
    for parts, options in cases:
        [warning] = attnc.explain(masked.write(tmp_path, **parts), **options).warnings
        pairs.append((f"{parts} {options}", warning))
    snapshot(transcript(pairs))


def test_a_genai_that_cannot_drive_the_model_is_named():
    warnings = attnc.explain(SPECS / "gemma4.kv", ort="1.28").warnings
    assert any("genai cannot drive" in w.message and "0.18.0" in w.message for w in warnings)


def test_a_capacity_beyond_the_position_table_is_refused(tmp_path):
    spec = tmp_path / "gpt2.kv"
    lines = (SPECS / "gpt2.kv").read_text().splitlines()
    spec.write_text("\n".join(line for line in lines if not line.startswith("  positions = ")))
    assert attnc.explain(spec).data["capacity"] == 1024
    assert "the 1024 rows of `wpe.weight`" in refusal(attnc.explain, spec, capacity=1025)


def test_explain(capsys, snapshot):
    status, out, err = command(capsys, "explain", "gemma4.kv", "--target=cuda", "--capacity=32k")
    assert status == 0 and "ready spec" in err
    snapshot(out)
    _, out, _ = command(capsys, "explain", SPECS / "gemma4.kv", "--json")
    assert json.loads(out) == attnc.explain(SPECS / "gemma4.kv").data
