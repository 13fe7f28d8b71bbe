"""What stock genai lets an application do wrongly is an error, and what is right still runs."""

import json

import numpy as np
import onnxruntime_genai as genai
import pytest

import attnc
from attnc import manifest
from attnc.runtime import images
from attnc.runtime.genai_session import GenaiSession
from tests.support import hybrid, prompts, serving
from tests.support.built import assert_last_logits, built
from tests.support.tiny import tiny
from tests.support.tiny_tokenizer import PAD, STOP
from tests.support.towers import reference, seeing

BUILDS = {
    "plain": ("llama", {}),
    "ring": ("gemma3", {}),
    "gqa": ("gemma3", {"form": "gqa"}),
    "growing": ("llama", {"form": "internal"}),
    "f16": ("llama", {"dtype": "f16"}),
    "old genai": ("llama", {"genai": "0.12.2"}),
    "media": ("gemma4", {}),
    "recurrent": ("lfm2", {}),
    "recurrent and growing": ("lfm2", {"form": "internal"}),
    "cuda": ("gemma3", {"provider": "cuda", "dtype": "f32"}),
    "cuda without a branch at the top": (
        "lfm2",
        {"provider": "cuda", "dtype": "f32", "without": ("top_branch",)},
    ),
}
PROMPT, TURN = list(range(20, 25)), [30, 31, 32]


def folder_of(build, **more):
    name, options = BUILDS[build]
    return built(name, **options, **more)


def started(folder, prompt=PROMPT, **search):
    params = genai.GeneratorParams(model := serving.loaded(folder))
    params.set_search_options(do_sample=False, **search)
    generator = genai.Generator(model, params)
    generator.append_tokens(np.array(prompt, np.int32))
    return generator


def generate(generator, *tokens):
    for token in tokens:
        logits = np.zeros_like(generator.get_logits())
        logits[..., token] = 1
        generator.set_logits(logits)
        generator.generate_next_token()


def refused(words):
    return pytest.raises(RuntimeError, match=words.replace(" ", "_"))


def assert_right(generator, build, ids):
    assert generator.get_sequence(0).tolist() == ids
    want = tiny(BUILDS[build][0]).logits(ids)[-1]
    atol = 0.05 if build == "f16" else 1e-3
    np.testing.assert_allclose(generator.get_logits()[0, -1], want, atol=atol, rtol=0)


@pytest.mark.parametrize("build", BUILDS)
def test_a_reply_that_was_cut_short_needs_its_last_token_run(build):
    generator = started(folder_of(build))
    generate(generator, 40, 41)
    generator.get_logits()
    generator.append_tokens(TURN)
    assert_right(generator, build, [*PROMPT, 40, 41, *TURN])
    generate(generator, 42, 43)
    with refused("the last generated token was never run"):
        generator.append_tokens(TURN)


@pytest.mark.parametrize("build", BUILDS)
def test_a_reply_that_stopped_must_not_run_again(build):
    generator = started(folder_of(build))
    generate(generator, 40, STOP)
    generator.append_tokens([STOP])  # as a chat template closes the turn
    generator.append_tokens(TURN)
    assert_right(generator, build, [*PROMPT, 40, STOP, *TURN])
    generate(generator, 41, STOP)
    with refused("a stop token in the place of the last token"):
        generator.get_logits()
        assert "cuda" in build, "only a device may put off the error"
        generator.append_tokens(TURN)


def test_a_stop_token_must_not_replace_a_prompt_of_one_token():
    generator = started(folder_of("plain"), [20])
    generate(generator, STOP)
    with refused("a stop token in the place of the last token"):
        generator.get_logits()


def test_a_second_turn_with_speculation_is_right_or_an_error():
    """Whether its last token has run depends on whether that was a guess."""
    model, errors = serving.loaded(built("llama", needs=("speculation",))), 0
    params = genai.GeneratorParams(model)
    params.set_speculative_options(ngram_size=2)
    for count in range(1, 12):
        generator = genai.Generator(model, params)
        generator.append_tokens(PROMPT * 2)
        for _ in range(count):
            generator.generate_next_token()
        ids = [*generator.get_sequence(0), *TURN]
        try:
            generator.append_tokens(TURN)
        except RuntimeError as refusal:
            assert "never_run" in str(refusal)
            errors += 1
        else:
            assert_last_logits(generator.get_output("logits")[0, -1], "llama", ids)
    assert errors


@pytest.mark.parametrize("build", ["plain", "ring", "growing", "media", "cuda"])
def test_a_rewind_within_what_is_held_is_right(build):
    generator = started(folder_of(build))
    generator.rewind_to(2)
    generator.append_tokens(TURN)
    assert_right(generator, build, [*PROMPT[:2], *TURN])
    generator.rewind_to(0)
    generator.append_tokens(TURN)
    assert_right(generator, build, TURN)


def test_genai_corrupts_a_growing_cache_that_is_rewound_twice():
    """Only genai can mend this. When it has, the limit can go, and speculation can use one."""
    generator = started(folder := folder_of("growing"))
    generator.rewind_to(4)
    generator.rewind_to(3)
    generator.append_tokens(TURN)
    want = tiny("llama").logits(PROMPT[:3] + TURN)[-1]
    assert np.abs(generator.get_logits()[0, -1] - want).max() > 0.1
    assert any("rewound twice" in limit for limit in manifest.read(folder)["limits"])


@pytest.mark.parametrize("lengths", [[4, 3], [len(PROMPT)], [4, 4, 2]], ids=str)
def test_attnc_s_own_session_rewinds_a_growing_cache_once(lengths):
    session = GenaiSession(folder_of("growing"), threads=1)
    session.step([PROMPT])
    for length in lengths:
        session.rewind(length)
    want = tiny("llama").logits(PROMPT[:length] + TURN)[-1]
    np.testing.assert_allclose(session.step([TURN])[0], want, atol=1e-3)


def test_it_goes_on_after_refusing_a_rewind_that_genai_cannot_make(tmp_path):
    model = tiny("gemma4-e")
    session = GenaiSession(attnc.compile(model.spec, tmp_path, form="internal").folder, threads=1)
    session.step([PROMPT])
    with pytest.raises(attnc.AttncError, match="cannot rewind this cache"):
        session.rewind(3)
    np.testing.assert_allclose(session.step([TURN])[0], model.logits(PROMPT + TURN)[-1], atol=1e-3)


@pytest.mark.parametrize("build", ["plain", "growing", "media"])
def test_generating_after_a_rewind_is_right_for_the_token_that_genai_keeps(build):
    generator = started(folder_of(build))
    generator.rewind_to(2)
    generator.generate_next_token()
    kept = PROMPT[:3]
    assert_right(generator, build, kept + tiny(BUILDS[build][0]).greedy(kept, 1))


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "f16"}, {"provider": "cuda", "dtype": "f32"}, {"form": "internal"}],
    ids=str,
)
def test_a_rewind_to_before_the_end_of_an_image_that_moved_the_positions(options, tmp_path):
    checkpoint = seeing("qwen3_vl")
    folder = attnc.compile(checkpoint.spec, tmp_path, capacity=128, **options).folder
    entry, logits = manifest.read(folder)["contract"]["media"], reference(checkpoint)
    media = images.made_up(entry, [6], np.random.default_rng(0))
    ids = [20, 21, *images.placeholders(entry, *images.split(media, entry)), 22, 23]
    end = len(ids) - ids[::-1].index(entry["image_token"])
    session = GenaiSession(folder, threads=1, provider="cpu")

    def rewound(*lengths):
        session.reset()
        session.step([ids], media)
        generator = session.generator()
        generator.append_tokens(TURN)
        for length in lengths:
            generator.rewind_to(length)
            generator.append_tokens(TURN)
        return generator.get_logits()[0, -1]

    grows = "form" in options
    for length in (1, end - 1):
        with refused("cannot be rewound" if grows else "an image that was rewound"):
            rewound(length)
    if not grows:
        close = {"atol": 0.05 if options.get("dtype") == "f16" else 1e-3, "rtol": 0}
        np.testing.assert_allclose(rewound(end), logits(ids[:end] + TURN, media)[-1], **close)
        np.testing.assert_allclose(rewound(0, 1), logits(TURN[:1] + TURN)[-1], **close)


@pytest.mark.parametrize("build", ["ring", "gqa", "cuda", "recurrent", "recurrent and growing"])
def test_carrying_on_after_genai_refused_a_rewind(build):
    generator = started(folder_of(build), range(20, 60))
    with pytest.raises(RuntimeError):
        generator.rewind_to(10)
    with refused("cannot be rewound" if "recurrent" in build else "a window has dropped keys"):
        generator.append_tokens(TURN)


def test_a_ring_with_media_goes_back_only_as_far_as_it_can():
    """genai refuses nothing there. Two rewinds that each would do may not do together."""
    ids = list(range(20, 50))
    generator = started(folder_of("media"), ids)
    generator.rewind_to(29)
    generator.append_tokens([60])
    assert_right(generator, "media", [*ids[:29], 60])
    generator.rewind_to(28)
    with refused("a window has dropped keys"):
        generator.append_tokens(TURN)
    generator.rewind_to(0)
    generator.append_tokens(PROMPT)
    generator.rewind_to(1)
    generator.append_tokens(TURN)
    assert_right(generator, "media", [PROMPT[0], *TURN])


def test_a_snapshot_of_a_recurrent_state_can_be_restored():
    generator = started(folder_of("recurrent"))
    generator.snapshot_state()
    generator.append_tokens([50, 51])
    generator.rewind_to(len(PROMPT))
    generator.append_tokens(TURN)
    assert_right(generator, "recurrent", PROMPT + TURN)


@pytest.mark.parametrize(("cache", "base"), [("f16", 2048), ("int8", 128)])
def test_a_length_that_the_caches_type_cannot_hold(cache, base, tmp_path):
    if cache == "int8":
        scales = tmp_path / "scales.json"
        attnc.calibrate(tiny("llama").spec, text=[tiny("llama").tokens(99)], scales=scales)
        folder = built("llama", capacity=256, cache_dtype="int8", scales=scales)
    else:
        folder, _ = hybrid.compiled(tmp_path, "[near]", capacity=2100, dtype="f16")
    generator = started(folder, [20] * (base - 3))
    generate(generator, *range(40, 46))
    generator.get_logits()
    generator.append_tokens(TURN)
    generate(generator, 40)
    with refused("never run"):
        generator.append_tokens(TURN)


@pytest.mark.parametrize("layers", ['["conv", "delta"]', '["conv", near]'])
def test_beams_on_a_recurrent_state(layers, tmp_path):
    folder, _ = hybrid.compiled(tmp_path, layers, form="internal")
    with refused("beam search does not reorder"):
        generator = started(folder, num_beams=3)
        for _ in range(3):
            generator.generate_next_token()
    same = started(folder, [PROMPT] * 3, batch_size=3)
    for _ in range(3):
        same.generate_next_token()


def test_beams_on_fixed_buffers_say_what_to_compile():
    with refused("compile with --need beams"):
        started(folder_of("plain"), num_beams=2)


def test_a_batch_that_is_padded_on_the_left():
    with refused("pad on the right"):
        started(folder_of("plain"), [[PAD, 20, 21], [20, 21, 22]], batch_size=2)
    generator = started(folder_of("plain"), [[20, 21, PAD], [20, 21, 22]], batch_size=2)
    assert_last_logits(generator.get_logits()[0, -1], "llama", [20, 21])


def test_a_batch_that_the_tokenizer_pads_with_an_id_of_its_own(handmade):
    """Every row of the table is some token's, so the two cannot be given one pad."""
    import transformers

    tokenizer = prompts.byte_level()
    tokenizer.add_tokens([f"word{n}" for n in range(12)])
    prompts.save(handmade, tokenizer, pad_token="</s>")
    folder = attnc.compile(handmade.spec, handmade.out).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for side in ("left", "right"):
        for texts in (["a b", "a b a"], ["a", "a b a b"]):
            ids = tokenizer(texts, padding=True, padding_side=side).input_ids
            with refused("pad on the right"):
                started(folder, ids, batch_size=2)
    started(folder, tokenizer(["a</s>", "b</s>"]).input_ids, batch_size=2)


def test_the_driver_keeps_its_own_count():
    driver = attnc.Driver(folder_of("plain"), threads=1)
    driver.step([PROMPT])
    driver.rewind(len(PROMPT) - 1)
    assert_last_logits(driver.step([[STOP]])[0], "llama", [*PROMPT[:-1], STOP])


def test_without_the_check_the_graph_has_no_input_for_it():
    def extra(folder):
        contract = json.loads((folder / "attnc.json").read_text())["contract"]
        names = {each.name for each in attnc.Driver(folder, threads=1).session.get_inputs()}
        own = {state["name"] for state in contract.get("length_states", ())}
        assert names > own
        return own, names - own

    own, others = extra(folder_of("plain"))
    assert own == {"past_key_values.2.key", "past_key_values.2.value"}
    assert extra(folder_of("plain", without=("length_check",))) == (set(), others)
