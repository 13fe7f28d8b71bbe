"""Mixtures of experts on the traced CUDA provider."""

import numpy as np
import pytest

import attnc
from attnc.resources import SPECS
from tests.releases.installed import needs_tracer
from tests.releases.tracing import Step, assert_stays_on_the_gpu, trace
from tests.support.mixture import spec

pytestmark = needs_tracer
SIZES = {"count": 16, "active": 4, "width": 512, "hidden": 1024}


@pytest.mark.parametrize(
    ("name", "dtype", "quant"),
    [
        ("gemma4-26b", "f16", "none"),
        ("gemma4-26b", "f16", "int4"),
        ("qwen3-moe", "f16", "int4"),
        ("gpt-oss", "bf16", "none"),
    ],
)
def test_the_ready_specs_stay_on_the_gpu(name, dtype, quant):
    assert_stays_on_the_gpu(SPECS / f"{name}.kv", dtype=dtype, quant=quant)


@pytest.mark.parametrize(
    ("pin", "options", "fields"),
    [
        ("1.28", {"dtype": "f16"}, {}),
        ("1.28", {"dtype": "bf16", "quant": "int4"}, {"arguments": "bias = true"}),
        ("1.32", {"dtype": "f32"}, {"arguments": "weigh_input = true"}),
        (
            "1.32",
            {"dtype": "f16", "quant": "int8"},
            {"router": "sigmoid_router(logits, 4, none, 4, 2)"},
        ),
        (
            "1.32",
            {"dtype": "bf16"},
            {"arguments": "gated = false", "activate": "fn(u) = relu(u) * relu(u)"},
        ),
    ],
)
def test_the_fused_operator_can_be_captured(tmp_path, pin, options, fields):
    path = spec(tmp_path, target="} \n cache { needs = [graph_capture]", **SIZES, **fields)
    options = options | {"provider": "cuda", "ort": pin, "no_weights": True}
    (step,) = trace(
        attnc.compile(path, tmp_path / "out", **options).folder, Step(7, 1), capture=True, pin=pin
    )
    assert step.error is None


@pytest.mark.parametrize(
    ("pin", "dtype", "quant"), [("1.27", "f16", "none"), ("1.32", "bf16", "int4")]
)
def test_the_split_form_computes_on_the_gpu(tmp_path, pin, dtype, quant):
    path = spec(tmp_path, "bias = true", **SIZES)
    options = {"provider": "cuda", "ort": pin, "dtype": dtype, "quant": quant, "no_weights": True}
    folder = attnc.compile(path, tmp_path / "out", without=["fused_experts"], **options).folder
    counts = np.array([1, 0, 0, 0] * 4)
    steps = Step(7, 1, reads=(counts,)), Step(0, 8, reads=(8 * counts,))
    for step in trace(folder, *steps, pin=pin):
        assert step.error is None and not step.on_cpu, str(step)
        assert step.waits
