"""The target that `--provider` leads to, and the ready specs."""

import json

import pytest

import attnc
from attnc.commands.plan import plan
from attnc.diagnostics import error
from attnc.frontend.load import load
from attnc.resources import SPECS
from tests.support.built import command
from tests.support.kv import refusal
from tests.support.tiny_configs import CONFIGS

OVERFLOWING = ("gemma", "qwen2", "gpt-oss")


def initialised(folder, name, **settings):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | settings))
    return attnc.init(folder, folder / "model.kv")


def test_a_provider_chooses_the_specs_own_target_for_it():
    def chosen(**options):
        target = load(SPECS / "gpt-oss.kv", options).target
        return target.name, target.provider, target.dtype

    assert chosen(provider="CUDA") == ("cuda", "cuda", "bf16")
    assert chosen(provider="cpu") == chosen() == ("cpu", "cpu", "f32")
    assert chosen(provider="cuda", dtype="f32") == ("cuda", "cuda", "f32")


@pytest.mark.parametrize(
    ("name", "stored", "dtype"),
    [
        ("llama", {"dtype": "bfloat16"}, "bf16"),
        ("llama", {"torch_dtype": "float16"}, "f16"),
        ("llama", {"dtype": "float32"}, "f32"),
        ("gemma3", {"dtype": "float16"}, "bf16"),
        ("qwen2", {"dtype": "float16"}, "bf16"),
    ],
)
def test_with_no_such_target_a_gpu_gets_the_checkpoints_own_type(name, stored, dtype, tmp_path):
    spec = initialised(tmp_path, name, **stored)
    planned = plan(spec, provider="cuda")
    assert planned.target.dtype == dtype and not planned.warnings
    assert plan(spec, provider="cuda", dtype="f32").target.dtype == plan(spec).target.dtype == "f32"
    folder = attnc.compile(spec, tmp_path / "out", provider="cuda", no_weights=True).folder
    assert json.loads((folder / "attnc.json").read_text())["contract"]["dtype"] == dtype


def test_a_checkpoint_that_cannot_be_read(tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise error("there is no network")

    monkeypatch.setattr("attnc.checkpoints.hub.fetch", offline)
    spec = initialised(tmp_path, "llama")
    assert plan(spec, provider="cuda", weights=tmp_path / "gone").target.dtype == "f32"
    planned = plan(spec, provider="cuda", weights="owner/name")
    assert planned.target.dtype == "bf16" and "could not be read" in planned.warnings[0].message


@pytest.mark.parametrize("spec", sorted(path.name for path in SPECS.glob("*.kv")))
def test_no_ready_spec_has_an_f16_target_that_overflows(spec):
    loaded = load(SPECS / spec, {"provider": "cuda", "dtype": "f16"})
    assert ("f16 is unsafe" in str(loaded.warnings)) == spec.startswith(OVERFLOWING)
    if loaded.model.no_f16:
        assert "dtype = f16" not in (SPECS / spec).read_text()


def test_f16_is_safe_where_the_provider_widens_it():
    assert load(SPECS / "qwen2.kv", {"dtype": "f16"}).warnings == ()


def test_a_ready_spec_is_copied_before_it_is_locked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for words in (["lock"], ["check"], ["bump", "--ort", "1.30"]):
        status, _, told = command(capsys, *words, "gpt2.kv")
        assert status == 1 and "`attnc init gpt2.kv` makes one" in told
    assert command(capsys, "init", "gpt2.kv")[:2] == (0, "gpt2.kv\n")
    assert (tmp_path / "gpt2.kv").read_text() == (SPECS / "gpt2.kv").read_text()
    assert command(capsys, "lock", "gpt2.kv")[0] == 0

    (tmp_path / "gpt2.kv").write_text("mine")
    assert "already exists" in refusal(attnc.init, "gpt2.kv")
    assert "`--revision`" in refusal(attnc.init, "gpt2.kv", "other.kv", revision="main")
    assert (tmp_path / "gpt2.kv").read_text() == "mine"


@pytest.mark.parametrize("capacity", [2**24 + 1, 2**31, 10**30, "99999999999999k"])
def test_a_huge_capacity_is_told_the_limit(capacity, handmade):
    assert "beyond the model's 64 positions" in refusal(plan, handmade.spec, capacity=capacity)
    handmade.edit("positions = 64", "")
    assert "limit of 16777216" in refusal(plan, handmade.spec, capacity=capacity)
