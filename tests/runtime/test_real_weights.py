"""SmolLM2-135M-Instruct and GPT-2 as published."""

import numpy as np
import onnxruntime_genai as og
import pytest
import torch
import transformers

import attnc
from attnc.checkpoints.locate import locate
from attnc.commands.plan import plan
from attnc.resources import SPECS
from tests.support.built import command

pytestmark = pytest.mark.hub
SMOLLM2 = SPECS / "smollm2.kv"
QUESTION = "Why is the sky blue?"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """One folder for every form, so that the data file is written once."""
    return tmp_path_factory.mktemp("real")


@pytest.fixture(scope="module")
def expected():
    checkpoint = locate(plan(SMOLLM2).model.checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    turn = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(
        **prompt,
        max_new_tokens=32,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, -32:].tolist()
    logits = torch.cat(output.logits).numpy()
    return prompt["input_ids"].numpy(), tokens, logits, tokenizer.decode(tokens)


@pytest.mark.parametrize("form", ["internal", "external", "maskless", "gqa"])
def test_stock_genai_gives_transformers_32_greedy_tokens(form, work, expected):
    prompt, tokens, logits, _ = expected
    model = og.Model(str(attnc.compile(SMOLLM2, work / "out/smollm2", form=form).folder))
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(prompt.astype(np.int32))
    assert len(logits) == 32
    for want in logits:
        np.testing.assert_allclose(generator.get_logits()[0, 0], want, atol=1e-3, rtol=0)
        generator.generate_next_token()
    assert generator.get_sequence(0)[prompt.shape[1] :].tolist() == tokens


def test_run_streams_transformers_answer(work, expected, capsys, monkeypatch):
    monkeypatch.chdir(work)
    status, answer, _ = command(capsys, "run", SMOLLM2, QUESTION, "--max-tokens", 32)
    assert (status, answer) == (0, f"{expected[-1]}\n")


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_rounding_in_f32_raises_no_false_alarm(name, work):
    folder = attnc.compile(SPECS / f"{name}.kv", work / "out" / name, capacity=48).folder
    result = attnc.verify(folder)
    assert result.reference == "transformers"
    assert result.passed, str(result)
    assert max(outcome.error for outcome in result.outcomes) < 1e-3
