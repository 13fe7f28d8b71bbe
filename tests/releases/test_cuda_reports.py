"""What `profile`, `verify` and `bench` tell a user with a GPU, here a stand-in."""

import json
import os

import pytest

import attnc
from tests.releases import jobs
from tests.releases.installed import LOGGING_PINS, NEWEST, needs_tracer, on_no_gpu
from tests.releases.models import compiled
from tests.releases.tracing import Step, trace
from tests.releases.tracing.device import on_an_a100
from tests.support.tiny import tiny

pytestmark = needs_tracer

NVIDIA_SMI = """#!/bin/sh
case "$1" in
  *memory.used) echo 1000 ;;
  *) echo "NVIDIA A100-SXM4-80GB, 81920, 8.0, 580.65.06" ;;
esac
"""


@pytest.mark.parametrize(
    ("pin", "name", "options"),
    [
        *((pin, "gemma4", {}) for pin in LOGGING_PINS),
        (NEWEST, "gemma4-e", {}),
        (NEWEST, "gemma2", {"form": "gqa"}),
        (NEWEST, "llama", {"form": "internal"}),
    ],
    ids=str,
)
def test_the_profile_names_the_kernel_of_every_group(pin, name, options):
    folder = compiled(name, provider="cuda", ort=pin, dtype="f16", **options).folder
    profile = on_no_gpu(pin)(attnc.profile, folder, length=13, tokens=2)
    assert profile.cache_copied == (options.get("form") == "internal")
    # Older releases upload a constant for each branch that reads it, which must cause no wait.
    assert profile.kernels and (len(profile.transfers) <= 1 or pin != NEWEST)
    [token] = trace(folder, Step(13, 1), pin=pin)
    assert (token.error, token.waits) == (None, 0)
    for use in profile.kernels:
        assert use.ran == (on_an_a100(use.predicted),), use


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_one_report_has_the_machine_the_kernels_and_the_times(command, tmp_path):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    folder = compiled("mistral", provider="cuda", ort=NEWEST, dtype="f16").folder
    options = {"spec": tiny("mistral").spec, "reference": "numpy"}
    if command == "bench":
        options = {"lengths": [16], "repeats": 1, "tokens": 2, "memory": "none"}
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    result = on_no_gpu(NEWEST)(jobs.with_path, path, getattr(attnc, command), folder, **options)
    report = str(result).partition("GPU report")[2]
    assert "NVIDIA A100-SXM4-80GB, 81920 MiB, SM 8.0, driver 580.65.06" in report
    assert "built for CUDA 13" in report and "onnxruntime-genai-cuda" in report
    assert "48 tokens in" in report and "ms for each token" in report
    assert "local decode: predicted" in report and "not in the log" not in report
    assert json.loads(json.dumps(result.as_data()))["gpu"]["models"][0]["memory"] == 0


def test_the_driver_keeps_f32_out_of_tf32():
    folder = compiled("llama", provider="cuda", ort=NEWEST, dtype="f32").folder
    assert on_no_gpu(NEWEST)(jobs.provider_options, folder)["use_tf32"] == "0"
