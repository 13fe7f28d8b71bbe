"""A quantised build's verdict must not be blurred by its rounding."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import attnc
from attnc.checkpoints.tensors import open_checkpoint
from attnc.frontend.load import load
from attnc.options import FOUR_BIT_QUANTS
from attnc.prompts.encoder import Encoder
from attnc.verification.rounded import read_rounded
from tests.support.built import built, change_json, command, copy
from tests.support.kv import refusal
from tests.support.tiny import tiny


def failed(result):
    return {outcome.scenario for outcome in result.outcomes if not outcome.passed}


def resaved(name, tmp_path, change):
    folder = shutil.copytree(tiny(name).folder, tmp_path / "resaved")
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def fine_tune(tensors):
    """One matrix moves by a tenth of what rounding to 4 bits moves it."""
    weight = tensors["model.layers.0.mlp.up_proj.weight"]
    weight += np.random.default_rng(0).normal(0, weight.std() / 100, weight.shape)


@pytest.mark.parametrize("options", [{"quant": "int4"}, {"dtype": "f16"}])
def test_a_fine_tune_is_another_checkpoint(options, tmp_path):
    tuned = resaved("llama", tmp_path, fine_tune)
    result = attnc.verify(built("llama", **options), weights=tuned, reference="numpy")
    assert "weights" in failed(result) and "of another checkpoint" in str(result)


def test_a_folder_with_no_checksum_is_told_by_its_codes(tmp_path):
    folder = copy(built("llama", quant="int4"), tmp_path)
    change_json(folder / "attnc.json", lambda data: data["weights"].pop("checksum"))
    assert attnc.verify(folder, reference="numpy").passed
    tuned = resaved("llama", tmp_path, fine_tune)
    assert "weights" in failed(attnc.verify(folder, weights=tuned, reference="numpy"))


def test_the_same_numbers_saved_otherwise_are_the_same_checkpoint(tmp_path):
    narrow = deepcopy(tiny("mixtral").model).bfloat16()
    folders = [shutil.copytree(tiny("mixtral").folder, tmp_path / name) for name in "ab"]
    narrow.save_pretrained(folders[0])
    (folders[1] / "model.safetensors").unlink()
    narrow.float().save_pretrained(folders[1], max_shard_size="200KB")
    out = attnc.compile(tiny("mixtral").spec, tmp_path / "out", weights=folders[0], capacity=32)
    assert attnc.verify(out.folder, weights=folders[1], reference="numpy").passed


def test_one_damaged_byte_fails(tmp_path):
    folder = copy(built("llama", quant="int4"), tmp_path)
    data = np.fromfile(folder / "model.onnx.data", np.uint8)
    data[5] ^= 1
    data.tofile(folder / "model.onnx.data")
    result = attnc.verify(folder, reference="numpy")
    assert failed(result) == {"weights"} and "has changed since" in str(result)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [(("window(8)", "window(9)"), "the size of the window"), (("1e4", "1.1e4"), "RoPE's base")],
)
def test_a_slightly_wrong_spec_fails_in_int4(edit, cause):
    result = attnc.verify(built("mistral", edit, quant="int4"))
    assert "spec" in failed(result)
    assert result.departure.layer == 0 and result.departure.cause.startswith(cause)


def test_a_graph_that_strays_by_less_than_its_rounding_fails(tmp_path):
    """The folder's spec is right and its graph is not, as a compiler's fault would leave it."""
    right, wrong = (built("llama", *edit, quant="int4") for edit in ([], [("1e4", "2e4")]))
    assert attnc.verify(right, record=False).passed
    result = attnc.verify(wrong, spec=tiny("llama").spec)
    assert "long prompt" in failed(result) and not {"spec", "text"} & failed(result)


@pytest.mark.parametrize("quant", FOUR_BIT_QUANTS)
@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.matrix)])
@pytest.mark.parametrize("name", ["gemma4", "gpt2", "mixtral", "llama4_text"])
def test_every_four_bit_matrix_is_read_back(name, provider, quant):
    options = {"provider": "cuda", "dtype": "f16"} if provider == "cuda" else {}
    graphs = sorted(built(name, quant=quant, **options).glob("*.onnx"))
    model = load(tiny(name).spec, {}).model
    read = open_checkpoint(tiny(name).folder, model).read
    rounded = read_rounded(graphs, model, read)
    assert rounded.matrices and not rounded.strays
    for weight in (weight for weight in model.weights if weight.name in rounded.matrices):
        error = np.linalg.norm(rounded.over(read)(weight) - read(weight))
        assert 0.02 < error / np.linalg.norm(read(weight)) < 0.15


def test_the_accuracy_on_a_text(tmp_path, capsys):
    """The text fills one passage, whose second half is scored."""
    model, text = tiny("mistral"), tmp_path / "mine.txt"
    text.write_text(words := "Pack my box with five dozen liquor jugs.")
    ids = Encoder(model.folder).ids(words)
    bos = json.loads((model.folder / "config.json").read_text())["bos_token_id"]
    folder = built("mistral", quant="int4", logits="all")
    driver = attnc.Driver(folder)
    driver.step([[bos, *ids]])
    rows, scored = slice(len(ids) // 2, -1), torch.tensor(ids[len(ids) // 2 :])
    got, want = (
        torch.tensor(logits[rows]).log_softmax(-1)
        for logits in (driver.output("logits")[0], model.logits([bos, *ids]))
    )
    status, printed, _ = command(capsys, "verify", folder, "--text", text, "--json", "--no-record")
    assert status == 0
    assert json.loads(printed)["accuracy"] == {
        "text": "mine.txt",
        "positions": len(scored),
        "divergence": pytest.approx((want.exp() * (want - got)).sum(-1).mean().item(), rel=0.05),
        "agreement": pytest.approx((got.argmax(-1) == want.argmax(-1)).numpy().mean(), abs=0.06),
        "perplexity": pytest.approx(
            torch.nn.functional.nll_loss(got, scored).exp().item(), rel=0.02
        ),
        "reference_perplexity": pytest.approx(
            torch.nn.functional.nll_loss(want, scored).exp().item(), 1e-4
        ),
    }


@pytest.mark.parametrize(("content", "message"), [(" \n", "too short"), (None, "does not exist")])
def test_a_text_that_cannot_be_scored(content, message, tmp_path):
    if content:
        (tmp_path / "mine.txt").write_text(content)
    assert message in refusal(attnc.verify, built("llama"), text=tmp_path / "mine.txt")
