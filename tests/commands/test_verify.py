import json
import re
import shutil
import sys

import numpy as np
import pytest

import attnc
from attnc.commands import verify as verify_command
from attnc.frontend.load import load
from attnc.verification.numpy_model import NumpyModel
from attnc.verification.shrink import with_random_checkpoint
from tests.support import kv
from tests.support.built import built, change_json, command, copy, edited
from tests.support.kv import refusal, transcript
from tests.support.tiny import make, tiny

OVERLAY = "window(8) and (causal or same_block(image))"
EVERYWHERE = (
    ("mask = causal", "mask = causal or same_block(image)"),
    (OVERLAY, "(causal and window(8)) or same_block(image)"),
)


def failed(result):
    return {outcome.scenario for outcome in result.outcomes if not outcome.passed}


def damaged(folder, tmp_path, share):
    """A copy in which a stretch from the middle of the data file is zeros."""
    folder = copy(folder, tmp_path)
    data = np.fromfile(folder / "model.onnx.data", np.uint8)
    start = len(data) // 8 * 4
    data[start : start + int(len(data) * share) // 4 * 4] = 0
    data.tofile(folder / "model.onnx.data")
    return folder


def test_the_table_of_a_right_model(capsys, snapshot):
    status, table, errors = command(capsys, "verify", tiny("gemma4").spec, "--capacity", 64)
    assert (status, errors) == (0, "")
    table = re.sub(r"\d\.\de-0[5-9]", "x.xe-0x", table)
    snapshot(re.sub(r"transformers [\d.]+", "transformers N", table))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma2", {}),
        ("gemma4-31b", {}),
        ("gemma4-e", {"form": "internal"}),
        ("gemma3-multimodal", {"io": "explicit"}),
        ("gpt2", {"logits": "all"}),
        ("gemma4", {"dtype": "f16"}),
    ],
)
def test_right_models_pass(name, options):
    result = attnc.verify(built(name, **options))
    assert result.reference == "transformers"
    assert result.passed, str(result)


@pytest.mark.parametrize("window", [7, 9])
def test_it_catches_a_window_off_by_one(window, capsys):
    folder = built("mistral", ("window(8)", f"window({window})"))
    status, table, _ = command(capsys, "verify", folder)
    assert status == 1
    assert re.search(r"decode past the window of 8 .*FAIL", table)


@pytest.mark.parametrize("mask", ["causal and window(513)", "causal"])
def test_it_catches_a_wrong_or_forgotten_window_of_a_real_size(mask, tmp_path):
    wide = make("mistral", tmp_path / "wide", sliding_window=512, max_position_embeddings=640)
    wide.spec.write_text(wide.spec.read_text().replace("causal and window(512)", mask))
    names = failed(attnc.verify(wide.spec))
    assert any(name.startswith("decode past the window") for name in names)
    assert "window size" in names


def test_it_catches_a_dropped_overlay():
    result = attnc.verify(built("gemma4", (OVERLAY, "window(8) and causal")))
    assert failed(result) == {"adjacent images", "image in a second turn"}


def test_the_image_rule_comes_from_the_flag_and_not_from_the_spec():
    folder = built("gemma4", *EVERYWHERE)
    assert failed(attnc.verify(folder)) == {"adjacent images", "image in a second turn"}
    assert attnc.verify(folder, image_rule="everywhere").passed


def test_it_catches_a_wrong_rope_base_that_numpy_cannot():
    spec = edited("llama", ("base = 1e4", "base = 1e5"))
    assert not attnc.verify(spec, capacity=64).passed
    result = attnc.verify(spec, capacity=64, reference="numpy")
    assert result.passed
    assert "not the spec" in str(result)


@pytest.mark.parametrize("reference", ["transformers", "numpy"])
def test_it_catches_a_damaged_weight(reference, tmp_path):
    folder = damaged(built("llama"), tmp_path, 0.0002)
    assert not attnc.verify(folder, spec=tiny("llama").spec, reference=reference).passed


@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_quantised_builds_are_judged_by_divergence(quant, tmp_path, capsys):
    folder = built("llama", quant=quant)
    status, table, _ = command(capsys, "verify", folder)
    assert status == 0
    assert re.match(r"scenario .* mean KL +tolerance +top-1", table)
    assert not attnc.verify(damaged(folder, tmp_path, 0.2)).passed
    assert not attnc.verify(folder, tolerance=1e-6).passed


def test_a_cuda_build_without_a_gpu_runs_on_the_cpu_and_says_so(monkeypatch):
    monkeypatch.setattr("attnc.verification.runner.is_available", lambda provider: False)
    result = attnc.verify(built("gemma3", provider="cuda", dtype="f16"))
    assert result.passed
    assert "ran on the CPU provider" in str(result)


def test_a_scenario_that_the_model_refuses_fails(tmp_path, capsys):
    folder = copy(built("llama", form="maskless"), tmp_path)
    sharing_off = {"past_present_share_buffer": False}
    change_json(folder / "genai_config.json", lambda config: config["search"].update(sharing_off))
    status, printed, _ = command(capsys, "verify", folder, "--json")
    data = json.loads(printed)
    assert (status, data["passed"], data["outcomes"][0]["error"]) == (1, False, None)
    assert any("In `prompt`, the model refused" in note for note in data["notes"])


def test_a_config_that_genai_cannot_load_fails_and_the_driver_does_the_rest(tmp_path):
    folder = copy(built("llama"), tmp_path)
    change_json(folder / "genai_config.json", lambda config: config["model"].update(type="novel"))
    result = attnc.verify(folder)
    assert failed(result) == {"loading"}
    assert [outcome.runtime for outcome in result.outcomes[1:]] == ["driver"] * 9


def test_without_transformers_or_genai_it_uses_numpy_and_the_driver(monkeypatch):
    folder, spec = built("mistral"), tiny("mistral").spec
    for module in ("transformers", "onnxruntime_genai"):
        monkeypatch.setitem(sys.modules, module, None)
    result = attnc.verify(folder, spec=spec)
    assert (result.passed, result.reference) == (True, "numpy")
    assert {outcome.runtime for outcome in result.outcomes} == {"driver"}
    assert "transformers is not installed" in str(result)


def test_shrink_needs_no_checkpoint(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, table, _ = command(capsys, "verify", "gemma4.kv", "--shrink")
    assert status == 0
    assert all(words in table for words in ("adjacent images", "audio", "not the spec"))
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("edit", "options"),
    [
        (("window(8)", "window(7)"), {}),
        ((OVERLAY, "window(8) and causal"), {}),
        (("base = 1e4", "base = 1e5"), {}),
        (("window(8)", "window(7)"), {"quant": "int4"}),
        (("window(8)", "window(7)"), {"dtype": "f16"}),
    ],
)
def test_shrunk_weights_would_show_a_compiler_that_strays(edit, options, tmp_path, monkeypatch):
    """The reference is given another spec than the compiler."""
    options = options | {"capacity": 72}
    if len(options) > 1:
        assert attnc.verify(tiny("gemma4").spec, shrink=True, **options).passed
    other = load(edited("gemma4", edit), {}, shrink=True).model
    other = with_random_checkpoint(other, tmp_path / "unused", on_grid=False)
    monkeypatch.setattr(verify_command, "NumpyModel", lambda _, read: NumpyModel(other, read))
    assert not attnc.verify(tiny("gemma4").spec, shrink=True, **options).passed


def test_mistakes(tmp_path, snapshot, monkeypatch):
    monkeypatch.setattr("attnc.verification.runner.is_available", lambda provider: False)
    folder = copy(built("llama"), tmp_path)
    spec = shutil.copy(tiny("llama").spec, tmp_path)
    checkpoint = shutil.copytree(tiny("llama").folder, tmp_path / "llama")
    shutil.rmtree(folder / "spec")
    unmarked = kv.completed().replace("50", "5_000_000")
    cases = {
        "shrinking a folder": (folder, {"shrink": True}),
        "shrinking with weights": (spec, {"shrink": True, "weights": checkpoint}),
        "a spec's spec": (spec, {"spec": spec}),
        "an override": (folder, {"capacity": 32}),
        "numpy without a spec": (folder, {"reference": "numpy"}),
        "a rule for numpy": (folder, {"reference": "numpy", "image_rule": "causal"}),
        "a misspelt rule": (folder, {"image_rule": "within-windows"}),
        "a tolerance that cannot fail": (folder, {"tolerance": float("inf")}),
        "another spec": (folder, {"spec": shutil.copy(tiny("gemma4").spec, tmp_path)}),
        "too large to shrink": (kv.write(tmp_path, unmarked), {"shrink": True}),
        "bf16": (spec, {"provider": "cuda", "dtype": "bf16"}),
    }
    told = [(name, refusal(attnc.verify, m, **options)) for name, (m, options) in cases.items()]

    gone = {"location": "gone", "fingerprint": "not one that this machine knows"}
    change_json(folder / "attnc.json", lambda data: data["weights"].update(gone))
    told.append(("a moved checkpoint", refusal(attnc.verify, folder)))
    assert attnc.verify(folder, weights=checkpoint).passed
    larger = make("llama", tmp_path / "larger", vocab_size=400).folder
    told.append(("another vocabulary", refusal(attnc.verify, folder, weights=larger)))
    change_json(checkpoint / "config.json", lambda config: config.update(mlp_bias=True))
    told.append(("missing tensors", refusal(attnc.verify, folder, weights=checkpoint)))
    change_json(checkpoint / "config.json", lambda config: config.update(model_type="novel"))
    told.append(("an unknown model", refusal(attnc.verify, spec, reference="transformers")))
    snapshot(transcript(told))
