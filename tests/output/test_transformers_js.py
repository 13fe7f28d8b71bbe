"""`--layout transformers.js`. The tests that need Node are run by .ci/transformers-js."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import attnc
from attnc import manifest
from attnc.output.transformers_js import FACTS
from attnc.resources import SPECS
from tests.support.built import command
from tests.support.handmade import contents
from tests.support.kv import refusal
from tests.support.tiny import tiny

LAYOUT = {"layout": "transformers.js"}
CHAT = [{"role": "user", "content": "Why is the sky blue? Café."}]
in_node = pytest.mark.skipif("ATTNC_NODE" not in os.environ, reason="run .ci/transformers-js")


def node(*requests):
    script = Path(__file__).with_name("generate.mjs")
    text = json.dumps(requests, default=str)
    done = subprocess.run(["node", script], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["release"] == FACTS["release"]
    return result["answers"]


def left_padded(rows):
    width = max(map(len, rows))
    return {
        "ids": [[0] * (width - len(row)) + row for row in rows],
        "mask": [[0] * (width - len(row)) + [1] * len(row) for row in rows],
    }


def greedy_on_the_driver(folder, prompt, count):
    """It takes Node's steps, since quantised kernels round longer ones differently."""
    driver, reply = attnc.Driver(folder, threads=1), []
    for _ in range(count):
        reply.append(int(driver.step([reply[-1:] or prompt])[0].argmax()))
    return reply


@in_node
def test_node_generates_the_tokens_of_transformers(tmp_path):
    requests, expected = [], []
    for name in ("llama", "mistral", "qwen3", "gemma2", "gemma3-multimodal", "gemma4-e", "gpt2"):
        model = tiny(name)
        folder = attnc.compile(model.spec, tmp_path / name, **LAYOUT).folder
        prompts = [model.tokens(length, seed=length) for length in (11, 3)]
        replies = [model.greedy(p, 12) for p in prompts]
        for rows in (prompts[:1], prompts)[: 1 if name == "gemma3-multimodal" else 2]:
            requests.append({"folder": folder, "count": 12, **left_padded(rows)})
            expected.append(replies[: len(rows)])
    assert node(*requests) == expected


@in_node
@pytest.mark.parametrize("quant", ["int4", "int8"])
def test_node_generates_the_drivers_tokens_from_quantised_weights(tmp_path, quant):
    model = tiny("mistral")
    folder = attnc.compile(model.spec, tmp_path / "js", quant=quant, **LAYOUT).folder
    usual = attnc.compile(model.spec, tmp_path / "usual", quant=quant).folder
    prompt = model.tokens(11)
    request = {"folder": folder, "count": 12, **left_padded([prompt])}
    assert node(request) == [[greedy_on_the_driver(usual, prompt, 12)]]


@in_node
def test_node_loads_every_listed_model_type(tmp_path):
    model = tiny("llama")
    folder = attnc.compile(model.spec, tmp_path, **LAYOUT).folder
    config = json.loads((folder / "config.json").read_text()) | {"architectures": [], "n_layer": 2}
    prompt = model.tokens(5)
    request = {"folder": folder, "count": 3, **left_padded([prompt])}
    answers = node(*(request | {"config": config | {"model_type": t}} for t in FACTS["decoders"]))
    assert answers == [[greedy_on_the_driver(folder, prompt, 3)]] * len(FACTS["decoders"])


@in_node
@pytest.mark.hub
def test_a_pipeline_chats_with_real_weights(tmp_path):
    import transformers

    folders = [
        attnc.compile(SPECS / "smollm2.kv", tmp_path / quant, quant=quant, **LAYOUT).folder
        for quant in ("none", "int4")
    ]
    exact, quantised = node(*({"folder": f, "chat": CHAT, "count": 12} for f in folders))
    weights = manifest.read(folders[0])["weights"]
    chat = transformers.pipeline(
        "text-generation", weights["location"], revision=weights["revision"], dtype="float32"
    )
    prompt = chat.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    reply = chat(CHAT, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]
    assert exact == {"prompt": prompt, "reply": reply}
    tokens = greedy_on_the_driver(folders[1], prompt, 12)
    assert quantised == {"prompt": prompt, "reply": chat.tokenizer.decode(tokens)}


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_pads_on_the_left_change_no_logit(tmp_path, name):
    model = tiny(name)
    folder = attnc.compile(model.spec, tmp_path, **LAYOUT).folder
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    rows = [model.tokens(length, seed=length) for length in (12, 1, 5)]
    ids, mask = map(np.array, left_padded(rows).values())
    caches = session.get_inputs()[2:]
    past = {c.name: np.zeros((3, c.shape[1], 0, c.shape[3]), np.float32) for c in caches}
    assert {cache.shape[0] for cache in caches} == {"batch_size"}
    for token in (20, 21, 22):
        logits, *present = session.run(None, {"input_ids": ids, "attention_mask": mask, **past})
        for row, found in zip(rows, logits, strict=True):
            np.testing.assert_allclose(found[-1], model.logits(row)[-1], atol=1e-3)
            row.append(token)
        ids, mask = np.full((3, 1), token), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        past = dict(zip(past, present, strict=True))


@pytest.mark.parametrize("quant", ["int4", "int8", "int4_small"])
@pytest.mark.parametrize("vocab", [64, 16384], ids=["table", "residue"])
def test_a_quantised_table_is_read_without_the_kernel_that_browsers_lack(handmade, quant, vocab):
    handmade.enlarge_vocabulary(vocab)
    plain = attnc.compile(handmade.spec, handmade.out, quant=quant, **LAYOUT).folder
    usual = attnc.compile(
        handmade.spec, handmade.root / "usual", quant=quant, form="internal"
    ).folder
    graph = onnx.load(next(plain.glob("onnx/*.onnx")), load_external_data=False).graph
    assert {node.op_type for node in graph.node if node.domain} == {"MatMulNBits"}
    rows = [[3, 63, 0, 17], [5, 6]]
    np.testing.assert_allclose(
        *(attnc.Driver(f, batch=2).step(rows) for f in (plain, usual)), atol=1e-5
    )


def test_the_folder_still_runs_and_verifies_in_attnc(tmp_path, capsys):
    model = tiny("mistral")
    flags = ["--layout", "transformers.js", "--quant", "int4", "--capacity", 64]
    assert command(capsys, "compile", model.spec, "-o", tmp_path, *flags)[0] == 0
    assert {"onnx/model_q4.onnx", "onnx/model_q4.onnx_data"} < set(contents(tmp_path))
    assert attnc.verify(tmp_path).passed and "".join(attnc.run(tmp_path, "Hi", max_tokens=3))
    assert "is up to date" in command(capsys, "compile", model.spec, "-o", tmp_path, *flags)[1]
    attnc.compile(model.spec, tmp_path)
    assert not (tmp_path / "onnx").exists()


def test_the_configs_hold_what_it_reads_nowhere_else(handmade):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny("llama").folder / name, handmade.folder)
    (handmade.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    handmade.json("config.json", model_type="ours", eos_token_id=2)
    handmade.edit("positions = 64", "positions = 64\n  stop_tokens = [5]")
    written = contents(attnc.compile(handmade.spec, handmade.out, **LAYOUT).folder)
    config, generation, tokenizer = (
        json.loads(written[f"{name}config.json"]) for name in ("", "generation_", "tokenizer_")
    )
    assert config["model_type"] in FACTS["decoders"] and config["num_hidden_layers"] == 2
    assert generation["eos_token_id"] == [2, 1, 5]
    assert tokenizer["chat_template"] == "{{ messages[0].content }}"


def test_refusals(handmade, snapshot):
    cases = [{"provider": "cuda"}, {"dtype": "f16"}, {"form": "external"}, {"ort": "1.31"}]
    cases += [{"io": "explicit"}, {"layout": "webllm"}]
    lines = [refusal(attnc.compile, handmade.spec, handmade.out, **LAYOUT | c) for c in cases]
    with pytest.raises(attnc.AttncError, match="cannot take images or audio"):
        attnc.compile(SPECS / "gemma4.kv", handmade.out, no_weights=True, **LAYOUT)
    snapshot("\n".join(map(str, lines)))
    assert not handmade.out.exists()
