"""The embedding graph of a CUDA build runs on the CPU, in every type."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from attnc.runtime import binding
from attnc.runtime.genai_session import read_config
from tests.support.built import built
from tests.support.tiny import tiny
from tests.support.tiny_tokenizer import IMAGE


@pytest.mark.parametrize(
    ("dtype", "quant", "tolerance"),
    [
        ("f16", "none", 2e-3),
        ("bf16", "none", 2e-2),
        ("f16", "int8", 3e-2),
        ("bf16", "int8", 3e-2),
        ("bf16", "int4", 0.12),
    ],
)
def test_it_scales_each_token_and_places_the_features(dtype, quant, tolerance):
    folder = built("gemma4", provider="cuda", dtype=dtype, quant=quant)
    assert "provider_options" not in read_config(folder)["model"]["embedding"]["session_options"]
    tensors = load_file(tiny("gemma4").folder / "model.safetensors")
    [table] = [tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight")]
    ids, hidden = np.array([[20, IMAGE, 31]]), table.shape[1]
    want = table[ids] * hidden**0.5
    want[0, 1] = 3

    feature = np.full((1, hidden), 3, ml_dtypes.bfloat16 if dtype == "bf16" else np.float16)
    inputs = {
        "input_ids": ids,
        "image_features": binding.Buffer.holding(feature.view(np.uint16), dtype, "cpu"),
        "audio_features": binding.Buffer.zeros((0, hidden), dtype, "cpu"),
    }
    graph = binding.LoadedGraph(folder / "embedding.onnx", "cpu", binding.session_options(1), None)
    [got] = graph.run(inputs, ["inputs_embeds"])
    np.testing.assert_allclose(binding.as_floats(got), want, atol=tolerance * np.abs(want).max())


def test_it_can_stay_on_the_gpu():
    folder = built("gemma4", provider="cuda", dtype="f16", without=("host_embedding",))
    assert "session_options" not in read_config(folder)["model"]["embedding"]
