"""What the real CUDA wheels refuse, over a stand-in for the GPU, against the table."""

import pytest

import attnc
from attnc.emission.guard import CHECKS
from attnc.targets.target import bare_release
from tests.releases import jobs
from tests.releases.installed import (
    CUDA_PINS,
    NEWEST,
    needs_tracer,
    on_no_gpu,
)
from tests.releases.models import compiled
from tests.support.guarded import guarded_model

pytestmark = needs_tracer


@pytest.mark.parametrize("pin", CUDA_PINS)
def test_the_wheel_refuses_just_what_the_table_says(pin):
    target = bare_release("cuda", pin)[0]
    for finding in on_no_gpu(pin)(jobs.probe_without_numbers):
        name = finding.name.split()[0]
        row = target.row(name)
        silent = not finding.expected and row and row.otherwise in ("wrong", "nan")
        if not silent and name != "large_head_mixed":  # which fails only in a real launch
            assert finding.agrees, finding


@pytest.mark.parametrize("pin", CUDA_PINS)
def test_the_skip_list_has_every_case_that_the_wheel_refuses(pin):
    findings = on_no_gpu(pin)(jobs.probe_without_numbers, conformance=True)
    refused = {f.name for f in findings if f.observed == "error"}
    assert refused and refused <= set(attnc.skip_list(provider="cuda", ort=pin))


@pytest.mark.parametrize("capability", CHECKS)
def test_a_guard_is_folded_away_on_cuda_too(capability):
    pin = NEWEST
    model = guarded_model(capability, pin, bare_release("cuda", pin)[0])
    assert on_no_gpu(pin)(jobs.run_guard, model, "CUDAExecutionProvider") == ["Abs", "Neg"]


@pytest.mark.parametrize("pin", ["1.25", "1.26", "1.27"])
def test_a_maskless_model_names_its_release_on_an_older_wheel(pin):
    folder = compiled("llama", provider="cuda", ort="1.28", dtype="f16").folder
    told = on_no_gpu(pin)(jobs.refusal, jobs.steps, folder, [[[11, 12, 13]]])
    assert "this model needs ONNX Runtime 1.28 or later" in told
