"""The NumPy reference itself, against grids written out in full and against transformers."""

import numpy as np
import pytest

from attnc.frontend.load import load
from attnc.verification import numpy_masks, numpy_model
from attnc.verification.image_rules import visibility
from tests.support import kv
from tests.support.parity import numpy_reference
from tests.support.tiny import tiny


def group(tmp_path, fields):
    text = f"import std.masks\nattention a {{ heads = 4, head_dim = 8, {fields} }}"
    return kv.loaded(tmp_path, text).model.groups[0]


def drawn(grid):
    return " ".join("".join(".x"[int(cell)] for cell in row) for row in grid)


@pytest.mark.parametrize(
    ("mask", "head", "picture"),
    [
        ("causal and window(2)", 0, "x.... xx... .xx.. ..xx. ...xx"),
        ("causal or same_block(runs_of([7, 8]))", 0, "xx... xx... xxx.. xxxxx xxxxx"),
        ("causal or prefix(3)", 0, "xxx.. xxx.. xxx.. xxxx. xxxxx"),
        ("causal and (k - q) // 2 % 2 == 0", 0, "x.... .x... ..x.. x..x. xx..x"),
        ("causal and q - k <= [0, 1, 2, 3][head]", 1, "x.... xx... .xx.. ..xx. ...xx"),
    ],
)
def test_masks(mask, head, picture, tmp_path):
    seen = numpy_masks.visible(group(tmp_path, f"mask = {mask}").mask, [7, 8, 1, 7, 7], 4)
    assert drawn(seen[head]) == picture


def test_a_bias(tmp_path):
    term = group(tmp_path, "mask = causal, bias = select(k == 0, 0.5, head * (k - q) / 4)").bias
    assert numpy_masks.bias(term, [1, 1, 1], 4)[2, 2].tolist() == [0.5, -0.5, 0]


def test_a_query_that_sees_no_key_gives_zeros(tmp_path):
    blind_at_first = group(tmp_path, "mask = k < q")
    ones = np.ones((4, 3, 8))
    output = numpy_model.attention(blind_at_first, [1, 2, 3], ones, ones, ones)
    assert output[0, :, 0].tolist() == [0, 1, 1]


@pytest.mark.parametrize("name", ["gemma2", "gemma4-e", "gpt2"])
def test_programs_match_transformers(name):
    model, ids = tiny(name), tiny(name).tokens(300)
    reference, want = numpy_reference(load(model.spec, {}).model, model.folder), model.logits(ids)
    np.testing.assert_allclose(reference(ids), want, atol=1e-3, rtol=0)
    np.testing.assert_allclose(reference(ids[:20], None, [3, 19]), want[[3, 19]], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("rule", "windowed", "whole"),
    [
        ("causal", "x... xx.. .xx. ..xx", "x... xx.. xxx. xxxx"),
        ("within_window", "x... xxxx .xxx ..xx", "x... xx.. xxx. xxxx"),
        ("within_window_and_global", "x... xxxx .xxx ..xx", "x... xxxx xxxx xxxx"),
        ("everywhere", "x... xxxx .xxx .xxx", "x... xxxx xxxx xxxx"),
    ],
)
def test_image_rules(rule, windowed, whole):
    assert [*map(drawn, visibility(rule, [1, 7, 7, 7], [7], 2))] == [windowed, whole]
