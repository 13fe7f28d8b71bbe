"""The real CUDA wheels over a stand-in for the GPU: placement and kernel choice, but no numbers."""

import pytest

import attnc
from attnc import manifest
from attnc.backends import kernels
from attnc.emission.guard import WITNESSES
from attnc.targets.target import bare_release
from tests.releases import jobs
from tests.releases.installed import (
    CUDA_PINS,
    NEWEST,
    can_stand_in_for_cuda,
    needs_releases,
    on_no_gpu,
)
from tests.releases.models import compiled
from tests.support.guarded import guarded_model
from tests.support.tiny import make

pytestmark = [
    *needs_releases,
    pytest.mark.skipif(not can_stand_in_for_cuda(), reason="needs x86-64 Linux and a C compiler"),
]
LOGGING_PINS = [pin for pin in CUDA_PINS if bare_release("cuda", pin)[0].expects("kernel_log")]


@pytest.mark.parametrize("pin", CUDA_PINS)
def test_the_wheel_refuses_just_what_the_table_says(pin):
    target = bare_release("cuda", pin)[0]
    for finding in on_no_gpu(pin)(jobs.probe_without_numbers):
        name = finding.name.split()[0]
        row = target.row(name)
        silent = not finding.expected and row and row.otherwise in ("wrong", "nan")
        # One fails only in a real launch, and the other computes its shapes on the device.
        if not silent and name not in ("large_head_mixed", "window_attributes"):
            assert finding.agrees, finding


@pytest.mark.parametrize("pin", CUDA_PINS)
def test_the_skip_list_has_every_case_that_the_wheel_refuses(pin):
    findings = on_no_gpu(pin)(jobs.probe_without_numbers, conformance=True)
    refused = {f.name for f in findings if f.observed == "error" and "window" not in f.name}
    assert refused and refused <= set(attnc.skip_list(provider="cuda", ort=pin))


def assert_runs_as_planned(pin, folder):
    described = manifest.read(folder)
    profile = on_no_gpu(pin)(attnc.profile, folder, length=13, tokens=2)
    assert profile.cache_copied == (not described["contract"]["fixed_buffers"])
    if pin not in LOGGING_PINS:
        return
    for use in profile.kernels:
        # The stand-in is of SM 80, where Flash takes cuDNN's place.
        expected = kernels.FLASH if use.predicted == kernels.CUDNN else use.predicted
        assert use.ran == (expected,), use
    assert not profile.transfers
    capture = described["plan"]["abilities"]["graph_capture"]["available"]
    assert capture == described["contract"]["fixed_buffers"]
    assert not capture or on_no_gpu(pin)(jobs.load_for_capture, folder) is None


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gemma4", "gemma4-e"])
@pytest.mark.parametrize(
    "pin, dtype", [*((pin, "f16") for pin in CUDA_PINS), ("1.25", "f32"), (NEWEST, "bf16")]
)
def test_a_model_stays_on_the_device_and_on_the_kernels_predicted(pin, dtype, name):
    assert_runs_as_planned(pin, compiled(name, provider="cuda", ort=pin, dtype=dtype).folder)


@pytest.mark.parametrize("name", ["llama", "gemma4"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "f32"},
        {"quant": "int4"},
        {"io": "explicit"},
        {"logits": "all"},
        {"form": "internal"},
    ],
    ids=str,
)
def test_so_does_each_variant(name, options):
    folder = compiled(name, **{"provider": "cuda", "dtype": "f16"} | options).folder
    assert_runs_as_planned(NEWEST, folder)


@pytest.mark.parametrize("pin", LOGGING_PINS)
def test_so_do_heads_of_256_and_512(pin, tmp_path):
    spec = make("gemma4", tmp_path / "wide", head_dim=256, global_head_dim=512).spec
    options = {"provider": "cuda", "dtype": "f16", "ort": pin, "capacity": 64}
    assert_runs_as_planned(pin, attnc.compile(spec, tmp_path / "out", **options).folder)


@pytest.mark.parametrize("capability", WITNESSES)
def test_a_guard_is_folded_away_on_cuda_too(capability):
    pin = NEWEST
    model = guarded_model(capability, pin, bare_release("cuda", pin)[0])
    assert on_no_gpu(pin)(jobs.run_guard, model, "CUDAExecutionProvider") == ["Abs", "Neg"]


@pytest.mark.parametrize("pin", ["1.25", "1.26", "1.27"])
def test_a_maskless_model_names_its_release_on_an_older_wheel(pin):
    folder = compiled("llama", provider="cuda", ort="1.28", dtype="f16").folder
    told = on_no_gpu(pin)(jobs.refusal, jobs.steps, folder, [[[11, 12, 13]]])
    assert "this model needs ONNX Runtime 1.28 or later" in told
