"""A quantised checkpoint's own integers on the traced CUDA provider."""

import pytest

from tests.releases.installed import needs_tracer
from tests.releases.tracing import assert_stays_on_the_gpu
from tests.support.quantised import Awq, Gptq, quantised
from tests.support.tiny import make

pytestmark = needs_tracer
SIZES = {"hidden_size": 512, "num_hidden_layers": 1, "head_dim": 64}


@pytest.mark.parametrize(
    ("name", "writer", "pin", "dtype"),
    [
        ("llama", Gptq(group=128, act_order=True), "1.32", "f16"),
        ("llama", Awq(group=128), "1.28", "f16"),
        ("llama", Awq(8, group=64), "1.32", "bf16"),
        ("qwen3_moe", Awq(group=128), "1.28", "f16"),
        ("qwen3_moe", Awq(group=128), "1.32", "bf16"),
    ],
)
def test_they_stay_on_the_gpu(tmp_path, name, writer, pin, dtype):
    width = "intermediate_size" if name == "llama" else "moe_intermediate_size"
    model, _ = quantised(make(name, tmp_path / "base", **SIZES, **{width: 512}), tmp_path, writer)
    token = assert_stays_on_the_gpu(model.spec, prompt=64, ort=pin, dtype=dtype)[-1]
    assert ("MatMulNBits" if name == "llama" else "QMoE") in {node.op for node in token.nodes}
