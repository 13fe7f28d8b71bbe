"""A compiled folder gives transformers' ids in `attnc run` and in stock genai, or says why not."""

import json

import pytest
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

import attnc
from attnc.prompts.encoder import Encoder
from tests.support.handmade import contents
from tests.support.prompts import (
    PLAIN,
    byte_level,
    in_genai,
    in_run,
    in_transformers,
    save,
    sentencepiece,
    with_the_checkpoints_files,
)

LINES = """\
{{ bos_token -}}
{% for m in messages %}
    {% if m['role'] != 'system' %}
<turn>{{ m['content'].replace('sky', 'sea') }}
    {% endif %}
{% endfor %}
"""
INSTRUCT = "{% for m in messages %}<s>[INST] {{ m['content'] }}</s>{% endfor %}"
NAMED = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": PLAIN}]
OLDER = {"special_tokens_map.json": '{"bos_token": {"content": "<s>"}}'}
LLAMA = {"config.json": '{"model_type": "llama"}'}
AS_LLAMA = {"tokenizer_class": "LlamaTokenizer", "chat_template": INSTRUCT}

CHECKPOINTS = {
    "tags on their own lines": (byte_level, {"chat_template": LINES}, {}),
    "a template file": (byte_level, {"chat_template": ...}, {"chat_template.jinja": LINES}),
    "a file and an old template": (byte_level, {}, {"chat_template.jinja": "A" + PLAIN}),
    "a file and a null template": (
        byte_level,
        {"chat_template": None},
        {"chat_template.jinja": PLAIN},
    ),
    "named templates": (byte_level, {"chat_template": NAMED}, {}),
    "a BOS in the older file": (byte_level, {"bos_token": ...}, OLDER),
    "no class": (byte_level, {"tokenizer_class": ...}, {}),
    "single digits": (lambda: byte_level(digits=True), {}, {}),
    "word starts, by transformers 5": (lambda: sentencepiece("first"), AS_LLAMA, LLAMA),
    "word starts, by transformers 4": (lambda: sentencepiece("prepend"), AS_LLAMA, LLAMA),
    "a chat that begins with a word": (
        lambda: sentencepiece("first"),
        {"chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"},
        {},
    ),
    "no word starts": (lambda: sentencepiece("never"), {"chat_template": INSTRUCT}, {}),
}


def compiled(handmade):
    return [w.message for w in attnc.compile(handmade.spec, handmade.out).warnings]


def or_none(function, *arguments):
    try:
        return function(*arguments)
    except RuntimeError:
        return None


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_way_gives_transformers_ids(handmade, name):
    tokenizer, config, files = CHECKPOINTS[name]
    save(handmade, tokenizer(), **config)
    for file, text in files.items():
        (handmade.folder / file).write_text(text)
    want = in_transformers(handmade.folder)
    compiled(handmade)
    assert in_run(handmade.out) == in_genai(handmade.out) == want
    assert in_transformers(handmade.out) == want
    assert or_none(in_genai, with_the_checkpoints_files(handmade)) != want
    assert attnc.compile(handmade.spec, handmade.out).written == ()


def test_word_starts_after_every_special_token_are_kept(handmade):
    save(handmade, sentencepiece("prepend"), chat_template=INSTRUCT)
    assert compiled(handmade) == []
    assert in_run(handmade.out) == in_genai(handmade.out) == in_transformers(handmade.folder)


def test_transformers_js_keeps_the_template_and_genai_gets_the_rewritten_one(handmade):
    save(handmade, byte_level(), chat_template=LINES)
    want = in_transformers(handmade.folder)
    handmade.json("config.json", model_type="llama")
    attnc.compile(handmade.spec, handmade.out, layout="transformers.js")
    config = json.loads((handmade.out / "tokenizer_config.json").read_bytes())
    assert (config["chat_template"], config["padding_side"]) == (LINES, "left")
    assert in_genai(handmade.out) == want


def test_merges_that_hold_a_carriage_return(handmade):
    words = ["<unk>", "<s>", "</s>", "▁", "(", ")", "[", "\r", "[\r", ")[\r", "()", ")["]
    tokenizer = sentencepiece("never")
    tokenizer.model = models.BPE({word: n for n, word in enumerate(words)}, [])
    save(handmade, tokenizer, chat_template="{{ messages[0].content }}")
    stored = json.loads((handmade.folder / "tokenizer.json").read_bytes())
    stored["model"]["merges"] = [") [", "( )", "[ \r", ") [\r"]
    handmade.json("tokenizer.json", **stored | {"added_tokens": stored["added_tokens"][:3]})
    compiled(handmade)
    turns = [[{"role": "user", "content": "()["}]]
    assert in_genai(handmade.out, turns) == in_transformers(handmade.out, turns) == [[4, 11]]
    assert in_genai(with_the_checkpoints_files(handmade), turns)[0][-2:] == [10, 6]


@pytest.mark.parametrize("older", [False, True])
def test_transformers_pads_a_batch_as_genai_does(handmade, older):
    import transformers

    save(handmade, byte_level(), pad_token="</s>", padding_side="left")
    if older:
        handmade.json("special_tokens_map.json", pad_token="</s>")
    compiled(handmade)
    pad = json.loads((handmade.out / "genai_config.json").read_bytes())["model"]["pad_token_id"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(handmade.out)
    short, long = tokenizer(["a", "a b c"], padding=True).input_ids
    assert short == tokenizer("a").input_ids + [pad] * (len(long) - 1)
    assert pad != tokenizer.eos_token_id
    assert in_genai(handmade.out) == in_transformers(handmade.folder)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_files_as_windows_saves_them(handmade, encoding):
    save(handmade, byte_level(), chat_template=...)
    (handmade.folder / "chat_template.jinja").write_text(LINES)
    want = in_transformers(handmade.folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        path = handmade.folder / name
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert compiled(handmade) == []
    assert in_run(handmade.out) == in_genai(handmade.out) == want


def test_without_a_config_the_tokenizer_still_loads(handmade):
    save(handmade, byte_level())
    (handmade.folder / "tokenizer_config.json").unlink()
    (handmade.folder / "chat_template.jinja").write_text(INSTRUCT)
    assert compiled(handmade) == []
    assert in_run(handmade.out) == in_genai(handmade.out) == in_transformers(handmade.folder)


@pytest.mark.parametrize("has_bos", [False, True])
def test_plain_text_opens_as_in_transformers(handmade, has_bos):
    import onnxruntime_genai as genai
    import transformers

    tokenizer = sentencepiece("first")
    single, known = ("<s> $A", [("<s>", 1)]) if has_bos else ("$A", [])
    tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=known)
    tokenizer.enable_truncation(2)
    save(handmade, tokenizer, chat_template=..., tokenizer_class="LlamaTokenizer")
    want = transformers.AutoTokenizer.from_pretrained(handmade.folder)("the sky is blue").input_ids
    assert (want[0] == 1) == has_bos
    compiled(handmade)
    assert in_run(handmade.out, [[{"content": "the sky is blue"}]]) == [want]
    stock = genai.Tokenizer(genai.Model(str(handmade.out)))
    stock.update_options(add_special_tokens="true")
    assert stock.encode("the sky is blue").tolist() == want


def test_a_chat_is_normalised_and_compile_warns_of_other_text(handmade):
    save(handmade, byte_level(nfc=True))
    assert compiled(handmade) == [
        "outside the chat template, onnxruntime-genai skips the tokenizer's NFC normaliser"
    ]
    turns = [[{"role": "user", "content": text}] for text in ("café", "cafe\u0301")]
    joined, apart = in_run(handmade.out, turns)
    assert joined == apart == in_transformers(handmade.folder, turns)[1]
    assert in_genai(handmade.out, turns) == [joined, apart]
    assert in_genai(with_the_checkpoints_files(handmade), turns) != [joined, apart]


def test_a_token_that_only_the_config_lists_is_one_token(handmade):
    listed = {"500": {"content": "<think>", "special": False}}
    save(handmade, byte_level(), added_tokens_decoder=listed)
    compiled(handmade)
    want = in_transformers(handmade.folder)
    assert 500 in want[1]
    assert in_run(handmade.out) == in_genai(handmade.out) == want


def test_a_tokenizer_with_sorted_keys(handmade):
    save(handmade, byte_level(digits=True))
    want = in_transformers(handmade.folder)
    path = handmade.folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True))
    compiled(handmade)
    assert in_run(handmade.out) == in_genai(handmade.out) == want


def test_what_genai_cannot_follow_is_a_warning(handmade, snapshot):
    tokenizer = sentencepiece("first")
    tokenizer.normalizer = normalizers.Lowercase()
    steps = [pre_tokenizers.Punctuation(), tokenizer.pre_tokenizer]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    save(handmade, tokenizer, chat_template="{{ '{}'.format(messages[0].content) }}")
    snapshot("\n".join(map(str, attnc.compile(handmade.spec, handmade.out).warnings)))
    assert in_run(handmade.out) == in_transformers(handmade.folder)


def test_genai_starts_a_piece_at_a_slash_after_a_line_end(handmade):
    """Only genai can mend this. When it has, the warning can go."""
    tokenizer = byte_level()
    stored = json.loads(tokenizer.to_str())["model"]
    merges = [*map(tuple, stored["merges"]), ("Ċ", "/")]
    tokenizer.model = models.BPE(stored["vocab"] | {"Ċ/": 500}, merges)
    pattern = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s+(?!\S)|\s+")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = [pre_tokenizers.Split(pattern, "isolated"), as_bytes]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    save(handmade, tokenizer)
    [told] = compiled(handmade)
    assert "`/` joins" in told
    turns = [[{"role": "user", "content": ";\n/"}]]
    assert 500 in in_run(handmade.out, turns)[0]
    assert 500 not in in_genai(handmade.out, turns)[0]


def test_compiling_into_the_checkpoint_keeps_its_files(handmade):
    save(handmade, byte_level(digits=True), chat_template=LINES)
    before = contents(handmade.folder)
    with pytest.raises(attnc.AttncError, match=r"tokenizer\.json is the checkpoint's own"):
        attnc.compile(handmade.spec, handmade.folder)
    assert contents(handmade.folder) == before


@pytest.mark.parametrize("template", [NAMED[:1], 7], ids=["no-default", "a-number"])
def test_a_template_that_cannot_be_chosen_is_left_out(handmade, template):
    save(handmade, byte_level(), chat_template=template)
    [told] = compiled(handmade)
    assert "no text named `default`" in told
    assert Encoder(handmade.out).template is None
