"""`verify` finds a folder's own checkpoint and adapter, among others with the same tensors."""

import shutil

import pytest

import attnc
from tests.support.adapters import tuned
from tests.support.built import change_json
from tests.support.tiny import make, tiny


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def compiled(spec, out, **options):
    return attnc.compile(spec, out, capacity=64, **options).folder


@pytest.mark.parametrize("other", ["wide", "elsewhere/own"])
def test_a_checkpoint_with_another_window_is_not_taken_for_the_folders(other, tmp_path):
    folder = compiled(make("mistral", tmp_path / "own").spec, tmp_path / "first")
    compiled(make("mistral", tmp_path / other, sliding_window=12).spec, tmp_path / "second")
    assert attnc.verify(folder).passed
    shutil.rmtree(tmp_path / "own")
    with pytest.raises(attnc.AttncError, match="checkpoint own, which is not here"):
        attnc.verify(folder)


def test_an_edited_config_counts_in_the_checkpoint_and_not_in_its_copy(tmp_path):
    own = make("mistral", tmp_path / "own")
    folder = compiled(own.spec, tmp_path / "first")
    copy = shutil.copytree(own.folder, tmp_path / "copy")
    compiled(own.spec, tmp_path / "second", weights=copy)
    change_json(copy / "config.json", lambda config: config.update(sliding_window=12))
    assert attnc.verify(folder).passed
    change_json(own.folder / "config.json", lambda config: config.update(sliding_window=9))
    assert attnc.verify(folder).departure.position == 8


def test_an_adapter_with_another_alpha_is_not_taken_for_the_folders(tmp_path):
    own = tuned("llama", tmp_path / "own")
    folder = compiled(tiny("llama").spec, tmp_path / "first", adapter=own.folder)
    other = shutil.copytree(own.folder, tmp_path / "other")
    change_json(other / "adapter_config.json", lambda config: config.update(lora_alpha=100))
    compiled(tiny("llama").spec, tmp_path / "second", adapter=other)
    assert attnc.verify(folder).passed
