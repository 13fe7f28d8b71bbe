"""`attnc init` and the ready specs, against the configs of the published models."""

from dataclasses import replace
from pathlib import Path

import pytest

import attnc
from attnc.frontend.load import load
from attnc.ir.canonical import mathematics
from attnc.resources import SPECS
from tests.families import anatomy

CONFIGS = Path(__file__).resolve().parents[3] / "shared" / "configs"
pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configs")

READY_SPECS = {
    "Llama-3.2-1B-Instruct": ["llama3.2"],
    "Mistral-7B-v0.1": ["mistral"],
    "Phi-3-mini-128k-instruct": [],
    "Phi-3-mini-4k-instruct": ["phi3"],
    "Phi-4-mini-instruct": ["phi4-mini"],
    "Qwen2.5-0.5B": ["qwen2"],
    "Qwen3-0.6B": ["qwen3"],
    "gemma-2-2b": ["gemma2"],
    "gemma-3-1b-it": ["gemma3"],
    "gemma-3-270m": [],
    "gemma-3-4b-it": ["gemma3-4b"],
    "gemma-4-12B": ["gemma4", "gemma4-transformers"],
    "gemma-4-26B-A4B": ["gemma4-26b"],
    "gemma-4-31B-it": ["gemma4-31b"],
    "gemma-4-E2B-it": ["gemma4-e2b"],
    "gemma-4-E4B-it": ["gemma4-e4b"],
    "gpt-oss-20b": ["gpt-oss"],
}


def steps(model):
    return [(type(t.op), t.width, getattr(t.op, "value", None)) for t in model.decoder.tensors]


@pytest.mark.parametrize("name", READY_SPECS)
def test_specs_describe_what_transformers_builds(name, tmp_path):
    reference = anatomy.weightless(CONFIGS / name)
    model = anatomy.model_from_init(CONFIGS / name, tmp_path / "published.kv")
    anatomy.assert_same(model, reference)

    for ready in READY_SPECS[name]:
        shipped = load(SPECS / f"{ready}.kv", {}).model
        anatomy.assert_same(shipped, reference)
        assert steps(shipped) == steps(model)
        assert set(shipped.stop_tokens) >= set(model.stop_tokens)


@pytest.mark.parametrize("config", [*CONFIGS.glob("*FP[48]"), CONFIGS / "DeepSeek-V3"])
def test_init_reads_a_quantised_config(config, tmp_path):
    spec = attnc.init(config, tmp_path / "published.kv")
    assert load(spec, {}).target.quant == "int8" and "quantization" not in spec.read_text()


@pytest.mark.parametrize("name", READY_SPECS)
def test_both_spellings_give_one_spec(name, tmp_path):
    warnings = []

    def lines(source, spec):
        text = attnc.init(source, tmp_path / spec, on_warning=warnings.append).read_text()
        # Saving spells out the class's default stop token.
        return [line for line in text.splitlines() if not line.startswith(("  weights", "  stop"))]

    saved = anatomy.resaved(CONFIGS / name, tmp_path / "saved")
    assert lines(saved, "saved.kv") == lines(CONFIGS / name, "published.kv")
    assert not warnings


TOWERS = {
    "gemma-3-4b-it": "gemma3-4b",
    "gemma-4-E2B-it": "gemma4-e2b",
    "gemma-4-E4B-it": "gemma4-e4b",
    "gemma-4-26B-A4B": "gemma4-26b",
    "gemma-4-31B-it": "gemma4-31b",
    "Qwen3-VL-2B-Instruct": "qwen3-vl",
    "Qwen3-VL-30B-A3B-Instruct": "qwen3-vl-moe",
    "Qwen3.5-0.8B": "qwen3.5",
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", TOWERS)
def test_towers_have_the_tensors_of_transformers(name, tmp_path):
    model = anatomy.model_from_init(CONFIGS / name, tmp_path / "published.kv")
    anatomy.assert_same_tower(model, CONFIGS / name)
    shipped = load(SPECS / f"{TOWERS[name]}.kv", {}).model
    assert mathematics(replace(shipped, stop_tokens=model.stop_tokens)) == mathematics(model)
