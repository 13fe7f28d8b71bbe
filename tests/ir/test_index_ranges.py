"""Tables that are read at indices computed from token ids or positions."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import attnc
from attnc.commands.plan import plan
from attnc.frontend.load import load
from attnc.verification.numpy_model import NumpyModel
from tests.support.kv import completed, refusal, refusals, write
from tests.support.parity import assert_parity
from tests.support.placement import on_the_host

VOCAB = 5000  # f16 counts only to 2048
RANDOM = np.random.default_rng(0)
TENSORS = {
    name: RANDOM.normal(0, 0.3, shape).astype(np.float32)
    for name, shape in {"short": (70, 32), "places": (66, 32), "head.weight": (VOCAB, 32)}.items()
}
SPEC = """
    fn forward(tokens, layers) {
      let short = weight("short", [70, 32])
      let digits = lookup(tokens % 70, short) + 2 * lookup(tokens // 72, short)
      let first = lookup(tokens * (tokens < 70), short) * lookup(min(tokens, 69), short)
      let x = digits + first + lookup(positions(tokens) + 2, weight("places", [66, 32]))
      linear(x + 0 * attend(layers[0], x, x, x), "head", size(5000, small = 256))
    }
    model { weights = ".", decoder = forward, layers = [a], stop_tokens = [1] }
"""


def expected(ids):
    ids, short = np.array(ids), TENSORS["short"]
    x = short[ids % 70] + 2 * short[ids // 72] + TENSORS["places"][2 : 2 + len(ids)]
    x += short[np.where(ids < 70, ids, 0)] * short[np.minimum(ids, 69)]
    return x @ TENSORS["head.weight"].T


@pytest.fixture
def spec(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    return write(tmp_path, completed(SPEC))


def test_the_reference(spec):
    ids = [3, 69, 70, 2049, VOCAB - 1]
    reference = NumpyModel(load(spec, {}).model, lambda weight: TENSORS[weight.name])
    np.testing.assert_allclose(reference(ids), expected(ids), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 1e-4), ({"dtype": "f16"}, 0.02), ({"quant": "int8"}, 0.1)]
)
def test_the_graph_in_genai(spec, tmp_path, options, tolerance):
    folder = attnc.compile(spec, tmp_path / "out", **options).folder
    assert_parity(folder, expected, only=["prompt", "padded batch"], tolerance=tolerance)


def test_shrunk(spec):
    assert attnc.verify(spec, shrink=True).passed


def test_in_an_embedding_graph_on_the_host(tmp_path):
    text = """
        import std.gemma4
        fn embedded(tokens) = with_media(lookup(tokens % 20, weight("short", [20, 32])))
        model { decoder = forward, layers = [a], media = gemma4_media(32, image_token = 9) }
    """
    spec, options = write(tmp_path, completed(text)), {"provider": "cuda", "dtype": "f16"}
    assert plan(spec, **options).uses("host_embedding")
    verdict = attnc.verify(spec, shrink=True, capacity=64, **options)
    assert verdict.passed, str(verdict)


def test_every_node_has_a_cuda_kernel(spec):
    assert on_the_host(plan(spec, provider="cuda", dtype="bf16")) == set()


def test_a_table_of_positions_bounds_the_capacity(spec):
    assert plan(spec).capacity == 64
    assert "64 positions before row 66 of `places`" in refusal(plan, spec, capacity=65)


def test_mistakes(tmp_path, snapshot):
    indices = [
        "tokens % 21",
        "tokens % 20 - 1",
        "tokens % 20 / 2",
        "(tokens * 999999) % 20",
        "positions(tokens) - 1",
        "(tokens + positions(tokens)) % 20",
        'tokens % weight("n", [1])',
        "tokens",
    ]
    embedded = 'fn embedded(tokens) = lookup({}, weight("short", [20, 32]))'
    snapshot(refusals(tmp_path, map(embedded.format, indices)))
