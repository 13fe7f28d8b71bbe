"""What docs/applications.md says of stock onnxruntime-genai."""

import re
from pathlib import Path

import onnxruntime_genai as genai
import pytest

import attnc
from attnc.options import NEEDS
from tests.support import prompts, serving

PAGE = (Path(__file__).parents[2] / "docs/applications.md").read_text(encoding="utf-8")


@pytest.fixture
def folder(handmade, monkeypatch):
    prompts.save(handmade, prompts.byte_level(), tokenizer_class="GPT2Tokenizer")
    handmade.json("config.json", eos_token_id=2)
    handmade.edit("positions = 64", "positions = 512")
    # Only whole words and no stray bytes are likely, so each library decodes a reply alike.
    handmade.tensors["embed.weight"][:260] *= 0.1
    handmade.tensors["embed.weight"][500:] *= 0.1
    handmade.save()
    monkeypatch.chdir(handmade.root)
    return attnc.compile(handmade.spec, "out/smollm2").folder


def test_the_sample_gives_the_replies_of_attnc_run(folder, capsys):
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], {})
    chat = attnc.Chat(folder, system="Answer briefly.")
    turns = ["Why is the sky blue?", "And at sunset?"]
    replies = ["".join(chat.send(turn, max_tokens=64)) for turn in turns]
    assert all(replies)
    assert capsys.readouterr().out == "".join(f"{reply}\n" for reply in replies)


def test_guidance_needs_nothing(folder):
    model = serving.loaded(folder)
    params, tokenizer = genai.GeneratorParams(model), genai.Tokenizer(model)
    params.set_search_options(max_length=32)
    params.set_guidance("regex", "[0-9]{3}-(yes|no)")
    generator = genai.Generator(model, params)
    generator.append_tokens([1, 300])
    while not generator.is_done():
        generator.generate_next_token()
    assert re.fullmatch("[0-9]{3}-(yes|no)", tokenizer.decode(generator.get_sequence(0)[2:]))


def test_the_table_has_every_need():
    stated = [row.split("|")[2] for row in PAGE.splitlines() if row.startswith("| ")]
    assert [need for need in NEEDS if not any(f"`{need}`" in cell for cell in stated)] == []
