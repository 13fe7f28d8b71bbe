"""What a benchmark reports and refuses. No test asserts a time."""

import json
import re
import shutil

import numpy as np
import pytest

import attnc
from attnc.benchmark.peak import peak_memory
from attnc.benchmark.results import Measurement, Timing
from attnc.runtime.genai_session import GenaiSession
from tests.support.built import built, change_json, command, copy
from tests.support.kv import refusal, transcript
from tests.support.tiny import tiny

QUICK = {"lengths": [20], "repeats": 1, "tokens": 4, "memory": "none"}


def foreign(folder, tmp_path, name):
    """As another exporter would leave it."""
    folder = copy(folder, tmp_path, name)
    (folder / "attnc.json").unlink()
    return folder


def test_a_spec_races_every_form_that_it_allows(capsys):
    flags = ["--lengths", "12,40", "--repeats", 2, "--tokens", 9, "--batch", 2, "--memory", "none"]
    status, printed, _ = command(capsys, "bench", tiny("mistral").spec, *flags, "--json")
    data = json.loads(printed)
    assert status == 0
    found = {(m["model"], m["length"]): m for m in data["measurements"]}
    assert [*found] == [(f, n) for n in (12, 40) for f in ("gqa", "auto", "internal", "external")]
    assert {(m["prefill"]["samples"], m["decode"]["samples"]) for m in found.values()} == {(2, 18)}
    assert "Left out maskless" in data["notes"][0]
    token = 2 * 2 * 2 * 2 * 16 * 4  # rows, layers, K and V, KV heads, head size, bytes
    assert found["internal", 40]["cache"] == token * (40 + 11)
    assert found["auto", 40]["cache"] == found["auto", 12]["cache"] < token * 40


def test_a_prompt_holds_the_whole_prefix():
    folder = built("llama", ("mask = causal", "mask = causal or prefix(140)"), capacity=256)
    once = {"repeats": 1, "tokens": 2}
    assert "`--lengths` of 140" in refusal(attnc.bench, folder, lengths=[128, 200], **once)
    [measurement] = attnc.bench(folder, memory="turn", **once).measurements
    assert measurement.length >= 140


def test_models_take_turns_on_the_same_tokens(monkeypatch, tmp_path):
    steps, step = [], GenaiSession.step

    def recorded(session, rows):
        steps.append((session.folder.name, rows))
        return step(session, rows)

    monkeypatch.setattr(GenaiSession, "step", recorded)
    folders = [foreign(built("llama", form=form), tmp_path, form) for form in ("gqa", "maskless")]
    result = attnc.bench(*folders, **QUICK | {"repeats": 2}, max_length=32)
    tokens_of = {f.name: [rows for name, rows in steps if name == f.name] for f in folders}
    assert tokens_of["gqa"] == tokens_of["maskless"]
    prefills = [name for name, rows in steps if len(rows[0]) == 20]
    assert prefills[-4:] == ["gqa", "maskless", "maskless", "gqa"]
    assert {m.cache for m in result.measurements} == {2 * 2 * 2 * 32 * 16 * 4}


@pytest.mark.parametrize("memory", ["prompt", "turn", "image"])
def test_peak_memory_is_that_of_a_process_with_one_model(memory):
    [found] = attnc.bench(built("gemma4"), **QUICK | {"memory": memory}).measurements
    assert 20 << 20 < found.peak_memory < 200 << 20  # this process, with torch, is larger


def test_logits_that_disagree_give_no_report(capsys):
    wrong = built("mistral", ("window(8)", "window(9)"))
    status, printed, told = command(capsys, "bench", built("mistral"), wrong, "--lengths", 20)
    assert (status, printed) == (1, "")
    assert "disagree at 20 tokens" in told


def test_quantised_folders_are_held_to_their_own_standard(tmp_path):
    peer = foreign(built("llama", quant="int4"), tmp_path, "peer")
    assert (
        len(attnc.bench(peer, built("llama"), built("llama", quant="int8"), **QUICK).measurements)
        == 3
    )
    with pytest.raises(attnc.AttncError, match="mean KL divergence"):
        attnc.bench(peer, built("mistral"), **QUICK)


def test_the_table(snapshot):
    measurements = (
        Measurement("peer", 128, Timing.of([0.2, 0.1, 0.4]), Timing.of([0.02]), 3 << 20, None),
        Measurement("ours", 128, Timing.of([0.1, 0.1, 0.1]), Timing.of([0.03]), None, 1 << 19),
    )
    snapshot(attnc.Benchmark({"threads": 1}, measurements, ("A note.",)))


def test_mistakes(tmp_path, snapshot):
    folder, other = copy(built("mistral"), tmp_path), foreign(built("llama"), tmp_path, "other")
    spec = shutil.copy(tiny("mistral").spec, tmp_path)
    disagreement = re.sub(r"is [\d.]+,", "is N,", refusal(attnc.bench, folder, other, **QUICK))
    told = [
        ("two specs", refusal(attnc.bench, spec, spec)),
        ("forms of a folder", refusal(attnc.bench, folder, forms=["auto"])),
        ("too long", refusal(attnc.bench, folder, lengths=[60])),
        ("a bad length", refusal(attnc.bench, folder, lengths=["long"])),
        ("a batch's second turn", refusal(attnc.bench, folder, batch=2, memory="turn")),
        ("a failed child", refusal(peak_memory, folder, np.full((1, 70), 20), "prompt", {})),
        ("another model", disagreement),
    ]
    change_json(other / "genai_config.json", lambda config: config["model"].update(vocab_size=99))
    told.append(("another vocabulary", refusal(attnc.bench, folder, other, **QUICK)))
    snapshot(transcript(told))
    assert "cannot take the maskless form" in refusal(attnc.bench, spec, forms=["maskless"])
