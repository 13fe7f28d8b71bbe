"""Contrib builds and the int8 cache on each real release, and on the CUDA provider."""

import pytest

import attnc
from attnc import manifest
from attnc.verification.comparison import compare
from tests.releases import jobs
from tests.releases.installed import CUDA_PINS, NEWEST, PINS, needs_releases, needs_tracer, on_cpu
from tests.releases.models import TOLERANCE, compiled, worst_error
from tests.releases.tracing import Step, trace
from tests.support import masked
from tests.support.tiny import tiny

pytestmark = needs_releases
ONLY = ("long prompt", "chunks", "padded batch", "rows at different speeds")


@pytest.mark.parametrize("name", ["qwen3", "gemma4-e"])
@pytest.mark.parametrize("pin", PINS)
def test_a_contrib_build_is_right_on_its_pin(pin, name):
    folder = compiled(name, ort=pin, contrib=True).folder
    assert worst_error(on_cpu(pin), tiny(name), folder, "driver", ONLY)[0] < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
@pytest.mark.parametrize("pin", PINS[2:])
def test_an_int8_cache_runs_on_its_pin_and_in_its_oldest_genai(pin, name):
    model = tiny(name)
    if not model.spec.with_suffix(".scales.json").exists():
        attnc.calibrate(model.spec, text=[model.tokens(500, seed=9)])
    folder = compiled(name, ort=pin, cache_dtype="int8").folder
    oldest = manifest.read(folder)["requires"]["genai"]
    for process, runtime in ((on_cpu(pin), "driver"), (on_cpu(NEWEST, oldest), "genai")):
        played = process(jobs.traces, folder, runtime, ONLY, ())
        found = compare(played, lambda ids, media, at: model.logits(ids)[at])
        assert 0 < max(each.divergence for each in found.values()) < 0.01, runtime


def test_a_release_that_would_crash_on_a_read_only_node_refuses_it():
    folder = compiled("mistral", contrib=True).folder
    assert "q_norm_epsilon" in on_cpu("1.30")(jobs.refusal, jobs.steps, folder, [[[11], [12]]])


WINDOW = "causal and window(256)"
INT8 = {"cache_dtype": "int8"}


@needs_tracer[-1]
@pytest.mark.parametrize(
    ("mask", "group", "options"),
    [
        ("causal", {}, {"form": "gqa"}),
        (WINDOW, {}, {"form": "gqa"}),
        ("causal", {"head_dim": 512}, {"form": "gqa"}),
        ("causal", {}, {"contrib": True}),
        ("causal", {"head_dim": 512}, {"contrib": True}),
        ("causal", {"kv_heads": 1}, INT8),
        ("causal", {}, {**INT8, "dtype": "bf16"}),
        (WINDOW, {"kv_heads": 1}, {**INT8, "without": ["ring"]}),
        (WINDOW, {}, INT8),
        ("causal", {"head_dim": 512}, INT8),
    ],
    ids=str,
)
@pytest.mark.parametrize("pin", [*CUDA_PINS][2:])
def test_the_predicted_kernels_are_the_traced_ones(tmp_path, pin, mask, group, options):
    spec = masked.write(tmp_path, mask, cache="capacity = 4096", **{"head_dim": 64, **group})
    options = {"provider": "cuda", "dtype": "f16", "ort": pin, **options}
    built = attnc.compile(spec, tmp_path / "out", no_weights=True, **options)
    predicted = built.explanation.data["groups"][0]["kernels"]
    steps = Step(0, 512), Step(512, 100, batch=1 if "form" in options else 2), Step(2047, 1)
    prompt, turn, token = trace(built.folder, *steps, pin=pin)
    assert not any(traced.error or traced.on_cpu for traced in (prompt, turn, token))
    assert token.waits == 0
    for phase, traced in (("prefill", prompt), ("decode", token)):
        kernel = predicted[phase]["kernel"].replace("cuDNN", "Flash")  # as the GPU is an A100
        assert {node.kernel for node in traced.attention} == {kernel}, phase
