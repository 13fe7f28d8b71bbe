"""Stock onnxruntime-genai on compiled folders: directly, and through the session over it."""

import json
import shutil

import numpy as np
import onnxruntime_genai as og
import pytest
import torch

import attnc
from attnc.benchmark.folders import cache_bytes
from attnc.reports.summary import size
from attnc.runtime.genai_session import GenaiSession
from tests.support.built import assert_last_logits, built, change_json, copy, edited
from tests.support.kv import refusal, transcript
from tests.support.parity import assert_parity
from tests.support.tiny import tiny
from tests.support.tiny_tokenizer import PAD, STOP

FORMS = ("internal", "external", "maskless", "gqa")


def generator_for(folder, **search):
    model = og.Model(str(folder))
    params = og.GeneratorParams(model)
    params.set_search_options(**search)
    return og.Generator(model, params), model


def generated(folder, prompt, count, **search):
    generator, _model = generator_for(folder, max_length=len(prompt) + count, **search)
    generator.append_tokens(np.array([prompt], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()[len(prompt) :]


def expected(name, prompt, count, **search):
    ids = tiny(name).model.generate(torch.tensor([prompt]), max_new_tokens=count, **search)
    return ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize("form", FORMS)
def test_buffer_sharing_follows_the_form_and_the_config_generates(form):
    folder, prompt = built("llama", form=form), tiny("llama").tokens(5)
    search = json.loads((folder / "genai_config.json").read_text())["search"]
    assert search["past_present_share_buffer"] == (form != "internal")
    tokens = generated(folder, prompt, 8)
    assert len(tokens) == 8
    assert tokens == expected("llama", prompt, 8)


def test_the_cache_bytes_that_are_printed_are_those_that_genai_allocates(tmp_path):
    spec = edited("gemma4-e", ("positions = 512", "positions = 128k"))
    compiled = attnc.compile(spec, tmp_path)
    plan, session = compiled.explanation.data, GenaiSession(tmp_path)
    session.step([[5]])
    assert plan["capacity"] == session.max_length == 8192
    assert cache_bytes(session) == plan["cache_bytes"]
    assert f"cache: {size(plan['cache_bytes'])}" in str(compiled)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_internal_form_runs_beam_search(name):
    prompt = tiny(name).tokens(6)
    best = expected(name, prompt, 12, num_beams=4)
    assert best != expected(name, prompt, 12)
    assert generated(built(name, form="internal"), prompt, 12, num_beams=4) == best


@pytest.mark.parametrize("form", FORMS)
def test_each_padded_row_equals_its_solo_run_through_decode(form):
    rows = [tiny("llama").tokens(count, count) for count in (3, 7, 11)]
    generator, _model = generator_for(built("llama", form=form), batch_size=3)
    generator.append_tokens(np.array([row + [PAD] * (11 - len(row)) for row in rows], np.int32))
    assert generator.get_output("logits").shape == (3, 1, 384)
    for _ in range(4):
        for logits, row in zip(generator.get_logits()[:, 0], rows, strict=True):
            assert_last_logits(logits, "llama", row)
        generator.generate_next_token()
        for row, token in zip(rows, generator.get_next_tokens().tolist(), strict=True):
            row.append(token)


def test_a_batch_goes_on_after_one_of_its_rows_has_stopped():
    prompts = [tiny("llama").tokens(5), tiny("llama").tokens(6)[1:]]
    first, second = (expected("llama", prompt, 6) for prompt in prompts)
    assert first[1] not in second
    folder = built("llama", ("stop_tokens = [1]", f"stop_tokens = [{first[1]}]"))
    generator, _model = generator_for(folder, max_length=11, batch_size=2)
    generator.append_tokens(np.array(prompts, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(1).tolist()[5:] == second


@pytest.mark.parametrize("session", [GenaiSession, attnc.Driver])
def test_gqa_runs_with_less_room_than_its_window(session):
    ids = tiny("mistral").tokens(3)
    logits = session(built("mistral", form="gqa"), max_length=4).step([ids])
    assert_last_logits(logits[0], "mistral", ids)


def test_stop_tokens_from_both_config_files_stop(tmp_path):
    prompts = [tiny("llama").tokens(5, seed) for seed in range(3)]
    replies = [expected("llama", prompt, 8) for prompt in prompts]
    stops = [reply[-1] for reply in replies]
    assert len({*stops}) == 3
    checkpoint = shutil.copytree(tiny("llama").folder, tmp_path / "checkpoint")
    change_json(checkpoint / "config.json", lambda c: c.update(eos_token_id=stops[0]))
    change_json(checkpoint / "generation_config.json", lambda c: c.update(eos_token_id=stops[1:]))
    folder = attnc.compile(tiny("llama").spec, tmp_path / "model", weights=checkpoint).folder
    for prompt, reply in zip(prompts, replies, strict=True):
        end = min(reply.index(stop) for stop in stops if stop in reply)
        # Whether the stop token itself is kept depends on genai's release.
        assert generated(folder, prompt, 20) in (reply[:end], reply[: end + 1])


@pytest.mark.parametrize("logits", ["last", "all"])
def test_a_prompt_may_end_in_the_pad_id(logits):
    session, ids = GenaiSession(built("llama", logits=logits)), [20, 21, 22, PAD]
    assert_last_logits(session.step([ids])[0], "llama", ids)
    assert_last_logits(session.step([[23, PAD]])[0], "llama", [*ids, 23, PAD])


def test_a_cuda_build_runs_on_the_cpu_provider():
    assert_parity(built("gemma3", provider="cuda"), tiny("gemma3").logits)


def test_what_genai_would_get_wrong_is_refused_and_loses_nothing(snapshot):
    session, ids = GenaiSession(built("mistral")), tiny("mistral").tokens(50)
    session.step([ids])
    told = [("a wrapped ring", refusal(session.rewind, 49))]
    assert_last_logits(session.step([[20]])[0], "mistral", [*ids, 20])

    session.reset(batch=2)
    told.append(("the pad id in a batch", refusal(session.step, [[20, PAD], [20, 21]])))
    session.step([[20, 21], [22]])
    told.append(("a second turn in a batch", refusal(session.step, [[20, 21], [22]])))
    told.append(("a stop token in a batch", refusal(session.step, [[20], [STOP]])))
    told.append(("rewinding a batch", refusal(session.rewind, 1)))
    assert_last_logits(session.step([[23], [24]])[1], "mistral", [22, 24])
    snapshot(transcript(told))


def test_a_failed_step_must_be_followed_by_a_reset(tmp_path, refused):
    folder = copy(built("llama", form="internal"), tmp_path)
    change_json(folder / "genai_config.json", lambda c: c["model"].update(context_length=100))
    session = GenaiSession(folder)
    with pytest.raises(attnc.AttncError, match=r"beyond.the.capacity"):
        session.step([[20] * 70])
    with refused():
        session.step([[20]])
    session.reset()
    assert_last_logits(session.step([[20]])[0], "llama", [20])


def test_folders_that_genai_cannot_drive(tmp_path, snapshot):
    explicit = copy(built("gemma3", io="explicit"), tmp_path)
    told = [
        ("explicit", refusal(GenaiSession, explicit)),
        ("empty", refusal(GenaiSession, tmp_path)),
    ]
    (tmp_path / "genai_config.json").write_text('{"model": {"vocab_size": "many"}}')
    snapshot(transcript([*told, ("bad config", refusal(GenaiSession, tmp_path))]))
