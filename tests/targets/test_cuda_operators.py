"""No node of a CUDA graph lacks a CUDA kernel for the type of its data."""

import pytest

from attnc.commands.plan import plan
from attnc.resources import SPECS
from tests.support.placement import on_the_host


@pytest.mark.parametrize(
    "spec, options",
    [
        ("gemma4", {"dtype": "f16"}),
        ("gemma4", {"dtype": "bf16"}),
        ("gemma4", {"dtype": "bf16", "quant": "int4", "io": "explicit"}),
        ("gemma4", {"dtype": "f16", "form": "gqa"}),
        ("gemma4-e2b", {"dtype": "bf16", "form": "internal"}),
        ("gemma3", {"dtype": "bf16", "logits": "all"}),
        ("gpt2", {"dtype": "bf16"}),
        ("smollm2", {"dtype": "f16"}),
        ("smollm2", {"dtype": "f32", "ort": "1.27"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value.values()),
)
def test_every_node_has_a_kernel(spec, options):
    assert on_the_host(plan(SPECS / f"{spec}.kv", provider="cuda", **options)) == set()


@pytest.mark.parametrize("form", ["auto", "external"])
def test_a_plan_that_leaves_the_device_says_so(form):
    planned = plan(SPECS / "smollm2.kv", provider="cuda", dtype="f16", ort="1.26", form=form)
    operators = {name for name, _ in on_the_host(planned)}
    small = {"Sin", "Cos", "Equal", "ReduceMax", "ReduceMin"}
    assert operators == small if form == "auto" else "Reshape" in operators
    assert any("run on the CPU" in warning.message for warning in planned.warnings)
