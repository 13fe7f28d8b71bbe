import hashlib

import ml_dtypes
import numpy as np
import pytest

from attnc.checkpoints.quantise import quantise, quantise_with_residue


def values(packed, bits):
    codes, scales, zeros = packed
    if bits == 4:
        codes, zeros = (np.dstack([a & 15, a >> 4]).reshape(len(a), -1) for a in (codes, zeros))
    levels = codes.reshape(*scales.shape, -1) - zeros[:, : scales.shape[1], None].astype(np.float32)
    return (levels * scales[..., None].astype(np.float32)).reshape(len(codes), -1)


def round_trip(rows, bits, scale_type=np.float16, gains=None, symmetric=False):
    packed = quantise(rows, bits, 32, np.dtype(scale_type), gains, symmetric=symmetric)
    return values(packed, bits)[:, : rows.shape[1]]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scale_type", [np.float16, ml_dtypes.bfloat16])
def test_it_beats_plain_rounding(bits, scale_type):
    rows, top = normal(1000, 96) * 0.02, 2**bits - 1
    blocks = rows.reshape(-1, 32)
    low = blocks.min(1, keepdims=True)
    step = (blocks.max(1, keepdims=True) - low) / top
    zero = np.rint(-low / step)
    plain = (np.clip(np.rint(blocks / step) + zero, 0, top) - zero) * step
    assert np.std(round_trip(rows, bits, scale_type) - rows) < np.std(plain - blocks)


def test_symmetric_blocks_beat_plain_rounding_and_need_no_zero_point():
    rows = normal(1000, 96) * 0.02
    blocks = rows.reshape(-1, 32)
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    plain = np.clip(np.rint(blocks / step), -8, 7) * step
    packed = quantise(rows, 4, 32, np.dtype(np.float16), None, symmetric=True)
    assert (packed.zeros & 15 == 8).all()
    assert np.std(values(packed, 4) - rows) < np.std(plain - blocks)


def test_a_residue_gives_four_more_bits():
    rows = normal(1000, 128) * 0.02
    first, residue = quantise_with_residue(rows, 64, np.dtype(np.float16), None)
    left = rows - values(first, 4)
    assert np.std(left - values(residue, 4)) < np.std(left) / 12


def test_every_machine_writes_these_bytes():
    # Integers, since a generator of normal numbers may itself differ between machines.
    rows = (np.arange(300 * 200) ** 3 % 2003 - 1001).reshape(300, 200).astype(np.float32) / 2**14
    rows[:3] = np.resize(np.float32([0.0, -0.0, -0.0]), (3, 200))
    gains, f16 = np.arange(200, dtype=np.float32) % 7, np.dtype(np.float16)
    kinds = [(4, 32, True), (4, 64, False), (8, 128, False)]
    packed = [quantise(rows, bits, block, f16, gains, symmetric=s) for bits, block, s in kinds]
    packed += quantise_with_residue(rows, 64, f16, None)
    digest = hashlib.sha256(b"".join(array.tobytes() for arrays in packed for array in arrays))
    assert digest.hexdigest()[:16] == "f1ee536c78c60d44"


def test_columns_with_large_inputs_are_kept_closer():
    rows, gains = normal(500, 64), np.where(np.arange(64) % 16, 1, 10).astype(np.float32)
    plain, weighted = ((round_trip(rows, 4, gains=g) - rows) * gains for g in (None, gains))
    assert weighted.std() < 0.85 * plain.std()


@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (4, True), (8, False)])
def test_blocks_of_zeros_of_one_sign_and_of_odd_length(bits, symmetric):
    rows = np.stack([np.zeros(70), np.full(70, 3.0), np.full(70, -3.0)]).astype(np.float32)
    for gains in (None, np.zeros(70, np.float32)):
        assert np.allclose(
            round_trip(rows, bits, gains=gains, symmetric=symmetric), rows, rtol=2e-3, atol=0
        )
