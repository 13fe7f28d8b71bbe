import json
import re
import shutil

import onnxruntime
import pytest

import attnc
from attnc import manifest
from attnc.prompts.encoder import Encoder
from tests.support.built import change_json
from tests.support.handmade import contents
from tests.support.tiny import tiny


def card(folder):
    return (folder / "README.md").read_text()


def sample_in(folder, monkeypatch):
    """The variables that the card's program leaves."""
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", card(folder), re.S)[1], found := {})
    return found


@pytest.fixture
def folder(tmp_path):
    return attnc.compile(tiny("llama").spec, tmp_path / "out", capacity=64, quant="int8").folder


@pytest.mark.parametrize(("name", "chat"), [("mistral", True), ("gemma4", True), ("llama", False)])
def test_the_sample_gives_the_checkpoints_reply(name, chat, tmp_path, monkeypatch, capsys):
    model = tiny(name)
    weights = shutil.copytree(model.folder, tmp_path / "weights")
    if not chat:
        change_json(weights / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    out = attnc.compile(model.spec, tmp_path / "out", weights=weights, capacity=64).folder
    found = sample_in(out, monkeypatch)
    asked = "Why is the sky blue?" if chat else "Once upon a time"
    prompt = Encoder(weights).encode([{"role": "user", "content": asked}])
    assert found["prompt"].tolist() == prompt
    assert found["generator"].get_sequence(0)[len(prompt) :][:4].tolist() == model.greedy(prompt, 4)
    assert capsys.readouterr().out.strip() and "preload" not in card(out)


def test_the_sample_without_genai(tmp_path, monkeypatch, capsys):
    model = tiny("mistral")
    sample_in(attnc.compile(model.spec, tmp_path, io="explicit").folder, monkeypatch)
    assert int(capsys.readouterr().out) == model.logits([1, 2, 3])[-1].argmax()


def test_a_cuda_sample_names_its_packages_and_loads_their_libraries(tmp_path, monkeypatch):
    out = attnc.compile(tiny("llama").spec, tmp_path, provider="cuda", dtype="f16", capacity=64)
    assert re.search(r'pip install "onnxruntime-gpu\[.*-genai-cuda>=', card(out.folder))
    assert "\n# llama for ONNX Runtime (f16, CUDA)\n" in card(out.folder)

    def on_the_cpu(config):
        config["model"]["decoder"]["session_options"]["provider_options"] = []

    # Only a sample that preloads before it opens the model gets one that can load here.
    preload = lambda: change_json(tmp_path / "genai_config.json", on_the_cpu)  # noqa: E731
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload)
    found = sample_in(out.folder, monkeypatch)
    assert len(found["generator"].get_sequence(0)) > len(found["prompt"])


def test_a_trainers_folder_is_no_title(tmp_path):
    weights = shutil.copytree(tiny("llama").folder, tmp_path / "checkpoint-500")
    spec = shutil.copy(tiny("llama").spec, tmp_path / "support-bot.kv")
    out = attnc.compile(spec, tmp_path / "out", weights=weights, quant="int4").folder
    assert "\n# support-bot for ONNX Runtime (int4, CPU)\n" in card(out)


def test_verify_fills_in_the_accuracy_until_the_model_changes(folder, tmp_path):
    assert "Not measured yet" in card(folder)
    (text := tmp_path / "acme-tickets.txt").write_text("The printer is on fire. " * 8)
    found = attnc.verify(folder, text=text).accuracy
    assert f"| {found.divergence:.4f} | {found.agreement:.1%} |" in card(folder)
    assert not any(b"acme" in content for content in contents(folder).values())
    assert manifest.read(folder)["verified"]["text"]["positions"] == found.positions

    assert attnc.compile(tiny("llama").spec, folder, capacity=64, quant="int8").written == ()
    attnc.compile(tiny("llama").spec, folder, capacity=32, quant="int8")
    assert "Not measured yet" in card(folder) and "verified" not in manifest.read(folder)


def test_an_exact_builds_card_has_its_largest_error(tmp_path):
    out = attnc.compile(tiny("llama").spec, tmp_path, capacity=64).folder
    largest = max(outcome.error for outcome in attnc.verify(out).outcomes)
    assert f"No logit was off by more than {largest:.1e}." in card(out)


@pytest.mark.parametrize("why", ["asked", "failed", "edited", "linked", "older"])
def test_when_verify_writes_nothing(folder, why, tmp_path):
    if why == "edited":
        (folder / "README.md").write_text(card(folder) + "Mine.\n")
    if why == "linked":
        (folder / "README.md").symlink_to((folder / "README.md").rename(tmp_path / "blob"))
    if why == "older":
        described = json.loads((folder / "attnc.json").read_text())
        del described["weights"]["checksum"]
        (folder / "attnc.json").write_text(json.dumps(described))
    before = contents(folder)
    options = {"record": why != "asked", "tolerance": 0 if why == "failed" else None}
    assert attnc.verify(folder, reference="numpy", **options).passed == (why != "failed")
    assert contents(folder) == before
