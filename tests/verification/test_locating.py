"""A failed verification names the layer and the kind of fault that was planted."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import attnc
from tests.support.built import built, change_json, command, copy
from tests.support.tiny import tiny


def with_other_weight(name, weight, tmp_path, **options):
    """A folder compiled from a checkpoint in which one tensor is upside down."""
    checkpoint = shutil.copytree(tiny(name).folder, tmp_path / "changed")
    tensors = load_file(checkpoint / "model.safetensors")
    [key] = [key for key in tensors if key.endswith(weight)]
    save_file(tensors | {key: tensors[key][::-1].copy()}, checkpoint / "model.safetensors")
    options |= {"weights": checkpoint, "capacity": 64}
    return attnc.compile(tiny(name).spec, tmp_path / "out", **options).folder


@pytest.mark.parametrize("reference", ["transformers", "numpy"])
@pytest.mark.parametrize(
    ("weight", "layer", "part", "cause"),
    [
        ("layers.1.mlp.up_proj.weight", 1, "output", "the MLP"),
        ("layers.1.self_attn.k_proj.weight", 1, "key", "of the keys"),
        ("layers.0.self_attn.v_proj.weight", 0, "value", "of the values"),
        ("layers.0.self_attn.q_proj.weight", 0, "output", "the queries"),
        ("embed_tokens.weight", None, "embedding", "table"),
        ("model.norm.weight", None, "logits", "the final norm"),
    ],
)
def test_a_wrong_weight_is_found(weight, layer, part, cause, reference, tmp_path):
    model, folder = tiny("llama"), with_other_weight("llama", weight, tmp_path)
    found = attnc.verify(
        folder, spec=model.spec, weights=model.folder, reference=reference
    ).departure
    assert (found.layer, found.part) == (layer, part) and cause in found.cause


@pytest.mark.parametrize(
    ("name", "weight", "options"),
    [
        ("gpt2", "h.1.mlp.c_fc.weight", {"logits": "all"}),
        ("gemma4", "layers.1.mlp.up_proj.weight", {"dtype": "f16", "provider": "cuda"}),
        ("gemma4-e", "layers.1.mlp.up_proj.weight", {"form": "internal"}),
        ("llama", "layers.1.mlp.up_proj.weight", {"quant": "int8"}),
    ],
)
def test_so_it_is_in_other_builds(name, weight, options, tmp_path):
    folder = with_other_weight(name, weight, tmp_path, **options)
    found = attnc.verify(folder, weights=tiny(name).folder).departure
    assert (found.layer, found.part, found.position) == (1, "output", 0)


@pytest.mark.parametrize(
    ("name", "edit", "position", "cause"),
    [
        ("mistral", ("window(8)", "window(7)"), 7, "the size of the window"),
        ("mistral", ("window(8)", "window(9)"), 8, "the size of the window"),
        ("llama", ("base = 1e4", "base = 1e5"), 1, "RoPE"),
        ("gemma4", ("(causal or same_block(image))", "causal"), 3, "inside an image"),
    ],
)
def test_a_wrong_spec_is_found(name, edit, position, cause):
    found = attnc.verify(built(name, edit)).departure
    assert (found.layer, found.position) == (0, position) and cause in found.cause


def test_a_wrong_genai_config_is_not_blamed_on_a_layer(tmp_path):
    folder = copy(built("mistral"), tmp_path)
    shutil.copy(built("mistral", ("window(8)", "window(7)")) / "model.onnx", folder / "other.onnx")
    change_json(
        folder / "genai_config.json",
        lambda config: config["model"]["decoder"].update(filename="other.onnx"),
    )
    found = attnc.verify(folder).departure
    assert (found.layer, found.part) == (None, "genai")


def test_the_command_prints_it(capsys):
    folder = built("llama", ("base = 1e4", "base = 1e5"))
    _, text, _ = command(capsys, "verify", folder)
    assert "layer 0 is the first to depart from the reference: its output from position 1" in text
    assert "Likely cause: RoPE's base" in text
    _, text, _ = command(capsys, "verify", folder, "--json")
    assert json.loads(text)["departure"]["part"] == "key"


def test_a_right_model_has_no_departure():
    result = attnc.verify(built("llama"))
    assert result.passed and result.departure is None and result.gpu is None
