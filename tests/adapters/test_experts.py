"""LoRA on experts, against PEFT's own unmerged model."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import attnc
from attnc.checkpoints.peft import CONFIG, WEIGHTS
from tests.support.adapters import assert_merges, tuned
from tests.support.built import change_json
from tests.support.families import rewritten
from tests.support.mixture import FP4
from tests.support.tiny import tiny

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BOTH = {"target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
SQUARE = {"target_parameters": ["experts.gate_up_proj"]}
STEM = "base_model.model.model.layers.0.mlp.experts"
CASES = {
    "the usual seven targets": ("qwen3_moe", {"target_modules": SEVEN}),
    "with the router": ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
    "square matrices alone": ("qwen3_moe", SQUARE),
    "one layer's": ("qwen3_moe", {"target_parameters": ["layers.1.mlp.experts.down_proj"]}),
    "transposed and interleaved": ("gpt_oss", BOTH),
    "transposed, which PEFT cannot tell": ("llama4_text", BOTH),
    "stacked under other names": ("granitemoe", BOTH),
    "saved whole": ("qwen3_moe", {"modules_to_save": ["experts"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_computes_what_peft_does(tmp_path, case):
    name, config = CASES[case]
    assert_merges(name, tuned(name, tmp_path / "tuned", **config), tmp_path)


def test_experts_in_mxfp4_leave_its_grid(tmp_path):
    model, random = tiny("gpt_oss"), np.random.default_rng(0)
    packed = load_file(model.folder / "model.safetensors")
    plain = dict(packed)
    for name in [name for name in packed if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = packed.pop(name).shape
        codes = random.integers(0, 16, (count, outputs, inputs // 32, 32), np.uint8)
        packed[f"{name}_blocks"] = codes[..., ::2] + 16 * codes[..., 1::2]
        packed[f"{name}_scales"] = np.full(codes.shape[:3], 127 - 5, np.uint8)
        plain[name] = np.float32(FP4[codes] / 32).reshape(count, outputs, -1).swapaxes(1, 2)
    sources = (
        rewritten(model, tmp_path / "a", packed, quantization_config={"quant_method": "mxfp4"}),
        rewritten(model, tmp_path / "b", plain),
    )
    given = {"adapter": tuned("gpt_oss", tmp_path / "tuned", **BOTH).folder, "quant": "int8"}
    ours, twin = (attnc.compile(s.spec, f"{s.folder}-out", **given).folder for s in sources)
    assert np.array_equal(*(attnc.Driver(folder).step([[20, 30]]) for folder in (ours, twin)))


def expert_factors(tensors, stem, experts=8):
    a, b = (tensors.pop(f"{stem}.lora_{half}.weight") for half in "AB")
    return a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)


@pytest.fixture
def square(tmp_path):
    return tuned("qwen3_moe", tmp_path / "tuned", target_modules=[], **SQUARE)


def test_a_module_for_each_expert_as_transformers_4_had(tmp_path, square):
    tensors, apart = load_file(square.folder / WEIGHTS), {}
    for stem in {name.rpartition(".lora_")[0] for name in tensors}:
        for expert, (a, b) in enumerate(zip(*expert_factors(tensors, stem), strict=True)):
            for name, half in zip(("gate_proj", "up_proj"), np.split(b, 2), strict=True):
                apart[f"{stem}.{expert}.{name}.lora_A.weight"] = a.copy()
                apart[f"{stem}.{expert}.{name}.lora_B.weight"] = half.copy()
    save_file(apart, square.folder / WEIGHTS)
    change_json(square.folder / CONFIG, lambda config: config.update(target_parameters=None))
    assert_merges("qwen3_moe", square, tmp_path)


def test_peft_0_18_had_a_over_the_outputs(tmp_path, square):
    tensors, turned = load_file(square.folder / WEIGHTS), {}
    for stem in {name.rpartition(".lora_")[0] for name in tensors}:
        a, b = expert_factors(tensors, stem)
        turned[f"{stem}.lora_A.weight"] = b.transpose(0, 2, 1).reshape(-1, 64).copy()
        turned[f"{stem}.lora_B.weight"] = a.transpose(2, 1, 0).reshape(64, -1).copy()
    save_file(turned, square.folder / WEIGHTS)
    change_json(square.folder / CONFIG, lambda config: config.update(peft_version="0.18.1"))
    assert_merges("qwen3_moe", square, tmp_path)


def test_an_adapter_that_does_not_fit(tmp_path, square):
    def refusal(config, change=dict):
        folder = shutil.copytree(square.folder, tmp_path / "changed", dirs_exist_ok=True)
        change_json(folder / CONFIG, lambda own: own.update(config))
        save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)
        with pytest.raises(attnc.AttncError) as raised:
            assert_merges("qwen3_moe", type(square)(folder, square.model), tmp_path)
        return str(raised.value)

    assert "has 1 changes for" in refusal(BOTH)
    assert "the rank 2" in refusal({"r": 2})
    assert "which the model lacks" in refusal({"target_parameters": []})
    narrow = {f"{STEM}.lora_B.weight": np.ones((48, 32), "f")}
    assert "experts of [48, 64]" in refusal({}, lambda tensors: tensors | narrow)
