import pytest

from attnc.checkpoints import tokenizer
from attnc.checkpoints.tokenizer import read_tokenizer
from tests.support.handmade import VOCAB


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


def test_ids_outside_the_vocabulary_are_dropped(handmade):
    handmade.json("config.json", eos_token_id=[2, VOCAB], bos_token_id=-1, pad_token_id=VOCAB)
    tokens = read(handmade, ["<unk>"]).tokens
    assert tokens == {"stop": [2], "bos": None, "pad": 0}


@pytest.mark.parametrize(
    ("declared", "special", "pad"),
    [
        (1, ["<eos>", "<blank>", "<pad>"], 1),
        (0, ["<eos>", "<pad>", "<reserved_1>"], 1),  # the declared id is the stop token
        (9, ["<eos>", "<reserved_1>", "<tool>"], 1),  # the declared id is ordinary text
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
    assert (found.tokens["pad"], found.limits) == (VOCAB - 1, ())


def test_without_a_spare_token_a_control_character_pads(handmade, snapshot):
    handmade.json("config.json", eos_token_id=0)
    found = read(handmade, ["<eos>"], ["!", "\u0101"])
    assert found.tokens["pad"] == 2
    snapshot(*found.limits)


@pytest.mark.parametrize("files", [(), ("merges.txt",)], ids=["none", "some"])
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
        ("tokenizer.json", '{"added_tokens": [{"id"'),
        ("tokenizer.json", '{"added_tokens": [], "model": {"vocab": {"a"'),
    ],
    ids=["text-for-id", "broken-config", "cut-in-added-tokens", "cut-in-vocabulary"],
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
