"""The traced figures of full-size models. They are counts and bytes, so they do not vary."""

import functools

import pytest

import attnc
from tests.releases.installed import needs_tracer
from tests.releases.tracing import Step, trace, trace_genai
from tests.releases.tracing.figures import AN_IMAGE, SUBJECTS, figures_of, ready
from tests.releases.tracing.records import GIB

pytestmark = needs_tracer
each_build = pytest.mark.parametrize("contrib", [False, True], ids=["standard", "contrib"])


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    @functools.cache
    def of(name, contrib):
        scratch = tmp_path_factory.mktemp(name)
        folders = (ready(name, scratch, capture=c, contrib=contrib) for c in (False, True))
        found = figures_of(SUBJECTS[name], *folders)
        for traced in found.token, found.captured, found.long, found.roomy:
            assert not traced.error and not traced.on_cpu, str(traced)
        return found

    return of


@pytest.mark.parametrize(
    ("name", "contrib", "most"),
    [
        ("gemma4", False, 1750),
        ("gemma4", True, 1580),
        ("llama3.2", False, 450),
        ("llama3.2", True, 210),
    ],
)
def test_launches_for_a_token(figures, name, contrib, most):
    assert figures(name, contrib).token.launches <= most


@each_build
@pytest.mark.parametrize(("name", "gibibytes"), [("gemma4", 6.5), ("gemma4-transformers", 12)])
def test_the_peak_of_a_long_prompt(figures, name, gibibytes, contrib):
    found = figures(name, contrib)
    assert max(found.long.peak, found.roomy.peak) <= gibibytes * GIB


@each_build
@pytest.mark.parametrize("name", SUBJECTS)
def test_a_token_never_waits_and_spreads_over_the_gpu(figures, name, contrib):
    for traced in figures(name, contrib).token, figures(name, contrib).captured:
        assert traced.waits == 0
        assert (traced.smallest_grid() or 16) >= 16


@each_build
def test_a_token_moves_little_more_than_the_caches(figures, contrib):
    """GroupQueryAttention, which shifts each window, moves four times as much."""
    token = figures("gemma4", contrib).token
    assert token.caches <= token.moved <= 1.25 * token.caches


@each_build
@pytest.mark.parametrize("name", ["gemma4", "gemma4-transformers"])
def test_a_windowed_prefill_does_about_twice_its_window_at_most(figures, name, contrib):
    assert 0.9 <= figures(name, contrib).arithmetic <= 2.1


def test_a_causal_model_stays_maskless_on_flash(tmp_path):
    folder = ready("llama3.2", tmp_path, layers=2, ort="1.28")
    for traced in trace(folder, Step(0, 8192), Step(8191, 1), pin="1.28"):
        assert {(node.op, node.kernel) for node in traced.attention} == {("Attention", "Flash")}


@pytest.mark.parametrize(
    ("name", "step", "options"),
    [
        ("llama3.2", 8192, {}),
        ("llama3.2", 512, {"quant": "int4"}),
        ("llama3.2", 2048, {"form": "internal", "capacity": 8192}),
        ("llama3.2", 8192, {"contrib": True}),
        ("mistral", 8192, {"capture": True}),
        ("mistral", 8192, {"form": "gqa"}),
        ("gpt2", 1000, {"logits": "all", "capacity": 1024}),
        ("gemma2", 4096, {"dtype": "f32"}),
        ("gemma4", 32768, {}),
        ("gemma4", 2048, {"capacity": 131072}),
        ("gemma4", 4096, {"quant": "int4"}),
        ("gemma4-transformers", 32768, {}),
        ("gemma4-e2b", 8192, {"dtype": "bf16"}),
        ("gemma4-26b", 4096, {}),
        ("qwen3-moe", 16384, {"quant": "int4"}),
        ("gpt-oss", 4096, {}),
        ("qwen3.5", 8192, {}),
        ("lfm2", 8192, {}),
    ],
    ids=str,
)
def test_explain_estimates_a_step(name, step, options, tmp_path):
    options = {"target": "cuda", "dtype": "f16", "capacity": 32768} | options
    folder = ready(name, tmp_path, layers=6, **options)
    options.pop("capture", None)
    told = attnc.explain(folder.with_name(f"{name}.kv"), step=step, **options).data["memory"]
    room = options["capacity"]
    steps = [Step(past, step, 1, room, AN_IMAGE) for past in sorted({0, room - step})]
    traces = trace(folder, *steps)
    # A growing cache is there twice in a step. The trace counts both as caches.
    peak = max(traced.peak + traced.caches for traced in traces) - told["caches"]
    second = max(traced.caches for traced in traces) - told["caches"]
    assert told["peak"] == pytest.approx(peak, rel=0.15)

    if "logits" not in options:  # which the sum below would count twice
        reserved = second + sum(traced.peak for traced in trace(folder, *steps, arena=True))
        assert told["reserved"] == pytest.approx(reserved, rel=0.2, abs=GIB / 16)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3.2", {}),
        ("gemma4", {}),
        ("gemma4", {"dtype": "bf16"}),
        ("gemma4", {"quant": "int4"}),
    ],
    ids=str,
)
def test_explain_gives_the_weights_that_genai_loads(name, options, tmp_path):
    folder = ready(name, tmp_path, layers=6, **options)
    options = {"target": "cuda", "dtype": "f16"} | options
    told = attnc.explain(folder.with_name(f"{name}.kv"), **options).data
    [traced] = trace_genai(folder, Step(0, 16), tokens=0)
    assert told["memory"]["weights"] == pytest.approx(traced.loaded, rel=0.02)
    assert traced.loaded < 1.02 * told["weight_bytes"] or "quant" in options
