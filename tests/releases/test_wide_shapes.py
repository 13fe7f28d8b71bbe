"""On each real release, the layouts that tiny models are too small to get."""

import functools

import numpy as np
import pytest

import attnc
from attnc.checkpoints.tensors import open_checkpoint
from attnc.lowering.storage import Quantised
from attnc.verification.numpy_model import NumpyModel
from tests.releases import jobs
from tests.releases.installed import PINS, needs_releases, on_cpu
from tests.releases.models import TOLERANCE
from tests.support.masked import Masked, text
from tests.support.tiny import make
from tests.support.unpacking import dequantised

pytestmark = needs_releases


@pytest.fixture(scope="module")
def long_cache(tmp_path_factory):
    model = Masked(tmp_path_factory.mktemp("long"), cache="capacity = 4352", head_dim=128)
    return model, functools.cache(lambda *ids: np.asarray(model.reference(list(ids))))


@pytest.fixture(scope="module")
def wide_mlp(tmp_path_factory):
    """Its rows have an odd number of blocks of 128, as Gemma-3 1B's do."""
    folder = tmp_path_factory.mktemp("wide") / "llama"
    return make("llama", folder, hidden_size=640, intermediate_size=1152, num_hidden_layers=2)


@pytest.mark.parametrize("pin", PINS[2:])
def test_tiles_of_slots(long_cache, pin):
    (model, reference), ids = long_cache, text(2601)
    folder = model.compile(ort=pin, form="external")
    assert b"key_tiles" in (folder / "model.onnx").read_bytes()
    (_, token), _ = on_cpu(pin)(jobs.steps, folder, [[ids[:-1]], [ids[-1:]]])
    assert np.abs(token["last"][0] - reference(*ids)[-1]).max() < TOLERANCE


@pytest.mark.parametrize("pin", PINS)
def test_long_blocks(wide_mlp, tmp_path, pin):
    built = attnc.compile(wide_mlp.spec, tmp_path, ort=pin, quant="int4", capacity=64)
    quantised = (item for item in built._plan.storage.items if isinstance(item, Quantised))
    packings = {(i.bits, i.block, i.columns) for i in quantised}
    assert {(4, 64, 640), (8, 128, 640), (8, 128, 1152)} <= packings
    plan, ids = built._plan, wide_mlp.tokens(21)
    rounded, read = (
        dequantised(built.folder, plan.storage),
        open_checkpoint(wide_mlp.folder, plan.model).read,
    )
    reference = NumpyModel(plan.model, lambda weight: rounded.get(weight.name, read(weight)))
    steps, _ = on_cpu(pin)(jobs.steps, built.folder, [[ids[:-1]], [ids[-1:]]])
    for step, expected in zip(steps, np.asarray(reference(ids))[-2:], strict=True):
        # What is left is the kernel's rounding of activations. That of the weights gives 0.3.
        assert (step["last"][0] - expected).std() < 0.1 * expected.std()
