"""The ready specs' image towers on the real CUDA provider, over the stand-in."""

import pytest

from attnc.backends import kernels
from tests.releases.installed import NEWEST, needs_tracer, on_no_gpu
from tests.releases.tracing import tower, trace
from tests.releases.tracing.records import Step
from tests.support.ready import ready

pytestmark = needs_tracer


def traced(folder, tokens):
    found = on_no_gpu(NEWEST, "a100")(tower.trace, folder, tokens)
    assert not found.error, str(found)
    return found


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("name", ["gemma4-e2b", "gemma3-4b", "qwen3.5", "qwen3-vl"])
def test_a_tower_stays_on_the_gpu_with_flash_attention(name, dtype, tmp_path):
    found = traced(ready(name, tmp_path, dtype=dtype, capacity=4096), 280)
    assert not found.on_cpu, [f"{node.op} {node.name}" for node in found.on_cpu]
    assert {node.kernel for node in found.nodes if node.op == "Attention"} == {kernels.FLASH}


def test_its_memory_is_linear_in_the_patches(tmp_path):
    folder = ready("qwen3.5", tmp_path, capacity=4096)
    small, large = (traced(folder, tokens).peak for tokens in (1024, 4096))
    assert large < 4.2 * small


@pytest.mark.parametrize("name", ["gemma4-e2b", "gemma3-4b", "qwen3.5", "qwen3-vl"])
def test_the_decoder_behind_it_stays_on_the_gpu(name, tmp_path):
    prompt, token = trace(ready(name, tmp_path, capacity=4096), Step(0, 512), Step(512, 1))
    for step in (prompt, token):
        assert not step.error, str(step)
        assert not step.on_cpu, [f"{node.op} {node.name}" for node in step.on_cpu]
    assert token.waits == 0
