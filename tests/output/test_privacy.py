"""Nothing in a model folder tells where its sources lay, or how they were fetched."""

import json
import shutil
from pathlib import Path

import pytest

import attnc
from attnc.output.privacy import public_config, public_name
from tests.support.adapters import tuned
from tests.support.built import change_json
from tests.support.handmade import contents
from tests.support.tiny import tiny

SAVED = {
    "token": "hf_acme",
    "use_auth_token": "hf_acme",
    "cache_dir": "/mnt/acme",
    "proxies": {"https": "proxy.acme"},
    "name_or_path": "acme/run7",
}


@pytest.mark.parametrize(
    ("place", "given"),
    [
        ("./clients/acme", "in the spec"),
        ("acme", "as options"),  # which has the shape of a hub id
        pytest.param("acme", "in the spec", marks=pytest.mark.matrix),
        pytest.param("clients/acme", "as options", marks=pytest.mark.matrix),
        pytest.param("{root}/acme", "in the spec", marks=pytest.mark.matrix),
    ],
)
def test_no_file_holds_a_private_name(place, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    place = place.format(root=tmp_path)
    sources = {"weights": f"{place}/run7", "adapter": f"{place}/lora", "scales": f"{place}/s.json"}
    shutil.copytree(tiny("llama").folder, sources["weights"])
    tuned("llama", sources["adapter"])
    change_json(Path(place, "run7/tokenizer_config.json"), lambda data: data.update(SAVED))
    change_json(Path(place, "run7/config.json"), lambda d: d.update(_name_or_path=f"{place}/run6"))
    spec = attnc.init(sources["weights"], "m.kv")
    if given == "in the spec":
        text = spec.read_text().replace("  decoder", f'  adapter = "{place}/lora"\n  decoder', 1)
        spec.write_text(f"# Trained as {sources['weights']}.\n{text}")
        sources = {"scales": sources["scales"]}
    attnc.calibrate(spec, tokens=32, capacity=64, **sources)
    folder = attnc.compile(spec, "out", capacity=64, cache_dtype="int8", **sources).folder
    assert [name for name, content in contents(folder).items() if b"acme" in content] == []
    assert "run7" in (folder / "README.md").read_text()


def test_a_config_keeps_the_models_own_text():
    own = {
        "eos_token": "/a/b",
        "added_tokens_decoder": {"7": {"content": "../a/b"}},
        "additional_special_tokens": ["~/a/b"],
        "chat_template": "/no/think",
        "auto_map": {"AutoTokenizer": ["owner/model--code.Tokenizer", None]},
        "add_bos_token": True,
        "name_or_path": "",
    }
    content = json.dumps(own).encode()
    assert public_config("tokenizer_config.json", content) == content
    private = {"training": {"hub_token": "hf_a", "data": ["/mnt/acme/a.jsonl", "C:\\acme\\b"]}}
    public = json.loads(public_config("config.json", json.dumps(own | private).encode()))
    assert public == own | {"training": {"data": ["a.jsonl", "b"]}}


@pytest.mark.parametrize(
    "path",
    ["/home/me/tuned", r"C:\Users\me\tuned", r"\\host\share\tuned", "~/tuned", "../me/tuned/"],
)
def test_a_path_is_known_by_its_last_name(path, tmp_path):
    assert public_name(path, tmp_path) == "./tuned"
    assert public_name("owner/tuned", tmp_path) == "owner/tuned"
