"""Experts' weights in each layout that checkpoints have."""

import tracemalloc

import numpy as np
import pytest

import attnc
from attnc.checkpoints import stacks
from attnc.checkpoints.datafile import write_data
from attnc.checkpoints.formats import mxfp4
from attnc.checkpoints.tensors import open_checkpoint
from attnc.frontend.load import load
from tests.support.kv import refusal, transcript
from tests.support.mixture import FP4, Mixture, planned, results, save, spec
from tests.support.parity import numpy_reference

MIXTURE = Mixture(width=96)
TOKENS = list(range(2, 12))
WANT = [MIXTURE.expected(token, bias=True) for token in TOKENS]


@pytest.mark.parametrize("layout", ["each", "stacked", "mxfp4"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_every_layout_gives_the_same_model(tmp_path, monkeypatch, layout, transposed, interleaved):
    monkeypatch.setattr(stacks, "BLOCK_ELEMENTS", 64 * (2 if transposed else 40))
    flags = {"bias": True, "transposed": transposed, "interleaved": interleaved}
    save(tmp_path, MIXTURE.tensors(layout, **flags))
    path = spec(tmp_path, ", ".join(f"{k} = {v}".lower() for k, v in flags.items()), width=96)
    reference = numpy_reference(load(path, {}).model, tmp_path)
    np.testing.assert_allclose(reference(TOKENS), WANT, atol=1e-5)
    for provider in ("cpu", "cuda"):  # which store gate and up in different orders
        np.testing.assert_allclose(results(path, TOKENS, provider=provider), WANT, atol=1e-4)


@pytest.mark.parametrize("width", [32, 64, 96], ids=["square up", "square down", "oblong"])
def test_stacks_that_are_flipped_give_the_same_model(tmp_path, width):
    mixture = Mixture(width=width)
    save(tmp_path, mixture.tensors("stacked", bias=True, transposed=True))
    want = [mixture.expected(token, bias=True) for token in TOKENS]
    np.testing.assert_allclose(
        results(spec(tmp_path, "bias = true", width=width), TOKENS), want, atol=1e-4
    )


@pytest.mark.parametrize("layout", ["stacked", "mxfp4"])
@pytest.mark.parametrize("options", [{"quant": "int4"}, {"provider": "cuda", "dtype": "f16"}])
def test_mxfp4_stays_packed_and_loses_nothing(tmp_path, layout, options):
    save(tmp_path, MIXTURE.tensors(layout, bias=True))
    arguments, target = "bias = true, mxfp4 = true", 'quant_overrides = [["table", none]]'
    storage = planned(tmp_path, arguments, target=target, width=96, options=options).storage
    got = results(tmp_path / "spec.kv", TOKENS, **options)
    assert np.linalg.norm(got - WANT) < 0.03 * np.linalg.norm(WANT)  # the CPU rounds its inputs

    (experts,), data = storage.experts.values(), (tmp_path / "out/model.onnx.data").read_bytes()
    types = {"u8": np.uint8, "f16": np.float16, "f32": np.float32}
    codes, scales = (
        np.frombuffer(data, types[blob.element], np.prod(blob.shape), storage.offsets[blob.name])
        for blob in experts.down.blobs
    )
    assert np.array_equal((codes - 128.0) * scales.repeat(32), MIXTURE.matrices["down"].ravel())


def test_every_mxfp4_number_fits_a_byte():
    """Each code is the largest of a block, beside every smaller one, at extreme exponents."""
    codes = np.array([np.arange(32) % (top + 1) + sign for top in range(8) for sign in (0, 8)])
    for exponent in (0, 1, 100, 127, 250):
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.uint8)
        rows = mxfp4.decode(packed, np.full((16, 1), exponent, np.uint8))
        assert np.array_equal(rows, FP4[codes].astype(np.float64) * 2.0 ** (exponent - 127))
        held, scales = mxfp4.as_bytes(rows)
        assert np.array_equal((held - 128.0) * scales, rows)


def test_a_checkpoint_that_does_not_fit(tmp_path, snapshot):
    each, stacked, packed = (MIXTURE.tensors(name) for name in ("each", "stacked", "mxfp4"))
    scales, down = "experts.down_proj_scales", "experts.down_proj"
    cases = {
        "an expert is missing": {k: v for k, v in each.items() if ".0.up" not in k},
        "an expert too many": each | {"experts.6.up_proj.weight": each["experts.5.up_proj.weight"]},
        "both layouts": each | stacked,
        "no scales": {k: v for k, v in packed.items() if k != scales},
        "scales as floats": packed | {scales: packed[scales].astype(np.float32)},
        "scales that are NaN": packed | {scales: np.full_like(packed[scales], 255)},
        "transposed": stacked | {down: stacked[down].swapaxes(1, 2).copy()},
        "not MXFP4": stacked | {down: stacked[down] + np.float32(1e-3)},
    }
    path, told = spec(tmp_path, "mxfp4 = true", target="quant = int8", width=96), []
    for name, tensors in cases.items():
        save(tmp_path, tensors)
        lines = refusal(attnc.compile, path, tmp_path / "out").splitlines()
        told.append((name, "\n".join(line for line in lines if "|" not in line)))
    snapshot(transcript(told))


@pytest.mark.parametrize("layout", ["each", "mxfp4"])
def test_memory_does_not_follow_the_experts(tmp_path, layout):
    sizes = {"count": 32, "width": 2048, "hidden": 64}
    mixture = Mixture(**sizes)
    save(tmp_path, mixture.tensors(layout))
    plan = planned(tmp_path, **sizes)
    tensors = open_checkpoint(tmp_path, plan.model)
    tracemalloc.start()
    try:
        write_data(tmp_path / "data", tensors, plan.storage, lambda _: None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < mixture.matrices["down"].nbytes * 0.75  # the smaller of the two stacks
