import functools

import pytest

import attnc
from attnc.backends.cpu import CPU
from attnc.lowering.pipeline import NAMES
from attnc.resources import SPECS
from tests.support.tiny import tiny
from tests.support.towers import seeing

CUDA = {"provider": "cuda", "dtype": "f16", "contrib": False}
CONTRIB = {"contrib": True}
# A model and a build on which each rule has something to do, where the usual ones have not.
SPECIAL = {
    "paired_latents": ("deepseek_v3", CUDA),
    "joint_norms": ("gemma4", CUDA),
    "window_tiles": ("gemma3.kv", CUDA),
    "fused_experts": ("qwen3_moe", CUDA),
    "fused_convolution": ("lfm2", CUDA | CONTRIB),
    "fused_clips": ("tower", {}),
    "host_embedding": ("gemma4", CUDA),
    "fp4_experts": ("gpt-oss.kv", CUDA),
    "live_sinks": ("gpt-oss.kv", CUDA),
    "weight_only_gemm": ("gemma3.kv", CUDA | {"quant": "int4"}),
    "skip_norms": ("llama", CUDA | CONTRIB),
    "long_prompts": ("llama", {"quant": "int4", "capacity": 512}),
    "untiled_int8": ("qwen2-windowed", {"cache_dtype": "int8"}),
    "gqa_window_prefill": ("gemma3.kv", CUDA | CONTRIB),
    **dict.fromkeys(("gqa_decode", "gqa_prefill", "gqa_reader"), ("qwen2-windowed", CONTRIB)),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @functools.cache
    def compiled(model, without, **options):
        source = seeing("gemma4-e") if model == "tower" else ".kv" not in model and tiny(model)
        spec, out = source.spec if source else SPECS / model, tmp_path_factory.mktemp("out")
        attnc.compile(spec, out, no_weights=True, without=without, **options)
        return [f.read_bytes() for f in (*sorted(out.glob("*.onnx")), out / "genai_config.json")]

    return compiled


@pytest.mark.parametrize("name", NAMES)
def test_switching_one_off_changes_the_folder(files, name):
    usual = ("qwen2-windowed", {}) if name in (*CPU.rules, "ring") else ("gemma4-e2b.kv", CUDA)
    model, options = SPECIAL.get(name, usual)
    assert files(model, (), **options) != files(model, (name,), **options)


def test_the_plan_says_that_one_is_switched_off():
    told = attnc.explain(tiny("qwen2-windowed").spec, without=["ring"], verbose=True)
    assert "off ring: switched off" in str(told)
