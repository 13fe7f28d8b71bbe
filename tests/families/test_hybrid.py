"""Hybrid and latent families against transformers. tests/families/test_matrix.py runs them all."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import attnc
from attnc.commands.plan import plan
from attnc.frontend.load import load
from attnc.resources import SPECS
from tests.families import anatomy
from tests.support.families import SCENARIOS, edited, reference, rewritten
from tests.support.kv import refusal
from tests.support.parity import assert_parity, errors
from tests.support.shapes import SMALLEST_HYBRIDS
from tests.support.tiny import tiny

TYPES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe", "granitemoehybrid"]
TYPES += ["nemotron_h", "deepseek_v3", "glm4_moe_lite"]


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "granitemoehybrid-dense", "deepseek_v3"])
def test_family_matches_transformers(name, tmp_path):
    compiled = attnc.compile(tiny(name).spec, tmp_path / "out", capacity=64)
    assert compiled.warnings == ()
    assert_parity(compiled.folder, reference(name), only=SCENARIOS)


@pytest.mark.parametrize("name", ["qwen3_5", "granitemoehybrid-dense"])
def test_the_tiny_models_show_a_decay_that_is_a_tenth_too_fast(name, tmp_path):
    tensors = load_file(tiny(name).folder / "model.safetensors")
    faster = {key: value + np.float32(0.1) for key, value in tensors.items() if "A_log" in key}
    wrong = rewritten(tiny(name), tmp_path / "wrong", tensors | faster)
    folder = attnc.compile(wrong.spec, tmp_path / "out", capacity=64).folder
    assert errors(folder, reference(name), only=["chunks"])["chunks"] > 0.01


def test_a_rotation_that_differs_from_the_config_is_a_warning(tmp_path):
    compiled = edited(tiny("deepseek_v3"), tmp_path, "factor = 8", "factor = 4")
    assert "decoder's RoPE differs" in "".join(map(str, compiled.warnings))


@pytest.mark.parametrize("model_type", TYPES)
def test_a_config_of_defaults_names_the_tensors_that_transformers_builds(model_type, tmp_path):
    settings = {"model_type": model_type, "num_hidden_layers": 4}
    if model_type.startswith("lfm2"):
        settings["layer_types"] = ["conv", "full_attention"] * 2
    folder = anatomy.checkpoint(tmp_path / "checkpoint", settings)
    model = anatomy.model_from_init(folder, tmp_path / "model.kv")
    theirs = anatomy.weightless(folder)
    assert sum(np.prod(weight.shape) for weight in model.weights) == sum(
        tensor.numel() for tensor in {*theirs.state_dict(keep_vars=True).values()}
    )
    assert model.positions == theirs.config.max_position_embeddings


@pytest.mark.parametrize(
    ("name", "spec", "count"),
    [("LFM2-350M", "lfm2.kv", 354_483_968), ("Qwen3.5-0.8B", "qwen3.5.kv", 752_393_024)],
)
def test_a_ready_spec_is_what_init_writes(name, spec, count, tmp_path):
    folder = anatomy.checkpoint(tmp_path / "checkpoint", SMALLEST_HYBRIDS[name])
    ready = load(SPECS / spec, {"text_only": True}).model
    written = anatomy.model_from_init(folder, tmp_path / spec)
    assert ready.weights == written.weights
    assert [replace(g.rope, axes=()) for g in ready.groups] == [g.rope for g in written.groups]
    assert sum(np.prod(weight.shape) for weight in ready.weights) == count
    assert count == sum(p.numel() for p in anatomy.weightless(folder).parameters())


@pytest.mark.parametrize("limit", [[0.1], "0.1", [0, "many"]])
def test_a_step_limit_that_is_no_pair_is_refused(limit, tmp_path):
    settings = {"model_type": "nemotron_h", "time_step_limit": limit}
    told = refusal(attnc.init, anatomy.checkpoint(tmp_path, settings), tmp_path / "model.kv")
    assert "`time_step_limit` is" in told and "must be two numbers" in told


def test_deepseeks_cache_holds_the_latent(tmp_path):
    folder = anatomy.checkpoint(tmp_path, {"model_type": "deepseek_v3", "num_hidden_layers": 2})
    planned = plan(attnc.init(folder, tmp_path / "model.kv"), capacity=1000)
    assert [state.shape for state in planned.states] == [(1, 1000, 576)] * 2


def test_explain_gives_the_states_size():
    explained = attnc.explain(SPECS / "qwen3.5.kv")
    assert explained.data["state_bytes"] == 18 * 4 * (3 * 6144 + 16 * 128 * 128)
    assert "19.3 MiB" in str(explained) and "LinearAttention" in str(explained)
