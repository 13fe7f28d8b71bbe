"""What a user is told of a wrong image encoder."""

from tests.support.kv import loaded, refusal, transcript
from tests.support.small_tower import statements


def see(body):
    return f"fn see(pixels, x, y) = {body}"


def eye(arguments):
    return f"let eye = image_encoder(3, 12, see, {arguments})"


CASES = [
    see('linear(pool_patches(pixels, 2) + pixels, "in", 32)'),
    see('[linear(pixels, "a", 32), pixels]'),
    see('[linear(pixels, "a", 32), linear(pixels, "b", 32)]'),
    see('matmul(pixels, weight("w", [32, 3, 2, 3]))'),
    see('matmul(pixels, weight("w", [32, 12]), weight("b", [12]))'),
    see('lookup(x, weight("t", [2, 5, 32]), 16)'),
    see("extent(pixels)"),
    "attention p { heads = 4, kv_heads = 2, head_dim = 8, mask = together(runs_of([3])) }",
    "attention p { heads = 4, kv_heads = 2, head_dim = 8, mask = true, scores = raw }",
    'attention p { heads = 4, head_dim = 8, mask = true, rope = with_axes(rotation([1]), ["z"]) }',
    "attention a { heads = 4, head_dim = 8, mask = k <= q, rope = axial(9) }",
    "attention a { heads = 4, head_dim = 8, mask = k <= q, rope = axial(9, apart = true) }",
    "fn block(x, layer) = pool_patches(x + attend(layer, x, x, x), 2)",
    "fn block(x, layer) = attend(a, x, x, x)",
    eye("inputs = whole_images(9, 2)"),
    eye("inputs = whole_images(6, 2)"),
    eye("inputs = whole_images(12, 3)"),
    eye("inputs = patch_grid(2, 3), marker = [4, 3, 5]"),
    eye("inputs = patch_grid(2, 2)"),
    eye("marker = [50]"),
]


def test_message(tmp_path, snapshot):
    snapshot(transcript((case, refusal(loaded, tmp_path, statements(case))) for case in CASES))
