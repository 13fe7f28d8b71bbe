"""A spec may depart from its own checkpoint's config.json, with a warning, and from no other."""

import json

import pytest

import attnc
from attnc.resources import SPECS
from tests.support.built import change_json, copy, edited
from tests.support.kv import refusal, transcript
from tests.support.tiny import tiny
from tests.support.towers import TOWERS, seeing

CHANGES = [
    ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
    ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.5}),
    ("llama", {"residual_multiplier": 0.5, "hidden_act": "gelu"}),
    ("mistral", {"sliding_window": 9}),
    ("gemma2", {"attn_logit_softcapping": 77.0, "final_logit_softcapping": 99.0}),
]


def test_what_the_config_contradicts(tmp_path, snapshot):
    told = []
    for index, (name, change) in enumerate(CHANGES):
        checkpoint = copy(tiny(name).folder, tmp_path, f"checkpoint{index}")
        change_json(checkpoint / "config.json", lambda config, new=change: config.update(new))
        spec = tmp_path / f"{name}.kv"
        spec.write_text(tiny(name).spec.read_text())
        assert "error: " in refusal(attnc.compile, spec, tmp_path / "out", weights=checkpoint)
        spec.write_text(spec.read_text().replace(f'"./{name}"', f'"./{checkpoint.name}"'))
        warnings = attnc.compile(spec, tmp_path / "out").warnings
        assert warnings
        told.append((f"{name} {change}", "\n".join(map(str, warnings))))
    snapshot(transcript(told))


@pytest.mark.parametrize("name", ["llama", "gemma4", "gemma4-e", "gpt2"])
def test_a_spec_from_init_agrees(name, tmp_path):
    assert attnc.compile(tiny(name).spec, tmp_path).warnings == ()


@pytest.mark.parametrize(
    ("name", "old", "new", "told"),
    [
        ("qwen3_vl", "axial(base = 1e4)", "axial(base = 100)", "tower's `rope`"),
        ("qwen3_vl", "heads = 2\n  head_dim = 16", "heads = 4\n  head_dim = 8", "tower's `heads`"),
        ("qwen3_vl", "deepstack = [0, 1]", "deepstack = [0, 2]", "layers that give features"),
        ("qwen3_vl", "sections = [6, 5, 5]", "sections = [10, 3, 3]", "axes that RoPE follows"),
        ("qwen3_vl", "start = 4", "start = 7", "tokens that mark an image"),
        ("gemma4-26b", "    patch = 2,", "    patch = 2, eps = 0.1,", "tower lacks the epsilon"),
        ("gemma4-26b", "causal or same_block(image)", "causal", "see each other"),
    ],
)
def test_a_tower_is_compared_too(name, old, new, told, tmp_path):
    spec, folder = tmp_path / "model.kv", seeing(name).folder
    text = seeing(name).spec.read_text().replace(f"./{folder.name}", folder.as_posix())
    spec.write_text(text.replace(old, new))
    assert told in attnc.compile(spec, tmp_path / "out", no_weights=True).warnings[0].message
    assert attnc.compile(spec, tmp_path / "text", no_weights=True, text_only=True).warnings == ()


@pytest.mark.matrix
@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_from_init_agrees(name, tmp_path):
    assert attnc.compile(seeing(name).spec, tmp_path, no_weights=True).warnings == ()


def test_the_comparison_goes_on_without_the_keys_that_init_ignored(tmp_path):
    checkpoint = copy(tiny("mistral").folder, tmp_path, "checkpoint")
    keys = {"attention_bias": True, "logit_scale": 1}
    change_json(checkpoint / "config.json", lambda config: config.update(keys))
    spec = attnc.init(checkpoint, tmp_path / "model.kv", ignore_keys=list(keys))
    assert attnc.compile(spec, tmp_path / "out", no_weights=True).warnings == ()
    spec.write_text(spec.read_text().replace("window(8)", "window(9)"))
    (warning,) = attnc.compile(spec, tmp_path / "out", no_weights=True).warnings
    assert "layer 0's `mask` differs" in warning.message


def test_a_mask_is_compared_by_meaning(tmp_path):
    spec = edited("mistral", ("causal and window", "not (k > q) and window"))
    assert attnc.compile(spec, tmp_path).warnings == ()


def test_a_ready_spec_refuses_a_checkpoint_that_contradicts_it(tmp_path):
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = {"model_type": "llama", "rms_norm_eps": 1e-5, "tie_word_embeddings": True, **sizes}
    config |= {"max_position_embeddings": 8192}
    options = {"weights": tmp_path, "no_weights": True}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 1e5}))
    attnc.compile(SPECS / "smollm2.kv", tmp_path / "out", **options)
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 1e6}))
    told = refusal(attnc.compile, SPECS / "smollm2.kv", tmp_path / "out", **options)
    assert "error: layer 0's `rope` differs" in told
