"""MXFP4 experts in four bits. Only CUDA can run them, so their bytes are held against genai's."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime_genai.models.loaders.gptoss import GptOssMXFP4Loader

import attnc
from attnc.checkpoints.formats import mxfp4
from attnc.runtime.genai_session import GenaiSession
from tests.support import mixture
from tests.support.graphs import nodes_of
from tests.support.kv import refusal

CUDA = {"provider": "cuda", "dtype": "bf16", "capacity": 32}
ARGUMENTS = "bias = true, transposed = true, interleaved = true, mxfp4 = true"
LAYOUT = {"bias": True, "transposed": True, "interleaved": True}
SIZES = {"width": 192, "hidden": 128}


def compiled(folder, tensors, **options):
    mixture.save(folder, tensors)
    spec = mixture.spec(folder, ARGUMENTS, **SIZES)
    return attnc.compile(spec, folder / "out", **CUDA | options).folder


@pytest.mark.parametrize("layout", ["mxfp4", "stacked"])
def test_the_bytes_are_those_that_genais_builder_packs(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("attnc.checkpoints.stacks.BLOCK_ELEMENTS", 7 * 128)
    weights = mixture.Mixture(**SIZES)
    for name, codes in weights.codes.items():  # a block's exponent is unique once it holds a 6
        codes[..., ::32] = 7
        scales = 2.0 ** (weights.exponents[name] - 127.0)
        weights.matrices[name] = np.float32(mixture.FP4[codes] * scales.repeat(32, axis=-1))
    folder = compiled(tmp_path, weights.tensors(layout, **LAYOUT))
    graph = onnx.load(folder / "model.onnx").graph
    [node] = (node for node in nodes_of(graph) if node.op_type == "QMoE")
    stored, published = {t.name: t for t in graph.initializer}, weights.tensors("mxfp4", **LAYOUT)
    for name, at in ("gate_up", 2), ("down", 5):
        blocks, scales = (published[f"experts.{name}_proj_{part}"] for part in ("blocks", "scales"))
        packed = GptOssMXFP4Loader("").pack_blocks_for_qmoe(torch.from_numpy(blocks)).numpy()
        for tensor, right in zip(node.input[at:], (packed, scales), strict=False):
            assert tuple(stored[tensor].dims) == right.shape
            assert stored[tensor].raw_data == right.tobytes()
        assert stored[node.input[at + 1]].data_type == onnx.TensorProto.FLOAT8E8M0
    for overall in node.input[15:17]:
        assert onnx.numpy_helper.to_array(stored[overall]).tolist() == [1] * mixture.COUNT


def test_blocks_of_small_codes_and_of_zeros_keep_their_values():
    random = np.random.default_rng(0)
    codes = random.integers(0, np.arange(1, 9)[:, None], (8, 64), np.uint8)
    codes |= random.integers(0, 2, codes.shape, np.uint8) << 3
    exponents = random.choice([0, 1, 100, 127, 250], (8, 2)).astype(np.uint8)
    values = mxfp4.decode(codes[:, ::2] | codes[:, 1::2] << 4, exponents)
    codes, exponents = mxfp4.encode(values)
    assert np.array_equal(mxfp4.decode(codes[:, ::2] | codes[:, 1::2] << 4, exponents), values)


def test_other_values_are_refused(tmp_path):
    tensors = mixture.Mixture(**SIZES).tensors("stacked", **LAYOUT)
    tensors["experts.down_proj"] = np.full_like(tensors["experts.down_proj"], 5)
    assert "holds other values" in refusal(compiled, tmp_path, tensors)


def test_the_cpu_refuses_the_folder_and_verify_checks_its_8_bit_twin(tmp_path):
    folder = compiled(tmp_path, mixture.Mixture(**SIZES).tensors("mxfp4", **LAYOUT), dtype="f16")
    for session in attnc.Driver, GenaiSession:
        assert "its QMoE has no MXFP4" in refusal(session, folder, provider="cpu")
    assert attnc.verify(tmp_path / "spec.kv", reference="numpy", **CUDA | {"dtype": "f16"}).passed


def test_they_stay_in_four_bits_beside_a_matrix_that_is_rounded_to_four(tmp_path):
    tensors = mixture.Mixture(**SIZES).tensors("mxfp4", **LAYOUT)
    mixture.save(tmp_path, tensors | {"before.weight": tensors["table"]})
    spec = mixture.spec(tmp_path, ARGUMENTS, **SIZES)
    linear = f'  let part = slice(linear(y, "before", {SIZES["hidden"]}), 0, 32)'
    spec.write_text(spec.read_text().replace("  let part = slice(y, 0, 32)", linear))
    options = CUDA | {"quant": "int4_small"}
    folder = attnc.compile(spec, tmp_path / "out", **options).folder
    nodes = nodes_of(onnx.load(folder / "model.onnx").graph)
    bits = {a.name: a.i for node in nodes for a in node.attribute if "bits" in a.name}
    assert bits == {"bits": 4, "expert_weight_bits": 4}
    promised = attnc.explain(spec, **options).data["weight_bytes"]
    assert (folder / "model.onnx.data").stat().st_size == promised
