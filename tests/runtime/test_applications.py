"""What docs/applications.md says of stock onnxruntime-genai."""

import json
import re
from itertools import pairwise, takewhile
from pathlib import Path

import onnxruntime_genai as genai
import pytest

import attnc
from attnc.options import NEEDS
from tests.support import prompts, serving
from tests.support.built import built, change_json, copy
from tests.support.tiny import tiny
from tests.support.tiny_tokenizer import SPECIALS

PAGE = (Path(__file__).parents[2] / "docs/applications.md").read_text(encoding="utf-8")
# It drops the first reply from the ninth turn on, as some templates drop old reasoning.
REWRITING = (
    "{% for m in messages %}{% if loop.index != 2 or messages | length < 17 %}"
    "{{ '<eos>' + m.content if m.role == 'user' else m.content }}{% endif %}{% endfor %}"
)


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
    return attnc.compile(handmade.spec, "out/model").folder


def test_the_sample_gives_the_replies_of_attnc_run(folder, capsys):
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)[:2]), {})
    chat = attnc.Chat(folder)
    turns = ["Why is the sky blue?", "And at sunset?"]
    replies = ["".join(chat.send(turn, max_tokens=32)) for turn in turns]
    assert all(replies)
    assert capsys.readouterr().out == "".join(f"{reply}\n" for reply in replies)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"form": "internal"}),
        ("llama", {"needs": ("speculation",)}),
        ("gemma3", {}),
        ("lfm2", {}),
        ("gemma4", {}),
    ],
    ids=["plain", "growing", "speculation", "ring", "recurrent", "media"],
)
def test_the_chat_that_keeps_its_cache_gives_transformers_tokens(name, options, tmp_path):
    """Replies end at a stop token and at the limit, and the template keeps some and not others."""
    sample = {}
    exec(re.search(r"```python\n([^`]*class Chat[^`]*)```", PAGE)[1], sample)
    stops = range(12, 384, 4)
    folder = built(
        name, ("stop_tokens = [1]", f"stop_tokens = {[1, *stops]}"), capacity=512, **options
    )
    folder = copy(folder, tmp_path)
    letters = {chr(0x4E00 + n): n for n in range(11, 384)}  # each decodes and encodes to itself
    vocab = {text: n for n, text in enumerate(SPECIALS)} | letters
    vocab["\ufffd"] = vocab.pop(chr(0x4E00 + 11))  # genai decodes `<unk>` as this
    change_json(folder / "tokenizer.json", lambda t: t["model"].update(vocab=vocab, merges=[]))
    change_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template=REWRITING))
    chat = sample["Chat"](str(folder), 512, speculate="needs" in options)
    endings, generators = set(), []
    for turn in range(14):
        limit = 1 + turn % 5
        chat.send(
            "".join(chr(0x4E00 + n) for n in tiny(name).tokens(3, turn)) * 2, max_tokens=limit
        )
        text = chat.tokenizer.apply_chat_template(messages=json.dumps(chat.messages[:-1]))
        prompt = chat.tokenizer.encode(text).tolist()
        want = [*takewhile(lambda n: n not in (1, *stops), tiny(name).greedy(prompt, limit))]
        assert chat.generator.get_sequence(0).tolist() == prompt + want
        endings.add(len(want) == limit)
        generators.append(chat.generator)
    assert endings == {False, True}
    assert sum(a is b for a, b in pairwise(generators)) >= 9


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
