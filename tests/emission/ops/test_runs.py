"""The small tensor operations: the graph and the NumPy reference, each against plain NumPy."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import attnc
from attnc.commands.plan import plan
from attnc.frontend.load import load
from attnc.verification.numpy_model import NumpyModel
from tests.support.kv import completed, refusals, write
from tests.support.placement import on_the_host

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(300, 12)).astype(np.float16).astype(np.float32)
TABLE[3] = 1  # a row of ties
W, GRID = RANDOM.normal(size=3).astype(np.float32), RANDOM.normal(size=(3, 4)).astype(np.float32)
ROWS = [[5, 3, 9, 14, 2, 40], [7, 8, 3, 11]]


def heads(x):
    return x.reshape(len(x), 3, 4)


def places(x):
    return np.arange(len(x))[:, None]


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def best_two(x):
    return [[i in sorted(range(4), key=lambda j: -run[j])[:2] for i in range(4)] for run in x]


def turned(x, first, second):
    cos, sin, result = np.cos(places(x) * 0.7), np.sin(places(x) * 0.7), heads(x).copy()
    a, b = heads(x)[..., first], heads(x)[..., second]
    result[..., first], result[..., second] = a * cos - b * sin, a * sin + b * cos
    return result


CASES = {
    "slice(x, 1, 2, per = 4)": lambda x: heads(x)[..., 1:3],
    "concat([slice(x, 0, 3), x], heads = 3)": lambda x: np.dstack([x[:, :3, None], heads(x)]),
    "spread(slice(x, 0, 2), 3)": lambda x: np.tile(x[:, :2], 3),
    "spread(slice(x, 0, 2), 3, per = 1)": lambda x: x[:, [0, 0, 0, 1, 1, 1]],
    "spread(slice(x, 0, 4), 2, per = 2)": lambda x: x[:, [0, 1, 0, 1, 2, 3, 2, 3]],
    "sum(x, per = 4) - sum(x)": lambda x: heads(x).sum(-1) - x.sum(-1, keepdims=True),
    "mean(x, per = 4) - mean(x) + mean(w)": lambda x: (
        heads(x).mean(-1) - x.mean(-1, keepdims=True) + W.mean()
    ),
    # The sum is beyond f16, and the mean is not.
    "mean(abs(x) * 1e4) / 1e4": lambda x: abs(x).mean(-1),
    "max(x, per = 4) + min(x) + max(grid, per = 4)": lambda x: (
        heads(x).max(-1) + x.min(-1, keepdims=True) + GRID.max(-1)
    ),
    "slice(x, 0, 3) * (1 + w) + w * w / 2 - max(w, 0) + 1 * w": lambda x: (
        x[:, :3] * (1 + W) + W * W / 2 + np.minimum(W, 0)
    ),
    "x // 0.5 + x % 0.5 + (x == 1) + 2 * (x != 1)": lambda x: x // 0.5 + x % 0.5 + 2 - (x == 1),
    "softmax(x, per = 4)": lambda x: np.exp(heads(x)) / np.exp(heads(x)).sum(-1, keepdims=True),
    "top_k(x, 2, per = 4)": lambda x: np.array([best_two(row) for row in heads(x)]),
    "exp(x) + log(abs(x) + 1) + sqrt(abs(x))": lambda x: (
        np.exp(x) + np.log1p(abs(x)) + abs(x) ** 0.5
    ),
    "softplus(x * 100) / 100 + floor(x)": lambda x: np.log1p(np.exp(x * 100)) / 100 + np.floor(x),
    "clamp(x, -0.5, 1) + clamp(x, high = 0) + max(1, x) + min(x, -x)": lambda x: (
        x.clip(-0.5, 1) + np.minimum(x, 0) + np.maximum(x, 1) - abs(x)
    ),
    "(x < 1) + 2 * (x <= 1) + 4 * (x > grid) + 8 * (1 >= x)": lambda x: (
        (x < 1) + 10 * (x <= 1) + 4 * (x > GRID.ravel())
    ),
    "slice(x, 0, 3) * -exp(w) + (1 + sigmoid(-w))": lambda x: (
        1 + 1 / (1 + np.exp(W)) - x[:, :3] * np.exp(W)
    ),
    "x * spread(w, 4, per = 1) + slice(w, 1, 1)": lambda x: heads(x) * W[:, None] + W[1],
    "layer_norm(x, per = 4) * grid": lambda x: standardised(heads(x)) * GRID,
    'layer_norm(x, "norm", per = 3, offset = 1)': lambda x: (
        standardised(x.reshape(-1, 4, 3)) * (1 + W) + 2 * W
    ),
    # In 16 bits the odd numbers would be lost.
    "slice(x, 0, 2) * (floor(position(x) + 3e4) - 3e4)": lambda x: x[:, :2] * places(x),
    "rotate(x, rotation([0.7]), per = 4)": lambda x: turned(x, 0, 1),
    "rotate(x, fn(n) = rotation([0.7] + repeat(0, n // 2 - 1)), per = 4)": lambda x: turned(
        x, 0, 2
    ),
    "rotate(x, rotation([0, 0.7], interleaved = true), per = 4)": lambda x: turned(x, 2, 3),
}


def expected(row):
    x = TABLE[row].astype(np.float64)
    return np.hstack([np.reshape(case(x), (len(x), -1)) for case in CASES.values()])


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Its logits are the cases' results side by side. Attention changes nothing."""
    folder = tmp_path_factory.mktemp("runs")
    tensors = {"table": TABLE, "w": W, "grid": GRID, "norm.weight": W, "norm.bias": 2 * W}
    save_file(tensors, folder / "model.safetensors")
    text = f"""
        fn forward(tokens, layers) {{
          let x = lookup(tokens, weight("table", [300, 12]))
          let wide = concat([x, x, slice(x, 0, 8)])
          let x = x + 0 * slice(attend(layers[0], wide, wide, wide), 0, 12)
          let w = weight("w", [3])
          let grid = weight("grid", [3, 4])
          concat([{", ".join(CASES)}])
        }}
        model {{ weights = ".", decoder = forward, layers = [a], stop_tokens = [1] }}
    """
    return write(folder, completed(text)), tensors


def test_the_reference(spec):
    path, tensors = spec
    reference = NumpyModel(load(path, {}).model, lambda weight: tensors[weight.name])
    np.testing.assert_allclose(reference(ROWS[0]), expected(ROWS[0]), atol=1e-6)
    np.testing.assert_allclose(reference(ROWS[0], at=[4]), expected(ROWS[0])[[4]], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-4), ({"dtype": "f16"}, 0.03), ({"provider": "cuda", "without": ["last_query"]}, 1e-4)],
)
def test_the_graph(spec, tmp_path, options, tolerance):
    folder = attnc.compile(spec[0], tmp_path / "out", capacity=16, **options).folder
    driver = attnc.Driver(folder, batch=2, provider="cpu", threads=1)
    for steps in ([(0, 5), (0, 2)], [(5, 6), (2, 3)]):
        got = driver.step([row[first:end] for row, (first, end) in zip(ROWS, steps, strict=True)])
        want = [expected(row)[end - 1] for row, (_, end) in zip(ROWS, steps, strict=True)]
        np.testing.assert_allclose(got, want, atol=tolerance)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_every_node_has_a_cuda_kernel(spec, dtype):
    assert on_the_host(plan(spec[0], provider="cuda", dtype=dtype)) == set()


def test_a_rotation_bounds_the_capacity(tmp_path):
    block = "fn block(x, layer) = attend(layer, rotate(x, rotation([1], limit = 40)), x, x)"
    assert plan(write(tmp_path, completed(block))).capacity == 40


def test_mistakes(tmp_path, snapshot):
    mistakes = [
        "slice(x, 3, 2, per = 4)",
        "sum(x, per = 5)",
        "max(x, none)",
        "max(x, 1, per = 4)",
        "min(3)",
        'x + (weight("a", [2]) + weight("b", [3]))',
        "concat([])",
        "concat([x, slice(x, 0, 6)], heads = 4)",
        "concat([x, 1])",
        "spread(x, 2 ** 30)",
        "top_k(x, 9, per = 8)",
        "clamp(x, 2, 1)",
        "position(3)",
        "rotate(x, rotation([1, 2, 3]), per = 4)",
        "rotate(x, 1e4)",
        "layer_norm(x, offset = 1)",
        'exp(weight("w", [32]))',
        "x * exp(1000)",
    ]
    block = 'fn block(x, layer) = attend(layer, x, x, x) + linear({}, "p", 32)'
    snapshot(refusals(tmp_path, map(block.format, mistakes)))
