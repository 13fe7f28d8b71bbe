"""The stdlib's mixers serve a family of the user's own."""

import pytest

import attnc
from attnc.frontend.load import load
from tests.support.kv import write

SPEC = """kv 1
import std.deepseek
import std.lfm2
import std.masks
import std.nn
import std.qwen3_5
import std.rope

attention plain { heads = 4, kv_heads = 1, head_dim = 96, mask = causal and window(64) }
attention latent { heads = 4, kv_heads = 1, head_dim = 96, mask = causal }

let n = sizes(vocab = 50000, hidden = 1024, mlp = 4096)

fn mix(x, layer) = if layer.name == "plain" then self_attention(x, layer, sinks = "sinks")
  else if layer.name == "latent" then latent_attention(x, layer, latent_heads(rotary(1e4)))
  else if layer.name == "delta" then gated_delta_net(x, layer, delta_net(8, 16))
  else convolve(layer, short_convolution(x, layer, taps = 4), "after", 2)

fn norm(x, name) {
  let centred = x - mean(x)
  centred / max(abs(centred)) * (1 + weight(name, [width(x)]))
}

model {
  decoder = block_decoder(
    n.vocab, n.hidden, false, norm, pre_norm_block(norm, mix, fn(x) = gated_mlp(x, n.mlp, silu)),
  )
  layers = [plain, "RECURRENT", latent]
}

target cpu { ort = "1.32" }
"""


@pytest.mark.parametrize("mixer", ["delta", "conv"])
def test_the_parts_in_one_model_match_the_reference_when_shrunk(mixer, tmp_path):
    spec = write(tmp_path, SPEC.replace("RECURRENT", mixer))
    names = {weight.name for weight in load(spec, {}).model.weights}
    assert "model.layers.0.self_attn.sinks" in names
    verdict = attnc.verify(spec, shrink=True, capacity=64)
    assert verdict.passed, str(verdict)
