"""The kernels outside attention that a CUDA build asks for, on the traced provider."""

import pytest

import attnc
from tests.bench.gpu.parity import SPECS
from tests.releases.installed import needs_tracer
from tests.releases.tracing import Step, trace, trace_genai
from tests.support.ready import ready

pytestmark = needs_tracer


def unpacks(traced):
    products = [node for node in traced.nodes if node.op == "MatMulNBits"]
    assert products and not traced.error
    return any("Dequantize" in event.name for node in products for event in node.events)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma4", {"quant": "int4", "dtype": "bf16"}),
        ("llama3.2", {"quant": "int4", "ort": "1.28"}),
        ("qwen2", {"quant": "int4_small", "dtype": "bf16"}),
        ("smollm2", {"quant": "int8"}),
    ],
    ids=str,
)
def test_neither_a_turn_nor_a_batch_unpacks_a_matrix(name, options, tmp_path):
    folder = ready(name, tmp_path, layers=2, capacity=4096, **options)
    steps = Step(100, 20), Step(100, 1, batch=8)
    assert not any(map(unpacks, trace(folder, *steps, pin=options.get("ort", "1.32"))))


@pytest.mark.parametrize("pin", ["1.28", "1.32"])
@pytest.mark.parametrize("width", [64, 96, 352, 360])
def test_a_width_that_the_weight_only_kernel_cannot_tile_still_runs(width, pin, tmp_path):
    spec = tmp_path / "spec.kv"
    spec.write_text((SPECS / "dense.kv").read_text().replace("512", str(width)))
    folder = attnc.compile(spec, tmp_path / "out", quant="int4", ort=pin, no_weights=True).folder
    assert unpacks(*trace(folder, Step(0, 40), pin=pin)) == (width != 64)


def test_without_the_weight_only_kernel_a_turn_does(tmp_path):
    options = {"quant": "int8", "capacity": 4096, "without": ["weight_only_gemm"]}
    assert unpacks(*trace(ready("smollm2", tmp_path, layers=2, **options), Step(100, 20)))


@pytest.mark.parametrize("without", [[], ["no_memory_pattern"]], ids=str)
def test_later_requests_take_no_more_memory_than_the_first(without, tmp_path):
    folder = ready("llama3.2", tmp_path, layers=2, without=without)
    first, *_, last = trace_genai(folder, Step(0, 32000), tokens=0, requests=3)
    assert not last.error and (last.total > first.total) == bool(without)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_hybrid_token_has_few_launches_and_its_longest_prompt_runs(dtype, tmp_path):
    folder = ready("qwen3.5", tmp_path, layers=4, text_only=True, dtype=dtype)
    token, prompt, batch = trace(folder, Step(4000, 1), Step(0, 70000), Step(0, 5, batch=3))
    assert not any(traced.error or traced.on_cpu for traced in (token, prompt, batch))
    assert token.launches <= 700 // 6
    assert "CausalConvWithState" in {node.op for node in token.nodes}


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_mxfp4_experts_are_held_once_in_four_bits(gpu, tmp_path):
    folder = ready("gpt-oss", tmp_path, layers=2, dtype="bf16")
    steps = trace(folder, Step(4000, 1), Step(0, 2048), Step(7, 1, batch=8), gpu=gpu)
    assert not any(traced.error or traced.on_cpu for traced in steps)
    tables, experts = 2 * 201088 * 2880 * 2, 2 * 32 * 3 * 2880 * 2880
    assert steps[0].loaded - tables < 0.7 * experts
    assert all(traced.moved < experts for traced in steps[::2])
    assert not any(
        "dequant" in e.name.lower() for t in steps for e in t.events if "cutlass" not in e.name
    )
