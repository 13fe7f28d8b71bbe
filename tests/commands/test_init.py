"""`attnc init`: where the spec goes, and what it points at."""

import json
import re

import pytest

import attnc
from attnc.checkpoints.locate import locate
from attnc.cli import main
from attnc.frontend.load import load
from attnc.targets.table import NEWEST
from tests.support.tiny_configs import CONFIGS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(CONFIGS["llama"]))
    return tmp_path / "model"


def run(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(["init", *arguments])
    return exit.value.code


def test_the_spec_has_one_cpu_target_and_moves_with_its_checkpoint(folder, tmp_path):
    (tmp_path / "before").mkdir()
    name = 'my "modèle" (v2)'
    folder.rename(tmp_path / "before" / name)
    attnc.init(f"before/{name}", "before/specs/mine.kv")
    (tmp_path / "before").rename(tmp_path / "after")

    spec = load(tmp_path / "after" / "specs" / "mine.kv", {})
    assert locate(spec.model.checkpoint) == (tmp_path / "after" / name).resolve()
    assert spec.target_names == ("cpu",)
    assert (spec.target.provider, spec.target.dtype, spec.target.ort) == ("cpu", "f32", NEWEST)
    assert spec.model.positions == 512


@pytest.mark.parametrize("given", ["model", "model/", "./model/config.json", "model/../model"])
def test_the_spec_is_named_after_the_checkpoint(given, folder, capsys):
    assert run(given) == 0
    assert capsys.readouterr() == ("model.kv\n", "")
    assert 'weights = "./model"' in folder.with_suffix(".kv").read_text()


def test_a_config_saved_on_windows_gives_the_same_spec(folder):
    clean = attnc.init(folder, "clean.kv").read_text()
    text = json.dumps(CONFIGS["llama"], indent="\t").replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert attnc.init(folder, "windows.kv").read_text() == clean


def test_warnings_go_to_standard_error_and_keys_can_be_ignored(folder, capsys):
    (folder / "config.json").write_text(json.dumps(CONFIGS["llama"] | {"by": "me", "qk_norm": 0}))
    assert run("model") == 1
    assert "--ignore-key qk_norm" in capsys.readouterr().err
    assert run("model", "--ignore-key", "qk_norm") == 0
    assert "warning: left out unknown keys of config.json: `by`" in capsys.readouterr().err


def test_nothing_is_overwritten(folder, tmp_path, snapshot):
    (tmp_path / "model.kv").write_text("mine")
    (tmp_path / "link.kv").symlink_to("absent")
    messages = []
    for out in (None, "link.kv", "model", "model/config.json", "model.kv/inside.kv"):
        with pytest.raises(attnc.AttncError) as refusal:
            attnc.init("model", out)
        messages.append(str(refusal.value))
    assert (tmp_path / "model.kv").read_text() == "mine"
    assert not (tmp_path / "absent").exists()
    snapshot("\n".join(messages))


def test_a_folder_without_a_config(folder, snapshot):
    (folder / "config.json").unlink()
    with pytest.raises(attnc.AttncError) as refusal:
        attnc.init("model")
    snapshot(refusal.value)


def test_an_impossible_model_leaves_no_spec(folder, snapshot):
    (folder / "config.json").write_text(json.dumps(CONFIGS["llama"] | {"num_key_value_heads": 3}))
    with pytest.raises(attnc.AttncError) as refusal:
        attnc.init("model")
    assert not folder.with_suffix(".kv").exists()
    snapshot(refusal.value)


@pytest.mark.hub
def test_a_hub_id_is_pinned_to_its_commit(tmp_path):
    spec = attnc.init("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "smol.kv")
    checkpoint = load(spec, {}).model.checkpoint
    assert checkpoint.location == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert re.fullmatch("[0-9a-f]{40}", checkpoint.revision)
