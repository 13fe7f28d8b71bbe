"""`attnc calibrate`, and the file of scales as `compile` and `verify` read it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import attnc
from attnc.resources import SPECS
from tests.support.built import command
from tests.support.masked import Masked, text
from tests.support.tiny import tiny

KEY = "past_key_values.0.key"


@pytest.fixture
def model(tmp_path):
    model = Masked(tmp_path, "causal and window(8)")
    assert attnc.calibrate(model.spec, text=[text(100)]) == tmp_path / "spec.scales.json"
    return model


def scales_of(model):
    return json.loads(model.spec.with_name("spec.scales.json").read_text())


def test_the_scales_are_each_channels_range_with_headroom(model):
    # The first layer's values follow from the tokens alone, and a ring of 8 has dropped most.
    rows = model.weights["embed.weight"][text(100)]
    rows = rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True))
    largest = np.abs(rows @ model.weights["layers.0.v.weight"].T).max(axis=0).reshape(2, 16)
    found = scales_of(model)
    assert (found["format"], found["tokens"]) == (2, 100)
    np.testing.assert_allclose(
        found["scales"]["past_key_values.0.value"], largest / 101.6, rtol=0.01
    )


def test_it_is_repeatable_and_new_scales_keep_the_data_file(model, tmp_path):
    first = scales_of(model)
    attnc.calibrate(model.spec, text=[text(100)], model=tmp_path / "out", **{"cache_dtype": "int8"})
    assert scales_of(model) == first
    for tokens in (100, 3):
        attnc.calibrate(model.spec, text=[text(100)], tokens=tokens)
        written = attnc.compile(model.spec, tmp_path / "out", cache_dtype="int8").written
        assert "model.onnx" in written and "model.onnx.data" not in written


def test_scales_follow_a_checkpoint_that_moves_and_no_other(model, tmp_path):
    moved = shutil.copytree(tmp_path / "checkpoint", tmp_path / "moved")
    model.compile(cache_dtype="int8", weights=moved)
    model.weights["head.weight"][0, 0] += 1
    save_file(model.weights, moved / "model.safetensors")
    with pytest.raises(attnc.AttncError, match="made from another checkpoint"):
        model.compile(cache_dtype="int8", weights=moved)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.update(format=3), "has format 3"),
        (lambda data: data.pop("kind"), "not a file of scales"),
        (lambda data: data["scales"].pop(KEY), "2 lists of 16 numbers"),
        (lambda data: data["scales"][KEY][0].pop(), "2 lists of 16 numbers"),
        (lambda data: data["scales"].update({KEY: [[-1] * 16] * 2}), "none negative"),
        (lambda data: data["scales"].update({KEY: [["a"] * 16] * 2}), "2 lists of 16 numbers"),
    ],
    ids=["newer", "other", "missing", "short", "negative", "text"],
)
def test_a_damaged_file_is_refused(model, tmp_path, change, cause):
    change(data := scales_of(model))
    (tmp_path / "other.json").write_text(json.dumps(data))
    with pytest.raises(attnc.AttncError, match=cause):
        model.compile(cache_dtype="int8", scales=tmp_path / "other.json")


def test_without_scales_only_a_graph_without_weights_compiles(tmp_path):
    model = Masked(tmp_path)
    model.compile(cache_dtype="int8", no_weights=True)
    with pytest.raises(attnc.AttncError, match="attnc calibrate"):
        model.compile(cache_dtype="int8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"text": [[]]}, "is empty"),
        ({"text": [[4000]]}, "4000"),
        ({"text": ["words"]}, "no tokenizer.json"),
        ({"tokens": 0}, "1 or more"),
        ({"scales": "spec.kv"}, "did not write it"),
        ({"scales": "missing/a.json"}, "folder does not exist"),
    ],
    ids=str,
)
def test_bad_arguments_write_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    spec = Masked(tmp_path).spec
    before = spec.read_text()
    with pytest.raises(attnc.AttncError, match=cause):
        attnc.calibrate(spec, **arguments)
    assert spec.read_text() == before and not [*tmp_path.glob("*.json")]


def test_the_command_reads_text_and_verify_reports_the_divergence(tmp_path, capsys):
    spec, scales, sample = tiny("qwen3").spec, tmp_path / "s.json", tmp_path / "sample.txt"
    sample.write_text("A line of text.\r\n" * 9, encoding="utf-16")
    shared = ("--scales", scales, "--capacity", 256)
    assert command(capsys, "calibrate", spec, "--text", sample, *shared)[:2] == (
        0,
        f"wrote {scales}\n",
    )
    given = json.loads(scales.read_text())["tokens"]
    command(capsys, "calibrate", spec, *shared)
    assert 0 < given < json.loads(scales.read_text())["tokens"]

    status, table, _ = command(capsys, "verify", spec, "--cache-dtype", "int8", *shared)
    assert status == 0 and "mean KL" in table
    data = json.loads(scales.read_text())
    data["scales"] = {name: (np.array(s) / 30).tolist() for name, s in data["scales"].items()}
    scales.write_text(json.dumps(data))
    assert command(capsys, "verify", spec, "--cache-dtype", "int8", *shared)[0] == 1


def test_the_mean_squares_are_those_of_each_linears_input(model):
    rows = model.weights["embed.weight"][text(100)]
    normed = rows**2 / np.mean(rows**2, axis=1, keepdims=True)
    found = scales_of(model)["mean_squares"]
    np.testing.assert_allclose(found["layers.0.q.weight"], normed.mean(0), rtol=0.06)
    assert "head.weight" in found and "layers.0.k.weight" not in found


def compiled(model):
    return attnc.compile(model.spec, model.spec.with_name("out"), quant="int4_small")


def logit_error(model, **options):
    driver = attnc.Driver(model.compile(quant="int4_small", logits="all", **options))
    driver.step([ids := text(40, seed=5)])
    return np.std(driver.output("logits")[0] - model.reference(ids))


@pytest.fixture
def uneven(tmp_path):
    """A few channels of the residual stream are far larger than the rest, as in real models."""
    model = Masked(tmp_path)
    model.weights["embed.weight"][:, ::11] *= 20
    dense = '"1.32", quant_overrides = [["embed*", none], ["head*", none]]'
    model.spec.write_text(model.spec.read_text().replace('"1.32"', dense))
    save_file(model.weights, tmp_path / "checkpoint" / "model.safetensors")
    return model


def test_calibrated_weights_are_more_exact_and_the_summary_says_so(uneven):
    advice, plain = str(compiled(uneven)), logit_error(uneven)
    attnc.calibrate(uneven.spec, text=[text(100)], quant="int4_small")
    first = scales_of(uneven)
    assert logit_error(uneven) < 0.9 * plain
    assert "attnc calibrate" in advice
    assert "attnc calibrate" not in str(compiled(uneven))
    attnc.calibrate(uneven.spec, text=[text(100)], quant="int4_small")
    assert scales_of(uneven) == first


def test_weights_ignore_another_checkpoints_calibration_and_say_so(model, tmp_path):
    assert compiled(model)._plan.storage.calibrated
    model.weights["head.weight"][0, 0] += 1
    save_file(model.weights, tmp_path / "checkpoint" / "model.safetensors")
    again = compiled(model)
    assert not again._plan.storage.calibrated
    assert "another checkpoint" in again.warnings[0].message


def test_an_int8_cache_that_would_be_wrong_is_refused(tmp_path):
    source = tiny("qwen2")
    checkpoint = shutil.copytree(source.folder, tmp_path / "checkpoint")
    weights = load_file(checkpoint / "model.safetensors")
    heads = json.loads((checkpoint / "config.json").read_text())["num_key_value_heads"]
    for name, bias in weights.items():
        if name.endswith("k_proj.bias"):  # in each head's slowest pair of RoPE channels
            bias.reshape(heads, 2, -1)[..., -1] = 200
    save_file(weights, checkpoint / "model.safetensors")
    options = {"weights": checkpoint, "scales": tmp_path / "s.json", "capacity": 256}
    sample = {"text": [source.tokens(256)]}
    with pytest.raises(attnc.AttncError, match="changes this model's predictions"):
        attnc.calibrate(source.spec, cache_dtype="int8", **sample, **options)
    attnc.calibrate(source.spec, **sample, **options)
    with pytest.raises(attnc.AttncError, match="changes this model's predictions"):
        attnc.compile(source.spec, tmp_path / "out", cache_dtype="int8", **options)
    assert attnc.compile(source.spec, tmp_path / "out", quant="int4", **options).written


def test_a_finished_folder_stays_as_it_is(model):
    folder = model.compile(quant="int4")
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    attnc.calibrate(model.spec, text=[text(50)], model=folder)
    assert {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()} == before


def test_sigterm_leaves_no_model_behind(tmp_path):
    script = """
import attnc, signal, sys
kill = lambda told: "running" in str(told) and signal.raise_signal(signal.SIGTERM)
attnc.calibrate(sys.argv[1], text=[[3, 4, 5]], progress=kill)
"""
    (scratch := tmp_path / "scratch").mkdir()
    given = [sys.executable, "-c", script, Masked(tmp_path).spec]
    done = subprocess.run(given, env=os.environ | {"TMPDIR": scratch})
    assert done.returncode == -signal.SIGTERM and not [*scratch.rglob("model*")]


def test_a_shrunk_model_calibrates_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = attnc.verify(SPECS / "gemma3.kv", shrink=True, cache_dtype="int8")
    assert result.passed and result.quantised and not [*tmp_path.iterdir()]
