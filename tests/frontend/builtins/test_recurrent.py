from tests.support.kv import refusals

MISTAKES = [
    'convolve(layer, x, "conv", 1)',
    'convolve(0, x, "conv", 3)',
    "recur(layer, x, x, recur(layer, x, x, x, slice(x, 0, 4)), slice(x, 0, 4))",
    "recur(layer, x, x, x, slice(x, 0, 5))",
    "recur(layer, x, x, x, slice(x, 0, 4), key_heads = 3)",
    "recur(layer, slice(x, 0, 16), x, x, slice(x, 0, 4))",
    "recur(layer, x, x, x, slice(x, 0, 4), rate = x)",
    "attend(layer, x, x, latent = x)",
    "attend(layer, x, x, x, value_dim = 9)",
    "attend(layer, x, x, x, value_dim = 4)",
    'head_linear(x, weight("w", [30, 8]), 4)',
    'head_linear(x, weight("w", [32, 8]), 4, start = 6, rows = 4)',
    'head_linear(x, weight("w", [32, 8]), 4, rows = 4, transposed = true)',
]
ROTATED = """
attention a { heads = 4, head_dim = 8, rope = rotation([1]), mask = k <= q }
fn block(x, layer) = attend(layer, x, latent = x)
"""


def test_messages(tmp_path, snapshot):
    cases = [f"fn block(x, layer) = attend(layer, x, x, x) + {call}" for call in MISTAKES]
    snapshot(refusals(tmp_path, [*cases, ROTATED]))
