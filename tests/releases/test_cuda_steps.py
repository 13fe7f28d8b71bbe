"""Whole steps on the real CUDA wheels, over a stand-in: placement and kernels, but no numbers."""

import functools

import pytest

from attnc import manifest
from attnc.resources import SPECS
from tests.releases.installed import CUDA_PINS, LOGGING_PINS, NEWEST, needs_tracer
from tests.releases.tracing import Step, trace, trace_genai
from tests.releases.tracing.figures import AN_IMAGE, ready

pytestmark = needs_tracer

MODELS = ["llama3.2", "mistral", "gemma2", "gemma4", "gemma4-e2b"]
ROOM = 16384
PREFILLS = Step(0, 8191, room=ROOM, reads=AN_IMAGE), Step(8191, 3000, room=ROOM)
TOKEN = Step(8190, 1, room=ROOM)


few_layers = functools.partial(ready, layers=6, capacity=ROOM)


def assert_runs_as_planned(folder, pin=NEWEST, steps=(*PREFILLS, TOKEN), capture=False):
    contract = manifest.read(folder)["contract"]
    for traced in trace(folder, *steps, pin=pin, capture=capture):
        assert not traced.error, str(traced)
        # The oldest releases have no kernels for the sines and cosines of RoPE.
        assert pin not in LOGGING_PINS or not traced.on_cpu, traced.on_cpu[0].name
        phase, unused = ("decode", "/prefill/") if traced.step.new == 1 else ("prefill", "/decode/")
        assert phase == "prefill" or pin not in LOGGING_PINS or not traced.waits
        for group in contract["kernels"]:
            nodes = [n for n in traced.attention if n.layer == group["layers"][0]]
            # With no branch, the kernels of both phases run.
            ran = {n.kernel for n in nodes if len(nodes) == 1 or unused not in n.name}
            # The prediction is for text. An image needs a mask, which Flash cannot take.
            masked = traced.step.reads and contract["block_tokens"] and ran == {"memory-efficient"}
            assert masked or (ran or {"MatMul"}) == {group[phase]}, (group["group"], phase)
        if capture:
            assert [event.name for event in traced.replay if event.kind == "library"] == [
                "cudaGraphLaunch"
            ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("pin", CUDA_PINS)
def test_a_model_stays_on_the_device_and_on_the_kernels_predicted(pin, name, tmp_path):
    assert_runs_as_planned(few_layers(name, tmp_path, ort=pin), pin)


@pytest.mark.parametrize("name", ["llama3.2", "gemma4"])
@pytest.mark.parametrize("pin", LOGGING_PINS)
def test_a_step_is_captured_and_replayed(pin, name, tmp_path):
    folder = few_layers(name, tmp_path, ort=pin, capture=True)
    assert manifest.read(folder)["contract"]["abilities"]["graph_capture"]
    assert_runs_as_planned(folder, pin, PREFILLS)
    assert_runs_as_planned(folder, pin, [TOKEN], capture=True)


@pytest.mark.parametrize("name", ["llama3.2", "gemma4"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "f32"},
        {"dtype": "bf16"},
        {"quant": "int4"},
        {"io": "explicit"},
        {"logits": "all"},
        {"form": "internal"},
        {"form": "gqa"},
        {"contrib": True},
    ],
    ids=str,
)
def test_so_does_each_variant(name, options, tmp_path):
    assert_runs_as_planned(few_layers(name, tmp_path, **options))


@pytest.mark.parametrize("name", ["llama3.2", "gemma4"])
def test_so_does_a_batch(name, tmp_path):
    steps = [step._replace(batch=4) for step in (*PREFILLS, TOKEN)]
    assert_runs_as_planned(few_layers(name, tmp_path), steps=steps)


@pytest.mark.parametrize(
    ("name", "options", "prompt", "search"),
    [
        ("llama3.2", {}, Step(0, 8192, batch=2), {}),
        ("llama3.2", {"capture": True}, Step(0, 2048), {}),
        ("llama3.2", {"quant": "int4"}, Step(0, 2048), {}),
        ("qwen3.5", {}, Step(0, 2048, batch=2), {}),
        ("mistral", {"capture": True}, Step(0, 8192), {}),
        ("mistral", {}, Step(0, 8192), {"chunk_size": 512}),
        ("gemma4", {}, Step(0, 8192, room=ROOM, reads=AN_IMAGE), {"image": 280}),
        ("gemma4", {"dtype": "bf16"}, Step(0, 2048, reads=AN_IMAGE), {"image": 280}),
        ("gemma4", {"quant": "int4"}, Step(0, 2048, reads=AN_IMAGE), {"image": 280}),
        ("gemma4", {"capture": True}, Step(0, 2048), {}),
    ],
    ids=str,
)
def test_stock_genai_runs_a_prompt_and_some_tokens(name, options, prompt, search, tmp_path):
    traces = trace_genai(few_layers(name, tmp_path, **options), prompt, 4, **search)
    assert [traced.error for traced in traces] == [None] * 5
    replayed = any(event.name == "cudaGraphLaunch" for event in traces[-1].events)
    assert replayed == ("capture" in options)


@pytest.mark.parametrize("name", sorted(path.stem for path in SPECS.glob("*.kv")))
def test_a_token_s_bytes_follow_the_live_length(name, tmp_path):
    room = {"gpt2": 1024, "phi4-mini": 4096}.get(name, 131072)
    folder = ready(name, tmp_path, layers=6, capacity=room)
    steps = trace(folder, Step(100, 1, room=512), Step(100, 1, room=room))
    assert not any(traced.error for traced in steps)
    # Flash and XQA are given the whole buffer, and stop at each row's length.
    short, roomy = (sum(n.moved for n in traced.nodes if not n.fused) for traced in steps)
    assert roomy <= 1.01 * short
