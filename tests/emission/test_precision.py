"""f16 and bf16 graphs, under an evaluator that really rounds."""

import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import attnc
from attnc.resources import STDLIB
from tests.support.graphs import nodes_of
from tests.support.parity import assert_parity, errors, numpy_reference
from tests.support.rounding import rounding_copy
from tests.support.tiny import make, tiny

# The tiny models' logits reach about 8, and these are 8 of the type's steps at that size.
TOLERANCE = {"f16": 8 * 8 * 2**-10, "bf16": 8 * 8 * 2**-7}
TARGETS = [("cpu", "f16"), ("cuda", "f16"), ("cuda", "bf16")]
SCENARIOS = ["prompt", "decode past the window", "long second turn", "padded batch"]


def rounding(spec, out, provider="cuda", dtype="f16", capacity=64, **options):
    built = attnc.compile(spec, out, provider=provider, dtype=dtype, capacity=capacity, **options)
    return rounding_copy(built.folder), built._plan.model


def changed(name, folder, change):
    """A copy of a tiny checkpoint, with `change(name, tensor)` in each tensor's place."""
    file = shutil.copytree(tiny(name).folder, folder) / "model.safetensors"
    save_file({key: change(key, tensor) for key, tensor in load_file(file).items()}, file)
    return folder


def prompt_logits(folder, ids):
    return attnc.Driver(folder, provider="cpu", threads=1).step([ids])[0]


@pytest.mark.parametrize(("provider", "dtype"), TARGETS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "gemma4-e"])
def test_16_bit_graphs_match_transformers(tmp_path, name, provider, dtype):
    model = tiny(name)
    folder, _ = rounding(model.spec, tmp_path / "out", provider, dtype, without=["narrow_norms"])
    worst = max(errors(folder, model.logits, "driver", SCENARIOS).values())
    # Too small an error would mean that nothing was rounded.
    assert TOLERANCE[dtype] / 64 < worst < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "gemma4-e"])
def test_norms_without_casts_on_a_checkpoint_in_bf16(tmp_path, name, dtype):
    """As checkpoints are published. The norm weights of one in f32 would be rounded too."""

    def published(key, tensor):
        return tensor.astype(ml_dtypes.bfloat16).astype(np.float32)

    weights = changed(name, tmp_path / "bf16", published)
    folder, model = rounding(tiny(name).spec, tmp_path / "out", dtype=dtype, weights=weights)
    reference = numpy_reference(model, weights)
    assert_parity(folder, reference, "driver", TOLERANCE[dtype], only=SCENARIOS)


def test_a_residual_stream_beyond_f16_is_kept_in_f32(tmp_path):
    def enlarge(key, tensor):
        return tensor * 1e5 if "post_" in key and "layernorm" in key else tensor

    spec, ids = tiny("gemma3").spec, tiny("gemma3").tokens(12)
    weights = changed("gemma3", tmp_path / "large", enlarge)
    folder, model = rounding(spec, tmp_path / "out", weights=weights)
    expected = numpy_reference(model, weights)(ids)[-1]
    assert np.abs(prompt_logits(folder, ids) - expected).max() < TOLERANCE["f16"]

    # The same family without its regions overflows, so this checkpoint does test them.
    narrow = (STDLIB / "gemma.kv").read_text().replace("in_f32 {", "within [] {")
    (tmp_path / "narrow.kv").write_text(narrow)
    (tmp_path / "model.kv").write_text(spec.read_text().replace("std.gemma", "narrow"))
    folder, _ = rounding(tmp_path / "model.kv", tmp_path / "narrow", weights=weights)
    assert not np.abs(prompt_logits(folder, ids) - expected).max() < 1


def test_norms_take_values_near_900(tmp_path):
    def enlarge(key, tensor):  # each of these is followed by a norm
        normed = ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj")
        return tensor * 900 if key.split(".")[-2] in normed else tensor

    weights = changed("gemma4", tmp_path / "large", enlarge)
    folder, model = rounding(tiny("gemma4").spec, tmp_path / "out", weights=weights)
    reference = numpy_reference(model, weights)
    assert_parity(folder, reference, "driver", TOLERANCE["f16"], only=SCENARIOS[:2])

    # The evaluator does not round inside a node. The real f16 kernels must sum in f32 themselves.
    assert_parity(tmp_path / "out", reference, "driver", TOLERANCE["f16"], only=SCENARIOS[:2])

    # Without that rule, the types show that no square is in f16.
    rounding(tiny("gemma4").spec, tmp_path / "cast", weights=weights, without=["narrow_norms"])
    for file in (tmp_path / "cast").glob("*.onnx"):
        graph = onnx.shape_inference.infer_shapes(onnx.load(file)).graph
        types = {}
        for g in (graph, *(a.g for node in graph.node for a in node.attribute if a.HasField("g"))):
            types |= {v.name: v.type.tensor_type.elem_type for v in (*g.value_info, *g.input)}
            types |= {tensor.name: tensor.data_type for tensor in g.initializer}
        norms = [node for node in nodes_of(graph) if node.op_type.endswith("Normalization")]
        assert norms or file.stem == "embedding"
        assert {types[name] for node in norms for name in node.input} <= {onnx.TensorProto.FLOAT}


def test_an_image_encoder_whose_dense_layer_passes_f16(tmp_path):
    def enlarge(key, tensor):
        return tensor * 1e5 if "patch_dense" in key else tensor

    weights = changed("gemma4", tmp_path / "large", enlarge)
    folder, model = rounding(tiny("gemma4").spec, tmp_path / "out", weights=weights)
    reference = numpy_reference(model, weights)
    assert_parity(folder, reference, "driver", TOLERANCE["f16"], only=["adjacent images", "audio"])


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_positions_near_100_000(tmp_path, dtype):
    # RoPE is relative and every layer has a window, so the last tokens alone give the same logits.
    small = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = make("mistral", tmp_path / "long", max_position_embeddings=131072, **small)
    folder, _ = rounding(model.spec, tmp_path / "out", dtype=dtype, capacity="128k")
    driver, ids = attnc.Driver(folder, provider="cpu", threads=1), model.tokens(100_004)
    for start in range(0, 100_000, 250):
        driver.step([ids[start : start + 250]])
    found = [driver.step([[token]])[0] for token in ids[-4:]]
    assert np.abs(found - model.logits(ids[-40:])[-4:]).max() < TOLERANCE[dtype]


def test_bf16_on_the_cpu(handmade, refused):
    with refused():
        attnc.compile(handmade.spec, handmade.out, dtype="bf16")
