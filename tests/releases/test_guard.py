"""The release guard on each real release."""

from dataclasses import replace

import pytest

from attnc.emission.guard import CHECKS
from attnc.targets.target import bare_release
from tests.releases import jobs
from tests.releases.installed import PINS, needs_releases, on_cpu
from tests.releases.models import compiled
from tests.support.guarded import guarded_model

pytestmark = needs_releases


@pytest.mark.parametrize("capability", CHECKS)
@pytest.mark.parametrize("pin", PINS)
def test_a_guard_names_the_release_or_is_folded_away(pin, capability):
    target = bare_release("cpu", pin)[0]
    where = {"provider": "cuda", "opset": 24} if capability in ("moe", "skip_norm") else {}
    needed = replace(target, dtype="f16", **where).first_with(capability)
    outcome = on_cpu(pin)(jobs.run_guard, guarded_model(capability, needed, target))
    if PINS.index(pin) >= PINS.index(needed):
        assert outcome == ["Abs", "Neg"]
    elif pin == "1.23" and capability in ("nonpad", "causal_nonpad", "moe"):
        assert isinstance(outcome, str)  # opset 23 has no such input
    else:
        assert f"needs ONNX Runtime {needed} or later" in outcome


@pytest.mark.parametrize(
    "name, options, pin, needed",
    [
        ("llama", {"form": "maskless"}, "1.25", "1.28"),
        ("llama", {"form": "maskless"}, "1.27", "1.28"),
        ("gemma2", {"form": "external", "ort": "1.27"}, "1.26", "1.27"),
        ("gemma2", {"form": "internal", "opset": 23}, "1.23", "1.27"),
        ("llama", {"form": "internal", "dtype": "f16"}, "1.24", "1.25"),
        ("mistral", {"form": "gqa", "ort": "1.24", "opset": 23}, "1.23", "1.24"),
    ],
)
def test_the_runtime_itself_names_the_release_that_a_model_needs(name, options, pin, needed):
    folder = compiled(name, **options).folder
    told = on_cpu(pin)(jobs.refusal, jobs.steps, folder, [[[11, 12, 13]]])
    assert f"this model needs ONNX Runtime {needed} or later" in told
