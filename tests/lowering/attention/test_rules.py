"""No optimisation may cost correctness: parity with each one on, off, and alone."""

import functools

import pytest

import attnc
from attnc.backends.cpu import CPU
from attnc.lowering.attention.rules.prefill import TILE
from attnc.lowering.pipeline import NAMES
from attnc.runtime.genai_session import GenaiSession
from tests.support.masked import BLOCK, Masked, largest_error, text
from tests.support.parity import assert_parity
from tests.support.tiny import tiny

CAPACITY = 512
# Long first and later steps, ragged, with tiles that overlap, up to a nearly full buffer.
TURNS = [
    [TILE + 3, 5],
    [1, 1],
    [7, 2 * TILE + 1],
    [1, 1],
    [TILE + 70, 30],
    [1, 1],
    [105, 2],
    [1, 1],
]
SOLO_TURNS = [[3], [1], [TILE], [1], [2 * TILE + 21], [1], [2], [1], [50], [1]]
ON_THE_CPU = [name for name in NAMES if name in (*CPU.rules, "ring") and name != "window_tiles"]
SWITCHES = [
    [],
    *([name] for name in ON_THE_CPU),
    *([other for other in NAMES if other != name] for name in ("ring", "query_tiles")),
    list(NAMES),
]


@functools.cache
def reference(name, *tokens):
    return tiny(name).logits(tokens)


@pytest.mark.parametrize("without", SWITCHES, ids=lambda names: "-".join(names)[:40] or "none")
@pytest.mark.parametrize("name", ["llama", "gemma4-e"])
def test_parity_with_transformers(tmp_path, name, without):
    model = tiny(name)
    folder = attnc.compile(model.spec, tmp_path, capacity=CAPACITY, without=without).folder
    rows = [model.tokens(470, seed) for seed in (0, 1)]

    def expected(row):
        return reference(name, *row)

    assert largest_error(GenaiSession(folder, threads=1), expected, rows[:1], SOLO_TURNS) < 1e-3
    assert largest_error(attnc.Driver(folder, batch=2, threads=1), expected, rows, TURNS) < 1e-3


@pytest.mark.parametrize("without", [[], ["ring"], ["folded_heads"], ["unmasked_decode"]], ids=str)
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_the_cuda_layout_has_the_same_numbers(tmp_path, without, kv_heads):
    """With a KV head for each query head, a ring's unmasked decode is planned in f32 too."""
    model = Masked(tmp_path, "window(8) and (causal or same_block(image))", kv_heads=kv_heads)
    assert_parity(model.compile(provider="cuda", without=without), model.reference, "driver")


@pytest.mark.parametrize(
    ("mask", "fields"),
    [
        ("window(8) and (causal or same_block(image))", ""),
        ("window(8) and causal or same_block(image)", ""),
        ("causal or same_block(image)", "bias = alibi(4)"),
        ("causal and (window(8) or first(2))", "softcap = 2"),
        ("causal and chunked(50) and q % 3 != 0", ""),
        ("causal and window(8) or prefix(5)", ""),
    ],
)
@pytest.mark.parametrize("options", [{}, {"ort": "1.25", "logits": "all"}], ids=str)
def test_tiles_under_any_mask(tmp_path, mask, fields, options):
    """The blocks cross the edges of tiles, and one is longer than a tile."""
    model = Masked(tmp_path, mask, fields, f"capacity = {CAPACITY}")
    rows = [text(470), text(470, seed=1)]
    for row, start, stop in [(0, 50, 80), (0, 150, 310), (0, 311, 330), (1, 60, 230)]:
        rows[row][start:stop] = [BLOCK] * (stop - start)
    driver = model.driver(batch=2, **options)
    assert largest_error(driver, model.reference, rows, TURNS) < 1e-3


@pytest.mark.parametrize("max_length", [96, 99])
@pytest.mark.parametrize(
    ("mask", "without"),
    [
        ("causal", []),
        ("causal and window(48)", []),
        ("causal and window(43)", []),
        ("causal and window(21)", ["ring"]),
        ("causal and window(21)", ["ring", "plain_decode"]),
    ],
)
def test_sliced_decode_at_every_length(tmp_path, mask, without, max_length):
    model = Masked(tmp_path, mask, "", f"capacity = {CAPACITY}")
    folder = model.compile(without=without)
    driver = attnc.Driver(folder, batch=2, max_length=max_length)
    rows = [text(max_length), text(max_length, seed=1)]
    turns = [[6, 1], *[[1, 1]] * (max_length - 6)]
    assert largest_error(driver, model.reference, rows, turns) < 1e-3


@pytest.mark.parametrize("max_length", [256, 1024, 1000])
@pytest.mark.parametrize(
    ("mask", "fields", "group"),
    [
        ("causal", "", {}),
        ("causal and (q - k) % 3 != 2", "bias = alibi(4)", {}),
        ("causal and window(5120)", "", {}),
        ("causal", "softcap = 2", {"sinks": ', sinks = weight("sinks", [4])'}),
    ],
    ids=["plain", "biased", "ring", "sinks"],
)
def test_a_large_buffer_is_read_in_tiles_of_slots(tmp_path, mask, fields, group, max_length):
    """Tiles of 256 may or may not divide the buffer."""
    model = Masked(tmp_path, mask, fields, "capacity = 8192", head_dim=128, **group)
    folder = model.compile()
    assert b"key_tiles" in (folder / "model.onnx").read_bytes()
    driver = attnc.Driver(folder, batch=2, max_length=max_length)
    rows = [text(max_length), text(max_length, seed=1)]
    half = max_length // 2
    turns = [[half, 3], [1, 1], [half // 2, half - 9], [1, 1], [half // 2 - 4, 9], [1, 1], [1, 1]]
    assert largest_error(driver, model.reference, rows, turns) < 1e-3
