"""genai's Engine and speculative decoding, each against plain decoding of one prompt."""

import json
from itertools import takewhile

import pytest

import attnc
from tests.support import masked, serving
from tests.support.built import built
from tests.support.kv import refusal, transcript
from tests.support.tiny import tiny

FORMS = [
    ("gemma3", {}),
    ("gemma3", {"form": "gqa"}),
    ("gemma3", {"provider": "cuda"}),
    ("gemma3", {"contrib": True}),
    ("gemma4-e", {}),
    ("llama", {}),
    pytest.param("gpt_oss", {}, marks=pytest.mark.matrix),
    pytest.param("deepseek_v3", {}, marks=pytest.mark.matrix),
]


def abilities(folder):
    return json.loads((folder / "attnc.json").read_text())["contract"]["abilities"]


def greedy(name, prompt, count):
    """transformers' tokens, up to a stop token."""
    return list(takewhile(lambda token: token != 1, tiny(name).greedy(prompt, count)))


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_the_engine_gives_each_request_its_solo_tokens(name, options):
    """Five requests make two batches. Rows end at different times, some well past the window."""
    folder = built(name, capacity=128, needs=("engine",), **options)
    assert abilities(folder)["engine"]
    prompts = [tiny(name).tokens(length, seed=length) for length in (3, 30, 9, 1, 12)]
    counts = [25, 4, 12, 20, 6]
    want = [serving.solo(folder, *request)[0] for request in zip(prompts, counts, strict=True)]
    assert want[0] == greedy(name, prompts[0], counts[0])
    assert serving.batched(folder, prompts, counts) == want


@pytest.mark.parametrize("need", ["engine", "speculation"])
@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ({"mask": "causal and (first(2) or window(6))"}, {}),
        ({"mask": "causal and window(6)", "sinks": ', sinks = weight("sinks", [4])'}, {}),
        ({"mask": "causal or prefix(3)", "fields": "bias = alibi(4)"}, {}),
        ({"mask": "causal and window(6)"}, {"cache_dtype": "int8"}),
    ],
    ids=["kept tokens", "sinks", "prefix", "int8 cache"],
)
def test_other_kinds_of_attention_serve_too(need, parts, options, tmp_path):
    model = masked.Masked(tmp_path, **parts)
    if options:
        attnc.calibrate(model.spec, text=[masked.text(60)])
    folder = model.compile(needs=[need], **options)
    prompts = [masked.text(3), masked.text(10, seed=1) * 2, masked.text(7, seed=2)]
    want = [serving.solo(folder, prompt, 20)[0] for prompt in prompts]
    assert max(map(len, want)) > 6
    if need == "engine":
        assert serving.batched(folder, prompts, [20] * 3) == want
    else:
        assert [serving.solo(folder, prompt, 20, ngram_size=2)[0] for prompt in prompts] == want


def test_an_engine_build_keeps_its_rings_and_its_other_drivers():
    folder = built("gemma3", capacity=128, needs=("engine",))
    assert "sliding_window" in (folder / "genai_config.json").read_text()
    assert attnc.verify(folder).passed


def test_without_the_need_a_graph_that_cannot_check_its_mask_is_still_right():
    prompts = [tiny("gemma3").tokens(length) for length in (3, 12)]
    unchecked = built("gemma3", capacity=128, logits="all", provider="cuda")
    assert not abilities(unchecked)["engine"]
    want = [greedy("gemma3", prompt, 9) for prompt in prompts]
    assert serving.batched(unchecked, prompts, [9, 9]) == want
    with pytest.raises(RuntimeError):
        serving.batched(built("gemma3", capacity=128, logits="all"), prompts, [9, 9])


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_speculation_gives_the_greedy_tokens_past_the_window(name, options, tmp_path):
    folder = built(name, capacity=128, needs=("speculation",), **options)
    assert abilities(folder)["speculation"]
    # Almost every token occurs, so n-grams are proposed, and most are wrong.
    start = tiny(name).tokens(5)
    prompt = [token for each in greedy(name, start, 30) for token in (each, 20)][:40] + start
    prompt += greedy(name, prompt, 3)
    want = greedy(name, prompt, 40)
    assert len(want) > tiny(name).window

    tokens, stats = serving.solo(folder, prompt, 40, ngram_size=2)
    assert tokens == want
    assert stats["draft_tokens_proposed"] > stats["draft_tokens_accepted"]

    draft = built(name, capacity=128, needs=("speculation",), quant="int4", **options)
    tokens, stats = serving.solo(serving.with_draft(folder, draft, tmp_path), prompt, 40)
    assert tokens == want
    assert stats["draft_tokens_proposed"] > stats["draft_tokens_accepted"] > 0


def test_run_speculates_to_the_same_reply(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec, prompt = tiny("gemma3").spec, "a b c a b c a b"
    fast, plain = attnc.Chat(spec, speculate=True), attnc.Chat(built("gemma3", capacity=512))
    for _ in range(2):
        want = "".join(plain.send(prompt, max_tokens=30))
        assert "".join(fast.send(prompt, max_tokens=30)) == want
    sampled = ["".join(attnc.run(spec, "a", speculate=True, top_k=9, seed=n)) for n in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


def test_needs_that_cannot_be_met(snapshot):
    def asked(name, *needs, **options):
        title = " ".join([name, *needs, *(f"{key}={value}" for key, value in options.items())])
        return title, refusal(attnc.explain, tiny(name).spec, needs=needs, **options)

    told = [
        asked("gemma3", "engine", logits="last"),
        asked("gemma3", "engine", io="explicit"),
        asked("gemma3", "engine", form="internal"),
        asked("gemma3", "engine", "beams"),
        asked("gemma3", "engine", "graph_capture", provider="cuda"),
        asked("gemma3", "speculation", "beams"),
        asked("gemma3", "speculation", genai="0.15.2"),
        asked("qwen3_5_text", "engine"),
        asked("qwen3_5_text", "speculation"),
        asked("gemma4", "engine"),
        asked("gemma4", "speculation"),
        asked("gemma3", "speculate"),
    ]
    snapshot(transcript(told))


def test_a_flag_adds_to_the_specs_needs(handmade):
    handmade.edit("target cpu", "cache { needs = [rewind] }\ntarget cpu")
    able = attnc.explain(handmade.spec, needs=["Engine, speculation"]).data["abilities"]
    assert all(able[need]["available"] for need in ("rewind", "engine", "speculation"))


def test_a_name_that_a_spec_defines_is_no_new_need(handmade):
    handmade.edit("target cpu", 'let engine = "beams"\ncache { needs = [engine] }\ntarget cpu')
    able = attnc.explain(handmade.spec).data["abilities"]
    assert able["beams"]["available"]
    assert not able["engine"]["available"]
