"""What a benchmark reports and refuses. No test asserts a time."""

import json
import re
import shutil
import sys
import weakref

import numpy as np
import pytest

import attnc
from attnc.benchmark.peak import peak_memory
from attnc.benchmark.results import Measurement, Timing
from attnc.commands import entrants
from attnc.reports.summary import as_data
from attnc.resources import SPECS
from attnc.runtime.genai_session import GenaiSession
from attnc.verification.accuracy import Accuracy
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
    assert {m.cache for m in result.measurements} == {
        2 * (2 * 2 * 16 + 1) * 32 * 4
    }  # 1: the length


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


@pytest.fixture
def text(tmp_path):
    (tmp_path / "mine.txt").write_text("Pack my box with five dozen liquor jugs. " * 6)
    return tmp_path / "mine.txt"


def test_builds_and_folders_are_scored_on_the_same_positions(text, tmp_path, capsys, monkeypatch):
    """The peer is the int4 build again, with logits for every token and a smaller capacity."""
    peer = foreign(built("llama", quant="int4", logits="all", capacity=48), tmp_path, "peer")
    spec = tiny("llama").spec
    for module in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    flags = "--quant", "none,int8,int4", "--text", text, "--positions", 60, "--memory", "none"
    status, printed, _ = command(capsys, "bench", spec, peer, *flags, "--tokens", 4, "--json")
    assert status == 0
    rows = {row["model"]: row for row in json.loads(printed)["measurements"]}
    assert [*rows] == ["f32", "int8", "int4", str(peer)]
    exact, fine, coarse, theirs = (row["accuracy"] for row in rows.values())
    assert exact["positions"] == 60 and exact["agreement"] == 1
    assert exact["divergence"] < 1e-8 < fine["divergence"] < coarse["divergence"] / 10
    assert exact["perplexity"] == pytest.approx(exact["reference_perplexity"], rel=1e-4)
    assert theirs["reference_perplexity"] == coarse["reference_perplexity"]
    assert theirs["divergence"] == pytest.approx(coarse["divergence"], rel=0.05)
    assert rows[str(peer)]["size"] == sum(f.stat().st_size for f in peer.glob("model.onnx*"))
    assert rows["int8"]["size"] < rows["f32"]["size"]
    assert rows["f32"]["unbeaten"]


def test_the_checkpoint_of_folders_alone(text, tmp_path):
    own = built("llama", quant="int8")
    peer = foreign(own, tmp_path, "peer")
    assert "`--weights DIR|ID`" in refusal(attnc.bench, peer, text=text, **QUICK)
    [ours] = attnc.bench(own, text=text, **QUICK).measurements
    [theirs] = attnc.bench(peer, text=text, weights=tiny("llama").folder, **QUICK).measurements
    assert ours.accuracy == theirs.accuracy and 0 < ours.accuracy.divergence < 0.01


def test_a_wrong_model_is_scored_and_never_marked(text):
    wrong = built("mistral", ("window(8)", "window(4)"))
    result = attnc.bench(built("mistral"), wrong, text=text, **QUICK)
    assert [row.unbeaten for row in result.measurements] == [True, False]
    assert result.measurements[1].accuracy.divergence > 0.1 and "disagree" in result.notes[0]


def test_large_models_are_loaded_in_turn(text, monkeypatch):
    alive, most, start = weakref.WeakSet(), [], GenaiSession.__init__

    def counted(session, *arguments, **named):
        alive.add(session)
        most.append(len(alive))
        start(session, *arguments, **named)

    monkeypatch.setattr(GenaiSession, "__init__", counted)
    monkeypatch.setattr("attnc.commands.bench._SMALL_ENOUGH_TOGETHER", 1000)
    models, told = (built("llama"), built("llama", quant="int8")), []
    result = attnc.bench(*models, text=text, progress=told.append, **QUICK | {"lengths": [9, 20]})
    assert most == [1, 1] and len(result.measurements) == 4
    assert any("scoring mine.txt" in each.message for each in told)


def test_the_baseline_of_a_model_with_images_has_the_builders_kernels():
    def kernels(forms, notes):
        plan = entrants.planned(SPECS / "gemma4.kv", forms, [], False, {"target": "cuda"}, notes)
        return {k["kernel"] for g in as_data(plan["gqa"])["groups"] for k in g["kernels"].values()}

    assert "unfused" in kernels(["gqa"], []) - kernels([], notes := [])
    assert "text alone" in notes[0] and not any("flatters" in note for note in notes)
    raced = attnc.bench(tiny("gemma4").spec, capacity=64, **QUICK)  # so its logits agree
    assert raced.measurements[0].model == "gqa"


def test_what_beats_a_row():
    def row(size, decode, divergence):
        accuracy = Accuracy("mine.txt", 100, divergence, 0.9, 12, 11)
        return Measurement("", 8, Timing.of([1]), Timing.of([decode]), None, None, size, accuracy)

    usual = row(100, 1, 0.1)
    assert row(80, 1.01, 0.1).beats(usual) and row(100, 1, 0.05).beats(usual)
    assert not any(other.beats(usual) for other in (usual, row(50, 0.5, 0.11), row(100, 0.99, 0.1)))
    assert not row(100, 1, 1e-9).beats(row(100, 1, 1e-7))


def test_the_table_with_accuracy(snapshot):
    times = Timing.of([0.2]), Timing.of([0.02])
    rows = (
        Measurement(name, 512, *times, 9 << 20, 1 << 20, size, Accuracy("mine.txt", *own), best)
        for name, size, own, best in [
            ("int4", 4 << 20, (1024, 0.11, 0.85, 21.5, 20.0), True),
            ("old-folder", 5 << 20, (1024, 0.3, 0.75, 26.25, 20.0), False),
        ]
    )
    snapshot(attnc.Benchmark({"threads": 1}, tuple(rows), ()))
