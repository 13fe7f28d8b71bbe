"""Sinks in every form and kernel, against the NumPy reference."""

import numpy as np
import pytest

import attnc
from attnc.frontend.load import load
from attnc.verification.numpy_model import attention
from tests.support.masked import Masked, largest_error, text, write

SINKS = ', sinks = weight("sinks", [4])'
TURNS = [[5, 2], [1, 1], [150, 40], [1, 1], [9, 33], [1, 1], [130, 1], [1, 1]]


def with_sinks(folder, *arguments, **group):
    return Masked(folder, *arguments, cache="capacity = 384", sinks=SINKS, **group)


def test_the_reference_is_a_softmax_with_one_more_logit(tmp_path):
    group = load(write(tmp_path), {}).model.groups[0]
    query, key = np.zeros((4, 3, 16)), np.zeros((2, 3, 16))
    result = attention(group, [10] * 3, query, key, np.ones_like(key), np.log([1.0, 2, 3, 4]))
    assert result[:, :, 0] == pytest.approx(
        np.array([[n / (n + s) for n in (1, 2, 3)] for s in (1, 2, 3, 4)])
    )


@pytest.mark.parametrize(
    ("mask", "fields", "options"),
    [
        ("causal", "", {}),
        ("causal", "", {"form": "internal"}),
        ("causal", "", {"form": "maskless"}),
        ("causal", "", {"form": "gqa"}),
        ("causal", "", {"ort": "1.23"}),
        ("causal", "", {"without": ["plain_decode"]}),
        ("causal", "", {"provider": "cuda"}),
        ("causal", "softcap = 2", {}),
        ("causal and window(24)", "", {}),
        ("causal and window(24)", "", {"provider": "cuda"}),
        ("causal and window(24) and k < q", "bias = alibi(4)", {}),
        ("causal and (window(24) or first(3))", "", {}),
    ],
    ids=str,
)
def test_every_form(tmp_path, mask, fields, options):
    model = with_sinks(tmp_path, mask, fields)
    rows = [text(310), text(310, seed=1)]
    assert largest_error(model.driver(batch=2, **options), model.reference, rows, TURNS) < 1e-3


def test_a_16_bit_bias_is_not_centred_away_from_the_sink(tmp_path):
    model = with_sinks(tmp_path, "causal", "bias = alibi(4) - 3")
    driver = model.driver(provider="cuda", dtype="f16")
    assert largest_error(driver, model.reference, [text(40)], [[39], [1]]) < 0.1


def test_sinks_of_another_shape_are_refused(tmp_path):
    with pytest.raises(attnc.AttncError, match=r"has the shape \[2\], but needs \[4\]"):
        attnc.explain(write(tmp_path, sinks=', sinks = weight("sinks", [2])'))
