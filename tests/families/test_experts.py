"""The families with experts against transformers. tests/families/test_matrix.py runs them all."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import attnc
from tests.families import anatomy
from tests.support.families import SCENARIOS, edited, reference, rewritten
from tests.support.parity import assert_parity, errors
from tests.support.tiny import tiny

TYPES = ["gpt_oss", "qwen3_moe", "qwen2_moe", "mixtral", "granitemoe", "phimoe", "llama4_text"]


@pytest.mark.parametrize("name", ["gemma4-26b", "qwen3_moe", "gpt_oss"])
def test_family_matches_transformers(name, tmp_path):
    compiled = attnc.compile(tiny(name).spec, tmp_path / "out", capacity=64)
    assert compiled.warnings == ()
    assert_parity(compiled.folder, reference(name), only=SCENARIOS)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_fused_operator_matches_transformers_on_the_cpu(name, tmp_path):
    compiled = attnc.compile(tiny(name).spec, tmp_path / "out", capacity=64, provider="cuda")
    assert "MoE" in str(compiled).partition("contrib operators: ")[2].splitlines()[0]
    assert_parity(compiled.folder, reference(name), "driver", only=["chunks"])


@pytest.mark.parametrize(
    ("name", "old", "new", "warned"),
    [
        ("gemma4-26b", "active = 3", "active = 4", "active experts"),
        ("qwen3_moe", "active = 3", "active = 3, normalise = false", None),
        ("gpt_oss", "limit = 1.5", "limit = 7", "cap 1.5"),
        ("phimoe", "jitter = 0.3", "jitter = 0.2", "cap 0.6"),
        ("llama4_text", "temperature = 0.5", "temperature = 0.1", "cap 0.5"),
    ],
)
def test_the_tiny_models_show_a_mistake(name, old, new, warned, tmp_path):
    compiled = edited(tiny(name), tmp_path, old, new)
    assert errors(compiled.folder, reference(name), only=["chunks"])["chunks"] > 0.02
    assert not warned or warned in "".join(map(str, compiled.warnings))


def test_the_tiny_model_shows_a_wrong_sink(tmp_path):
    model = tiny("gpt_oss")
    tensors = load_file(model.folder / "model.safetensors")
    swapped = {name: value[::-1] for name, value in tensors.items() if name.endswith("sinks")}
    wrong = rewritten(model, tmp_path / "wrong", tensors | swapped)
    folder = attnc.compile(wrong.spec, tmp_path / "out", capacity=64).folder
    assert errors(folder, reference("gpt_oss"), only=["chunks"])["chunks"] > 0.02


def test_mxfp4_matches_what_transformers_unpacks(tmp_path):
    model, random = tiny("gpt_oss"), np.random.default_rng(0)
    packed = load_file(model.folder / "model.safetensors")
    plain = dict(packed)
    for name in [name for name in packed if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = packed.pop(name).shape
        blocks = random.integers(0, 256, (count, outputs, inputs // 32, 16), np.uint8)
        scales = random.integers(120, 124, blocks.shape[:3], np.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        given = torch.from_numpy(blocks), torch.from_numpy(scales)
        plain[name] = convert_moe_packed_tensors(*given, dtype=torch.float32).numpy()
    quantisation = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    published = rewritten(model, tmp_path / "packed", packed, quantization_config=quantisation)
    assert "mxfp4 = true" in published.spec.read_text()
    compiled = attnc.compile(published.spec, tmp_path / "out", capacity=64)
    assert_parity(
        compiled.folder, rewritten(model, tmp_path / "plain", plain).logits, only=["chunks"]
    )


def test_stacked_or_one_each_gives_the_same_data_file(tmp_path):
    model = tiny("qwen3_moe")
    stacks = {name: tensor.numpy() for name, tensor in model.model.state_dict().items()}
    assert stacks.keys() != load_file(model.folder / "model.safetensors").keys()
    sources = model.folder, rewritten(model, tmp_path / "stacked", stacks).folder
    built = (attnc.compile(model.spec, tmp_path / f"{s.name}-onnx", weights=s) for s in sources)
    each, stacked = ((compiled.folder / "model.onnx.data").read_bytes() for compiled in built)
    assert each == stacked


@pytest.mark.parametrize("model_type", TYPES)
def test_an_absent_key_has_the_default_of_transformers(model_type, tmp_path):
    def lines(source):
        warnings = []
        text = attnc.init(source, source / "model.kv", on_warning=warnings.append).read_text()
        assert not warnings
        return [line for line in text.splitlines() if not line.startswith(("  weights", "  stop"))]

    bare = anatomy.checkpoint(tmp_path / "bare", {"model_type": model_type})
    assert lines(bare) == lines(anatomy.resaved(bare, tmp_path / "saved"))
