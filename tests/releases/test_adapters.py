"""Switchable adapters in the oldest releases, and on the CUDA provider."""

import numpy as np
import pytest

import attnc
from attnc import manifest
from tests.releases import jobs
from tests.releases.installed import NEWEST, PINS, needs_releases, needs_tracer, on_cpu, on_no_gpu
from tests.releases.tracing import assert_stays_on_the_gpu
from tests.support.adapters import tuned
from tests.support.tiny import tiny

pytestmark = needs_releases


@pytest.mark.parametrize("pin", PINS)
def test_inputs_of_rank_0_and_the_files_work_at_each_pin(tmp_path, pin):
    base, own, ids = tiny("llama"), tuned("llama", tmp_path / "own"), list(range(20, 30))
    options = {"ort": pin, "capacity": 64, "switchable_adapters": {"own": own.folder}}
    folder = attnc.compile(base.spec, tmp_path / "out", **options).folder
    run = on_cpu(pin, manifest.read(folder)["requires"]["genai"])
    for name, source in ((None, base), ("own", own)):
        for logits in run(jobs.with_adapter, folder, name, ids):
            np.testing.assert_allclose(logits, source.logits(ids)[-1], atol=1e-3)


@pytest.mark.parametrize("pin", [pytest.param(NEWEST, marks=needs_tracer)])
def test_the_base_model_stays_on_the_gpu(tmp_path, pin):
    adapters = {"own": tuned("llama", tmp_path / "own").folder}
    assert_stays_on_the_gpu(tiny("llama").spec, prompt=64, ort=pin, switchable_adapters=adapters)


@pytest.mark.parametrize("dtype", [pytest.param(d, marks=needs_tracer) for d in ("f16", "bf16")])
def test_the_driver_uploads_an_adapter_once(tmp_path, dtype):
    options = {"provider": "cuda", "dtype": dtype, "ort": NEWEST, "capacity": 64}
    options["switchable_adapters"] = {"own": tuned("llama", tmp_path / "own").folder}
    folder = attnc.compile(tiny("llama").spec, tmp_path / "out", **options).folder
    base, adapted = (
        on_no_gpu(NEWEST)(jobs.uploads_for_a_token, folder, name) for name in (None, "own")
    )
    assert 0 < adapted == base
