"""Rows that see no key, scores as an output and large masks, on each real release."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import attnc
from attnc.options import SCORES
from attnc.runtime.probing import oracle
from tests.releases import jobs
from tests.releases.installed import NEWEST, PINS, needs_releases, on_cpu
from tests.support.masked import Masked, text

pytestmark = needs_releases

SPEC = """\
kv 1
attention a {{ heads = 4, kv_heads = 2, head_dim = 8, mask = k <= q and q % 3 != 1, {fields} }}
fn block(x, layer) = x + attend(layer, x, linear(x, "k", 16), linear(x, "v", 16))
fn embed(tokens) = lookup(tokens, weight("embed.weight", [50, 32]))
fn forward(tokens, layers) = linear(fold(layers, embed(tokens), block), "embed", 50)
model {{ weights = ".", decoder = forward, layers = [a, a] }}
cache {{ capacity = 32 }}
target cpu {{ ort = "{pin}" }}
"""
BIAS = "bias = (k - q) / 4"
_random = np.random.default_rng(0)
WEIGHTS = {
    f"{name}.weight": _random.normal(0, spread, (rows, 32)).astype(np.float32)
    for name, rows, spread in (("embed", 50, 1.0), ("k", 16, 0.3), ("v", 16, 0.2))
}
TEXT = _random.integers(50, size=(2, 16)).tolist()


def reference(ids, biased, softcap=None):
    """The logits, and the last layer's scores at each stage."""
    x = WEIGHTS["embed.weight"][ids].astype(np.float64)
    q, k = np.arange(len(ids))[:, None], np.arange(len(ids))
    mask = np.where((k <= q) & (q % 3 != 1), (k - q) / 4 * biased, -np.inf)
    for _ in range(2):
        parts = x, x @ WEIGHTS["k.weight"].T, x @ WEIGHTS["v.weight"].T
        heads = [part.reshape(1, len(ids), -1, 8).swapaxes(1, 2) for part in parts]
        attended = oracle.attend(*heads, mask, attributes={"softcap": softcap})
        x = x + attended.result[0].swapaxes(0, 1).reshape(len(ids), 32)
    return x @ WEIGHTS["embed.weight"].T, dict(zip(SCORES, attended.scores, strict=True))


def build(folder, pin, form, fields):
    save_file(WEIGHTS, folder / "model.safetensors")
    (folder / "m.kv").write_text(SPEC.format(pin=pin, fields=fields))
    return attnc.compile(folder / "m.kv", folder / "out", form=form, logits="all").folder


PINS_AND_FORMS = [(pin, "internal") for pin in PINS] + [(pin, "external") for pin in PINS[2:]]


@pytest.mark.parametrize("biased", [False, True], ids=["mask", "bias"])
@pytest.mark.parametrize("pin, form", PINS_AND_FORMS)
def test_a_query_that_sees_no_key_gives_zeros(pin, form, biased, tmp_path):
    folder = build(tmp_path, pin, form, BIAS if biased else "")
    turns = np.array([[6, 2], [1, 1], [1, 1], [1, 1], [3, 5]])
    spans = [list(zip(e - n, e, strict=True)) for n, e in zip(turns, turns.cumsum(0), strict=True)]
    steps = [[TEXT[row][a:b] for row, (a, b) in enumerate(step)] for step in spans]
    right = [reference(row, biased)[0] for row in TEXT]
    for release in dict.fromkeys([pin, NEWEST]):
        results, finite = on_cpu(release)(jobs.steps, folder, steps, ["logits"])
        assert finite
        for result, step in zip(results, spans, strict=True):
            for row, (a, b) in enumerate(step):
                np.testing.assert_allclose(
                    result["logits"][row, : b - a], right[row][a:b], atol=1e-3
                )


@pytest.mark.parametrize("stage", SCORES)
@pytest.mark.parametrize("pin, form", PINS_AND_FORMS)
def test_scores_are_those_of_the_stage_asked_for(pin, form, stage, tmp_path):
    folder = build(tmp_path, pin, form, f"{BIAS}, softcap = 2, scores = {stage}")
    spans = [(0, 5), (5, 6), (6, 9)]
    steps = [[TEXT[0][a:b]] for a, b in spans]
    logits, scores = reference(TEXT[0], True, softcap=2.0)
    for release in dict.fromkeys([pin, NEWEST]):
        results, _ = on_cpu(release)(jobs.steps, folder, steps, ["scores.1"])
        for result, (a, b) in zip(results, spans, strict=True):
            got, want = result["scores.1"][..., :b], scores[stage][:, :, a:b, :b]
            np.testing.assert_allclose(got, want, atol=1e-3)
            np.testing.assert_allclose(result["last"][0], logits[b - 1], atol=1e-3)


@pytest.mark.parametrize("pin", PINS)
def test_min_and_max_of_positions_beyond_32_bits(pin, tmp_path):
    large = "k * 1000000000"
    model = Masked(tmp_path, f"causal and (k == q or max({large}, 5) > 5 and min({large}, 9) == 9)")
    tokens = text(12)
    [result], _ = on_cpu(pin)(jobs.steps, model.compile(ort=pin), [[tokens]], ["logits"])
    np.testing.assert_allclose(result["last"][0], model.reference(tokens)[-1], atol=1e-3)
