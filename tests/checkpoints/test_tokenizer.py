import json

import pytest

import attnc
from attnc import manifest
from attnc.checkpoints import tokenizer
from attnc.checkpoints.tokenizer import read_tokenizer
from tests.support.handmade import VOCAB
from tests.support.prompts import byte_level, save


def read(handmade, special=(), words=(), size=VOCAB):
    """With a tokenizer whose first ids are `special`, then `words`, then more ordinary text."""
    texts = [*special, *words]
    texts += [f"w{n}" for n in range(len(texts), size)]
    added = [{"id": n, "content": text, "special": True} for n, text in enumerate(special)]
    vocab = {text: n for n, text in enumerate(texts)}
    handmade.json("tokenizer.json", added_tokens=added, model={"vocab": vocab})
    return read_tokenizer(handmade.folder, handmade.model())


def test_stop_tokens_come_from_every_source_once(handmade):
    handmade.edit("positions = 64", "stop_tokens = [9, 2]")
    handmade.json("generation_config.json", eos_token_id=[2, 5])
    handmade.json("config.json", eos_token_id=2, text_config={"eos_token_id": 7, "bos_token_id": 1})
    tokens = read(handmade).tokens
    assert (tokens["stop"], tokens["bos"]) == ([2, 5, 7, 9], 1)


def test_the_tokenizers_own_end_is_a_stop_token(handmade):
    handmade.json("config.json", text_config={"eos_token_id": 0})
    handmade.json("tokenizer_config.json", eos_token="<|im_end|>")
    assert read(handmade, ["<|endoftext|>", "<|im_end|>"]).tokens["stop"] == [0, 1]


def test_ids_outside_the_vocabulary_are_dropped(handmade):
    handmade.json("config.json", eos_token_id=[2, VOCAB], bos_token_id=-1, pad_token_id=VOCAB)
    tokens = read(handmade, ["<unk>"]).tokens
    assert tokens == {"stop": [2], "bos": None, "pad": 0}


@pytest.mark.parametrize(
    ("declared", "special", "pad"),
    [
        (1, ["<eos>", "<blank>", "<pad>"], 1),
        (0, ["<eos>", "<pad>", "<reserved_1>"], 1),  # the declared id is the stop token
        (9, ["<eos>", "<unk>", "<tool>"], 1),  # the declared id is ordinary text
        (2, ["<eos>", "<unk>", "<turn>"], 1),  # the chat template writes the declared id
        (None, ["<eos>", "<unk>", "<turn>"], 1),
    ],
)
def test_the_pad_id_is_one_that_no_prompt_holds(handmade, declared, special, pad):
    handmade.json("config.json", eos_token_id=[0], pad_token_id=declared)
    (handmade.folder / "chat_template.jinja").write_text("{{ text }}<turn>")
    found = read(handmade, special)
    assert (found.tokens["pad"], found.limits) == (pad, ())


def test_a_row_beyond_the_tokenizer_pads(handmade):
    handmade.json("config.json", eos_token_id=0)
    found = read(handmade, ["<eos>"], size=VOCAB - 2)
    assert (found.tokens["pad"], found.limits) == (VOCAB - 2, ())
    assert found.padding == (VOCAB - 2,)


def test_a_byte_that_no_text_holds_pads(handmade):
    handmade.json("config.json", eos_token_id=0)
    found = read(handmade, ["<eos>", "<reserved_0>"], ["!", "<0xFF>"])
    assert (found.tokens["pad"], found.limits) == (3, ())


def test_a_token_that_a_fine_tune_may_use_never_pads(handmade, snapshot):
    handmade.json("config.json", eos_token_id=0)
    found = read(handmade, ["<eos>", "<unused0>", "<tool>", "<eot2>"], ["!", "\u0101"])
    assert found.tokens["pad"] == 5
    snapshot(*found.limits)


def test_the_spec_can_state_the_pad_id(handmade, refused):
    handmade.edit("positions = 64", "pad_token = 7")
    found = read(handmade, ["<eos>", "<pad>"])
    assert (found.tokens["pad"], found.limits) == (7, ())
    handmade.json("config.json", eos_token_id=7)
    with refused():
        read(handmade)


def test_a_pad_id_outside_the_vocabulary(handmade, refused):
    handmade.edit("positions = 64", f"pad_token = {VOCAB}")
    with refused():
        handmade.model()


def genai_config(handmade, **options):
    compiled = attnc.compile(handmade.spec, handmade.out, **options)
    return json.loads((handmade.out / "genai_config.json").read_text()), compiled


@pytest.mark.parametrize(
    ("stated", "written"),
    [
        (
            {"do_sample": True, "temperature": 0.6},
            {"do_sample": True, "temperature": 0.6, "top_k": 50},
        ),
        (
            {"do_sample": True, "top_k": -1, "top_p": 0.9},
            {"do_sample": True, "top_k": 0, "top_p": 0.9},
        ),
        ({"top_k": 1000, "repetition_penalty": 1.1}, {"top_k": VOCAB, "repetition_penalty": 1.1}),
        ({"do_sample": True, "temperature": 0, "top_p": None, "num_beams": 4}, {}),
    ],
)
def test_sampling_defaults_reach_genai(handmade, stated, written):
    import onnxruntime_genai as genai

    handmade.json("generation_config.json", **stated)
    search = genai_config(handmade)[0]["search"]
    assert search == {"max_length": 64, "past_present_share_buffer": True, **written}
    model = genai.Model(str(handmade.out))
    params = genai.GeneratorParams(model)
    assert {key: params.get_search_options()[key] for key in written} == pytest.approx(written)
    generator = genai.Generator(model, params)
    generator.append_tokens([1, 2])
    generator.generate_next_token()


def test_a_sampler_that_genai_lacks_is_a_warning(handmade):
    handmade.json("generation_config.json", do_sample=True, min_p=0.05, typical_p=1.0)
    [lost] = [w.message for w in read(handmade).warnings]
    assert "`min_p`" in lost


def test_tool_and_reasoning_ids_reach_a_genai_that_knows_them(handmade):
    import onnxruntime_genai as genai

    words = byte_level()
    words.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    save(handmade, words)
    genai_config(handmade)
    stock = genai.Tokenizer(genai.Model(str(handmade.out)))
    tags = stock.bot_token_id, stock.eot_token_id, stock.bor_token_id, stock.eor_token_id
    assert tags == (500, 501, 502, 503)
    assert manifest.read(handmade.out)["requires"]["genai"] == "0.15.2"
    assert "bot_token_id" not in genai_config(handmade, genai="0.14.1")[0]["model"]


@pytest.mark.parametrize(
    "files", [(), ("merges.txt",), ("tokenizer.model",)], ids=["none", "some", "sentencepiece"]
)
def test_missing_tokenizer_files(handmade, snapshot, files):
    for name in files:
        (handmade.folder / name).write_text("")
    handmade.json("config.json", eos_token_id=VOCAB - 1)
    found = read_tokenizer(handmade.folder, handmade.model())
    assert found.tokens["pad"] == VOCAB - 2
    snapshot(*found.warnings)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"eos_token_id": "</s>"}'),
        ("generation_config.json", '{"eos_token_id": 2'),
        ("generation_config.json", '{"temperature": "0.7"}'),
        ("tokenizer.json", '{"added_tokens": [{"id"'),
        ("tokenizer.json", '{"added_tokens": [], "model": {"vocab": {"a"'),
    ],
    ids=[
        "text-for-id",
        "broken-config",
        "text-for-number",
        "cut-in-added-tokens",
        "cut-in-vocabulary",
    ],
)
def test_a_bad_file(handmade, refused, name, text):
    (handmade.folder / name).write_text(text)
    with refused():
        read_tokenizer(handmade.folder, handmade.model())


def test_a_file_over_the_limit(handmade, refused):
    with (handmade.folder / "merges.txt").open("wb") as file:
        file.truncate(tokenizer.LARGEST_FILE + 1)
    with refused():
        read_tokenizer(handmade.folder, handmade.model())
