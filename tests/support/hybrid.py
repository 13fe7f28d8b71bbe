"""Small specs with convolutions, recurrences and latents, compiled with random weights."""

from dataclasses import replace

from attnc.commands.compile import compile_plan
from attnc.frontend.load import load
from attnc.lowering.pipeline import make_plan
from attnc.verification.shrink import with_random_checkpoint
from tests.support.kv import write
from tests.support.parity import numpy_reference

SPEC = """kv 1
attention near { heads = 2, head_dim = 16, mask = k <= q and q - k < 8 }
attention one { heads = 2, kv_heads = 1, head_dim = 24, mask = k <= q }
attention ringed { heads = 2, kv_heads = 1, head_dim = 24, mask = k <= q and q - k < 8 }

fn state(x, layer, delta) = recur(
  layer,
  query = linear(x, "q", 16),
  key = rms_norm(linear(x, "k", 16), per = 8) / sqrt(8),
  value = linear(x, "v", 32),
  decay = -softplus(linear(x, "a", 4) - 2),
  rate = if delta then sigmoid(linear(x, "b", 4)) else none,
  key_heads = 2,
  scale = 3,
)

# Two convolutions side by side, and one of their result, with different numbers of taps.
fn several(x, layer) {
  let narrow = convolve(layer, slice(x, 0, 8), "narrow", 2, bias = true)
  let both = concat([narrow, convolve(layer, x, "wide", 4)])
  convolve(layer, silu(both), "after", 3)
}

fn mix(x, layer) = (
  if layer.name == "conv" then convolve(layer, x, "conv", 3, bias = true)
  else if layer.name == "long" then convolve(layer, x, "conv", 5)
  else if layer.name == "several" then several(x, layer)
  else if layer.name == "gated" then state(x, layer, false)
  else if layer.name == "delta" then state(silu(convolve(layer, x, "conv", 3)), layer, true)
  else if layer.borrows then attend(layer, linear(x, "q", 48), value_dim = 16)
  else if layer.name != "near"
    then attend(layer, linear(x, "q", 48), latent = linear(x, "c", 24), value_dim = 16)
  else attend(layer, linear(x, "q", 32), linear(x, "k", 32), linear(x, "v", 12), value_dim = 6)
)

fn block(x, layer) = within ["layers", layer.index] {
  x + linear(mix(rms_norm(x, "norm"), layer), "out", 32)
}

fn forward(tokens, layers) {
  let x = fold(layers, lookup(tokens, weight("embed.weight", [64, 32])), block)
  linear(rms_norm(x), "head", 64)
}

model { decoder = forward, layers = LAYERS }
target cpu { ort = "1.32" }
"""
EVERY_KIND = '["conv", near, "delta", one, "gated", one, "conv"]'


def spec_of(folder, layers=EVERY_KIND, extra=""):
    return write(folder, SPEC.replace("LAYERS", layers) + extra)


def compiled(folder, layers=EVERY_KIND, **options):
    """The model folder, and the NumPy reference for its weights."""
    options = {"capacity": 64} | options
    spec = load(spec_of(folder, layers), options)
    model = with_random_checkpoint(spec.model, folder / "checkpoint", on_grid=False)
    plan = make_plan(replace(spec, model=model), options)
    out = compile_plan(plan, folder / "model", no_weights=False).folder
    return out, numpy_reference(model, folder / "checkpoint")
