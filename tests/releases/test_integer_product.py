"""The integer product on each real release, and on a processor without VNNI."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import attnc
from attnc.lowering.long_prompts import SHORTEST
from tests.releases import jobs
from tests.releases.installed import PINS, needs_releases, on_cpu
from tests.support.masked import Masked, text

pytestmark = needs_releases
IDS = text(SHORTEST + 2)
STEPS = [[IDS[:-1]], [IDS[-1:]]]
ON_AVX2 = """
import sys, numpy, attnc
features = numpy._core._multiarray_umath.__cpu_features__
assert features["AVX2"] and not features["AVX512F"]
driver = attnc.Driver(sys.argv[1], threads=1)
driver.step([list(map(int, sys.argv[2:]))])
numpy.save(sys.stdout.buffer, driver.output("logits"))
"""


def built(folder, **options):
    model = Masked(folder, cache="capacity = 512")
    return model, model.compile(logits="all", **options)


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("quant", ["int4", "int8_fast"])
@pytest.mark.parametrize("pin", PINS[1:])
def test_a_long_step_agrees_with_short_ones(tmp_path, pin, quant):
    model, folder = built(tmp_path, ort=pin, quant=quant)
    assert "integer_product" in attnc.explain(model.spec, ort=pin, quant=quant).data["relies_on"]
    (long, after), _ = on_cpu(pin)(jobs.steps, folder, STEPS, ["logits"])
    short, _ = on_cpu(pin)(jobs.steps, folder, [[IDS[:100]], [IDS[100:]]], ["logits"])
    wanted = np.concatenate([step["logits"] for step in short], axis=1)
    assert distance(np.concatenate([long["logits"], after["logits"]], axis=1), wanted) < 0.1
    assert distance(wanted[0], model.reference(IDS)) < (0.5 if quant == "int4" else 0.1)


def test_the_oldest_release_keeps_its_product(tmp_path):
    _, folder = built(tmp_path, ort=PINS[0], quant="int4")
    assert on_cpu(PINS[0])(jobs.steps, folder, STEPS)[1]


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind's processor has only AVX2")
@pytest.mark.parametrize("quant", ["int4", "int8_fast"])
def test_avx2_does_not_saturate(tmp_path, quant):
    _, folder = built(tmp_path, quant=quant)
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", ON_AVX2, folder]
    with (tmp_path / "logits.npy").open("wb") as file:
        subprocess.run([*command, *map(str, IDS)], stdout=file, check=True)
    (native,), _ = jobs.steps(folder, [[IDS]], ["logits"])
    assert distance(np.load(tmp_path / "logits.npy"), native["logits"]) < 0.01
