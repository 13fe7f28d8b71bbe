"""What the stored weights compute in the real runtime, dense and quantised."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save_file

import attnc
from attnc.checkpoints import tensors
from tests.support.masked import Masked, largest_error, text
from tests.support.parity import assert_parity, numpy_reference
from tests.support.rounding import rounding_copy
from tests.support.tiny import tiny
from tests.support.unpacking import dequantised

IDS = list(range(3, 40, 2))


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(folder, expected, ids, **options):
    driver = attnc.Driver(folder, provider="cpu", threads=1, **options)
    found = log_softmax(np.stack([driver.step([[token]])[0] for token in ids]))
    expected = log_softmax(expected)
    return (np.exp(expected) * (expected - found)).sum(-1).mean()


def built(handmade, **options):
    """The compiled model, and the NumPy evaluation of its checkpoint."""
    compiled = attnc.compile(handmade.spec, handmade.out, **options)
    onnx.checker.check_model(handmade.out / "model.onnx", full_check=True)
    return compiled, numpy_reference(compiled._plan.model, handmade.folder)


@pytest.mark.parametrize("without", [[], ["fused_projections"]], ids=["fused", "apart"])
@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_dense_weights_in_many_blocks(handmade, monkeypatch, stored, without):
    # Only Q and V have a bias, O is transposed, and the norm has an offset.
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 20)
    handmade.save({name: tensor.astype(stored) for name, tensor in handmade.tensors.items()})
    compiled, reference = built(handmade, without=without)
    assert compiled._plan.storage.fused == (not without)
    assert_parity(compiled.folder, reference, "driver", 1e-5, only=["prompt"])


@pytest.mark.parametrize("quant", ["none", "int4"])
def test_the_block_size_does_not_change_the_bytes(handmade, monkeypatch, quant):
    whole = attnc.compile(handmade.spec, handmade.root / "whole", quant=quant).folder
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 100)
    attnc.compile(handmade.spec, handmade.out, quant=quant)
    assert len({(f / "model.onnx.data").read_bytes() for f in (whole, handmade.out)}) == 1


@pytest.mark.parametrize(
    ("overrides", "width"),
    [
        # None of these is a whole number of blocks.
        *((overrides, n) for overrides in ("", '["*", int4]') for n in (48, 80, 520)),
        # An even and an odd number of long blocks.
        *(('["*", int4_small]', n) for n in (512, 576)),
    ],
)
def test_the_runtime_reads_the_quantised_weights_as_written(handmade, overrides, width):
    handmade.edit("48", str(width))
    handmade.edit('"1.32"', f'"1.32", quant = int4, quant_overrides = [{overrides}]')
    random = np.random.default_rng(0)
    original = {
        name: random.normal(0, width**-0.5, [width if n == 48 else n for n in t.shape]).astype("f")
        for name, t in handmade.tensors.items()
    }
    handmade.save(original)
    compiled, _ = built(handmade)
    rounded = dequantised(compiled.folder, compiled._plan.storage)
    assert rounded.keys() == {name for name, tensor in original.items() if tensor.ndim == 2}
    for name, weight in rounded.items():
        assert np.std(weight - original[name]) < 0.1 * np.std(original[name])

    # What is left is the kernel's rounding of activations to int8.
    handmade.save(original | rounded)
    reference = numpy_reference(compiled._plan.model, handmade.folder)
    assert_parity(compiled.folder, reference, "driver", 0.01, only=["prompt", "padded batch"])


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_a_large_4_bit_head_is_as_good_as_8_bits_on_the_likeliest_tokens(handmade, tied, dtype):
    handmade.enlarge_vocabulary()
    handmade.edit('"1.32"', '"1.32", quant = int4, quant_overrides = [["layers.*", none]]')
    if not tied:
        handmade.edit('"embed", ', '"head", ')
        handmade.save(
            handmade.tensors | {"head.weight": handmade.tensors["embed.weight"][::-1].copy()}
        )
    compiled, reference = built(handmade, logits="all", dtype=dtype)
    rows = [IDS, [16383 - token for token in IDS]]
    driver = attnc.Driver(compiled.folder, batch=2, threads=1)
    driver.step(rows)
    expected = np.stack([reference(row) for row in rows])
    errors = (driver.output("logits") - expected) / expected.std(-1, keepdims=True)
    ranked = np.take_along_axis(errors, np.argsort(-expected), -1)
    assert ranked[..., :16].std() < 0.02
    assert 0.05 < ranked[..., 1000:].std() < 0.1


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_quantised_weights_with_graph_optimisations_off(handmade, dtype):
    compiled, reference = built(handmade, quant="int8", dtype=dtype)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert divergence(compiled.folder, reference(IDS), IDS, session_options=options) < 1e-3


def test_a_head_with_a_huge_input_in_a_constant_column(handmade):
    # Real models do this: the column adds one number to every logit.
    handmade.edit("fold(layers, x, block)", 'fold(layers, x, block) + weight("lift", [48])')
    handmade.tensors["lift"] = np.float32([200] + [0] * 47)
    handmade.tensors["embed.weight"][:, 0] = 0.25
    handmade.save()
    compiled, reference = built(handmade, quant="int8")
    assert divergence(compiled.folder, reference(IDS), IDS) < 1e-4


@pytest.mark.parametrize("form", ["internal", "external", "maskless", "gqa"])
@pytest.mark.parametrize(
    ("quant", "limit"), [("int8", 0.005), ("int8_fast", 0.02), ("int4", 0.3), ("int4_small", 0.4)]
)
def test_every_form_runs_quantised(tmp_path, form, quant, limit):
    model = tiny("llama")
    folder = attnc.compile(model.spec, tmp_path, form=form, quant=quant, capacity=64).folder
    ids = model.tokens(24)
    assert divergence(folder, model.logits(ids), ids) < limit
    if quant == "int8":
        assert_parity(folder, model.logits, "genai", 0.5, only=["chunks", "padded batch"])


@pytest.mark.parametrize(("provider", "dtype"), [("cpu", "f16"), ("cuda", "f16"), ("cuda", "bf16")])
@pytest.mark.parametrize("name", ["gpt2", "gemma4"])
def test_quantised_16_bit_models(tmp_path, name, provider, dtype):
    model, options = tiny(name), {"provider": provider, "dtype": dtype, "capacity": 64}
    folder = attnc.compile(model.spec, tmp_path / "out", quant="int8", **options).folder
    ids = model.tokens(24)
    runnable = folder if dtype == "f16" else rounding_copy(folder)
    assert divergence(runnable, model.logits(ids), ids) < 0.005


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("layers.0.k.weight", np.nan, {}),
        ("embed.weight", -np.inf, {"quant": "int8"}),
        ("layers.0.k.weight", 7e4, {"dtype": "f16"}),
        ("layers.0.k.weight", 1e9, {"quant": "int4"}),
    ],
    ids=["nan", "infinity", "beyond-f16", "beyond-the-scales"],
)
def test_a_value_that_cannot_be_stored(handmade, refused, name, value, options):
    handmade.tensors[name][-1, -1] = value
    handmade.save()
    with refused():
        attnc.compile(handmade.spec, handmade.out, **options)
    assert not handmade.out.exists()


@pytest.mark.parametrize("name", ["logits", "input_ids", "present.0.key"])
def test_a_weight_may_have_the_name_of_an_input_or_output(tmp_path, name):
    model = Masked(tmp_path)
    model.spec.write_text(model.spec.read_text().replace("embed.weight", name))
    weights = {key.replace("embed.weight", name): value for key, value in model.weights.items()}
    save_file(weights, tmp_path / "checkpoint" / "model.safetensors")
    assert largest_error(model.driver(), model.reference, [text(5)], [[4], [1]]) < 1e-3
