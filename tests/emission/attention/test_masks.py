"""Any mask or bias, in each form, against the NumPy evaluation of the same expression."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import attnc
from attnc import AttncError
from tests.support import masked
from tests.support.masked import BLOCK, Masked, largest_error, text

ROWS = [
    [*text(4), *[BLOCK] * 9, 11, *[BLOCK] * 2, *text(24, seed=1)],
    [*text(9, seed=2), *[BLOCK] * 3, *text(28, seed=3)],
]
TURNS = [[17, 4], [1, 1], [2, 13], [1, 1], [9, 3], [1, 1], [1, 1]]
ALWAYS_LEGAL = [{"form": "internal"}, {"form": "external"}, {"provider": "cuda"}, {"ort": "1.25"}]


@settings(max_examples=20)
@given(masked.cacheable, st.none() | masked.biases)
@example("not (k > q)", None)
@example("k == 0", None)
@example("k < 0", "alibi(4)")
@example("causal and q - k < 3 + head", None)
@example("causal and (k - q) // 3 % 2 == 0", "(k - q) % 3")
@example("same_block(image)", "select(same_block(image), 1, 0.5)")
def test_random_masks_in_every_form(tmp_path, mask, bias):
    model = Masked(tmp_path, mask, f"bias = {bias or 'none'}")
    for options in [*ALWAYS_LEGAL, {"form": "maskless"}, {"form": "gqa"}]:
        try:
            driver = model.driver(batch=2, **options)
        except AttncError as refusal:
            assert options not in ALWAYS_LEGAL and "cannot take the" in str(refusal)
            continue
        limits = attnc.explain(model.spec, **options).data["limits"]
        turns = TURNS[:2] if "later step of several" in str(limits) else TURNS
        assert largest_error(driver, model.reference, ROWS, turns) < 1e-3, options


def test_gqa_keeps_a_short_cache_under_a_bias(tmp_path):
    model = Masked(tmp_path, "causal and chunked(4)", "bias = alibi(4)")
    driver = model.driver(batch=2, form="gqa")
    assert largest_error(driver, model.reference, ROWS, TURNS) < 1e-3
    assert {cache.shape()[2] for cache in driver.caches.values()} == {20}


@pytest.mark.parametrize("bias", ["none", "alibi(4)"])
@pytest.mark.parametrize("options", [*ALWAYS_LEGAL, {"ort": "1.23"}], ids=str)
def test_a_query_that_sees_no_key_gets_zeros(tmp_path, options, bias):
    model = Masked(tmp_path, "causal and q % 2 == 0", f"bias = {bias}")
    driver, tokens = model.driver(logits="all", **options), text(6)
    driver.step([tokens[:5]])
    prefill = driver.output("logits")[0]
    logits = np.concatenate([prefill, driver.step([tokens[5:]])])
    untouched = model.weights["embed.weight"][tokens] @ model.weights["head.weight"].T
    np.testing.assert_allclose(logits[1::2], untouched[1::2], atol=1e-5)
    assert np.abs(logits[::2] - untouched[::2]).max() > 0.5
    assert all(np.isfinite(cache.numpy()).all() for cache in driver.caches.values())


def test_an_f16_bias_never_rounds_a_visible_key_away(tmp_path):
    model = Masked(tmp_path, "k == 0", "bias = (k - q) * 30000")
    driver = model.driver(dtype="f16")
    assert largest_error(driver, model.reference, [text(9)], [[8], [1]]) < 0.05


@pytest.mark.parametrize("form", ["internal", "external", "gqa"])
@pytest.mark.parametrize("bias", ["k / 3 + 3000", "k / 3 - 100 * q"])
def test_a_16_bit_bias_keeps_its_differences_however_large_it_is(tmp_path, bias, form):
    model = Masked(tmp_path, "causal", f"bias = {bias}")
    driver = model.driver(dtype="f16", form=form)
    assert largest_error(driver, model.reference, [text(50)], [[49], [1]]) < 0.05
