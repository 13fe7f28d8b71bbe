"""No command removes what it does not replace in kind."""

from pathlib import Path

import pytest

import attnc
from attnc import manifest
from attnc.commands.compile import compile_plan
from attnc.commands.plan import plan
from tests.support.built import change_json, copy
from tests.support.handmade import contents
from tests.support.kv import refusal
from tests.support.tiny import tiny


@pytest.fixture
def finished(handmade):
    return attnc.compile(handmade.spec, handmade.out, quant="int4").folder


@pytest.mark.parametrize("deleted", [None, "model.onnx.data"])
def test_no_weights_spares_a_finished_folder(handmade, finished, deleted):
    if deleted:
        (finished / deleted).unlink()
    before = contents(finished)
    for spec in (handmade.spec, finished / "spec/model.kv"):
        assert "finished model" in refusal(attnc.compile, spec, finished, no_weights=True)
    assert contents(finished) == before


def test_no_weights_replaces_a_folder_without_weights(handmade):
    attnc.compile(handmade.spec, handmade.out, no_weights=True)
    assert attnc.compile(handmade.spec, handmade.out, no_weights=True, capacity=32).written


def test_a_working_build_replaces_only_its_like(handmade, finished):
    before, planned = contents(finished), plan(handmade.spec, quant="int4")
    assert "working build" in refusal(compile_plan, planned, finished, False)
    assert contents(finished) == before
    working = compile_plan(planned, handmade.root / "working", False).folder
    assert compile_plan(planned, working, False).written == ()
    assert "working build" in refusal(compile_plan, plan(handmade.spec), working, False)


def test_a_folder_compiled_from_its_own_spec_keeps_every_input(handmade, monkeypatch):
    attnc.calibrate(handmade.spec, text=[[1, 2, 3, 4]])
    monkeypatch.chdir(attnc.compile(handmade.spec, handmade.out, cache_dtype="int8").folder)
    before = contents("spec")
    assert len(before) == 2
    attnc.compile("spec/model.kv", ".", weights=handmade.folder)
    assert contents("spec") == before
    assert attnc.verify(".", reference="numpy").passed


@pytest.mark.parametrize("other", [{"quant": "int4"}, {"io": "explicit"}], ids=str)
def test_run_builds_beside_a_model_of_another_kind(other, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = tiny("llama").spec
    before = contents(attnc.compile(spec, **other).folder)
    attnc.Chat(spec)
    assert contents(Path("out/llama")) == before
    assert manifest.read("out/llama-run")["contract"]["quant"] == "none"


def test_run_keeps_a_build_that_takes_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = attnc.compile(spec := tiny("gemma4").spec).folder
    before = contents(folder)
    attnc.Chat(spec, text_only=True)
    assert contents(folder) == before


def test_an_edited_config_is_saved_before_it_is_replaced(handmade, finished):
    config = finished / "genai_config.json"
    own = config.read_text()
    for edit, ending in (("one", "edited"), ("one", "edited"), ("two", "edited1")):
        config.write_text(edit)
        (note,) = attnc.compile(handmade.spec, finished, quant="int4").warnings[-1:]
        assert f"genai_config.json.{ending}" in note.message
        assert (
            config.with_suffix(f".json.{ending}").read_text() == edit and config.read_text() == own
        )
    attnc.compile(handmade.spec, finished, quant="int4", capacity=32)
    assert len([*finished.glob("*.edited*")]) == 2


def test_a_checkpoints_tokenizer_is_neither_rewritten_nor_left_wrong(tmp_path):
    checkpoint = copy(tiny("llama").folder, tmp_path)
    change_json(checkpoint / "tokenizer_config.json", lambda own: own.update(padding_side="left"))
    before = contents(checkpoint)
    told = refusal(attnc.compile, tiny("llama").spec, checkpoint, weights=checkpoint)
    assert "needs it rewritten" in told and contents(checkpoint) == before
