"""The integer product in the real runtime, against NumPy's product of the same weights."""

import numpy as np
import onnxruntime
import pytest

from attnc.checkpoints.integer_rows import integer_rows, row_scales
from attnc.checkpoints.quantise import quantise
from attnc.emission.graph import Builder
from attnc.emission.onnx_model import to_bytes
from attnc.emission.ops import integer_product as emitter
from attnc.emission.ops.integer_product import converted_product, integer_product
from attnc.frontend.load import load
from attnc.lowering.storage import Blob, Quantised
from attnc.resources import SPECS

ROWS = 40


@pytest.fixture(scope="module")
def target():
    return load(SPECS / "smollm2.kv", {"ort": "1.23"}).target


def operands(columns):
    """Tokens of very different sizes, one of them zero, and a row of zero weights."""
    random = np.random.default_rng(0)
    x = random.normal(size=(5, columns)) * [[1], [1e4], [1e-4], [0], [1]]
    weights = random.normal(0.3, 1, (ROWS, columns)) * random.uniform(0.01, 1, (ROWS, 1))
    weights[3] = 0
    return x.astype("f"), weights.astype("f")


def ran(target, x, build):
    b = Builder("product")
    b.output(build(b, b.input("x", "f32", ("tokens", x.shape[1]))), "result", "f32", (None, ROWS))
    for node in b.graph.nodes[:]:
        if node.op == "MatMulIntegerToFloat":
            b.output(b("Reshape", node.inputs[1], [-1]), "weights", "int8", (None,))
    return onnxruntime.InferenceSession(to_bytes(b.finish(), target, {})).run(None, {"x": x})


def assert_close(found, x, weights):
    """Rounding a row to ±63 costs about 1% of a product's usual size."""
    usual = np.outer(np.linalg.norm(x, axis=1), np.sqrt(np.mean(weights**2, axis=1)))
    assert (np.abs(found - x.astype(float) @ weights.T) <= 0.08 * usual).all()


@pytest.mark.parametrize("columns", [48, 256])
def test_stored_rows(target, columns):
    x, weights = operands(columns)
    codes, scales = integer_rows(weights, 64)

    def build(b, given):
        stored = b.const(codes.T.tolist(), "int8"), b.const(scales.tolist(), "f32")
        return integer_product(b, given, columns, 64, *stored)

    assert_close(ran(target, x, build)[0], x, weights)
    assert np.abs(codes).max() == 63


@pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "zero points"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("columns", "block"), [(96, 32), (48, 16), (256, 128), (140, 128)])
@pytest.mark.parametrize("slab", [8, 256])
def test_rows_made_from_blocks(target, monkeypatch, slab, columns, block, bits, symmetric):
    monkeypatch.setattr(emitter, "_WIDE", 0)
    monkeypatch.setattr(emitter, "_SLAB", slab)
    x, weights = operands(columns)
    packed = quantise(weights, bits, block, np.dtype("f2"), None, symmetric=symmetric)
    blocks = packed.scales.shape[1]
    blobs = (
        Blob("codes", "u8", (ROWS, blocks, block * bits // 8)),
        Blob("scales", "f16", (ROWS, blocks)),
        None if symmetric else Blob("zeros", "u8", packed.zeros.shape),
    )
    matrix = Quantised(
        *blobs, (), columns, bits, block, None, None, row_scales=Blob("sizes", "f32", (ROWS,))
    )
    arrays = packed._asdict() | {"sizes": row_scales(packed, bits, matrix.run)}

    def build(b, given):
        def stored(blob):
            return b.const(arrays[blob.name].reshape(blob.shape).tolist(), blob.element)

        return converted_product(b, given, matrix, stored)

    def numbers(array):
        parted = np.stack([array & 15, array >> 4], -1) if bits == 4 else array
        return parted.reshape(ROWS, -1).astype(float)

    levels = (
        numbers(packed.codes).reshape(ROWS, blocks, -1) - numbers(packed.zeros)[:, :blocks, None]
    )
    rounded = (levels * packed.scales[..., None]).reshape(ROWS, -1)[:, :columns]
    found, made = ran(target, x, build)
    assert_close(found, x, rounded)
    # Beyond 63, a processor without VNNI would saturate. Short of it, precision would be lost.
    peaks = np.abs(made).reshape(max(ROWS // slab, 1), -1, min(slab, ROWS)).max(1)
    assert set(np.delete(peaks, 3)) == {63}
