"""The int8 cache in each way that it is written and read, against NumPy."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import attnc
from attnc import manifest
from attnc.frontend.load import load
from attnc.runtime.genai_session import GenaiSession
from attnc.verification import numpy_model
from tests.support.built import built, edited
from tests.support.contrib import (
    ALL,
    CUDA,
    DECODE,
    IMAGES,
    READER,
    ROOM,
    TURNS,
    rows_with_images,
    rules,
)
from tests.support.masked import Masked, largest_error, text
from tests.support.parity import assert_parity, numpy_reference
from tests.support.tiny import tiny

# A number that lies halfway between two codes may round either way. Rounding itself gives 0.3.
TIES = 0.03


def round_the_reference(monkeypatch, scales_file):
    """Make NumPy keep its rotated keys and its values as the file's scales say."""
    scales, attended = json.loads(scales_file.read_text())["scales"], numpy_model._Run.attended

    def rounded(run, layer, sinks, query, *new):
        if new:
            attended(run, layer, sinks, query, *new)
            names = (f"past_key_values.{layer.index}.{part}" for part in ("key", "value"))
            steps = [np.array(scales[name])[:, None] for name in names]
            pairs = zip(run.keys_and_values[layer.index], steps, strict=True)
            run.keys_and_values[layer.index] = [
                np.rint(x / s).clip(-128, 127) * s for x, s in pairs
            ]
        return attended(run, layer, sinks, query)

    monkeypatch.setattr(numpy_model._Run, "attended", rounded)


def with_uneven_channels(model):
    """Keys and values whose channels differ a hundredfold, with the same results as before."""
    random = np.random.default_rng(1)
    for layer in range(2):
        weight = {part: model.weights[f"layers.{layer}.{part}.weight"] for part in "qkvo"}
        of_keys = np.tile(10 ** random.uniform(-1, 1, (2, 8)), 2)  # a rotated pair scales alike
        of_values = 10 ** random.uniform(-1, 1, (2, 16))
        weight["k"] *= of_keys.reshape(-1, 1)
        weight["q"] /= of_keys.repeat(2, axis=0).reshape(-1, 1)
        weight["v"] *= of_values.reshape(-1, 1)
        weight["o"] /= of_values.repeat(2, axis=0).ravel()
    save_file(model.weights, model.spec.parent / "checkpoint" / "model.safetensors")
    return model


@pytest.mark.parametrize(
    ("mask", "fields", "options", "expected"),
    [
        ("causal", "", {}, ALL),
        ("causal", "", {"io": "explicit", "logits": "all"}, ALL),
        ("causal", "", {"without": ["untiled_int8"]}, ALL),
        ("causal and window(128)", "", {"without": ["ring"]}, DECODE),
        ("causal", "", {"ort": "1.27"}, DECODE),
        ("causal", "", {"ort": "1.25"}, []),
        ("causal", "", {"form": "maskless"}, []),
        ("causal", "bias = alibi(4)", {}, []),
        (IMAGES, "", {}, DECODE),
        (f"window(128) and {IMAGES}", "", {}, READER),
        ("causal and window(256)", "", {"contrib": False}, []),
        ("causal and (first(4) or window(128))", "", {}, []),
        ("causal", "", CUDA, ALL),
        (f"window(128) and {IMAGES}", "", {"provider": "cuda"}, []),
    ],
    ids=str,
)
def test_ragged_turns_match_a_rounded_reference(
    tmp_path, monkeypatch, mask, fields, options, expected
):
    model = with_uneven_channels(Masked(tmp_path, mask, fields, ROOM))
    round_the_reference(monkeypatch, attnc.calibrate(model.spec, text=[text(200, seed=9)]))
    driver = model.driver(batch=2, cache_dtype="int8", **options)
    assert rules(tmp_path / "out") == expected
    assert {cache.numpy().dtype for cache in driver.caches.values()} == {np.dtype("int8")}
    error = largest_error(driver, model.reference, rows_with_images(), TURNS)
    assert error < (0.2 if options == CUDA else TIES)  # f16 moves many numbers across a halfway


def test_a_short_calibration_covers_the_turn_of_keys_at_far_positions(tmp_path):
    model = Masked(tmp_path, cache=ROOM, rope="rotary(base = 1e4)")
    for layer in range(2):  # the slowest pair starts with nothing in its second channel
        model.weights[f"layers.{layer}.k.weight"][[13, 29]] = 0
    save_file(model.weights, tmp_path / "checkpoint" / "model.safetensors")
    attnc.calibrate(model.spec, text=[text(8, seed) for seed in range(30)])
    driver = model.driver(cache_dtype="int8")
    driver.step([text(1000)])
    keys = driver.caches["past_key_values.0.key"].numpy()
    assert 50 < np.abs(keys[..., 13].astype(int)).max() < 127


def test_genai_runs_it_with_a_short_max_length(tmp_path, monkeypatch):
    model = Masked(tmp_path, "causal and window(256)", cache=ROOM)
    round_the_reference(monkeypatch, attnc.calibrate(model.spec, text=[text(200, seed=9)]))
    session = GenaiSession(model.compile(cache_dtype="int8"), threads=1)
    session.shorten(40)
    assert largest_error(session, model.reference, [text(40)], [(20,), (1,), (17,), (1,)]) < TIES


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "gemma4-e"])
def test_families_with_head_norms_windows_and_lent_caches(name, monkeypatch):
    scales = attnc.calibrate(edited(name), text=[tiny(name).tokens(500, seed=9)], capacity=512)
    round_the_reference(monkeypatch, scales)
    folder = built(name, capacity=512, cache_dtype="int8")
    contract = manifest.read(folder)["contract"]
    assert {state["dtype"] for state in contract["states"]} == {"int8"}
    floats = manifest.read(built(name, capacity=512))["plan"]["cache_bytes"]
    assert manifest.read(folder)["plan"]["cache_bytes"] * 4 == floats
    only = ["long prompt", "chunks", "long second turn", "padded batch"]
    reference = numpy_reference(load(edited(name), {}).model, tiny(name).folder)
    assert_parity(folder, reference, tolerance=TIES, only=only)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"form": "internal"}, "this form keeps floats"),
        ({"form": "gqa"}, "this form keeps floats"),
        ({"ort": "1.24"}, "lacks `int8_cache`"),
        ({"cache_dtype": "f16"}, "a model in f32 cannot have a cache in f16"),
        ({"cache_dtype": "int4"}, "unknown cache dtype"),
    ],
    ids=str,
)
def test_what_cannot_have_it_is_refused(tmp_path, options, cause):
    with pytest.raises(attnc.AttncError, match=cause):
        attnc.explain(Masked(tmp_path).spec, **{"cache_dtype": "int8", **options})


@pytest.mark.parametrize("mask", ["causal", "causal and window(128)"])
def test_sinks(tmp_path, monkeypatch, mask):
    model = Masked(tmp_path, mask, cache=ROOM, sinks=', sinks = weight("sinks", [4])')
    round_the_reference(monkeypatch, attnc.calibrate(model.spec, text=[text(200, seed=9)]))
    driver = model.driver(batch=2, cache_dtype="int8")
    assert largest_error(driver, model.reference, rows_with_images(), TURNS) < TIES
