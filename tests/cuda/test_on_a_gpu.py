"""What only a GPU can show. Run with `pytest -m cuda`."""

import pytest

import attnc
from attnc.frontend.load import load
from attnc.runtime.libraries import is_available, onnxruntime
from attnc.targets.target import bare_release
from tests.bench.gpu import parity
from tests.support.parity import assert_parity, numpy_reference
from tests.support.tiny import tiny

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not is_available("cuda"), reason="no CUDA device"),
]

MODELS = ["llama", "mistral", "gemma2", "gemma4", "gemma4-e"]
# A wrong mask moves logits by about 1.
TOLERANCE = {"f32": 1e-3, "f16": 0.05, "bf16": 0.4}


def compiled(name, out, **options):
    pin = onnxruntime().__version__
    return attnc.compile(tiny(name).spec, out, provider="cuda", ort=pin, capacity=64, **options)


@pytest.mark.parametrize("conformance", [False, True], ids=["capabilities", "conformance"])
def test_the_release_agrees_with_the_table(conformance):
    report = attnc.probe(provider="cuda", conformance=conformance)
    assert report.ok, str(report)


@pytest.mark.parametrize("runtime", ["driver", "genai"])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("form", ["auto", "internal", "external"])
@pytest.mark.parametrize("name", MODELS)
def test_logits(name, form, dtype, runtime, tmp_path):
    result = compiled(name, tmp_path / "out", form=form, dtype=dtype)
    if runtime == "genai" and any("cannot drive" in w.message for w in result.warnings):
        pytest.skip("the genai of this release cannot drive the model")
    reference = numpy_reference(load(tiny(name).spec, {}).model, tiny(name).folder)
    assert_parity(result.folder, reference, runtime, TOLERANCE[dtype], provider="cuda")


@pytest.mark.parametrize("name", MODELS)
def test_the_predicted_kernels_run_and_the_graph_stays_on_the_device(name, tmp_path):
    result = compiled(name, tmp_path / "out", dtype="f16")
    if not bare_release("cuda", onnxruntime().__version__)[0].supports("kernel_log"):
        pytest.skip("this release does not log its kernels")
    profile = attnc.profile(result.folder)
    assert not profile.cache_copied and len(profile.transfers) <= 1
    for use in profile.kernels:
        assert use.ran == (use.predicted,), use


@pytest.mark.parametrize("name", MODELS)
def test_replayed_steps_are_right(name, tmp_path):
    result = compiled(name, tmp_path / "out", dtype="f16", needs=["graph_capture"])
    reference = numpy_reference(load(tiny(name).spec, {}).model, tiny(name).folder)
    only = ["prompt", "long prompt", "decode past the window"]
    assert_parity(result.folder, reference, "genai", TOLERANCE["f16"], only=only, provider="cuda")


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("case", [*parity.CASES, *parity.REPLAYS])
def test_real_head_sizes_quantisation_experts_and_recurrences(case, dtype):
    [result] = (parity.verified if case in parity.CASES else parity.replayed)(case, dtype, "cuda")
    assert result["passed"], result


def test_verify_reports_the_gpu(tmp_path):
    result = attnc.verify(compiled("gemma4", tmp_path / "out", dtype="f16").folder)
    assert result.passed, str(result)
    [model] = result.gpu.models
    assert model.decode_seconds > 0 and "driver" in result.gpu.machine["GPU"]
