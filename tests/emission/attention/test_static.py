"""The CUDA layouts and the ring with kept tokens, run on the CPU provider against NumPy."""

import json

import numpy as np
import pytest

import attnc
from attnc.lowering.pipeline import NAMES
from attnc.resources import SPECS
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai
from tests.support.masked import BLOCK, Masked, largest_error, text, write

CAPTURE = "needs = [graph_capture]"
# Ragged steps of one tile, of several, and of a few queries, with decoding between.
TURNS = [[131, 5], [1, 1], [7, 257], [1, 1], [198, 30], [1, 1], [105, 2], [1, 1], [2, 1], [1, 1]]
MASKS = [
    ("causal", ""),
    ("causal", "softcap = 2"),
    ("causal and window(64)", ""),
    ("causal and window(21)", "bias = alibi(4)"),
    ("window(8) and (causal or same_block(image))", ""),
    ("window(80) and causal or same_block(image)", ""),
    ("causal and (window(16) or same_block(image))", ""),
    ("causal or same_block(image)", ""),
    ("causal and chunked(50) and q % 3 != 0", ""),
    ("causal and window(8) or prefix(5)", ""),
    ("causal and (window(36) or first(4))", ""),
    ("first(3) and causal or window(9) and (causal or same_block(image))", ""),
]


def rows_with_blocks():
    """The blocks cross the edges of tiles, and two are longer than a tile."""
    rows = [text(470), text(470, seed=1)]
    for row, start, stop in [(0, 25, 80), (0, 150, 310), (0, 311, 330), (1, 60, 230)]:
        rows[row][start:stop] = [BLOCK] * (stop - start)
    return rows


@pytest.mark.parametrize(("mask", "fields"), MASKS)
@pytest.mark.parametrize("needs", ["", CAPTURE, "needs = [rewind]"])
def test_any_mask(tmp_path, mask, fields, needs):
    model = Masked(tmp_path, mask, fields, f"capacity = 512, {needs}")
    driver = model.driver(batch=2, provider="cuda")
    assert largest_error(driver, model.reference, rows_with_blocks(), TURNS) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        *({"without": [name]} for name in ("window_tiles", "unfolded_prefill", "product_decode")),
        {"without": list(NAMES)},
        {"io": "explicit", "logits": "all"},
        {"ort": "1.27"},
        {"ort": "1.25", "form": "external"},
    ],
    ids=lambda options: str(options)[:40],
)
@pytest.mark.parametrize("mask", ["causal", "window(64) and (causal or same_block(image))"])
def test_any_build(tmp_path, mask, options):
    model = Masked(tmp_path, mask, "", "capacity = 512")
    driver = model.driver(batch=2, provider="cuda", **options)
    assert largest_error(driver, model.reference, rows_with_blocks(), TURNS) < 1e-3


@pytest.mark.parametrize(
    "mask",
    [
        "window(1024) and (causal or same_block(image))",
        "window(1024) and causal or same_block(image)",
    ],
)
def test_a_real_window_with_real_images_across_the_tiles(tmp_path, mask):
    model, row = Masked(tmp_path, mask, "", "capacity = 4096"), text(3900)
    for start, length in [(400, 280), (900, 280), (1400, 1120), (3000, 280)]:
        row[start : start + length] = [BLOCK] * length
    expected, driver, done = model.reference(row), model.driver(provider="cuda", logits="all"), 0
    for count in (1300, 1, 2590, 1, 1):
        driver.step([row[done : done + count]])
        assert np.abs(driver.output("logits")[0] - expected[done : done + count]).max() < 1e-3
        done += count


@pytest.mark.parametrize("needs", ["", CAPTURE])
@pytest.mark.parametrize("mask", ["causal and window(16)", "causal and (window(12) or first(4))"])
def test_genai_may_enlarge_a_ring_for_chunks_but_not_rewind_into_it(tmp_path, mask, needs):
    model, row = Masked(tmp_path, mask, "", f"capacity = 256, {needs}", kv_heads=4), text(120)
    expected, og = model.reference(row), genai()
    session = GenaiSession(model.compile(provider="cuda"), provider="cpu", threads=1)
    params = og.GeneratorParams(session.model)
    params.set_search_options(max_length=256, chunk_size=21)
    generator = og.Generator(session.model, params)

    def agrees(start, stop):
        generator.append_tokens(np.array(row[start:stop], np.int32))
        return np.abs(generator.get_logits()[0, -1] - expected[stop - 1]).max() < 1e-3

    if needs:  # a captured graph could not refuse the rewind
        with pytest.raises(RuntimeError, match="leave_chunk_size_unset"):
            agrees(0, 30)
        return
    assert agrees(0, 30)
    assert generator.get_input("past_key_values.0.key").shape[2] == 35
    generator.rewind_to(17)
    with pytest.raises(RuntimeError, match="a_window_has_dropped_keys"):
        agrees(17, 100)
    generator = og.Generator(session.model, params)
    assert agrees(0, 100) and all(agrees(at, at + 1) for at in range(100, 120))


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("max_length", [3, 24, 128])
def test_kept_tokens_at_every_length(tmp_path, provider, max_length):
    model = Masked(tmp_path, "causal and (first(4) or window(28))", "", "capacity = 128")
    session = GenaiSession(model.compile(provider=provider), provider="cpu", max_length=max_length)
    assert largest_error(session, model.reference, [text(128)], [[1]] * max_length) < 1e-3


def test_kept_tokens_and_a_window_need_only_their_sum_of_slots(tmp_path):
    spec = tmp_path / "kept.kv"
    ready = (SPECS / "smollm2.kv").read_text()
    spec.write_text(ready.replace("mask = causal", "mask = causal and (first(4) or window(256))"))
    assert attnc.explain(spec).data["groups"][0]["slots"] == 260


@pytest.mark.parametrize("mask", [mask for mask, _ in MASKS if "first" in mask])
def test_kept_tokens_in_long_steps_on_the_cpu(tmp_path, mask):
    model = Masked(tmp_path, mask, "", "capacity = 512")
    assert largest_error(model.driver(batch=2), model.reference, rows_with_blocks(), TURNS) < 1e-3


def test_a_sparse_mask_gets_no_ring_from_its_kept_tokens(tmp_path):
    spec = write(tmp_path, "causal and ((q - k) % 4 == 0 or first(2))", "", "capacity = 512")
    assert attnc.explain(spec).data["groups"][0]["slots"] == 512


def test_the_longest_step_is_stated_and_enforced(tmp_path):
    spec = write(tmp_path, "causal", "", 'capacity = "64k"')
    folder = attnc.compile(
        spec, tmp_path / "out", no_weights=True, provider="cuda", dtype="f32", form="internal"
    ).folder
    limits = json.loads((folder / "attnc.json").read_text())["limits"]
    assert any("longest prompt in one step is 23,170 tokens" in limit for limit in limits)
    model = Masked(tmp_path, "causal", "", 'capacity = "64k"')
    with pytest.raises(attnc.AttncError, match="batch_x_step_x_length_is_beyond"):
        model.driver(provider="cuda", dtype="f32", form="internal").step([text(23171)])
