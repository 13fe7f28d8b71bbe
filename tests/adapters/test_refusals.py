"""Each adapter that attnc cannot merge gets one message that says what it is."""

import functools
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import attnc
from attnc.checkpoints.adapters import adapted
from attnc.checkpoints.peft import CONFIG, WEIGHTS
from attnc.frontend.load import load
from tests.support.adapters import tuned
from tests.support.built import change_json
from tests.support.tiny import tiny

MODULE = "base_model.model.model.layers.0.self_attn.q_proj"


@functools.cache
def _plain():
    return tuned("llama", tiny("llama").folder.with_name("plain-adapter")).folder


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(_plain(), tmp_path / "tuned")


def refusal(tmp_path, name="llama", **options):
    with pytest.raises(attnc.AttncError) as raised:
        attnc.compile(tiny(name).spec, tmp_path / "out", **options)
    assert len(raised.value.diagnostics) == 1 and not (tmp_path / "out").exists()
    return str(raised.value)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("peft_type", "IA3", "IA3 adapters"),
        ("task_type", "SEQ_CLS", "adapters for SEQ_CLS"),
        ("use_dora", True, "DoRA"),
        ("init_lora_weights", "pissa_niter_4", "pissa_niter_4"),
        ("trainable_token_indices", [5], "trainable tokens"),
        ("target_parameters", "experts.down_proj", "`target_parameters`"),
        ("alora_invocation_tokens", [5], "activated LoRA"),
        ("layer_replication", [[0, 1]], "replicated layers"),
        ("lora_bias", True, "a bias in LoRA"),
        ("use_next_years_method", {"on": 1}, "`use_next_years_method`"),
        ("r", 8, "the rank 8"),
        ("lora_alpha", "16", "not a number"),
        ("rank_pattern", {"(": 4}, "`rank_pattern`"),
        ("modules_to_save", "lm_head", "`modules_to_save`"),
    ],
)
def test_a_config(tmp_path, folder, key, value, named):
    change_json(folder / CONFIG, lambda config: config.update({key: value}))
    assert named in refusal(tmp_path, adapter=folder)


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        (f"{MODULE}.lora_B.weight", None, "no B for"),
        (f"{MODULE}.lora_B.weight", lambda b: b * np.nan, "lora_B.weight` holds NaN"),
        (f"{MODULE}.lora_B.weight", lambda b: b[:-1], "trained on this model"),
        (f"{MODULE}.lora_B.weight", lambda b: b.astype(np.int8), "stored as I8"),
        (f"{MODULE}.lora_magnitude_vector", lambda _: np.ones(4, "f"), "not plain LoRA"),
        ("base_model.model.score.weight", lambda _: np.ones((2, 64), "f"), "`score.weight`"),
        ("base_model.model.lm_head.weight", lambda _: np.ones((9, 64), "f"), "vocabulary of 9"),
    ],
)
def test_a_tensor(tmp_path, folder, name, value, named):
    tensors = load_file(folder / WEIGHTS)
    old = tensors.pop(name, None)
    save_file(tensors | ({name: value(old)} if value else {}), folder / WEIGHTS)
    assert named in refusal(
        tmp_path, "llama-untied" if "vocab" in named else "llama", adapter=folder
    )


def test_the_wrong_kind_of_folder(tmp_path, folder):
    assert "is a PEFT adapter" in refusal(tmp_path, weights=folder)
    assert "give it as `--weights`" in refusal(tmp_path, adapter=tiny("llama").folder)
    assert f"such as {folder}" in refusal(tmp_path, adapter=tmp_path)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert "never loads a pickle" in refusal(tmp_path, adapter=folder)


@pytest.mark.parametrize(
    ("name", "config", "named"),
    [
        ("llama", {"modules_to_save": ["norm"]}, "cannot replace a tensor"),
        ("llama", {"vocab": 403}, "cannot replace a tensor"),
        ("llama", {"target_modules": ["embed_tokens"]}, "only the decoder's linears"),
        ("qwen3_moe", {"target_modules": "all-linear"}, "only the decoder's linears"),
        ("gemma4", {}, "takes images or audio"),
    ],
)
def test_what_cannot_be_switched(tmp_path, name, config, named):
    own = tuned(name, tmp_path / "tuned", **config)
    assert named in refusal(tmp_path, name, switchable_adapters={"own": own.folder})


def test_names_and_combinations(tmp_path, folder):
    assert "letters, digits" in refusal(tmp_path, switchable_adapters={"../up": folder})
    assert "two" in refusal(tmp_path, switchable_adapters={"sql": folder, "SQL": folder})
    assert "not both" in refusal(tmp_path, adapter=folder, switchable_adapters={"sql": folder})


@pytest.mark.parametrize(("base", "warns"), [("a/Tiny-Base", True), ("mirror/tiny-chat", False)])
def test_an_adapter_for_another_hub_model(folder, base, warns):
    change_json(folder / CONFIG, lambda config: config.update(base_model_name_or_path=base))
    spec = adapted(load(tiny("llama").spec, {"weights": "a/Tiny-Chat", "adapter": folder}))
    assert any("was trained on" in warning.message for warning in spec.warnings) == warns
