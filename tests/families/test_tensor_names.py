"""Published checkpoints spell and keep tensors in ways that transformers' own saves do not."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import attnc
from attnc.checkpoints.tensors import open_checkpoint
from attnc.frontend.load import load
from attnc.resources import SPECS
from tests.support.tiny import MORE_CONFIGS, NAMES, tiny


def rewritten(name, folder, change):
    shutil.copytree(tiny(name).folder, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): t for name, t in tensors.items()}


def published_gpt2(tensors):
    masks = {f"h.{i}.attn.bias": np.ones((1, 1, 8, 8), np.float32) for i in range(2)}
    return renamed("transformer.", "")(tensors) | masks


def with_unused_kv(tensors):
    stem = "model.language_model.layers.{}.self_attn.{}.weight"
    parts = ("k_proj", "v_proj", "k_norm")
    return tensors | {stem.format(i, p): tensors[stem.format(0, p)] for i in (3, 4) for p in parts}


def with_copied_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


def without_prefix(tensors):
    return {name.removeprefix("model."): t for name, t in tensors.items()}


def with_frequencies(tensors):
    return tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", published_gpt2),
        ("gemma3-multimodal", renamed("language_model.model.", "model.language_model.")),
        ("gemma4-e", with_unused_kv),
        ("qwen3", with_copied_head),
        ("llama", with_frequencies),
        ("llama", without_prefix),
        ("gemma4-31b", without_prefix),
        ("llama", renamed("model.embed_tokens.", "lm_head.")),
    ],
)
def test_either_spelling_gives_the_same_weights(name, change, tmp_path):
    weights = rewritten(name, tmp_path / "other", change)
    usual = attnc.compile(tiny(name).spec, tmp_path / "a").folder / "model.onnx.data"
    other = attnc.compile(tiny(name).spec, tmp_path / "b", weights=weights).folder / usual.name
    assert usual.read_bytes() == other.read_bytes()


def test_a_layer_that_borrows_by_mistake_leaves_its_tensors_unused(tmp_path):
    model = tiny("gemma4-31b")
    spec = tmp_path / "wrong.kv"
    layers = "[local, global, borrow(local), global]"
    spec.write_text(model.spec.read_text().replace("cycle([local, global], 4)", layers))
    with pytest.raises(attnc.AttncError, match=r"does not use .*layers\.2\.self_attn\.k_"):
        attnc.compile(spec, tmp_path / "out", weights=model.folder)


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("gemma3-multimodal", ["image"]),
        ("gemma4-31b", ["image"]),
        ("gemma4-e", ["image", "audio"]),
        ("gemma4", []),
    ],
)
def test_the_summary_names_the_towers_left_out(name, left_out, tmp_path):
    assert encoders_in(attnc.compile(tiny(name).spec, tmp_path)) == left_out


@pytest.mark.parametrize(("name", "left_out"), [("gemma4-e2b", ["audio"]), ("gemma4", [])])
def test_so_does_a_compile_without_weights(name, left_out, tmp_path):
    assert encoders_in(attnc.compile(SPECS / f"{name}.kv", tmp_path, no_weights=True)) == left_out


def encoders_in(compiled):
    return [kind for kind in ("image", "audio") if f"Any {kind} encoder" in str(compiled)]


RENAMED = ["mixtral", "phimoe", "granitemoe", "granitemoehybrid", "gemma4"]


@pytest.mark.parametrize(
    "name",
    [
        name if name in RENAMED else pytest.param(name, marks=pytest.mark.matrix)
        for name in (*NAMES, *MORE_CONFIGS)
    ],
)
def test_the_names_that_transformers_has_in_memory_give_the_same_weights(name, tmp_path):
    model = tiny(name)
    model.model.save_pretrained(tmp_path, save_original_format=False)
    planned = load(model.spec, {}).model
    usual, other = (open_checkpoint(folder, planned) for folder in (model.folder, tmp_path))
    for weight in planned.weights:
        np.testing.assert_array_equal(other.read(weight), usual.read(weight), weight.name)
